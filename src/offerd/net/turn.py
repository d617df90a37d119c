"""The end of a turn of the event loop: deferred work runs, and then each connection gets one write."""

import asyncio
import contextlib
import socket
import struct
import time
from collections import OrderedDict, deque
from collections.abc import Callable

import structlog

from offerd.wire.steps import Job, Slice

MAX_BACKLOG_BYTES = 128 << 20
STALL_SECONDS = 2.0
BUSY_TURN_SECONDS = 0.001
MAX_WAIT_SECONDS = 2.0
FLUSHES_PER_TURN = 32
QUEUE_SECONDS_PER_TURN = 0.01

log = structlog.get_logger()


class Turn:
    """Gathers a turn's output. A write to a socket costs more than handling a call, so each peer gets only one."""

    def __init__(self, loop: asyncio.AbstractEventLoop, may_act: Callable[[], bool] = lambda: True) -> None:
        """`may_act` is asked just before anything is sent. Once it has returned False, it must always do so."""
        self.loop, self.may_act = loop, may_act
        self._deferred: list[Callable[[], object]] = []
        self._filled: list[Outbox] = []
        self.when_idle = DeferredFlush()
        self._armed = False

    def defer(self, callback: Callable[[], object]) -> None:
        """Run the callback at the end of this turn. What it defers runs in the next, after the sockets are read."""
        self._deferred.append(callback)
        if not self._armed:
            self._arm()

    def silence(self) -> None:
        """Send nothing more, and run no more deferred work."""
        self.may_act = lambda: False

    def flush_later(self, outbox: "Outbox") -> None:
        self._filled.append(outbox)
        if not self._armed:
            self._arm()

    def _arm(self) -> None:
        self._armed = True
        self.loop.call_soon(self._end)

    def _end(self) -> None:
        deferred, self._deferred = self._deferred, []
        for callback in deferred if self.may_act() else ():
            try:
                callback()
            except Exception as error:
                self.loop.call_exception_handler({"message": "deferred work failed", "exception": error})
        filled, self._filled = self._filled, []
        for outbox in filled:
            try:
                outbox.flush()
            except Exception as error:  # An escape would leave the turn armed, and stop all later writes.
                self.loop.call_exception_handler({"message": "a write failed", "exception": error})
        self._armed = False
        if self._deferred:
            self._arm()


class Outbox:
    """What waits to be written to one peer. A peer that falls too far behind is cut off, and delays nobody."""

    __slots__ = (
        "_excess", "_is_due", "_pending", "_read", "_read_at", "_size", "_transport", "_turn", "_written", "limit",
        "stall_limit",
    )  # fmt: skip

    def __init__(self, turn: Turn, transport: asyncio.Transport | None = None) -> None:
        self._turn, self._transport = turn, transport
        self._pending: list[bytes] = []
        self._is_due = False  # Whether it is flushed at the end of this turn.
        self.limit = self.stall_limit = MAX_BACKLOG_BYTES  # `stall_limit` is for a peer that reads nothing.
        self._size = self._written = self._read = 0
        self._excess = 0  # An agent's report may be larger than the limit, which then grows by as much.
        self._read_at = 0.0  # When the peer was first seen to have read `_read` bytes.

    @property
    def backlog(self) -> int:
        return self._size + (self._transport.get_write_buffer_size() if self._transport else 0)

    def attach(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        if self._turn.may_act():
            self.flush()
        else:
            self.abort()

    def abort(self) -> None:
        if self._transport:
            reset(self._transport)

    def write(self, data: bytes, may_wait: bool = False) -> None:
        """Data that `may_wait` is sent with this peer's next write, or else once the event loop is idle."""
        if not self._is_due:
            if may_wait:
                self._turn.when_idle.add(self.flush)
            else:
                self._is_due = True
                self._turn.flush_later(self)
        self._pending.append(data)
        self._size += len(data)

    def flush(self) -> None:
        transport, pending, self._is_due = self._transport, self._pending, False
        if transport is None or not pending:
            return
        self._pending, self._size = [], 0
        if transport.is_closing() or not self._turn.may_act():
            return
        backlog = transport.get_write_buffer_size()
        counted = backlog - self._excess
        if counted > self.stall_limit and (counted > self.limit or self._has_stalled(backlog)):
            log.warning("dropping a peer that does not read", peer=transport.get_extra_info("peername"))
            reset(transport)
        else:
            data = b"".join(pending)
            self._written += len(data)
            if len(data) > MAX_BACKLOG_BYTES // 2 and (largest := max(map(len, pending))) > MAX_BACKLOG_BYTES // 2:
                self._excess = max(self._excess, largest)
            # uvloop does not call a transport closing if its dial timed out just as it opened, but refuses to write.
            try:  # noqa: SIM105
                transport.write(data)
            except RuntimeError:
                pass

    def _has_stalled(self, backlog: int) -> bool:
        read, now = self._written - backlog, self._turn.loop.time()
        if read != self._read or not self._read_at:
            self._read, self._read_at = read, now
        return now - self._read_at > STALL_SECONDS


def reset(transport: asyncio.Transport) -> None:
    """Close, and drop even what the kernel holds, which it would otherwise deliver whenever the peer is back."""
    if not transport.is_closing():
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


class WorkQueue:
    """Runs callbacks in order, for `QUEUE_SECONDS_PER_TURN` in each turn of the loop, however many come at once."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._is_due = False

    def add(self, callback: Callable[[], object]) -> None:
        self._waiting.append(callback)
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._work)

    def _work(self) -> None:
        try:
            Slice(time.monotonic, QUEUE_SECONDS_PER_TURN).run(self._callbacks())
        finally:
            self._is_due = bool(self._waiting)
            if self._waiting:
                asyncio.get_running_loop().call_soon(self._work)

    def _callbacks(self) -> Job:
        while self._waiting:
            self._waiting.popleft()()
            yield None


class DeferredFlush:
    """Puts off writes that nobody waits for, while the event loop is busy, and for `MAX_WAIT_SECONDS` at most."""

    def __init__(self, pause: float = 0) -> None:
        """With a `pause`, writes are gathered for so many seconds even while the loop is idle."""
        self._pause = pause
        self._waiting: OrderedDict[Callable[[], object], float] = OrderedDict()  # When each was added.

    def add(self, flush: Callable[[], object]) -> None:
        """Queue a flush, which runs once however often it is added meanwhile."""
        if flush not in self._waiting:
            if not self._waiting and self._pause:
                asyncio.get_running_loop().call_later(self._pause, self._look_next_turn)
            elif not self._waiting:
                self._look_next_turn()
            self._waiting[flush] = time.monotonic()

    def discard(self, flush: Callable[[], object]) -> None:
        self._waiting.pop(flush, None)

    def _look_next_turn(self) -> None:
        asyncio.get_running_loop().call_soon(self._look, time.monotonic())

    def _look(self, asked_at: float) -> None:
        now, waiting = time.monotonic(), self._waiting
        due = now - MAX_WAIT_SECONDS if now - asked_at > BUSY_TURN_SECONDS else now
        try:
            for _ in range(min(FLUSHES_PER_TURN, len(waiting))):
                if next(iter(waiting.values())) > due:
                    break
                waiting.popitem(last=False)[0]()
        finally:
            if waiting:
                self._look_next_turn()
