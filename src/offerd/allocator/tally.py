"""A running sum of resources over many agents."""

from collections import defaultdict
from collections.abc import Iterable

from offerd.model.kinds import Kind
from offerd.model.ranges import Ranges
from offerd.model.resources import Amount, Members, Resources


class Tally:
    """One port may be held on many agents, so ranges and sets are counted here, and only joined when they are read."""

    __slots__ = ("members", "scalars")

    def __init__(self) -> None:
        self.scalars: dict[Kind, int] = {}
        self.members: dict[tuple[Kind, Members], int] = {}

    def add(self, resources: Resources, times: int) -> None:
        scalars, members = self.scalars, self.members
        for kind, amount in resources.scalars.items():
            if total := scalars.get(kind, 0) + amount * times:
                scalars[kind] = total
            else:
                del scalars[kind]
        for entry in resources.members.items():
            if total := members.pop(entry, 0) + times:
                members[entry] = total

    @staticmethod
    def sum(tallies: Iterable["Tally"]) -> Resources:
        entries: list[tuple[Kind, Amount]] = []
        spans: dict[Kind, list[tuple[int, int]]] = defaultdict(list)
        for tally in tallies:
            entries += tally.scalars.items()
            for kind, members in tally.members:
                if isinstance(members, Ranges):
                    spans[kind] += members.spans()
                else:
                    entries.append((kind, members))
        return Resources.of([*entries, *((kind, Ranges.of(parts)) for kind, parts in spans.items())])
