"""Who is at the other end of a connection, and what they have proved."""

import ipaddress
import socket
import struct
from asyncio import Transport
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from offerd.net.accounts import CallerAccount

if TYPE_CHECKING:  # The client imports this module, and starts faster without protobuf.
    from offerd.model.access.evaluator import Permits

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_ESTABLISHED, _TCP_LISTEN = 4, 20, 1, 1, 10
# From linux/inet_diag.h: a netlink header and inet_diag_req_v2, up to the ports; and what inet_diag_msg gives back.
_QUESTION = struct.pack(
    "=IHHIIBBxxI", 72, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0, socket.AF_INET, socket.IPPROTO_TCP, 0xFFFFFFFF
)
_SOCKET_ID = struct.Struct("!HH16s16s4xq")
_ANSWER = struct.Struct("=4xH10xxB62xII")
_NO_COOKIE = -1


class Realm(StrEnum):
    """What a route or a message lets its caller do."""

    PUBLIC = "check the daemon's health"
    READ = "read the state"
    SANDBOX = "read a sandbox"
    CALLS = "make operator calls"  # Each call is then a read or a change.
    CHANGE = "change anything"
    SCHEDULER = "run a framework"
    EXECUTOR = "be an executor"  # Each call is then checked against the executor that it names.
    ANY_EXECUTOR = "speak for every executor"
    DRIVER = "run a v0 framework"
    AGENT = "join as an agent"
    MASTER = "give orders to this agent"


class ExecutorClaims(NamedTuple):
    framework_id: str
    executor_id: str
    container_id: str


class LoginClaims(NamedTuple):
    """What a master's token says of its bearer."""

    permits: Mapping[str, Any]
    version: int
    expires_at: float
    proof: str = ""


@dataclass(slots=True, eq=False)
class Peer:
    """The other end of one connection, as the kernel describes it."""

    transport: Transport
    ip: str
    uid: int | None  # None if the peer is on another machine, or hung up before the kernel could be asked.
    account: CallerAccount = field(default_factory=CallerAccount)
    on_lost: list[Callable[["Peer"], object]] = field(default_factory=list)
    on_login: Callable[[], object] | None = None  # Set for as long as the peer is a stranger: see `ServerLimits`.
    is_writing: bool = False  # The present request may change state, so a bug in its handler stops the daemon.
    caller: "Caller | None" = None  # Who made the latest request, until the connection ends.
    audited: dict[str, object] = field(default_factory=dict)  # What the audit log is to say of the present request.

    @property
    def is_certified(self) -> bool:
        return bool(self.transport.get_extra_info("peercert"))

    @property
    def is_open(self) -> bool:
        """The kernel is asked, since it knows of a peer's close before the daemon has read that far."""
        try:
            link = None if self.transport.is_closing() else self.transport.get_extra_info("socket")
            return bool(link and link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_ESTABLISHED)
        except OSError:
            return False

    @property
    def is_local(self) -> bool:
        return self.uid is not None or not self.ip or is_own_address(self.ip)

    @property
    def has_hung_up(self) -> bool:
        """Whether the peer is on this machine, but closed its connection before the kernel could name its user."""
        return self.uid is None and self.is_local

    def log_in(self) -> None:
        """The peer has proved that it may use this daemon."""
        if on_login := self.on_login:
            self.on_login = None
            on_login()

    def as_listener_at(self, address: str) -> "Peer":
        """Identify a peer that has hung up as the owner of this port. The caller must have proof that it is."""
        return replace(self, uid=owner_of_port(address), on_lost=[], on_login=None)

    def is_like(self, other: "Peer") -> bool:
        """Whether the kernel takes both peers for the same user on the same machine."""
        return (self.ip, self.uid) == (other.ip, other.uid)

    def __str__(self) -> str:
        return f"an unidentified caller at {self.ip}" if self.uid is None else f"the user with ID {self.uid}"


class Caller(msgspec.Struct, frozen=True):
    """A peer, and what its user and its credentials allow."""

    peer: Peer
    realms: frozenset[Realm]
    is_trusted: bool = False  # Root, the daemon's user or one of --trusted_users.
    principal: str | None = None
    executor: ExecutorClaims | None = None
    login: LoginClaims | None = None
    wrong_credentials: str = ""  # What is wrong with those that the caller has sent.
    claimed: str | None = None  # The known principal whom those credentials name.
    is_proxied: bool = False
    is_page: bool = False  # The dashboard, which must never get the browser's own box for a password.
    is_foreign_page: bool = False  # A page under a host name that is not known to be the daemon's.
    session: bytes = b""  # The ID of the dashboard's session.
    permits: "Permits | None" = None  # What a master has vouched for. Otherwise the daemon's `Evaluator` decides.


def owner_of_port(address: str) -> int | None:
    """The user who listens at this `ip:port`, if it is on this machine."""
    ip, _, port = address.rpartition(":")
    try:  # A listener on every address would be taken for the one at another machine's.
        return owner_of_socket((ip, int(port)), ("0.0.0.0", 0), is_listener=True) if is_own_address(ip) else None
    except ValueError:  # The address is a host name.
        return None


def kernel_names_owners() -> bool:
    """Whether the kernel can name the user of a socket. Some sandboxed kernels have no sock_diag."""
    with socket.create_server(("127.0.0.1", 0)) as own:
        return owner_of_port(f"127.0.0.1:{own.getsockname()[1]}") is not None


def is_own_address(ip: str) -> bool:
    """The route to an address of this machine starts at that address."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:  # Connecting it sends nothing.
        return ipaddress.ip_address(ip).is_loopback or (not probe.connect_ex((ip, 1)) and probe.getsockname()[0] == ip)


def owner_of_socket(theirs: tuple[str, int], ours: tuple[str, int], is_listener: bool = False) -> int | None:
    """The user whose socket has these two ends. Ask at once, since the kernel forgets a closed socket's owner."""
    try:
        ends = _SOCKET_ID.pack(theirs[1], ours[1], socket.inet_aton(theirs[0]), socket.inet_aton(ours[0]), _NO_COOKIE)
        _kernel().send(_QUESTION + ends)
        kind, state, uid, inode = _ANSWER.unpack_from(_kernel().recv(4096))
    except (OSError, struct.error):
        return None
    # A closed socket has no inode, and says that it is root's. Where none matches, a listener on the port is given.
    return uid if kind == _SOCK_DIAG_BY_FAMILY and inode and (state == _TCP_LISTEN) == is_listener else None


@cache
def _kernel() -> socket.socket:
    link = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG)
    link.connect((0, 0))  # No process can then send to it.
    return link
