"""Sharing a parent's guarantee among the children that claim it, by weight, on top of their own guarantees."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

from offerd.allocator.state.records import Client, Offer
from offerd.allocator.state.roles import Group, Role
from offerd.allocator.state.subscription import meets
from offerd.allocator.state.vectors import VITAL, Lanes, Packed
from offerd.model.resources.algebra import NOTHING, Amount, Resources
from offerd.model.resources.kinds import GPUS
from offerd.model.resources.ranges import Ranges
from offerd.model.resources.scalars import UNIT


class Delegation:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._families: dict[Role, tuple[int, float, int, Packed]] = {}

    def forget(self) -> None:
        """Weights, quota or the owners of bits have changed."""
        self._families.clear()

    def cut(self, client: Client, claimants: int, resources: Resources, free: Packed) -> Resources | None:
        """The client's part of what it could be offered. None if it shares no guarantee with another claimant."""
        lanes = self._lanes
        if (due := self._due(client.role, claimants)) is None:
            return None
        if not (left := self._left(client.role, due)):
            return NOTHING
        amounts = dict.fromkeys(lanes.unpack(due), 0) | lanes.unpack(left)
        whole = lanes.unpack(free)
        cut = _in_proportion(resources, amounts, whole)
        for minimum in client.minimum:
            if not cut or meets(cut, client.minimum):
                break
            if meets(resources, [minimum]):
                raised = {name: max(amount, amounts[name]) for name, amount in minimum.items() if name in amounts}
                cut = _in_proportion(resources, amounts | raised, whole)
        return resources if cut and not meets(cut, client.minimum) else cut

    def left(self, role: Role, claimants: int) -> Packed | None:
        """What its frameworks have yet to get of their part. None if they share no guarantee with another claimant."""
        due = self._due(role, claimants)
        return None if due is None else self._left(role, due)

    def excess_offers(self, client: Client, claimants: int, short: Packed) -> Iterator[Offer]:
        """Youngest first, for as long as its role has more than its part of something that is short."""
        lanes, due = self._lanes, self._due(client.role, claimants)
        for offer in list(reversed(client.offers)):
            if due is None or not (excess := lanes.least(lanes.beyond(_consumed(client.role), due), short)):
                return
            if offer.request is None and offer.firm & lanes.support(excess):
                yield offer

    def _left(self, role: Role, due: Packed) -> Packed:
        lanes = self._lanes
        left = lanes.beyond(due, _consumed(role))
        return 0 if lanes.support(due) & VITAL & ~lanes.support(left) else left  # No task could run on the rest.

    def _due(self, role: Role, claimants: int) -> Packed | None:
        nodes: list[Role | Group] = [*reversed(role.path[:-1]), role.own]
        due, shared = role.path[-2].guarantee, False
        for parent, child in pairwise(nodes):
            if isinstance(parent, Role) and parent.children:
                weights, count, given = self._family(parent, claimants & parent.mask)
                spare = self._lanes.unpack(self._lanes.beyond(due, given))
                shared |= count > 1 and due != 0
                due = self._lanes.pack({name: int(it * child.weight / weights + 1e-6) for name, it in spare.items()})
                due += child.guarantee if isinstance(child, Role) else 0
        return due if shared else None

    def _family(self, parent: Role, claimants: int) -> tuple[float, int, Packed]:
        """The weight and the number of the children that claim, and what all children are guaranteed."""
        known = self._families.get(parent)
        if known is None or known[0] != claimants:
            children = parent.children.values()
            weights = [child.weight for child in (parent.own, *children) if child.mask & claimants]
            known = claimants, sum(weights), len(weights), sum(child.guarantee for child in children)
            self._families[parent] = known
        return known[1:]


def _consumed(role: Role) -> Packed:
    """By its own frameworks."""
    return role.consumed - sum(child.consumed for child in role.children.values())


def _in_proportion(resources: Resources, amounts: dict[str, int], whole: dict[str, int]) -> Resources:
    """Reservations whole, so much of each name, and of the other names the largest fraction that this takes of any."""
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
            amount = _part(amount, fraction)
        if isinstance(amount, int):
            amount -= amount % (kind.unit or (UNIT if kind.name == GPUS.name else 1))
        entries.append((kind, amount))
    return Resources.of(entries)


def _part(amount: Amount, fraction: Fraction | int) -> Amount:
    if isinstance(amount, int):
        return int(amount * fraction)
    if isinstance(amount, Ranges):
        return amount.lowest(max(1, int(amount.size * fraction)))
    return frozenset(sorted(amount)[: max(1, int(len(amount) * fraction))])
