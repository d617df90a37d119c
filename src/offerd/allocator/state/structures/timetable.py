"""Time in the allocator: a cached reading of the clock, and things that fall due."""

from collections.abc import Iterator
from heapq import heappop, heappush
from math import ceil, inf
from typing import Generic, TypeVar

from offerd.model.services import Clock

T = TypeVar("T")

LONGEST_TICK = 0.02
TICKS_PER_INTERVAL = 50


class CachedClock:
    """The monotonic time as of the start of the call or slice at hand, so that all of it sees one time."""

    __slots__ = ("clock", "due_at", "now")

    def __init__(self, clock: Clock) -> None:
        self.clock, self.now = clock, 0.0
        self.due_at = inf  # No timetable has an item before then. They lower it, and the loop raises it.

    def read(self) -> float:
        self.now = self.clock.monotonic()
        return self.now


class Timetable(Generic[T]):
    """Items by the time at which they fall due. Times are rounded up to ticks, so that many share one wake-up."""

    def __init__(self, time: CachedClock, interval: float) -> None:
        self._time = time
        self._tick = min(interval / TICKS_PER_INTERVAL, LONGEST_TICK)
        self._items: dict[float, dict[T, None]] = {}
        self._times: list[float] = []  # A heap. It may hold times whose items were all discarded.

    def add(self, item: T, when: float) -> float:
        """Return the rounded time, which `discard` needs."""
        when = max(when, ceil(when / self._tick) * self._tick)  # The product may come out a hair early.
        if (items := self._items.get(when)) is None:
            items = self._items[when] = {}
            heappush(self._times, when)
            if when < self._time.due_at:
                self._time.due_at = when
        items[item] = None
        return when

    def discard(self, item: T, when: float) -> None:
        items = self._items[when]
        del items[item]
        if not items:
            del self._items[when]
            if len(self._times) > 2 * len(self._items) + 64:
                self._times = sorted(self._items)

    def next_time(self) -> float:
        times = self._times
        while times and times[0] not in self._items:
            heappop(times)
        return times[0] if times else inf

    def take_due(self, now: float, most: int) -> Iterator[T]:
        while most > 0 and (when := self.next_time()) <= now:
            items = self._items[when]
            count = min(most, len(items))
            most -= count
            taken = [items.popitem()[0] for _ in range(count)]
            if not items:
                del self._items[when]
            yield from taken
