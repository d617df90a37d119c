"""Flags as Mesos takes them, declared as the fields of a frozen dataclass.

    @dataclass(frozen=True, kw_only=True, eq=False, repr=False)
    class MasterFlags(DaemonFlags):
        allocation_interval: float = flag(duration, "1secs", "How long a filter lasts at least.")
        offer_timeout: float | None = optional(duration, "When an unanswered offer is rescinded.")

A parser is any function of the text that raises `ValueError` or `OfferdError`. Wrap a parser of JSON in `JsonFlag`.
"""

import json
import pwd
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar, cast

from offerd.daemons.flags.unsupported import OF_BOTH, Lack
from offerd.model.errors import OfferdError
from offerd.model.parsers import boolean, byte_size, choice, integer, ip_address, names, port_number, positive_duration
from offerd.store.flag_files import path, read_text

if TYPE_CHECKING:
    from offerd.model.access.acls import Acls
    from offerd.wire.proto.mesos_pb2 import RateLimits

T = TypeVar("T")

_BARE_PATH = re.compile(r"/[^{\n]*")  # Unlike JSON with a comment in front.


class FlagError(OfferdError):
    """A flag is unknown, missing, malformed or asks for what is not supported."""


class Given(NamedTuple):
    source: str  # Where the text came from, as an error names it: a flag, a variable or a file.
    text: str


Settings = dict[str, Given]  # By the flag's name.


class Package(NamedTuple):
    """How Mesos's packages keep one daemon's settings."""

    names: tuple[str, ...] = ()  # Of its folder in /etc, and of its script in /etc/default.
    zk_flag: str = "zk"  # The flag that the file `zk` gives.
    variables: Mapping[str, str] = {}  # The flag that each short variable of the script gives.


@dataclass(frozen=True)
class JsonFlag(Generic[T]):
    """The parser of a flag whose value is JSON or, as in Mesos, the absolute path of a file of JSON."""

    parse: Callable[[str], T]

    def __call__(self, text: str) -> T:
        if _BARE_PATH.fullmatch(text):
            text = read_text(path(text))
        try:
            json.loads(text)
        except json.JSONDecodeError as error:
            cause = "JSON has no comments" if text.startswith(("//", "/*", "#"), error.pos) else error.msg
            raise ValueError(f"it is not JSON, at line {error.lineno}, column {error.colno}: {cause}") from None
        return self.parse(text)


@dataclass(frozen=True)
class Flag:
    parse: Callable[[str], object]
    help: str
    default: str | None = None
    required: bool = False
    is_secret: bool = False  # The flag's text appears in no response and no error.

    def reads_file(self, text: str) -> bool:
        """Whether the text stands for what a file holds."""
        is_bare_path = isinstance(self.parse, JsonFlag) and _BARE_PATH.fullmatch(text)
        return bool(is_bare_path) or (text.startswith("file://") and self.parse is not path)


def flag(parse: Callable[[str], T], default: str, help: str) -> T:
    """A flag with a default, written as a user would type it."""
    return field(default_factory=lambda: parse(default), metadata={Flag: Flag(parse, help, default)})


def optional(parse: Callable[[str], T], help: str, *, is_secret: bool = False) -> T | None:
    return field(default=None, metadata={Flag: Flag(parse, help, is_secret=is_secret)})


def switch(callers: str) -> bool | None:
    """Declare an `--authenticate_*` flag, which is on, off or unset."""
    return optional(
        boolean, f"Ask all {callers} for credentials, or none. Unset, all but root and the daemon's user are asked."
    )


def required(parse: Callable[[str], T], help: str) -> T:
    return cast(T, field(metadata={Flag: Flag(parse, help, required=True)}))


@JsonFlag
def acl_rules(text: str) -> "Acls":
    from offerd.model.access.acls import parse_acls  # Imported late, so that `--help` is quick.

    return parse_acls(text)


@JsonFlag
def rate_limit_rules(text: str) -> "RateLimits":
    from offerd.model.access.rate_limits import parse_rate_limits

    return parse_rate_limits(text)


@JsonFlag
def disabled_endpoints(text: str) -> frozenset[str]:
    """The paths, without the name of the daemon's process in front."""
    match json.loads(text):
        case {"disabled_endpoints": {"paths": list(paths)}} if all(isinstance(it, str) for it in paths):
            bare = (re.sub(r"^(master|slave\(1\))/", "", it.strip("/")) for it in paths)
            return frozenset(f"/{it.removesuffix('.json')}" for it in bare)
    raise ValueError('expected {"disabled_endpoints": {"paths": ["/files/browse"]}}')


def user_ids(text: str) -> frozenset[int]:
    return frozenset(map(_user_id, names(text)))


