"""A running sum of resources over many agents."""

from collections import defaultdict
from typing import Any

from offerd.model.resources.algebra import Resources
from offerd.model.resources.kinds import Kind
from offerd.model.resources.ranges import Ranges


class Tally:
    """One port may be in use on many agents, so ranges and sets are counted here, and joined only when read."""

    __slots__ = ("_sum", "ranges", "scalars", "sets")

    def __init__(self) -> None:
        self.scalars: dict[Kind, int] = {}
        self.ranges: defaultdict[Kind, dict[Any, int]] = defaultdict(dict)  # By their edges, which hash in C.
        self.sets: defaultdict[Kind, dict[Any, int]] = defaultdict(dict)
        self._sum: Resources | None = None

    def add(self, resources: Resources, times: int) -> None:
        scalars, self._sum = self.scalars, None
        for kind, amount in resources.scalars.items():
            if total := scalars.get(kind, 0) + amount * times:
                scalars[kind] = total
            else:
                del scalars[kind]
        for kind, members in resources.members.items():
            by_kind, key = (self.ranges, members.edges) if type(members) is Ranges else (self.sets, members)
            counts = by_kind[kind]
            if total := counts.pop(key, 0) + times:
                counts[key] = total
            elif not counts:
                del by_kind[kind]

    @property
    def resources(self) -> Resources:
        if self._sum is None:
            members = {kind: Ranges.union(counts) for kind, counts in self.ranges.items()}
            sets = {kind: frozenset[str]().union(*counts) for kind, counts in self.sets.items()}
            self._sum = Resources(self.scalars.copy(), members | sets)
        return self._sum


def add_count(counts: dict[Any, int], key: object, amount: int) -> None:
    """Add to a count, and drop its key when it reaches zero."""
    if count := counts.pop(key, 0) + amount:
        counts[key] = count
