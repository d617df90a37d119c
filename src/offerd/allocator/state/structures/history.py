"""A summary of recent run times, which takes the same room however many there were."""

from math import sqrt

REMEMBERED = 64  # Each new value has at least one part in this many of the mean.
LONGEST_KEPT = 0.999  # Of the longest value, with each new one.


class History:
    __slots__ = ("_variance", "count", "deviation", "is_deviation_stale", "longest", "mean")

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.deviation = self.longest = self._variance = 0.0
        self.is_deviation_stale = False  # Values are added for every task, and read only while there are holds.

    def add(self, value: float) -> None:
        self.count = count = self.count + 1
        weight, difference = 1 / (count if count < REMEMBERED else REMEMBERED), value - self.mean
        self.mean += weight * difference
        self._variance = (1 - weight) * (self._variance + weight * difference * difference)
        self.longest = value if value > self.longest else self.longest * LONGEST_KEPT
        self.is_deviation_stale = True

    def update_deviation(self) -> None:
        """A few values that happen to agree prove little, so the deviation is then taken to be larger."""
        self.deviation, self.is_deviation_stale = max(sqrt(self._variance), self.mean / (4 * self.count)), False