def _user_id(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except KeyError:
        raise ValueError(f"there is no user '{name}' on this machine") from None


def _tls_versions(text: str) -> tuple[str, ...]:
    return tuple(map(choice("1.2", "1.3"), names(text) or [""]))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DaemonFlags:
    """The flags that the master and the agent share."""

    UNSUPPORTED: ClassVar[Mapping[str, Lack]] = OF_BOTH
    PACKAGE: ClassVar[Package] = Package()

    ip: str = flag(ip_address, "127.0.0.1", "The address to listen on.")
    port: int = flag(port_number, "0", "The port to listen on; 0 takes a free one.")
    advertise_ip: str | None = optional(ip_address, "The address that others are told to call, if it is not --ip.")
    advertise_port: int | None = optional(integer(1, 65535), "The port that others are told to call, if not --port.")
    hostname: str | None = optional(str, "The name that frameworks and operators see for this machine.")
    hostname_lookup: bool = flag(boolean, "true", "Without --hostname, use the name of the address, and not itself.")
    ip_discovery_command: str | None = optional(str, "A shell command that prints the address, in place of --ip.")
    flags_dir: tuple[str, ...] | None = optional(names, "Folders with a file for each flag, as Mesos's packages have.")
    work_dir: Path = required(path, "The directory for what must outlast a restart.")
    quiet: bool = flag(boolean, "false", "Log errors only.")
    logging_level: str = flag(choice("DEBUG", "INFO", "WARNING", "ERROR"), "INFO", "DEBUG, INFO, WARNING or ERROR.")
    log_format: str = flag(choice("logfmt", "json"), "logfmt", "logfmt or json: one line for each event.")
    domain: str | None = optional(JsonFlag(str), "The region and zone of this machine, as the JSON of a DomainInfo.")
    allow_unauthenticated: bool = flag(boolean, "false", "Without credentials, trust everyone who can reach the port.")
    trusted_users: frozenset[int] | None = optional(user_ids, "Users of this machine who are trusted as root is.")
    authenticate_http_readonly: bool | None = switch("who read")
    authenticate_http_readwrite: bool | None = switch("who make changes or call /api/v1")
    acls: "Acls | None" = optional(acl_rules, "What each principal may do and see, as JSON.")
    firewall_rules: frozenset[str] | None = optional(disabled_endpoints, "Endpoints to turn off, as JSON.")
    require_peer_address_ip_match: bool = flag(boolean, "true", "A libprocess sender must write from its pid's IP.")

    security_dir: Path | None = optional(path, "This machine's folder from 'offerd init-security': TLS and secrets.")
    tls_cert_file: Path | None = optional(path, "This daemon's certificate. With it, the port and all links use TLS.")
    tls_key_file: Path | None = optional(path, "The key of that certificate, without a passphrase.")
    tls_ca_file: Path | None = optional(path, "The CAs that peers' certificates must come from.")
    tls_ca_dir: Path | None = optional(path, "More CAs, in a folder that 'openssl rehash' has prepared.")
    tls_verify: bool = flag(boolean, "true", "A peer's certificate must come from the CA, and name its address.")
    tls_reverse_lookup: bool = flag(boolean, "false", "It may instead have the name that DNS gives for the address.")
    tls_require_client_cert: bool = flag(boolean, "false", "Every caller needs a certificate from the CA.")
    tls_allow_plain: bool = flag(boolean, "false", "Also talk to peers without TLS, while a cluster changes over.")
    tls_versions: tuple[str, ...] = flag(_tls_versions, "1.2,1.3", "The versions of TLS to speak.")
    tls_ciphers: str | None = optional(str, "The ciphers of TLS 1.2, as OpenSSL lists them.")
    tls_curve: str = flag(str, "auto", "The curve for exchanging keys.")

    audit_log: Path | None = optional(path, "The file of the audit log, if not audit.log in the work directory.")
    audit_log_size: int = flag(byte_size, "100MB", "Rotate the audit log at this size. Nine older files are kept.")

    max_connections: int = flag(integer(1), "100000", "How many connections the port takes.")
    max_open_requests: int = flag(integer(1), "20000", "How many requests may be waiting for the end of their answers.")
    request_timeout: float = flag(positive_duration, "1mins", "How long a caller may take to send, or stop reading.")

    given: Mapping[str, str] = field(default_factory=dict, repr=False)
    sources: Mapping[str, str] = field(default_factory=dict, repr=False)  # Where each given flag was set.
    exported: Mapping[str, str] = field(default_factory=dict, repr=False)  # Variables from the packages' scripts.
    ignored: tuple[str, ...] = ()  # Flags, variables and files that were given, and have no effect.
    lacking: Mapping[str, str] = field(default_factory=dict)  # Given flags that offerd lacks, with what it does.

    @classmethod
    @cache
    def declared(cls) -> dict[str, Flag]:
        return {each.name: each.metadata[Flag] for each in fields(cls) if Flag in each.metadata}

    @classmethod
    def knows(cls, name: str) -> bool:
        return name in cls.UNSUPPORTED or name in cls.declared()

    def differences(self) -> Mapping[str, str]:
        """For each flag that asks for what offerd does otherwise, what it does."""
        return self.lacking

    def as_strings(self) -> dict[str, str]:
        """Every flag that has a value, as `/state` and `GET_FLAGS` report it."""
        defaults = {name: spec.default for name, spec in self.declared().items() if spec.default is not None}
        return dict(sorted({**defaults, **self.given}.items()))
