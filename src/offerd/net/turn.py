"""The end of a turn of the event loop: deferred work runs, and then each connection gets one write."""

import asyncio
from collections.abc import Callable

import structlog

MAX_BACKLOG_BYTES = 128 << 20

log = structlog.get_logger()


class Turn:
    """A write to a socket costs more than handling a call, so all that a turn sends to one peer is joined."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._deferred: list[Callable[[], object]] = []
        self._filled: list[Outbox] = []
        self._armed = False

    def defer(self, callback: Callable[[], object]) -> None:
        """What a deferred callback defers runs in the next turn, after the sockets have been read."""
        self._deferred.append(callback)
        if not self._armed:
            self._arm()

    def flush_later(self, outbox: "Outbox") -> None:
        self._filled.append(outbox)
        if not self._armed:
            self._arm()

    def _arm(self) -> None:
        self._armed = True
        self.loop.call_soon(self._end)

    def _end(self) -> None:
        deferred, self._deferred = self._deferred, []
        for callback in deferred:
            try:
                callback()
            except Exception as error:
                self.loop.call_exception_handler({"message": "deferred work failed", "exception": error})
        filled, self._filled = self._filled, []
        for outbox in filled:
            outbox.flush()
        self._armed = False
        if self._deferred:
            self._arm()


class Outbox:
    """What waits to be written to one peer. A peer that falls too far behind is cut off, and delays nobody."""

    __slots__ = ("_pending", "_transport", "_turn", "limit")

    def __init__(self, turn: Turn, transport: asyncio.Transport | None = None) -> None:
        self._turn, self._transport = turn, transport
        self._pending: list[bytes] = []
        self.limit = MAX_BACKLOG_BYTES

    def attach(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.flush()

    def write(self, data: bytes) -> None:
        if not self._pending:
            self._turn.flush_later(self)
        self._pending.append(data)

    def flush(self) -> None:
        transport, pending = self._transport, self._pending
        if transport is None or not pending:
            return
        self._pending = []
        if transport.is_closing():
            return
        if transport.get_write_buffer_size() > self.limit:
            log.warning("dropping a peer that does not read", peer=transport.get_extra_info("peername"))
            transport.abort()
        else:
            transport.write(b"".join(pending))
