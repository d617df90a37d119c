"""The ended tasks or executors of one framework, for listings."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

MAX_BYTES = 4 << 20

T = TypeVar("T")


class History(Generic[T]):
    """The latest entries, up to a count and a size. One that is too large by itself is not kept."""

    def __init__(self, max_count: int) -> None:
        self._max_count, self._bytes = max_count, 0
        self._entries: deque[tuple[T, int]] = deque()

    def add(self, entry: T, size: int) -> None:
        if size > MAX_BYTES:
            return
        self._entries.append((entry, size))
        self._bytes += size
        while self._bytes > MAX_BYTES or len(self._entries) > self._max_count:
            self._bytes -= self._entries.popleft()[1]

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        return (entry for entry, _ in self._entries)
