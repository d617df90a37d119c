"""What one slot of a request needs, and how it is drawn from an agent's resources."""

from collections import Counter

from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Amount, Members, Resources, size_of
from offerd.model.resources.kinds import PORTS, Kind
from offerd.model.resources.ranges import Ranges
from offerd.model.resources.scalars import UNIT

MANY = 1 << 40


class SlotSpec:
    """An entry with a reservation, disk details or the revocable mark means just that kind. Any other goes by name."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._exact = resources.filter(lambda kind: kind.reserved or not _interchangeable(kind))
        loose = resources - self._exact
        self._scalars = {kind.name: amount for kind, amount in loose.scalars.items()}
        self._members: dict[str, Members] = {kind.name: members for kind, members in loose.members.items()}
        self.ports, fraction = divmod(self._scalars.pop(PORTS.name, 0), UNIT)
        if not resources:
            raise InvalidError("it names no resources: say what one slot needs")
        if fraction or (self.ports and count_members(resources, PORTS.name)):
            raise InvalidError("give 'ports' either as ranges or as a whole number")

        self.quantities = Counter(self._scalars)  # Without shared volumes, which are never used up.
        self._by_name = Counter(self._scalars)  # What the interchangeable kinds of each name must hold together.
        for kind, amount in self._exact.scalars.items():
            self.quantities[kind.name] += 0 if kind.shared else amount
            if kind.name in self._scalars and _interchangeable(kind):
                self._by_name[kind.name] += amount

    def count(self, pool: Resources) -> int:
        """How many fit."""
        most = 1 if self.resources.members else MANY
        if self._exact:
            if self._exact not in pool:
                return 0
            for kind, amount in self._exact.scalars.items():
                most = most if kind.shared else min(most, pool.scalars[kind] // amount)
        for name, amount in self._by_name.items():
            there = 0
            for kind, free in pool.scalars.items():
                if kind.name == name and _interchangeable(kind):
                    there += free
            most = min(most, there // amount)
        if self.ports:
            most = min(most, sum(ranges.size for _, ranges in _ports(pool)) // self.ports)
        for name, wanted in self._members.items():
            if count_members(Resources.of(_overlaps(pool, name, wanted)), name) < count_members(self.resources, name):
                return 0
        return most

    def take(self, pool: Resources, slots: int) -> Resources:
        """As much of so many slots as the pool has, from its reservations first."""
        entries: list[tuple[Kind, Amount]] = []
        if self._exact:
            scalars = {kind: amount * (1 if kind.shared else slots) for kind, amount in self._exact.scalars.items()}
            exact = pool & Resources(scalars, self._exact.members)
            entries, pool = exact.items(), pool - exact
        missing = {name: amount * slots for name, amount in self._scalars.items()}
        for kind in sorted(pool.scalars, key=_narrowest_first):
            if missing.get(kind.name) and _interchangeable(kind):
                entries.append((kind, amount := min(missing[kind.name], pool.scalars[kind])))
                missing[kind.name] -= amount
        if ports := self.ports * slots:
            for kind, ranges in _ports(pool):
                entries.append((kind, lowest := ranges.lowest(ports)))
                ports -= lowest.size
        for name, wanted in self._members.items():
            entries += _overlaps(pool, name, wanted)
        return Resources.of(entries)


def count_members(resources: Resources, name: str) -> int:
    count = 0
    for kind, members in resources.members.items():
        if kind.name == name:
            count += size_of(members)
    return count


def _interchangeable(kind: Kind) -> bool:
    return not (kind.has_disk_info or kind.revocable)


def _narrowest_first(kind: Kind) -> int:
    return -len(kind.role) if kind.reserved else 0


def _ports(pool: Resources) -> list[tuple[Kind, Ranges]]:
    kinds = [kind for kind in pool.members if kind.unreserved is PORTS]
    return [(kind, pool.members[kind]) for kind in sorted(kinds, key=_narrowest_first)]


def _overlaps(pool: Resources, name: str, wanted: Members) -> list[tuple[Kind, Amount]]:
    return [
        (kind, pool.members[kind] & wanted)
        for kind, members in pool.members.items()
        if kind.name == name and type(members) is type(wanted) and _interchangeable(kind)
    ]
