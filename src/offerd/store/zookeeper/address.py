"""zk:// URLs, as Mesos writes them: `zk://[user:password@]host:port[,host:port...]/path`."""

import re
from dataclasses import dataclass, field

from offerd.model.errors import InvalidError

SCHEME = "zk://"
SESSION_SECONDS = 10.0

_SERVER = re.compile(r"([A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*\.?|\[[0-9A-Fa-f:]+\])(:(?P<port>[0-9]{1,5}))?")
_CREDENTIALS = re.compile(r"(zk:/*|\A\s*https?://).*@", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class ZkAddress:
    servers: str
    path: str
    credentials: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{SCHEME}{self.servers}{self.path}"


def is_zk(text: str) -> bool:
    return text.strip().lower().startswith(SCHEME)


def parse_zk(text: str) -> ZkAddress:
    """No error repeats the text, which may hold a password."""
    credentials, at, place = text.strip()[len(SCHEME) :].rpartition("@")
    servers, _, path = place.partition("/")
    listed = [server.strip() for server in servers.split(",")]
    steps = [step for step in path.split("/") if step]
    if not is_zk(text) or not all(map(_is_server, listed)):
        raise InvalidError("A ZooKeeper URL is written as zk://host1:2181,host2:2181/mesos.")
    if not steps or not path.isprintable() or {".", ".."} & set(steps):
        raise InvalidError("A ZooKeeper URL needs a plain path, such as /mesos, after its servers.")
    if at and ":" not in credentials:
        raise InvalidError("Credentials in a ZooKeeper URL are written as zk://user:password@host:2181/mesos.")
    return ZkAddress(",".join(listed), "/" + "/".join(steps), credentials)


def without_credentials(text: str) -> str:
    """Remove the login from a text that may be a ZooKeeper or HTTP URL, well-formed or not."""
    return _CREDENTIALS.sub(r"\1", text)


def _is_server(text: str) -> bool:
    match = _SERVER.fullmatch(text)
    return match is not None and 0 < int(match["port"] or 2181) < 1 << 16
