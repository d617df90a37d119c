"""What a core may ask of the world. A daemon gives it the real things, and a test or the simulator virtual ones."""

from collections.abc import Callable
from typing import Any, Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def time(self) -> float:
        """Seconds since the epoch, for timestamps."""

    def monotonic(self) -> float:
        """Seconds that never run backwards, for deadlines."""

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> Timer:
        """The timer may fire a few milliseconds early, and does not follow a step of the time of day."""

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run once the input at hand has been handled, and before the output that it caused leaves."""


class Store(Protocol):
    """Tables of bytes by key. Writes become durable in order, and those of one handler all together or not at all."""

    def load(self, table: str) -> dict[bytes, bytes]:
        """Return what the table held at the start, in order of key."""

    def put(self, table: str, key: bytes, value: bytes) -> None: ...

    def put_lazily(self, table: str, key: bytes, make: Callable[[], bytes]) -> None:
        """Put a large value that changes often. `make` runs once for each commit. Write the key in no other way."""

    def delete(self, table: str, key: bytes) -> None: ...

    def when_durable(self, callback: Callable[[], object]) -> None:
        """Call back, in order of asking, once every write so far is durable: at once, if that is so already.

        A failed write stops the daemon, and nothing is called back.
        """


class Mailer(Protocol):
    """One-way libprocess messages, in order on each link. A pid is `name@ip:port`."""

    def send(self, pid: str, name: str, body: bytes, may_wait: bool = False) -> None:
        """`name` is the full name of the message's type. Nothing says whether it arrived.

        A busy daemon holds a message that `may_wait` for up to two seconds, so that it can share a write with the next.
        """

    def link(self, pid: str) -> None:
        """Connect now, so that the peer's exit is noticed before anything is sent."""

    def unlink(self, pid: str) -> None:
        """Close the connection to the peer's address, after what was sent. That does not count as an exit."""

    def backlog(self, pid: str) -> int:
        """The bytes that wait to be written to the peer's address."""


class EventStream(Protocol):
    """The open response to a subscription, which sends its own heartbeats."""

    def send(self, event: bytes) -> None:
        """Send the protobuf bytes of an event, in the encoding that the subscriber asked for."""

    def close(self) -> None: ...


def address_of(pid: str) -> str:
    """The `ip:port` of a pid. Processes at one address share a link, and exit together."""
    return pid.rpartition("@")[2]


def host_of(pid: str) -> str:
    return address_of(pid).rpartition(":")[0]
