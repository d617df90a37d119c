"""What guarantees and limits allow each role now.

    consumed = reservations + firm resources in tasks and offers       (as Mesos counts; of the whole subtree)
    slack    = guarantee - consumed - what its children are owed       (never below zero)
    owed     = slack + what its children are owed

A role may take the cluster's surplus, which is what is neither consumed nor owed, and the slack of each role on its
path. What a child is owed is kept for it within each ancestor's limit too.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from offerd.allocator.changes.quotas import Promised, add_guarantees
from offerd.allocator.state.clients import Marked
from offerd.allocator.state.records import Client
from offerd.allocator.state.roles import NO_QUOTA, Quota, Role, Roles
from offerd.allocator.state.vectors import CPUS_LANE, LANE, MEM_LANE, VITAL, Lanes, Packed
from offerd.model.roles import parent_of

# Each lane slows all arithmetic, for good. Past so many, a name gets one only when an agent has the resource.
MAX_QUOTA_LANES = 16


class Quotas:
    def __init__(self, lanes: Lanes, roles: Roles) -> None:
        self._lanes, self._roles, self._root = lanes, roles, roles.root
        self.capacity: Packed = 0  # All that is not revocable.
        self.promised: Promised = defaultdict(dict)
        self._without_lanes: dict[Role, None] = {}  # Their quota names a resource that has no lane.
        self._lanes_seen = 0
        self.ruled = Marked()
        self.owed = Marked()  # With slack.
        self.capped = Marked()  # At the limit of cpus or mem.
        self.out_of = {CPUS_LANE: Marked(), MEM_LANE: Marked()}
        self.marks = (self.ruled, self.owed, self.capped, *self.out_of.values())
        self.loosened: dict[Role, None] = {}  # Those that cut an offer short, and have more room since.
        self.returning = False  # Agents are still coming back after a failover, so nothing is lent.
        self.blind = False  # So many are missing that what roles consume is unknown, and those with quota wait.

    def set(self, role: Role, quota: Quota) -> None:
        promised = self.promised[above := parent_of(role.name)]
        add_guarantees(promised, self._roles.quotas.get(role.name, NO_QUOTA), -1)
        add_guarantees(promised, quota, 1)
        if not promised:
            del self.promised[above]
        if quota:
            self._roles.quotas[role.name] = quota
        else:
            self._roles.quotas.pop(role.name, None)
        lanes, names = self._lanes, [*quota.guarantees, *quota.limits]
        for name in names[:MAX_QUOTA_LANES]:
            if len(lanes) < MAX_QUOTA_LANES:
                _ = lanes[name]
        self._without_lanes.pop(role, None)
        if not all(map(lanes.__contains__, names)):
            self._without_lanes[role] = None
        role.guarantee, role.limit = lanes.known(quota.guarantees), lanes.known(quota.limits)
        role.limited = lanes.known(dict.fromkeys(quota.limits, LANE))
        for it in role.subtree():
            it.ruled = tuple(above for above in reversed(it.path) if above.name in self._roles.quotas)
        for marked in self.marks:
            marked.set(role, marked is self.ruled and bool(quota))
        role.slack = 0
        self._review(role)

    def follow_lanes(self) -> None:
        """After an agent's total was set, which may have given a lane to a name that only quota had."""
        if len(self._lanes) > self._lanes_seen:
            new, self._lanes_seen = list(self._lanes)[self._lanes_seen :], len(self._lanes)
            for role in list(self._without_lanes):
                quota = self._roles.quotas[role.name]
                if not (quota.guarantees.keys().isdisjoint(new) and quota.limits.keys().isdisjoint(new)):
                    self.set(role, quota)

    def follow(self, client: Client, present: bool) -> None:
        for marked in self.marks:
            marked.follow(client, present)

    def changed(self, role: Role, fell: bool) -> None:
        """What it and its ancestors consume has changed."""
        if role.ruled:
            self._review(role)
        if fell:
            self.loosen(role)

    def loosen(self, role: Role) -> None:
        short_of_surplus = self._root.stinted
        if short_of_surplus:
            self.loosened[self._root] = None
        for it in role.ruled:
            if it.stinted or (it.slack and short_of_surplus):
                self.loosened[it] = None

    @contextmanager
    def pretending(self, amounts: Mapping[Role, Packed]) -> Iterator[None]:
        """As if the roles consumed so much more, or less."""
        self._shift(amounts, 1)
        try:
            yield
        finally:
            self._shift(amounts, -1)

    def unconsumed(self) -> Packed:
        """Firm resources that are free or lent."""
        return self._lanes.beyond(self.capacity, self._root.consumed)

    def surplus(self) -> Packed:
        lanes, owed = self._lanes, self._root.owed_below
        if not owed:
            return lanes.plenty
        return lanes.beyond(self.capacity, self._root.consumed + owed) | lanes.plenty & ~lanes.support(owed)

    def entitlement(self, role: Role) -> Packed:
        """How much more it may have by right of a guarantee."""
        return sum([it.slack for it in role.ruled])

    def room(self, role: Role) -> Packed:
        """How much more it may have of what is firm."""
        lanes, room = self._lanes, self.surplus()
        for it in role.ruled:
            if it.limited:
                room = lanes.least(room, self.below_limit(it, it.owed))
            room += it.slack
        for it in role.ruled[:-1]:  # A limit that was forced below the use also stops a descendant's guarantee.
            if it.limited:
                room = lanes.least(room, self.below_limit(it, 0))
        return room

    def below_limit(self, role: Role, besides: Packed) -> Packed:
        return self._lanes.beyond(role.limit, role.consumed + besides) | self._lanes.plenty & ~role.limited

    def room_to_borrow(self, role: Role) -> Packed:
        room = self._lanes.plenty
        for it in role.ruled:
            room = self._lanes.least(room, self.below_limit(it, it.borrowed))
        return room

    def could_allow(self, client: Client, need: Packed) -> bool:
        """Whether it could have so much more, if only other clients let go of what they hold."""
        lanes, role = self._lanes, client.role
        need = lanes.beyond(need + client.held, role.path[-2].reserved)
        others_are_owed = self._root.owed_below - self.entitlement(role)
        return lanes.fits(need, lanes.beyond(self.capacity, others_are_owed) + self.entitlement(role)) and all(
            lanes.fits(need & it.limited, it.limit) for it in role.ruled
        )

    def note_shortfall(self, role: Role, wanted: Packed, room: Packed) -> None:
        """An offer was cut short, so parked agents must be looked at again when there is more room."""
        lanes = self._lanes
        for it in role.ruled:
            it.withheld |= lanes.support(lanes.beyond(wanted, room))
            it.stinted = True
        if self._root.owed_below and (short := lanes.beyond(wanted, self.surplus() + self.entitlement(role))):
            self._root.withheld |= lanes.support(short)
            self._root.stinted = True

    def has_leeway(self, role: Role) -> bool:
        """Whether there is room now in a lane in which it has been short."""
        room = 0 if role in self.capped.roles else self.room(role)
        if role.limited:  # A limit that was forced below the use may have stopped a descendant's guarantee.
            room += self._lanes.least(role.owed_below, self.below_limit(role, 0))
        return bool(room & (role.withheld | self._root.withheld))

    def _shift(self, amounts: Mapping[Role, Packed], sign: int) -> None:
        for role, amount in amounts.items():
            for it in role.path:
                it.consumed += amount * sign
            self._review(role)

    def _review(self, role: Role) -> None:
        lanes = self._lanes
        while (parent := role.parent) is not None:
            if role.guarantee:
                role.slack = lanes.beyond(role.guarantee, role.consumed + role.owed_below)
                self.owed.set(role, role.slack != 0)
            if role.limited:
                self._mark_capped(role)
            owed = role.slack + role.owed_below
            parent.owed_below += owed - role.owed
            role.owed, role = owed, parent

    def _mark_capped(self, role: Role) -> None:
        left = self._lanes.beyond(role.limit, role.consumed + role.owed_below)
        exhausted = role.limited & VITAL & ~self._lanes.support(left)
        self.capped.set(role, exhausted != 0)
        for lane, marked in self.out_of.items():
            marked.set(role, exhausted & lane != 0)
        if exhausted:  # Its clients may now be passed over without a turn.
            role.withheld |= exhausted
            role.stinted = True
