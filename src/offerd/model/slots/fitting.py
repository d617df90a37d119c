"""How many slots fit in one agent's resources, and which of the resources they take."""

from collections import Counter
from operator import attrgetter

from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import UNIT, Amount, Members, Quantities, Resources, size_of
from offerd.model.resources.kinds import PORTS, Kind, plain_kind
from offerd.model.resources.ranges import Ranges

_UNBOUNDED = 1 << 40
_is_reserved = attrgetter("reserved")


class SlotSpec:
    """What one slot needs.

    An entry with a reservation, disk details or the revocable mark asks for exactly that kind. Any other entry asks
    for an amount of that name, reserved or not. A scalar `ports` asks for that many ports, whichever they are.
    """

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.key = frozenset(resources.items())  # Equal for equal slots, and quicker to hash than `resources`.
        self._exact = resources.filter(lambda kind: kind.reserved or not is_interchangeable(kind))
        loose = resources - self._exact
        scalars = {kind.name: amount for kind, amount in loose.scalars.items()}
        self._any_kind = dict(scalars)
        self._members: dict[str, Members] = {kind.name: members for kind, members in loose.members.items()}
        self._ports, fraction = divmod(scalars.pop(PORTS.name, 0), UNIT)
        if not resources:
            raise InvalidError("it names no resources: say what one slot needs")
        if fraction or (self._ports and count_members(resources, PORTS.name)):
            raise InvalidError("give 'ports' either as ranges or as a whole number")

        self.is_amounts = not (self._exact or self._members or self._ports)  # Any cpus, mem and so on will do.
        self.quantities = Counter(scalars)  # Without ports, and without shared volumes, which are never used up.
        self._by_name = Counter(scalars)  # What the interchangeable kinds of each name must add up to.
        for kind, amount in self._exact.scalars.items():
            self.quantities[kind.name] += 0 if kind.shared else amount
            if kind.name in scalars and is_interchangeable(kind):
                self._by_name[kind.name] += amount

    @classmethod
    def of(cls, quantities: Quantities) -> "SlotSpec":
        return cls(Resources.of((plain_kind(name), amount) for name, amount in quantities.items()))

    def count(self, pool: Resources) -> int:
        """Return how many slots fit in the pool."""
        most = 1 if self.resources.members else _UNBOUNDED
        if self._exact:
            if self._exact not in pool:
                return 0
            for kind, amount in self._exact.scalars.items():
                most = most if kind.shared else min(most, pool.scalars[kind] // amount)
        for name, amount in self._by_name.items():
            there = 0
            for kind, free in pool.scalars.items():
                if kind.name == name and is_interchangeable(kind):
                    there += free
            most = min(most, there // amount)
        if self._ports:
            ports = sum(ranges.size for kind, ranges in pool.members.items() if kind.unreserved is PORTS)
            most = min(most, ports // self._ports)
        for name, wanted in self._members.items():
            if count_members(Resources.of(_overlaps(pool, name, wanted)), name) < count_members(self.resources, name):
                return 0
        return most

    def take(self, pool: Resources, slots: int) -> Resources:
        """Return the resources of that many slots, reserved ones first, or as much of them as the pool has."""
        if slots == 1 and self.is_amounts and self.resources in pool and not any(map(_is_reserved, pool.scalars)):
            return self.resources  # It has its encoding and its vector already.
        entries: list[tuple[Kind, Amount]] = []
        if self._exact:
            scalars = {kind: amount * (1 if kind.shared else slots) for kind, amount in self._exact.scalars.items()}
            exact = pool & Resources(scalars, self._exact.members)
            entries, pool = exact.items(), pool - exact
        entries += _draw(pool, {name: amount * slots for name, amount in self._any_kind.items()})
        for name, wanted in self._members.items():
            entries += _overlaps(pool, name, wanted)
        return Resources.of(entries)


def take_quantities(pool: Resources, quantities: Quantities, *, unreserved_first: bool = False) -> Resources | None:
    """Return these amounts out of the pool, or None if it has too little. A port counts as one unit."""
    missing = dict(quantities)
    entries = _draw(pool, missing, unreserved_first)
    return None if any(missing.values()) else Resources.of(entries)


def is_interchangeable(kind: Kind) -> bool:
    """Volumes and special disks belong to someone, and revocable resources can be taken back. Others are all alike."""
    return not (kind.has_disk_info or kind.revocable)


def count_members(resources: Resources, name: str) -> int:
    """Return how many ports, or other members of ranges and sets, the resources have under this name."""
    count = 0
    for kind, members in resources.members.items():
        if kind.name == name:
            count += size_of(members)
    return count


def _draw(pool: Resources, missing: dict[str, int], unreserved_first: bool = False) -> list[tuple[Kind, Amount]]:
    """Take what is `missing` from interchangeable kinds, and leave in `missing` what the pool lacks."""
    entries: list[tuple[Kind, Amount]] = []
    for kind in sorted(pool.kinds(), key=_reservation_length, reverse=not unreserved_first):
        if not ((wanted := missing.get(kind.name)) and is_interchangeable(kind)):
            continue
        if kind in pool.scalars:
            entries.append((kind, amount := min(wanted, pool.scalars[kind])))
            missing[kind.name] -= amount
        elif isinstance(ranges := pool.members[kind], Ranges):
            entries.append((kind, lowest := ranges.lowest(wanted // UNIT)))
            missing[kind.name] -= lowest.size * UNIT
    return entries


def _reservation_length(kind: Kind) -> int:
    """A reservation for a child role has a longer name than one for its parent, and fewer roles can use it."""
    return len(kind.role) if kind.reserved else 0


def _overlaps(pool: Resources, name: str, wanted: Members) -> list[tuple[Kind, Amount]]:
    return [
        (kind, pool.members[kind] & wanted)
        for kind, members in pool.members.items()
        if kind.name == name and type(members) is type(wanted) and is_interchangeable(kind)
    ]
