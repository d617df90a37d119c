"""Resource vectors: the quantities of all resources in one int, with a *lane* of bits for each resource name.

`+` and `-` then work on all names at once. The top bit of each lane is a guard: set it, subtract, and it survives in
just the lanes that did not go below zero.
"""

from typing import TypeAlias

from offerd.model.resources.algebra import Quantities, Resources
from offerd.model.resources.kinds import Kind, plain_kind

Vector: TypeAlias = int

WIDTH = 80
LANE = (1 << WIDTH - 1) - 1
CPUS_LANE, MEM_LANE = LANE, LANE << WIDTH
CPUS_AND_MEM: Vector = CPUS_LANE | MEM_LANE  # What every task needs.
_UNBOUNDED = 1 << WIDTH - 4


def is_plain(kind: Kind) -> bool:
    """Whether the kind is neither reserved nor revocable. The loops below inline this, for speed."""
    return not (kind.reserved or kind.revocable)


def is_uniform(kind: Kind) -> bool:
    """Whether a vector says all about the kind: it is the one ordinary kind of its name."""
    return not (kind.reserved or kind.revocable or kind.has_disk_info)


class Vectors(dict[str, int]):
    """The shift of each name, and the arithmetic on vectors. Indexing gives a new name a lane for good."""

    __slots__ = ("guards", "unbounded")

    def __init__(self) -> None:
        self.guards = 0
        self.unbounded: Vector = 0  # More of everything than any cluster has.
        self.pack({"cpus": 0, "mem": 0})

    def __missing__(self, name: str) -> int:
        shift = self[name] = WIDTH * len(self)
        self.guards |= LANE + 1 << shift
        self.unbounded |= _UNBOUNDED << shift
        return shift

    def pack(self, quantities: Quantities) -> Vector:
        return sum(amount << self[name] for name, amount in quantities.items())

    def pack_known(self, quantities: Quantities) -> Vector:
        """Pack without the names that no agent or quota has, so that a framework cannot create lanes."""
        return sum([amount << self[name] for name, amount in quantities.items() if name in self])

    def unpack(self, vector: Vector) -> dict[str, int]:
        return {name: amount for name, shift in self.items() if (amount := vector >> shift & LANE)}

    def to_resources(self, vector: Vector) -> Resources:
        return Resources({plain_kind(name): amount for name, amount in self.unpack(vector).items()})

    def measure(self, resources: Resources) -> tuple[Vector, Vector]:
        """Return all scalars except shared volumes, and the plain part of them."""
        if (known := resources.measured) and known[0] is self:  # Tasks that ask for the same share their resources.
            return known[1]
        plain = other = 0
        shift_of = self.__getitem__  # Calling it takes half the time of indexing a subclass of dict.
        for kind, amount in resources.scalars.items():
            if not (kind.reserved or kind.revocable):
                plain += amount << shift_of(kind.name)
            elif not kind.shared:
                other += amount << shift_of(kind.name)
        resources.measured = self, (sizes := (plain + other if other else plain, plain))
        return sizes

    def fits(self, wanted: Vector, within: Vector) -> bool:
        guards = self.guards
        return (within | guards) - wanted & guards == guards

    def times(self, wanted: Vector, within: Vector) -> int:
        """Return how many times `wanted` fits. It must not be zero."""
        most = LANE
        for shift in self.values():
            if (amount := wanted >> shift & LANE) and (times := (within >> shift & LANE) // amount) < most:
                most = times
        return most

    def beyond(self, amount: Vector, mark: Vector) -> Vector:
        """Return how far `amount` exceeds `mark` in each lane, or zero where it does not."""
        difference = (amount | self.guards) - mark
        kept = difference & self.guards
        return difference & kept - (kept >> WIDTH - 1)

    def least(self, one: Vector, other: Vector) -> Vector:
        return one - self.beyond(one, other)

    def ones(self, vector: Vector) -> Vector:
        """Return a 1 in each lane that is not zero."""
        guards = self.guards
        return ((vector | guards) - (guards >> WIDTH - 1) & guards) >> WIDTH - 1

    def lanes_of(self, vector: Vector) -> Vector:
        """Return all bits of each lane that is not zero, to select lanes with `&`."""
        return self.ones(vector) * LANE

    def clip(self, resources: Resources, room: Vector) -> Resources:
        """Cut plain scalars down to `room`. A disk that can only be used whole is kept or dropped whole."""
        scalars = {}
        for kind, amount in resources.scalars.items():
            if not (kind.reserved or kind.revocable):
                shift = self[kind.name]
                amount = min(amount, room >> shift & LANE)
                amount -= amount % (kind.unit or 1)
                room -= amount << shift
            if amount:
                scalars[kind] = amount
        return Resources(scalars, resources.members)
