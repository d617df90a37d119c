"""Event streams: RecordIO in a chunked response that stays open, with one record to a chunk."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

from offerd.net.http import Takeover, chunk
from offerd.net.server.bodies import slices
from offerd.net.turn import Outbox, Turn
from offerd.wire import recordio
from offerd.wire.cache import cached, no_size
from offerd.wire.codec import JSON, Encoding
from offerd.wire.json.rendering import ascii_only, renderer
from offerd.wire.steps import Pieces

HEARTBEAT_SECONDS = 15.0
QUIET_SECONDS = 0.02
CLOSE_SECONDS = 30  # The peer of a closed stream has this long to read what is left.
# An operator's stream opens with the whole state, and loses nothing by subscribing again. So its backlog is smaller.
SUBSCRIBER_BACKLOG_BYTES = 32 << 20
STALLED_SUBSCRIBER_BACKLOG_BYTES = 4 << 20
LARGE_EVENT_BYTES = 128 << 10  # A larger event is rendered as JSON over several turns, once for all streams.


class Rendering:
    """One large event on its way to JSON."""

    def __init__(self, kind: Any, event: bytes) -> None:
        self.event, self.record = event, b""  # The record is empty until it is whole.
        self.listeners: list[Callable[[], object]] = []
        self._slices = slices(renderer(kind.DESCRIPTOR).pieces(event))
        self._made: list[bytes] = []

    def advance(self) -> None:
        piece, is_last = next(self._slices)
        self._made.append(ascii_only(piece))
        if is_last:
            self.record = b"".join(self._made)
            self._made.clear()
            while self.listeners:
                self.listeners.pop()()


class LargeEvents:
    """Renders a daemon's large events in rotation, one slice in each turn."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._renderings: deque[Rendering] = deque()

    def render(self, kind: Any, event: bytes, on_done: Callable[[], object]) -> Rendering:
        if not self._renderings:
            self._turn.defer(self._work)
        if not (self._renderings and self._renderings[-1].event is event):
            self._renderings.append(Rendering(kind, event))
        self._renderings[-1].listeners.append(on_done)
        return self._renderings[-1]

    def _work(self) -> None:
        self._renderings[0].advance()
        if self._renderings[0].record:
            self._renderings.popleft()
        else:
            self._renderings.rotate(-1)
        if self._renderings:
            self._turn.defer(self._work)


@cache
def _framer(encoding: Encoding, event: Any) -> Callable[[bytes], bytes]:
    """An event may go to many subscribers in a row, so the last JSON rendering is cached."""
    if encoding is not JSON:
        return _frame
    encode = encoding.encoder(event)
    return lru_cache(1)(lambda data: _frame(encode(data)))


def _frame(record: bytes) -> bytes:
    return _head(len(record)) + record + b"\r\n"


def _encode_head(size: int) -> bytes:
    """Return the head of the chunk, and of the record in it."""
    length = recordio.head(size)
    return b"%x\r\n%b" % (len(length) + size, length)


_head = cached(_encode_head, size=no_size)
_large_events = lru_cache(1)(LargeEvents)  # A daemon has one `Turn`.


