"""Two more sources of flags: Mesos's `LIBPROCESS_SSL_*` variables, and a folder that `offerd init-security` made."""

from collections.abc import Callable, Collection, Mapping

from offerd.daemons.flags.common import Given, Settings
from offerd.model.errors import InvalidError
from offerd.model.parsers import boolean, choice
from offerd.store.flag_files import describe_file, path, read_text

SECURITY_FILES = {
    "tls_cert_file": "cert.pem",
    "tls_key_file": "key.pem",
    "tls_ca_file": "ca.pem",
    "ca_key_file": "ca_key.pem",
    **{name: name for name in ("credentials", "credential", "http_credentials", "jwt_secret_key")},
}
SECURITY_VERSION = "2"  # The folders of offerd 0.1.0 have no file `version`.
# A proxy that adds no header cannot be told from its user. So where everyone has a login, no user is trusted without.
_LOGINS_NEEDED = ("http_readonly", "http_readwrite", "http_frameworks", "frameworks", "agents")
_PREFIX, _OLD_PREFIX = "LIBPROCESS_SSL_", "SSL_"
_FLAG_OF = {
    "CERT_FILE": "tls_cert_file",
    "KEY_FILE": "tls_key_file",
    "CA_FILE": "tls_ca_file",
    "CA_DIR": "tls_ca_dir",
    "CIPHERS": "tls_ciphers",
    "ECDH_CURVE": "tls_curve",
    "ECDH_CURVES": "tls_curve",
    "SUPPORT_DOWNGRADE": "tls_allow_plain",
}
_REQUIRE, _VERIFY = ("REQUIRE_CERT", "REQUIRE_CLIENT_CERT"), ("VERIFY_CERT", "VERIFY_SERVER_CERT")
_VERSIONS = {"ENABLE_TLS_V1_2": "1.2", "ENABLE_TLS_V1_3": "1.3"}
_SCHEME = "HOSTNAME_VALIDATION_SCHEME"
# Older protocols are never spoken, and an address in a certificate always counts.
_WITHOUT_EFFECT = ("ENABLE_SSL_V3", "ENABLE_TLS_V1_0", "ENABLE_TLS_V1_1", "VERIFY_IPADD")
_SWITCHES = ("ENABLED", *_REQUIRE, *_VERIFY, *_VERSIONS, *_WITHOUT_EFFECT)
_DEPTHS = ("VERIFY_DEPTH", "VERIFICATION_DEPTH")
_KNOWN = {*_FLAG_OF, *_SWITCHES, *_DEPTHS, _SCHEME}


def from_security_dir(text: str, declared: Collection[str]) -> Settings:
    try:
        folder = path(text.strip())
        present = {entry.name for entry in folder.iterdir()}
        version = read_text(folder / "version").strip() if "version" in present else None
    except OSError as error:
        raise InvalidError(f"Cannot read {describe_file('--security_dir', folder)}: {error.strerror}.") from None
    except ValueError as error:
        raise InvalidError(f"Bad --security_dir: {error}.") from None
    if version not in (None, SECURITY_VERSION):
        raise InvalidError(f"--security_dir={folder} was made by a newer offerd. Upgrade this one.")
    needed, kind = ("credentials", "masters") if "credentials" in declared else ("http_credentials", "agents")
    if missing := {needed, "cert.pem", "key.pem", "ca.pem"} - present:
        raise InvalidError(
            f"--security_dir={folder} has no file {min(missing)!r}. "
            f"Give this machine's folder from {kind}/ of what 'offerd init-security' made."
        )
    texts = {name: str(folder / file) for name, file in SECURITY_FILES.items() if file in present}
    texts |= {f"authenticate_{callers}": "true" for callers in _LOGINS_NEEDED if version}
    return {name: Given("--security_dir", text) for name, text in texts.items() if name in declared}


def from_ssl_variables(environment: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Return the flags, and the variables that have an effect."""
    given = _variables(environment)
    switches = {name: _parse(boolean, *given[name]) for name in _SWITCHES if name in given}
    demands = [given[name][0] for name in (*_REQUIRE, *_VERIFY) if switches.get(name)]
    if not switches.get("ENABLED"):
        if demands:
            raise InvalidError(f"{demands[0]} protects nothing without {_PREFIX}ENABLED=true. Set both, or neither.")
        return {}, [f"{_PREFIX}ENABLED"]
    requires_certificates = any(map(switches.get, _REQUIRE))
    scheme = _parse(choice("legacy", "openssl"), *given[_SCHEME]) if _SCHEME in given else None
    _refuse_unsupported(given, checks_callers_names=requires_certificates and scheme == "legacy")
    versions = ",".join(version for name, version in _VERSIONS.items() if switches.get(name, True))
    derived = {
        "tls_versions": versions,
        "tls_require_client_cert": requires_certificates,
        "tls_verify": bool(demands) or not switches.keys() & _VERIFY,
        "tls_reverse_lookup": scheme != "openssl",
    }
    settings = {flag: given[name] for name, flag in _FLAG_OF.items() if name in given}
    settings |= {flag: Given(f"{_PREFIX}* for --{flag}", str(value)) for flag, value in derived.items()}
    return settings, [it.source for name, it in given.items() if not (name in _WITHOUT_EFFECT and switches[name])]


def _variables(environment: Mapping[str, str]) -> Settings:
    """Return the variables, without their prefix. Other programs use `SSL_` too, so only known names count there."""
    old = {
        name: Given(variable, environment[variable])
        for name in _KNOWN
        if (variable := _OLD_PREFIX + name) in environment
    }
    new = {it.removeprefix(_PREFIX): Given(it, text) for it, text in environment.items() if it.startswith(_PREFIX)}
    return {name: found for name, found in ((old if "ENABLED" in old else {}) | new).items() if found[1].strip()}


def _parse(parse: Callable[[str], object], variable: str, text: str) -> object:
    try:
        return parse(text.strip())
    except ValueError as error:
        raise InvalidError(f"Bad {variable}: {error}.") from None


def _refuse_unsupported(given: Settings, checks_callers_names: bool) -> None:
    lacks = dict.fromkeys(given.keys() - _KNOWN, "Mesos has no such variable")
    lacks |= dict.fromkeys(given.keys() & _DEPTHS, "the length of a certificate chain cannot be limited")
    if checks_callers_names:
        lacks[_SCHEME] = "a caller's certificate is checked against the CA, and not against the caller's name"
    if lacks:
        raise InvalidError(f"{given[min(lacks)][0]} is not supported: {lacks[min(lacks)]}. Remove it to run without.")
    if "CERT_FILE" not in given or "KEY_FILE" not in given:
        raise InvalidError(f"{given['ENABLED'][0]} needs {_PREFIX}CERT_FILE and {_PREFIX}KEY_FILE.")
