"""zk:// URLs, as Mesos writes them: `zk://[user:password@]host:port[,host:port...]/path`.

zks:// means TLS, and may end in `?ca_file=FILE&cert_file=FILE&key_file=FILE`.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from offerd.model.errors import InvalidError

SCHEME, TLS_SCHEME = "zk://", "zks://"
SESSION_SECONDS = 10.0

_SERVER = re.compile(r"([A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*\.?|\[[0-9A-Fa-f:]+\])(:(?P<port>[0-9]{1,5}))?")
_CREDENTIALS = re.compile(r"(zks?:/*|\A\s*https?://).*@", re.IGNORECASE | re.DOTALL)


class TlsFiles(NamedTuple):
    ca_file: str | None = None  # Without it, the machine's CAs are trusted.
    cert_file: str | None = None
    key_file: str | None = None


@dataclass(frozen=True)
class ZkAddress:
    servers: str
    path: str
    credentials: str = field(default="", repr=False)
    tls: TlsFiles | None = None

    def __str__(self) -> str:
        return f"{TLS_SCHEME if self.tls else SCHEME}{self.servers}{self.path}"


def is_zk(text: str) -> bool:
    return text.strip().lower().startswith((SCHEME, TLS_SCHEME))


def parse_zk(text: str) -> ZkAddress:
    """No error repeats the text, which may hold a password."""
    credentials, at, place = text.strip().partition("://")[2].rpartition("@")
    tls = None
    if text.strip().lower().startswith(TLS_SCHEME):
        place, _, query = place.partition("?")
        tls = _tls_files(query)
    elif re.search(r"\?\w+_file=", place):
        raise InvalidError("A ZooKeeper URL with files for TLS starts with zks://.")
    servers, _, path = place.partition("/")
    listed = [server.strip() for server in servers.split(",")]
    steps = [step for step in path.split("/") if step]
    if not is_zk(text) or not all(map(is_server, listed)):
        raise InvalidError("A ZooKeeper URL is written as zk://host1:2181,host2:2181/mesos.")
    if not steps or not path.isprintable() or {".", ".."} & set(steps):
        raise InvalidError("A ZooKeeper URL needs a plain path, such as /mesos, after its servers.")
    if at and ":" not in credentials:
        raise InvalidError("Credentials in a ZooKeeper URL are written as zk://user:password@host:2181/mesos.")
    return ZkAddress(",".join(listed), "/" + "/".join(steps), credentials, tls)


def without_credentials(text: str) -> str:
    """Remove the login from a text that may be a ZooKeeper or HTTP URL, well-formed or not."""
    return _CREDENTIALS.sub(r"\1", text)


def _tls_files(query: str) -> TlsFiles:
    files = {name: unquote(file) for name, _, file in (it.partition("=") for it in query.split("&") if it)}
    is_known = files.keys() <= set(TlsFiles._fields) and all(it and it.isprintable() for it in files.values())
    if not is_known or ("key_file" in files and "cert_file" not in files):
        raise InvalidError("A zks:// URL may end in ?ca_file=FILE, or in ?ca_file=FILE&cert_file=FILE&key_file=FILE.")
    return TlsFiles(**files)


def is_server(text: str) -> bool:
    match = _SERVER.fullmatch(text)
    return match is not None and 0 < int(match["port"] or 2181) < 1 << 16
