"""Builds a daemon's TLS contexts from its flags, and again when their files change."""

import asyncio
import contextlib
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import structlog

from offerd.daemons.flags.common import DaemonFlags, FlagError
from offerd.daemons.flags.credential_files import warn_if_exposed
from offerd.net.tls import LeanSslObject, Tls
from offerd.store.flag_files import describe_file

if TYPE_CHECKING:
    from offerd.net.auth.certificates import Authority

WATCH_SECONDS = 1.0

_VERSIONS = {"1.2": ssl.TLSVersion.TLSv1_2, "1.3": ssl.TLSVersion.TLSv1_3}

log = structlog.get_logger()


def load_tls(flags: DaemonFlags) -> Tls | None:
    if not (given := sorted(name for name in flags.given if name.startswith("tls_"))):
        return None
    if not (flags.tls_cert_file and flags.tls_key_file):
        raise FlagError(f"--{given[0]} needs both --tls_cert_file and --tls_key_file.")
    has_ca = flags.tls_ca_file or flags.tls_ca_dir
    if not has_ca and (flags.tls_verify or flags.tls_require_client_cert):
        raise FlagError(
            "TLS needs a CA to verify peers with. Give --tls_ca_file (LIBPROCESS_SSL_CA_FILE), or accept any "
            "certificate with --no-tls_verify (LIBPROCESS_SSL_VERIFY_SERVER_CERT=false)."
        )
    tls = _read_files(flags)
    if not tls.proves_peers:
        log.warning("with --no-tls_verify or --tls_allow_plain, whoever controls the network can pass for a peer")
    warn_if_exposed("--tls_key_file", flags.tls_key_file)
    return tls


def load_authority(key_file: Path, flags: DaemonFlags) -> "Authority":
    from offerd.net.auth.certificates import Authority

    if not flags.tls_ca_file:
        raise FlagError("--ca_key_file needs the CA's certificate in --tls_ca_file.")
    with _as_flag_error(describe_file("--ca_key_file", key_file)):
        authority = Authority.load(flags.tls_ca_file.read_bytes(), key_file.read_bytes())
    warn_if_exposed("--ca_key_file", key_file)
    return authority


def check_own_certificate(tls: Tls, ip: str, hostname: str) -> None:
    """Warn if peers would refuse the certificate. This is no error, since they may trust another CA."""
    if objection := _objection(tls, ip, hostname):
        log.warning("peers will refuse this daemon's certificate", ip=ip, hostname=hostname, reason=objection)


async def keep_renewing(tls: Tls, flags: DaemonFlags, ip: str, hostname: str) -> NoReturn:
    """Take up new certificates. Files that are half copied or wrong leave the daemon with those that it has."""
    files = flags.tls_cert_file, flags.tls_key_file, flags.tls_ca_file, flags.tls_ca_dir
    seen = None  # The files may have changed since the start, so the first look reads them too.
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        if (versions := [_version(file) for file in files if file]) == seen:
            continue
        is_first, seen = seen is None, versions
        try:
            fresh = _read_files(flags)
            if (objection := _objection(fresh, ip, hostname)) and not _objection(tls, ip, hostname):
                raise FlagError(f"Peers would refuse the new certificate: {objection}")
        except FlagError as error:
            log.warning("keeping the certificates in use", reason=str(error))
            continue
        if not is_first or fresh.expiries != tls.expiries:
            log.info("read new certificates")
        tls.renew(fresh)


def _objection(tls: Tls, ip: str, hostname: str) -> str | None:
    return tls.objection_to(hostname) and tls.objection_to(ip)


def _version(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _read_files(flags: DaemonFlags) -> Tls:
    from offerd.net.auth.certificates import expiries  # A daemon without TLS starts sooner without this import.

    server, client = _context(ssl.PROTOCOL_TLS_SERVER, flags), _context(ssl.PROTOCOL_TLS_CLIENT, flags)
    server.num_tickets = 0  # Links last, so none is resumed.
    if flags.tls_require_client_cert or flags.tls_verify:
        server.verify_mode = ssl.CERT_REQUIRED if flags.tls_require_client_cert else ssl.CERT_OPTIONAL
    if not flags.tls_verify:
        client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    assert flags.tls_cert_file
    with _as_flag_error(describe_file("--tls_cert_file", flags.tls_cert_file)):
        ends = expiries(flags.tls_cert_file.read_bytes(), client.get_ca_certs(binary_form=True))
    return Tls(server, client, flags.tls_allow_plain, flags.tls_reverse_lookup, ends)


def _context(side: "ssl._SSLMethod", flags: DaemonFlags) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.sslobject_class = LeanSslObject
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.minimum_version = _VERSIONS[min(flags.tls_versions)]
    context.maximum_version = _VERSIONS[max(flags.tls_versions)]
    assert flags.tls_cert_file and flags.tls_key_file
    key = describe_file("--tls_key_file", flags.tls_key_file)
    with _as_flag_error(f"{describe_file('--tls_cert_file', flags.tls_cert_file)} with {key}"):
        context.load_cert_chain(str(flags.tls_cert_file), flags.tls_key_file, _refuse_passphrase)
    if flags.tls_ca_file:
        with _as_flag_error(describe_file("--tls_ca_file", flags.tls_ca_file)):
            context.load_verify_locations(flags.tls_ca_file)
    if flags.tls_ca_dir:
        with _as_flag_error(describe_file("--tls_ca_dir", flags.tls_ca_dir)):
            if not any(entry.suffix == ".0" for entry in flags.tls_ca_dir.iterdir()):
                raise ValueError("it has no file with a hashed name; run 'openssl rehash' on it")
            context.load_verify_locations(capath=flags.tls_ca_dir)
    if flags.tls_ciphers:
        with _as_flag_error(f"--tls_ciphers={flags.tls_ciphers}"):
            context.set_ciphers(flags.tls_ciphers)
    if flags.tls_curve != "auto":
        with _as_flag_error(f"--tls_curve={flags.tls_curve}"):
            context.set_ecdh_curve(flags.tls_curve.partition(":")[0])
    return context


def _refuse_passphrase() -> NoReturn:
    raise ValueError("the key has a passphrase; remove it with 'openssl pkey'")


@contextlib.contextmanager
def _as_flag_error(flags: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        reason = (getattr(error, "reason", None) or "").replace("_", " ").lower()
        cause = reason or "it is not what this flag takes; files must be PEM"
        raise FlagError(f"Cannot use {flags}: {cause}.") from None
    except (OSError, ValueError) as error:
        raise FlagError(f"Cannot use {flags}: {getattr(error, 'strerror', error)}.") from None
