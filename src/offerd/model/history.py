"""A bounded list of things that have ended, which keeps failures before successes."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class History(Generic[T]):
    """Oldest first. When it is full, its oldest success is dropped, or else its oldest failure.

    The newest tenth stays whatever it is, or old failures would hide each success from the moment that it ends.
    """

    __slots__ = ("_added", "_failures", "_items", "_limit", "_successes", "dropped", "dropped_failures")

    def __init__(self, limit: int) -> None:
        self._limit, self._added = limit, 0
        self._items: dict[int, T] = {}  # By serial number, as in the two queues.
        self._successes: deque[int] = deque()
        self._failures: deque[int] = deque()
        self.dropped = self.dropped_failures = 0  # The first includes the second.

    def __iter__(self) -> Iterator[T]:
        return iter(self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    @property
    def failures(self) -> int:
        """How many of those that it holds."""
        return len(self._failures)

    def add(self, item: T, failed: bool) -> T | None:
        """Returns the item that was dropped to make room, which may be this one."""
        self._added = serial = self._added + 1
        self._items[serial] = item
        (self._failures if failed else self._successes).append(serial)
        if len(self._items) <= self._limit:
            return None
        self.dropped += 1
        if self._successes and self._successes[0] <= serial - self._limit // 10:
            return self._items.pop(self._successes.popleft())
        self.dropped_failures += 1
        return self._items.pop(self._failures.popleft())
