"""What a daemon's port takes: of one request, and of all connections together."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from offerd.net.http import HttpError, Request, is_message
from offerd.net.lull import Lull

MAX_HEAD_BYTES = 64 << 10
MAX_BODY_BYTES = 2 << 20
MAX_TASK_CALL_BYTES = 16 << 20  # Schedulers and executors pass data to each other.
MAX_MESSAGE_BYTES = 64 << 20  # An agent that comes back reports all that it runs in one message.
SMALL_BODY_BYTES = 64 << 10
MAX_ARRIVING_BYTES = 256 << 20  # Of all bodies that are not small, and have yet to arrive in full.

_TASK_APIS = (b"/api/v1/scheduler", b"/api/v1/executor")


def body_limit(target: bytes, headers: Mapping[bytes, bytes]) -> int:
    if is_message(headers):
        return MAX_MESSAGE_BYTES
    return MAX_TASK_CALL_BYTES if _path(target) in _TASK_APIS else MAX_BODY_BYTES


def _path(target: bytes) -> bytes:
    return target.partition(b"?")[0].removeprefix(b"/master").removeprefix(b"/slave(1)").rstrip(b"/")


@dataclass(eq=False)
class Limits:
    max_connections: int = 100_000
    max_open_requests: int = 20_000
    request_seconds: float = 60.0
    open_requests: int = 0
    arriving_bytes: int = 0
    lull: Lull = field(default_factory=Lull)
    _connections: set[Hashable] = field(default_factory=set)
    _silent: dict[Hashable, Callable[[], object]] = field(default_factory=dict)  # Oldest first, with what drops each.

    def make_room(self) -> bool:
        """For one more connection. Only one that has never made a request is dropped for it."""
        if len(self._connections) < self.max_connections:
            return True
        if not self._silent:
            return False
        oldest, drop = next(iter(self._silent.items()))
        self.remove(oldest)
        drop()
        return True

    def add(self, connection: Hashable, drop: Callable[[], object]) -> None:
        self._connections.add(connection)
        self._silent[connection] = drop

    def keep(self, connection: Hashable) -> None:
        self._silent.pop(connection, None)

    def remove(self, connection: Hashable) -> None:
        self._connections.discard(connection)
        self.keep(connection)

    def hold(self, size: int) -> None:
        if self.arriving_bytes + size > MAX_ARRIVING_BYTES:
            raise HttpError(503, f"{MAX_ARRIVING_BYTES} bytes of large requests are arriving already; try again")
        self.arriving_bytes += size

    def on_answered(self, _: object) -> None:
        self.open_requests -= 1

    def shed(self, request: Request) -> None:
        """For when too many requests are open. What keeps tasks running is answered at once, and so goes on."""
        if not request.is_message and _path(request.target) not in (*_TASK_APIS, b"/health"):
            raise HttpError(503, f"{self.max_open_requests} requests are open already (--max_open_requests); try again")
