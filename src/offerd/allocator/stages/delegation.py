"""Dividing a parent's guarantee among the children that claim it, by weight, on top of their own guarantees.

`claimants` is the mask of the clients that want resources. What a role is due is called its *part*.
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

from offerd.allocator.state.records import Client, ClientGroup, Offer, Role
from offerd.allocator.state.structures.vectors import CPUS_AND_MEM, Vector, Vectors
from offerd.allocator.state.subscription import meets
from offerd.model.resources.algebra import NOTHING, UNIT, Amount, Resources
from offerd.model.resources.kinds import GPUS
from offerd.model.resources.ranges import Ranges


class Delegation:
    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors
        self._cache: dict[Role, tuple[int, float, int, Vector]] = {}

    def clear_cache(self) -> None:
        """Call this when weights or quota change, or a client is added or removed."""
        self._cache.clear()

    def part(self, client: Client, claimants: int, resources: Resources, free: Vector) -> Resources | None:
        """Return the client's part of the resources, or None if it shares no guarantee with another claimant."""
        vectors = self._vectors
        if (due := self._due(client.role, claimants)) is None:
            return None
        if not (left := self._left(client.role, due)):
            return NOTHING
        amounts = dict.fromkeys(vectors.unpack(due), 0) | vectors.unpack(left)
        whole = vectors.unpack(free)
        part = _in_proportion(resources, amounts, whole)
        for minimum in client.minimum:
            if not part or meets(part, client.minimum):
                break
            if meets(resources, [minimum]):
                raised = {name: max(amount, amounts[name]) for name, amount in minimum.items() if name in amounts}
                part = _in_proportion(resources, amounts | raised, whole)
        return resources if part and not meets(part, client.minimum) else part

    def part_left(self, role: Role, claimants: int) -> Vector | None:
        """Return what the role's frameworks still lack of their part, or None if no other claimant shares it."""
        due = self._due(role, claimants)
        return None if due is None else self._left(role, due)

    def excess_offers(self, client: Client, claimants: int, short: Vector) -> Iterator[Offer]:
        """Yield the client's offers, youngest first, while its role has more than its part of something `short`."""
        vectors, due = self._vectors, self._due(client.role, claimants)
        for offer in list(reversed(client.offers)):
            if due is None or not (excess := vectors.least(vectors.beyond(_consumed(client.role), due), short)):
                return
            if offer.request is None and offer.plain & vectors.lanes_of(excess):
                yield offer

    def _left(self, role: Role, due: Vector) -> Vector:
        vectors = self._vectors
        left = vectors.beyond(due, _consumed(role))
        return 0 if vectors.lanes_of(due) & CPUS_AND_MEM & ~vectors.lanes_of(left) else left  # No task fits.

    def _due(self, role: Role, claimants: int) -> Vector | None:
        """Walk down from the top-level role, dividing at each parent. Return None if nothing had to be divided."""
        nodes: list[Role | ClientGroup] = [*reversed(role.path[:-1]), role.own]
        due, shared = role.top.guarantee, False
        for parent, child in pairwise(nodes):
            if isinstance(parent, Role) and parent.children:
                weights, count, given = self._claiming_children(parent, claimants & parent.mask)
                spare = self._vectors.unpack(self._vectors.beyond(due, given))
                shared |= count > 1 and due != 0
                due = self._vectors.pack({name: int(it * child.weight / weights + 1e-6) for name, it in spare.items()})
                due += child.guarantee if isinstance(child, Role) else 0
        return due if shared else None

    def _claiming_children(self, parent: Role, claimants: int) -> tuple[float, int, Vector]:
        """Return the total weight and the number of the children that claim, and what all children are guaranteed."""
        known = self._cache.get(parent)
        if known is None or known[0] != claimants:
            children = parent.children.values()
            weights = [child.weight for child in (parent.own, *children) if child.mask & claimants]
            known = claimants, sum(weights), len(weights), sum(child.guarantee for child in children)
            self._cache[parent] = known
        return known[1:]


def _consumed(role: Role) -> Vector:
    """Return what the role's own frameworks consume, without its children."""
    return role.consumed - sum(child.consumed for child in role.children.values())


def _in_proportion(resources: Resources, amounts: dict[str, int], whole: dict[str, int]) -> Resources:
    """Take `amounts`, all reservations, and of each other resource the largest fraction that `amounts` is of any."""
    shared_out = {kind: it for kind, it in resources.scalars.items() if kind.name in amounts and not kind.reserved}
    fractions = (Fraction(min(amounts[kind.name], it), whole.get(kind.name, it)) for kind, it in shared_out.items())
    fraction = min(1, max(fractions, default=0))
    if not fraction:
        return NOTHING
    left = dict(amounts)
    entries = []
    for kind, amount in resources.items():
        if kind in shared_out:
            amount = min(shared_out[kind], left[kind.name])
            left[kind.name] -= amount
        elif not kind.reserved:
            amount = _fraction_of(amount, fraction)
        if isinstance(amount, int):
            amount -= amount % (kind.unit or (UNIT if kind.name == GPUS.name else 1))
        entries.append((kind, amount))
    return Resources.of(entries)


def _fraction_of(amount: Amount, fraction: Fraction | int) -> Amount:
    if isinstance(amount, int):
        return int(amount * fraction)
    if isinstance(amount, Ranges):
        return amount.lowest(max(1, int(amount.size * fraction)))
    return frozenset(sorted(amount)[: max(1, int(len(amount) * fraction))])
