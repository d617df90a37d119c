"""A bounded cache, for work that is keyed by bytes from the network."""

from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

DEFAULT_BUDGET = 1 << 20
ENTRY_OVERHEAD = 128

generation = 0  # A cache that was filled in an earlier one is out of date.


def expire_caches() -> None:
    """Have every cache start afresh at its next miss, so that keys which never recur do not pile up for hours."""
    global generation
    generation += 1


class BoundedCache(dict[K, V]):
    """`cache[key]` is `compute(key)`, and a hit runs no Python code. `budget` bounds the total `size` of the keys.

    A full cache is emptied. Tracking the order of use would slow every hit, and the hot keys are back at once.
    """

    __slots__ = ("_budget", "_compute", "_generation", "_size", "_spent")

    def __init__(self, compute: Callable[[K], V], budget: int = DEFAULT_BUDGET, size: Callable[[Any], int] = len):
        self._compute, self._budget, self._size = compute, budget, size
        self._spent, self._generation = 0, generation

    def __missing__(self, key: K) -> V:
        value = self._compute(key)
        cost = self._size(key) + ENTRY_OVERHEAD
        if self._generation != generation or self._spent + cost > self._budget:
            self.clear()
            self._spent, self._generation = 0, generation
        if cost <= self._budget:
            self._spent += cost
            self[key] = value
        return value


def cached(
    compute: Callable[[K], V], budget: int = DEFAULT_BUDGET, size: Callable[[Any], int] = len
) -> Callable[[K], V]:
    """A `BoundedCache` as a function. Calling that takes half the time of indexing, which suits a task's path."""
    return BoundedCache(compute, budget, size).__getitem__


def no_size(key: object) -> int:
    return 0


def total_length(parts: tuple[bytes, ...]) -> int:
    return sum(map(len, parts))
