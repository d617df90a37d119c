"""Virtual time, and the processes that live in it."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any

EPOCH = 1_800_000_000.0  # The timestamp at which every run begins.


class VirtualTimer:
    __slots__ = ("arguments", "callback", "owner")

    def __init__(self, owner: "Process | None", callback: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.owner, self.arguments = owner, arguments
        self.callback: Callable[..., object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Timeline:
    """Everything that is due, in order of time and then of asking. One callback is one step."""

    def __init__(self) -> None:
        self.now = 0.0
        self.steps = 0
        self._due: list[tuple[float, int, VirtualTimer]] = []
        self._serials = count()

    def after(self, delay: float, callback: Callable[..., object], *arguments: Any) -> VirtualTimer:
        return self.add(delay, VirtualTimer(None, callback, arguments))

    def add(self, delay: float, timer: VirtualTimer) -> VirtualTimer:
        heappush(self._due, (self.now + max(delay, 0.0), next(self._serials), timer))
        return timer

    def step(self, until: float) -> bool:
        """Run the next callback. If none is due by that time, go there and return False."""
        due = self._due
        while due and due[0][0] <= until:
            when, _, timer = heappop(due)
            if timer.callback and (timer.owner is None or timer.owner.wake()):
                self.now = when
                self.steps += 1
                timer.callback(*timer.arguments)
                return True
        self.now = until
        return False

    def advance(self, seconds: float) -> None:
        until = self.now + seconds
        while self.step(until):
            pass


class Process:
    """One life of a program, and the `Clock` of the core that it runs.

    It may die in the middle of a handler. The handler then runs on, but nothing that it does has any effect.
    """

    def __init__(self, timeline: Timeline, host: str = "") -> None:
        self.timeline, self.host = timeline, host
        self.alive = True
        self.has_run = False  # Since whoever watches it last cleared this.
        self.effects_left = inf
        self.on_death: list[Callable[[], object]] = []

    def time(self) -> float:
        return EPOCH + self.timeline.now

    def monotonic(self) -> float:
        return self.timeline.now

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> VirtualTimer:
        return self.timeline.add(delay, VirtualTimer(self, callback, args))

    def call_soon(self, callback: Callable[[], object]) -> None:
        self.call_later(0, callback)

    def wake(self) -> bool:
        """Ask before giving it input."""
        self.has_run = True
        return self.alive

    def acts(self) -> bool:
        """Ask before each effect on the world. It dies here if it has none left."""
        self.effects_left -= 1
        if self.effects_left < 0:
            self.die()
        return self.alive

    def die(self) -> None:
        if self.alive:
            self.alive = False
            for callback in self.on_death:
                callback()
