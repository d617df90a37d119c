"""A cache bounded by the size of its keys, for work that is keyed by bytes from the network."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

DEFAULT_BUDGET = 1 << 20
ENTRY_OVERHEAD = 128
LIFE_SECONDS = 60


class BoundedCache(dict[K, V]):
    """`memo[key]` is `compute(key)`, and a hit runs no Python code.

    A full memo starts afresh. Keeping the order of use would slow every hit, and the hot keys are back at once.
    So does an old one at its next miss, or keys that never recur would pile up for hours.
    """

    __slots__ = ("_budget", "_compute", "_old_at", "_size", "_spent")

    def __init__(self, compute: Callable[[K], V], budget: int = DEFAULT_BUDGET, size: Callable[[Any], int] = len):
        self._compute, self._budget, self._size = compute, budget, size
        self._spent, self._old_at = 0, 0.0

    def __missing__(self, key: K) -> V:
        value = self._compute(key)
        cost = self._size(key) + ENTRY_OVERHEAD
        if (now := time.monotonic()) > self._old_at or self._spent + cost > self._budget:
            self.clear()
            self._spent, self._old_at = 0, now + LIFE_SECONDS
        if cost <= self._budget:
            self._spent += cost
            self[key] = value
        return value


def no_size(key: object) -> int:
    return 0


def total_length(parts: tuple[bytes, ...]) -> int:
    return sum(map(len, parts))
