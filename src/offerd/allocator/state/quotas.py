"""What guarantees and limits allow each role now.

    consumed    = reservations + plain resources in tasks and offers    (as Mesos counts; of the whole subtree)
    unmet_below = the sum of its children's unmet
    unmet_own   = guarantee - consumed - unmet_below                    (never below zero)
    unmet       = unmet_own + unmet_below

A role may take the cluster's *surplus*, which is what is neither consumed nor unmet, and the `unmet_own` of each role
on its path. A child's unmet guarantee is kept for it within each ancestor's limit too.

Questions of the form "what if these roles consumed more, or less?" take an `extra`, and are answered from copies.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from offerd.allocator.state.records import Client, ClusterTotals, Grant, Role
from offerd.allocator.state.roles import NO_QUOTA, Quota, RoleSet, RoleTree
from offerd.allocator.state.structures.tally import add_count
from offerd.allocator.state.structures.vectors import CPUS_AND_MEM, CPUS_LANE, LANE, MEM_LANE, Vector, Vectors
from offerd.model.roles import parent_of

# Each lane slows all arithmetic for good. Past this many, a resource gets a lane only when an agent has it.
MAX_QUOTA_LANES = 16

GuaranteeSums: TypeAlias = defaultdict[str | None, dict[str, int]]  # For each parent, the sum over its children.
Extra: TypeAlias = Mapping[Role, Vector] | None  # Consumption to suppose beyond the real one. It may be negative.


@dataclass(slots=True)
class _Supposed:
    """A copy of one role's quota figures."""

    guarantee: Vector
    limit: Vector
    limited: Vector
    consumed: Vector
    unmet_below: Vector
    unmet_own: Vector
    unmet: Vector


