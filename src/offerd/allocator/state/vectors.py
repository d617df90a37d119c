"""Quantities packed into one int, with a lane of bits for each resource name.

`+` and `-` then work on all names at once. The top bit of each lane is a guard: set it, subtract, and it survives in
just the lanes that did not go below zero.
"""

from typing import TypeAlias

from offerd.model.resources.algebra import Quantities, Resources
from offerd.model.resources.kinds import Kind, plain_kind

Packed: TypeAlias = int

WIDTH = 80
LANE = (1 << WIDTH - 1) - 1
CPUS_LANE, MEM_LANE = LANE, LANE << WIDTH
VITAL: Packed = CPUS_LANE | MEM_LANE  # What every task needs.
_PLENTY = 1 << WIDTH - 4


def is_firm(kind: Kind) -> bool:
    """`Lanes` spells this out, since a call would cost more than the rest of its loops."""
    return not (kind.reserved or kind.revocable)


class Lanes(dict[str, int]):
    """The shift of each name. Indexing gives a new name a lane for good, so frameworks' names go through `known`."""

    __slots__ = ("guards", "plenty")

    def __init__(self) -> None:
        self.guards = 0
        self.plenty: Packed = 0  # More of everything than any cluster has.
        self.pack({"cpus": 0, "mem": 0})

    def __missing__(self, name: str) -> int:
        shift = self[name] = WIDTH * len(self)
        self.guards |= LANE + 1 << shift
        self.plenty |= _PLENTY << shift
        return shift

    def pack(self, quantities: Quantities) -> Packed:
        return sum(amount << self[name] for name, amount in quantities.items())

    def known(self, quantities: Quantities) -> Packed:
        """Without the names that no agent or quota has."""
        return sum(amount << self[name] for name, amount in quantities.items() if name in self)

    def unpack(self, packed: Packed) -> dict[str, int]:
        return {name: amount for name, shift in self.items() if (amount := packed >> shift & LANE)}

    def resources(self, packed: Packed) -> Resources:
        return Resources({plain_kind(name): amount for name, amount in self.unpack(packed).items()})

    def measure(self, resources: Resources) -> tuple[Packed, Packed]:
        """All scalars but shared volumes, and the part of them that is firm."""
        if (known := resources.measured) and known[0] is self:  # Tasks that ask for the same share their resources.
            return known[1]
        firm = other = 0
        for kind, amount in resources.scalars.items():
            if not (kind.reserved or kind.revocable):
                firm += amount << self[kind.name]
            elif not kind.shared:
                other += amount << self[kind.name]
        resources.measured = self, (sizes := (firm + other if other else firm, firm))
        return sizes

    def fits(self, wanted: Packed, within: Packed) -> bool:
        guards = self.guards
        return (within | guards) - wanted & guards == guards

    def beyond(self, amount: Packed, mark: Packed) -> Packed:
        """How far `amount` exceeds `mark` in each lane, or zero where it does not."""
        difference = (amount | self.guards) - mark
        kept = difference & self.guards
        return difference & kept - (kept >> WIDTH - 1)

    def least(self, one: Packed, other: Packed) -> Packed:
        return one - self.beyond(one, other)

    def ones(self, packed: Packed) -> Packed:
        """A 1 in each lane that is not zero."""
        guards = self.guards
        return ((packed | guards) - (guards >> WIDTH - 1) & guards) >> WIDTH - 1

    def support(self, packed: Packed) -> Packed:
        """Every bit of each lane that is not zero, to select lanes with `&`."""
        return self.ones(packed) * LANE

    def clip(self, resources: Resources, room: Packed) -> Resources:
        """With no more firm scalars than there is room for. What is used whole is kept or dropped whole."""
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