class RecordStream:
    """The `EventStream` of a real connection. Return `response(...)` from a handler to open it.

    Some JSON clients split the stream at newlines, and so see an event only when the next one begins. For them, a
    heartbeat follows each burst of events.
    """

    def __init__(self, turn: Turn, encoding: Encoding, event: Any, heartbeat_seconds: float = HEARTBEAT_SECONDS):
        """`event` is the API's `Event` class."""
        self._turn, self._encoding, self._heartbeat_seconds = turn, encoding, heartbeat_seconds
        self._kind, self._frame = event, _framer(encoding, event)
        self._held: deque[tuple[Rendering | bytes, int]] = deque()  # A large event, and all that wait behind it.
        self._held_bytes = 0
        self._heartbeat = self._frame(event(type=event.HEARTBEAT).SerializeToString())
        self._outbox = Outbox(turn)
        self._transport: asyncio.Transport | None = None
        self._beat_timer: asyncio.TimerHandle | None = None
        self._quiet_timer: asyncio.TimerHandle | None = None
        self._last_event = 0.0
        self.closed = False

    def response(self, on_lost: Callable[[], object], first: Pieces | None = None, **headers: str) -> Takeover:
        """Events sent so far go first, then a heartbeat. `on_lost` is not called if `close` was.

        `first` is a large event, already in the stream's encoding, that goes before all others.
        """
        lines = [
            "HTTP/1.1 200 OK",
            f"Content-Type: {self._encoding.value}",
            "Transfer-Encoding: chunked",
            *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items()),
        ]

        def lost() -> None:
            self._held.clear()
            if not self.closed:
                self._stop()
                on_lost()

        def begin(transport: asyncio.Transport) -> Callable[[], None]:
            transport.write(("\r\n".join(lines) + "\r\n\r\n").encode())
            if first is None:
                self._attach(transport)
            return lost

        return Takeover(begin, None if first is None else partial(self._open_with, first))

    @property
    def backlog(self) -> int:
        return self._outbox.backlog + self._held_bytes

    def send(self, event: bytes) -> None:
        if self.closed:
            return
        if self._encoding is not JSON:
            self._outbox.write(_frame(event))
        elif len(event) > LARGE_EVENT_BYTES:
            self._hold(_large_events(self._turn).render(self._kind, event, self._release), len(event))
        elif self._held:
            self._hold(framed := self._frame(event), len(framed))
        else:
            self._write_json(self._frame(event))

    def close(self) -> None:
        if not self.closed:
            self._stop()
            self._end_if_closed()

    def _write_json(self, framed: bytes) -> None:
        self._outbox.write(framed)
        if self._transport and not self.closed:
            self._last_event = self._turn.loop.time()
            if not self._quiet_timer:
                self._quiet_timer = self._turn.loop.call_later(QUIET_SECONDS, self._beat_if_quiet, self._last_event)

    def _hold(self, event: Rendering | bytes, size: int) -> None:
        self._held.append((event, size))
        self._held_bytes += size
        if self._held_bytes > self._outbox.limit:
            self._outbox.abort()

    def _release(self) -> None:
        """Write the events at the head of the queue that are ready, since a large one has been rendered."""
        if not self._held:
            return
        while self._held and (isinstance(event := self._held[0][0], bytes) or event.record):
            self._write_json(event if isinstance(event, bytes) else _frame(event.record))
            self._held_bytes -= self._held.popleft()[1]
        self._end_if_closed()

    def _end_if_closed(self) -> None:
        if self.closed and not self._held:
            self._outbox.write(chunk(b""))
            if self._transport:
                self._hang_up(self._transport)

    async def _open_with(self, first: Pieces, transport: asyncio.Transport) -> None:
        record = []  # The record's length comes first, so all of it is made before any is sent.
        for piece, _ in slices(first):
            record.append(ascii_only(piece) if self._encoding is JSON else piece)
            await asyncio.sleep(0)
        size = sum(map(len, record))
        if not self._turn.may_act():
            return
        transport.writelines([_head(size), *record, b"\r\n"])
        self._outbox.limit = size + SUBSCRIBER_BACKLOG_BYTES
        self._outbox.stall_limit = size + STALLED_SUBSCRIBER_BACKLOG_BYTES
        self._attach(transport)

    def _attach(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._outbox.attach(transport)
        if not self.closed:
            self._beat()
        elif not self._held:
            self._hang_up(transport)

    def _hang_up(self, transport: asyncio.Transport) -> None:
        self._outbox.flush()
        transport.close()
        if transport.get_write_buffer_size():
            self._turn.loop.call_later(CLOSE_SECONDS, transport.abort)

    def _stop(self) -> None:
        self.closed = True
        for timer in (self._beat_timer, self._quiet_timer):
            if timer:
                timer.cancel()
        self._beat_timer = self._quiet_timer = None

    def _beat(self) -> None:
        self._outbox.write(self._heartbeat)
        self._beat_timer = self._turn.loop.call_later(self._heartbeat_seconds, self._beat)

    def _beat_if_quiet(self, since: float) -> None:
        if self._last_event == since:
            self._quiet_timer = None
            self._outbox.write(self._heartbeat)
        else:
            self._quiet_timer = self._turn.loop.call_later(QUIET_SECONDS, self._beat_if_quiet, self._last_event)
