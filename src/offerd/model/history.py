"""A bounded list of things that have ended, which keeps failures before successes."""

from collections import deque
from collections.abc import Iterator
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")


class History(Generic[T]):
    """Items, oldest first. A full history drops its oldest success, or else its oldest failure.

    The newest tenth is never dropped, or old failures would push out each success as soon as it is added.
    """

    def __init__(self, limit: int, max_bytes: float = inf) -> None:
        self._limit, self._max_bytes, self._added = limit, max_bytes, 0
        self.size = 0  # In bytes.
        self._items: dict[int, T] = {}  # By serial number.
        self._successes: deque[tuple[int, int]] = deque()  # The serial number and the size of each.
        self._failures: deque[tuple[int, int]] = deque()
        self.dropped = self.dropped_failures = 0  # `dropped` includes `dropped_failures`.

    def __iter__(self) -> Iterator[T]:
        return iter(self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    @property
    def failures(self) -> int:
        """The number of failures that are held."""
        return len(self._failures)

    def add(self, item: T, failed: bool, size: int = 0) -> list[T]:
        """Return the items that were dropped to make room, which may include this one."""
        if size > self._max_bytes:
            self.dropped, self.dropped_failures = self.dropped + 1, self.dropped_failures + failed
            return [item]
        self._added, self.size = self._added + 1, self.size + size
        self._items[self._added] = item
        (self._failures if failed else self._successes).append((self._added, size))
        dropped = []
        while len(self._items) > self._limit or self.size > self._max_bytes:
            dropped.append(self._drop_one())
        return dropped

    def clear(self) -> None:
        self.size = 0
        for part in (self._items, self._successes, self._failures):
            part.clear()

    def _drop_one(self) -> T:
        is_success = bool(self._successes) and self._successes[0][0] <= self._added - len(self._items) // 10
        serial, size = (self._successes if is_success else self._failures).popleft()
        self.size -= size
        self.dropped, self.dropped_failures = self.dropped + 1, self.dropped_failures + (not is_success)
        return self._items.pop(serial)
