"""Events that take too long to render as JSON at once. They are rendered in turns, once for all their streams."""

from collections import deque
from collections.abc import Callable
from typing import Any

from offerd.net.bodies import slices
from offerd.net.turn import Turn
from offerd.wire.json_out import ascii_only, renderer

LARGE_EVENT_BYTES = 128 << 10


class Rendering:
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
    """All of a daemon's renderings share one slice in each turn."""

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
