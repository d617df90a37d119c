"""Virtual time, and simulated processes whose timers run on it. The simulators and the tests of the cores share it."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any

import msgspec

from offerd.model.errors import InvariantError

EPOCH = 1_800_000_000.0  # The timestamp at which every run begins.
MAX_SETTLING_STEPS = 5000


class VirtualTimer(msgspec.Struct, eq=False):
    owner: "Process | None"
    callback: Callable[..., object] | None
    arguments: tuple[Any, ...]

    def cancel(self) -> None:
        self.callback = None


class Timeline:
    """All pending timers, which fire in order of time and then of creation. One callback is one step.

    Adding to `now` imitates a stall: the timers that it passes fire late.
    """

    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self.steps = 0
        self._due: list[tuple[float, int, VirtualTimer]] = []
        self._serials = count()

    def after(self, delay: float, callback: Callable[..., object], *arguments: Any) -> VirtualTimer:
        return self.add(delay, VirtualTimer(None, callback, arguments))

    def add(self, delay: float, timer: VirtualTimer) -> VirtualTimer:
        heappush(self._due, (self.now + delay if delay > 0 else self.now, next(self._serials), timer))
        return timer

    def step(self, until: float) -> bool:
        """Run the next callback. If none is due by `until`, move the time there and return False."""
        due = self._due
        while due and due[0][0] <= until:
            when, _, timer = heappop(due)
            if timer.callback and (timer.owner is None or timer.owner.wake()):
                if when > self.now:
                    self.now = when
                self.steps += 1
                timer.callback(*timer.arguments)
                return True
        self.now = max(self.now, until)
        return False

    def advance(self, seconds: float) -> None:
        until = self.now + seconds
        while self.step(until):
            pass

    def settle(self) -> None:
        """Run all that is due without letting time pass. Raises if callbacks keep scheduling each other."""
        for _ in range(MAX_SETTLING_STEPS):
            if not self.step(self.now):
                return
        raise InvariantError(f"callbacks are still due after {MAX_SETTLING_STEPS} steps at one time")


class Process:
    """One life of a program, and the `Clock` of the core that it runs.

    A process may die in the middle of a handler. The handler then runs on, but nothing that it does has any effect.
    """

    def __init__(self, timeline: Timeline, host: str = "") -> None:
        self.timeline, self.host = timeline, host
        self.alive = True
        self.has_run = False  # Set by each input. The checks clear it when they have looked at the core.
        self.effects_left = inf  # Messages, writes, launches and signals, before an injected crash.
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
        """Call this before giving the process an input. Returns whether it is alive to take one."""
        self.has_run = True
        return self.alive

    def acts(self) -> bool:
        """Call this before each effect of the process. Returns False if it has died, which it may do right here."""
        self.effects_left -= 1
        if self.effects_left < 0:
            self.die()
        return self.alive

    def die(self) -> None:
        if self.alive:
            self.alive = False
            for callback in self.on_death:
                callback()
