"""Clocks as imprecise as a real daemon's. On exact ones, code that reads the time twice always gets one answer."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from offerd.simulator.clock import Process, Timeline, VirtualTimer


@dataclass
class Imprecision:
    """In seconds, the most that each may be. With zeros, clocks are exact and nothing is drawn from `random`."""

    random: Random
    per_reading: float = 0.0  # How much time passes with each reading of a clock.
    earliness: float = 0.0  # How much too soon a timer fires.

    def draw(self, most: float) -> float:
        return most and self.random.uniform(0, most)


class ImpreciseProcess(Process):
    def __init__(self, timeline: Timeline, host: str, imprecision: Imprecision, errors: dict[str, float]) -> None:
        """`errors` has, by host, what is added to the time of day."""
        super().__init__(timeline, host)
        self._imprecision, self._errors = imprecision, errors

    def time(self) -> float:
        self._take_time()
        return super().time() + self._errors.get(self.host, 0)

    def monotonic(self) -> float:
        self._take_time()
        return super().monotonic()

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> VirtualTimer:
        return super().call_later(delay - self._imprecision.draw(self._imprecision.earliness), callback, *args)

    def _take_time(self) -> None:
        self.timeline.now += self._imprecision.draw(self._imprecision.per_reading)
