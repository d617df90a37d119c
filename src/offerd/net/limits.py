"""The limits of a daemon's port, on one request and on all callers together."""

import math
import socket
import weakref
from collections.abc import Collection, Hashable, Mapping
from typing import Protocol

from offerd.net.accounts import CallerAccount, SharedPool
from offerd.net.http import HttpError, Request, is_message
from offerd.net.turn import DeferredFlush, WorkQueue
from offerd.wire.sizes import MAX_BODY_BYTES, MAX_TASK_CALL_BYTES

MAX_HEAD_BYTES = 64 << 10
MAX_MESSAGE_BYTES = 64 << 20
MAX_REPORT_BYTES = (2 << 30) - 1  # Protobuf's own limit. An agent reports all that it runs in one message.
UNREAD_ANSWER_SECONDS = 5.0  # Answers that nobody waits for are saved up for this long, since a write is costly.
SMALL_BYTES = 4 << 10  # A connection may buffer this much without being charged for it.
MAX_ARRIVING_BYTES = 256 << 20
ASSURED_ARRIVING_BYTES = 256 << 10  # After a failover every agent sends at once, each from its own address.
MAX_STRANGERS_BYTES = 96 << 20
STRANGERS_SHARE = 0.125  # Every caller begins as a stranger, so strangers are assured of this share of connections.
MAX_UNSENT_BYTES = 512 << 20
KEEPALIVE_PROBES = 6
# How an agent's registration begins.
REGISTRATIONS = (b"POST /master/mesos.internal.RegisterSlave", b"POST /master/mesos.internal.ReregisterSlave")

_TASK_APIS = (b"/api/v1/scheduler", b"/api/v1/executor")
_REPORTS = (b".RegisterSlaveMessage", b".ReregisterSlaveMessage", b".UpdateSlaveMessage")
_LONGEST_KEEPALIVE_SECONDS = 32767  # Linux takes no more.


def body_limit(target: bytes, headers: Mapping[bytes, bytes]) -> int:
    if is_message(headers):
        return MAX_REPORT_BYTES if is_report(target, headers) else MAX_MESSAGE_BYTES
    return MAX_TASK_CALL_BYTES if _path(target) in _TASK_APIS else MAX_BODY_BYTES


def is_report(target: bytes, headers: Mapping[bytes, bytes]) -> bool:
    """Whether this is a message in which an agent reports all that it runs, and which may so be very large."""
    return target.endswith(_REPORTS) and target.startswith(b"/master/") and is_message(headers)


def _path(target: bytes) -> bytes:
    return target.partition(b"?")[0].removeprefix(b"/master").removeprefix(b"/slave(1)").rstrip(b"/")


class Holder(Protocol):
    """A connection or a link."""

    def evict(self) -> None:
        """Close, to make room for another caller. A connection calls `ServerLimits.forget` at once."""


class Receiver(Protocol):
    """A connection that buffers requests."""

    def refuse_for_memory(self) -> None: ...


def _evict(holder: Holder) -> None:
    holder.evict()


def _refuse(receiver: Receiver) -> None:
    receiver.refuse_for_memory()


class ServerLimits:
    """The pools that all connections and links of one daemon draw on.

    A *stranger* is a connection on which nobody has logged in. Anyone can open those from any number of addresses, so
    they give way first, and have a room of their own for their requests.
    """

    def __init__(
        self,
        max_connections: int = 100_000,
        max_open_requests: int = 20_000,
        request_seconds: float = 60.0,
        max_sockets: int = 1 << 20,
        trusted_users: Collection[int] = (),
    ) -> None:
        """`max_sockets` is for connections and links together."""
        self.request_seconds, self._trusted_users = request_seconds, trusted_users
        self._max_connections, self._max_sockets = max_connections, max_sockets
        self.connections = SharedPool(min(max_connections, max_sockets), _evict)
        self.strangers = SharedPool(self.connections.capacity, _evict)  # These are among `connections` too.
        self.links = SharedPool(max_sockets // 2, _evict)  # Links that a caller's message made the daemon dial.
        self.open_requests = SharedPool(max_open_requests, _evict)
        self.arriving = SharedPool(MAX_ARRIVING_BYTES, _refuse, ASSURED_ARRIVING_BYTES)  # Bytes of unserved requests.
        self.arriving_from_strangers = SharedPool(MAX_STRANGERS_BYTES, _refuse)
        self.reports = SharedPool(2 * MAX_REPORT_BYTES, _refuse)  # For the large reports of admitted agents.
        self.unsent = SharedPool(MAX_UNSENT_BYTES, _evict)  # Bytes of answers and events whose readers are behind.
        self.flush_when_idle, self.flush_after_pause = DeferredFlush(), DeferredFlush(UNREAD_ANSWER_SECONDS)
        # After a failover all agents register at once, and each is a caller with a slice of its own.
        self.registrations = WorkQueue()
        # For each libprocess sender, the numbers of its connections whose messages wait for a later turn, in order.
        self.deferred_senders: dict[bytes, list[int]] = {}
        self._accounts: weakref.WeakValueDictionary[Hashable, CallerAccount] = weakref.WeakValueDictionary()
        idle_seconds = min(math.ceil(request_seconds), _LONGEST_KEEPALIVE_SECONDS)
        self._keep_alive_options = (
            (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle_seconds),
            (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, math.ceil(idle_seconds / KEEPALIVE_PROBES)),
            (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_PROBES),
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        )

    def account_of(self, ip: str, uid: int | None) -> CallerAccount:
        """A user of this machine can call from any loopback address, so only a trusted user has an account for each."""
        is_trusted = uid in self._trusted_users
        key = (ip if is_trusted or (uid is None and not ip.startswith("127.")) else "", uid)
        if (account := self._accounts.get(key)) is None:
            account = self._accounts[key] = CallerAccount(is_trusted)
        return account

    def admit(self, account: CallerAccount, connection: Holder) -> bool:
        """Count a new connection as a stranger, if there is room or room can be made."""
        pool, strangers = self.connections, self.strangers
        pool.capacity = min(self._max_connections, self._max_sockets - self.links.used)
        if pool.used >= pool.capacity:
            if strangers.used > pool.capacity * STRANGERS_SHARE:
                strangers.drop_oldest(strangers.largest_holder())
            elif not pool.make_room(account):
                strangers.drop_oldest(account)
            if not pool.make_room(account):
                return False
        pool.hold(account, connection)
        strangers.hold(account, connection)
        return True

    def forget(self, account: CallerAccount, connection: Holder) -> None:
        self.strangers.release(account, connection)
        self.connections.release(account, connection)

    def shed(self, request: Request) -> None:
        """Refuse a request because too many are open, unless it keeps tasks running: those are answered at once."""
        is_vital = request.is_message or _path(request.target) in (*_TASK_APIS, b"/health")
        if not is_vital and not self.open_requests.make_room(request.peer.account):
            most = self.open_requests.capacity
            raise HttpError(503, f"{most} requests are open already (--max_open_requests); try again")

    def keep_alive(self, link: socket.socket) -> None:
        """Have the kernel end a connection whose peer has vanished. What a listener accepts inherits this."""
        for level, option, value in self._keep_alive_options:
            link.setsockopt(level, option, value)
