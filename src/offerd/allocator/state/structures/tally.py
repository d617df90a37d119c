"""A running sum of resources over many agents."""

from collections import defaultdict
from typing import Any

from offerd.model.resources.algebra import NOTHING, Resources
from offerd.model.resources.kinds import Kind
from offerd.model.resources.ranges import Ranges


class Tally:
    """One port may be in use on many agents, so ranges and sets are counted here, and joined only when read."""

    __slots__ = ("_last", "_last_times", "_scalars", "_sum", "ranges", "sets")

    def __init__(self) -> None:
        self._scalars: dict[Kind, int] = {}
        # Tasks of one size come in runs, so the latest size is only counted, and joins `_scalars` when another comes.
        self._last, self._last_times = NOTHING.scalars, 0
        self.ranges: defaultdict[Kind, dict[Any, int]] = defaultdict(dict)  # By their edges, which hash in C.
        self.sets: defaultdict[Kind, dict[Any, int]] = defaultdict(dict)
        self._sum: Resources | None = None

    def add(self, resources: Resources, times: int) -> None:
        if resources.scalars != self._last:
            if self._last_times:
                self._add_last()
            self._last = resources.scalars
        self._last_times += times
        self._sum = None
        for kind in resources.members:
            members = resources.members[kind]
            by_kind, key = (self.ranges, members.edges) if type(members) is Ranges else (self.sets, members)
            counts = by_kind[kind]
            if total := counts.pop(key, 0) + times:
                counts[key] = total
            elif not counts:
                del by_kind[kind]

    @property
    def resources(self) -> Resources:
        if self._sum is None:
            self._add_last()
            members = {kind: Ranges.union(counts) for kind, counts in self.ranges.items()}
            sets = {kind: frozenset[str]().union(*counts) for kind, counts in self.sets.items()}
            self._sum = Resources(self._scalars.copy(), members | sets)
        return self._sum

    def _add_last(self) -> None:
        scalars, times, self._last_times = self._scalars, self._last_times, 0
        for kind, amount in self._last.items():
            if total := scalars.get(kind, 0) + amount * times:
                scalars[kind] = total
            else:
                scalars.pop(kind, None)


def add_count(counts: dict[Any, int], key: object, amount: int) -> None:
    """Add to a count, and drop its key when it reaches zero."""
    if count := counts.pop(key, 0) + amount:
        counts[key] = count