class Quotas:
    def __init__(self, vectors: Vectors, totals: ClusterTotals, roles: RoleTree) -> None:
        self._vectors, self._totals, self._roles, self._root = vectors, totals, roles, roles.root
        self.guarantee_sums: GuaranteeSums = defaultdict(dict)
        self._without_lanes: dict[Role, None] = {}  # Roles whose quota names a resource that has no lane.
        self._lanes_seen = 0
        self.with_quota = RoleSet()
        self.below_guarantee = RoleSet()  # Roles with some `unmet_own`.
        self.at_limit = RoleSet()  # Roles at their limit of cpus or mem.
        self.out_of = {CPUS_LANE: RoleSet(), MEM_LANE: RoleSet()}  # The same, for each of the two.
        self.role_sets = (self.with_quota, self.below_guarantee, self.at_limit, *self.out_of.values())
        self.uncapped: dict[Role, None] = {}  # Roles whose quota capped an offer, and that have had more room since.

        # changes/roles.py, after a failover
        self.awaiting_agents = False  # Some agents are not back, so nothing is lent.
        self.recovering = False  # Too many are missing to tell what roles consume, so roles with quota wait.

    # Changes

    def set(self, role: Role, quota: Quota) -> None:
        siblings = self.guarantee_sums[above := parent_of(role.name)]
        add_guarantees(siblings, self._roles.quotas.get(role.name, NO_QUOTA), -1)
        add_guarantees(siblings, quota, 1)
        if not siblings:
            del self.guarantee_sums[above]
        if quota:
            self._roles.quotas[role.name] = quota
        else:
            self._roles.quotas.pop(role.name, None)
        vectors, names = self._vectors, [*quota.guarantees, *quota.limits]
        for name in names[:MAX_QUOTA_LANES]:
            if len(vectors) < MAX_QUOTA_LANES:
                _ = vectors[name]
        self._without_lanes.pop(role, None)
        if not all(map(vectors.__contains__, names)):
            self._without_lanes[role] = None
        role.guarantee, role.limit = vectors.pack_known(quota.guarantees), vectors.pack_known(quota.limits)
        role.limited = vectors.pack_known(dict.fromkeys(quota.limits, LANE))
        for it in role.subtree():
            it.quota_path = tuple(above for above in reversed(it.path) if above.name in self._roles.quotas)
        for role_set in self.role_sets:
            role_set.set(role, role_set is self.with_quota and bool(quota))
        role.unmet_own = 0
        self._recompute(role)

    def apply_new_lanes(self) -> None:
        """Apply the quota for resources that had no lane until an agent brought them."""
        if len(self._vectors) > self._lanes_seen:
            new, self._lanes_seen = list(self._vectors)[self._lanes_seen :], len(self._vectors)
            for role in list(self._without_lanes):
                quota = self._roles.quotas[role.name]
                if not (quota.guarantees.keys().isdisjoint(new) and quota.limits.keys().isdisjoint(new)):
                    self.set(role, quota)

    def client_changed(self, client: Client, exists: bool) -> None:
        for role_set in self.role_sets:
            role_set.client_changed(client, exists)

    def consumption_changed(self, role: Role, fell: bool) -> None:
        if role.quota_path:
            self._recompute(role)
        if fell:
            self.note_more_room(role)

    # Questions

    def unconsumed(self) -> Vector:
        """Return the plain resources that are free or lent."""
        return self._vectors.beyond(self._totals.capacity, self._root.consumed)

    def surplus(self) -> Vector:
        return self._surplus(self._root)

    def overcommitment(self, extra: Extra = None) -> Vector:
        """Return how far consumption and unmet guarantees together exceed the cluster."""
        root = self._suppose(self._root, extra)[0] if extra else self._root
        return self._vectors.beyond(root.consumed + root.unmet_below, self._totals.capacity)

    def entitlement(self, role: Role) -> Vector:
        """Return how much more the role may have by right of a guarantee."""
        return sum([it.unmet_own for it in role.quota_path])

    def room(self, role: Role, extra: Extra = None) -> Vector:
        """Return how much more the role may have of plain resources."""
        root, path = self._suppose(role, extra) if extra else (self._root, role.quota_path)
        vectors, room = self._vectors, self._surplus(root)
        for it in path:
            if it.limited:
                room = vectors.least(room, self.below_limit(it, it.unmet))
            room += it.unmet_own
        for it in path[:-1]:  # A limit that was forced below the use also stops a descendant's guarantee.
            if it.limited:
                room = vectors.least(room, self.below_limit(it, 0))
        return room

    def below_limit(self, role: Role | _Supposed, besides: Vector) -> Vector:
        """Return what the role's limit leaves after its consumption and `besides`."""
        return self._vectors.beyond(role.limit, role.consumed + besides) | self._vectors.unbounded & ~role.limited

    def room_to_borrow(self, role: Role) -> Vector:
        room = self._vectors.unbounded
        for it in role.quota_path:
            room = self._vectors.least(room, self.below_limit(it, it.borrowed))
        return room

    def could_allow(self, role: Role, need: Vector) -> bool:
        """Whether quota would let the role have this much at once, if all roles had only their guarantees."""
        vectors, most = self._vectors, self._totals.capacity
        if role.quota_path or self.guarantee_sums:
            for it in reversed(role.path[:-1]):
                siblings = vectors.pack_known(self.guarantee_sums.get(parent_of(it.name), {})) - it.guarantee
                most = vectors.beyond(most, siblings + it.guarantee) + it.guarantee
                most = vectors.least(most, it.limit | vectors.unbounded & ~it.limited)
            most = vectors.beyond(most, vectors.pack_known(self.guarantee_sums.get(role.name, {})))
        return vectors.fits(need, most + role.top.reserved)

    def limiting(self, role: Role, need: Vector, *, beside_holds: bool = True) -> Role:
        """Return the lowest role whose limit leaves too little for this much, or else the root."""
        need, entitled = self._vectors.beyond(need, role.top.reserved), 0
        for it in reversed(role.quota_path):
            entitled += it.unmet_own
            if not self._vectors.fits(need + it.promised * beside_holds, self.below_limit(it, it.unmet) + entitled):
                return it
        return self._root

    def recallable(self, client: Client, loan: Grant) -> Vector:
        """Return what the client gains by taking a loan back. A guarantee's owner also gains its plain part."""
        is_owner = loan.lent & self._vectors.lanes_of(self.entitlement(client.role))
        return loan.lent + loan.plain if is_owner else loan.lent

    # Capped offers. What quota kept out of an offer lies on unwanted agents, so more room must start a rescan.

    def note_capped(self, role: Role, wanted: Vector, room: Vector, extra: Extra = None) -> None:
        vectors = self._vectors
        for it in role.quota_path:
            it.capped_lanes |= vectors.lanes_of(vectors.beyond(wanted, room))
            it.was_capped = True
        root, path = self._suppose(role, extra) if extra else (self._root, role.quota_path)
        if short := vectors.beyond(wanted, self._surplus(root) + sum([it.unmet_own for it in path])):
            self._root.capped_lanes |= vectors.lanes_of(short)
            self._root.was_capped = True

    def note_more_room(self, role: Role) -> None:
        lacked_surplus = self._root.was_capped
        if lacked_surplus:
            self.uncapped[self._root] = None
        for it in role.quota_path:
            if it.was_capped or (it.unmet_own and lacked_surplus):
                self.uncapped[it] = None

    def pop_uncapped(self) -> Role:
        role = self.uncapped.popitem()[0]
        role.was_capped = False
        return role

    def needs_rescan(self, role: Role, interested: int) -> bool:
        """Whether an `interested` client of the role now has room in a lane in which offers were capped."""
        if role.mask & interested:
            room = 0 if role in self.at_limit.roles else self.room(role)
            if role.limited:  # A limit that was forced below the use may have stopped a descendant's guarantee.
                room += self._vectors.least(role.unmet_below, self.below_limit(role, 0))
            if room & (role.capped_lanes | self._root.capped_lanes):
                return True
        role.was_capped = True  # The rescan ends before it has seen every agent, so more room must start another.
        return False

    def _surplus(self, root: Role | _Supposed) -> Vector:
        vectors, unmet = self._vectors, root.unmet_below
        # A guarantee that only a supposed consumption would meet must still be left free.
        if not (guaranteed := unmet | self._root.unmet_below):
            return vectors.unbounded
        unguaranteed_lanes = vectors.unbounded & ~vectors.lanes_of(guaranteed)
        return vectors.beyond(self._totals.capacity, root.consumed + unmet) | unguaranteed_lanes

    def _suppose(self, role: Role, extra: Mapping[Role, Vector]) -> tuple[_Supposed, Sequence[Role | _Supposed]]:
        """Return the root and the role's `quota_path` as they would be with the extra consumption."""
        copies: dict[Role, _Supposed] = {}
        for consumer, amount in extra.items():
            change = 0  # In the `unmet` of the child on the path.
            for it in consumer.path:
                if (copy := copies.get(it)) is None:
                    figures = it.consumed, it.unmet_below, it.unmet_own, it.unmet_own + it.unmet_below
                    copy = copies[it] = _Supposed(it.guarantee, it.limit, it.limited, *figures)
                copy.consumed += amount
                copy.unmet_below += change
                copy.unmet_own = self._vectors.beyond(copy.guarantee, copy.consumed + copy.unmet_below)
                change = copy.unmet_own + copy.unmet_below - copy.unmet
                copy.unmet += change
        return copies[self._root], [copies.get(it, it) for it in role.quota_path]

    def _recompute(self, role: Role) -> None:
        while (parent := role.parent) is not None:
            if role.guarantee:
                role.unmet_own = self._vectors.beyond(role.guarantee, role.consumed + role.unmet_below)
                self.below_guarantee.set(role, role.unmet_own != 0)
            if role.limited:
                self._check_limit(role)
            unmet = role.unmet_own + role.unmet_below
            parent.unmet_below += unmet - role.unmet
            role.unmet, role = unmet, parent

    def _check_limit(self, role: Role) -> None:
        left = self._vectors.beyond(role.limit, role.consumed + role.unmet_below)
        exhausted = role.limited & CPUS_AND_MEM & ~self._vectors.lanes_of(left)
        self.at_limit.set(role, exhausted != 0)
        for lane, role_set in self.out_of.items():
            role_set.set(role, exhausted & lane != 0)
        if exhausted:  # The eligible stage may now skip its clients, so `note_capped` might never be called.
            role.capped_lanes |= exhausted
            role.was_capped = True


def add_guarantees(total: dict[str, int], quota: Quota, sign: int) -> None:
    for name, amount in quota.guarantees.items():
        add_count(total, name, amount * sign)
