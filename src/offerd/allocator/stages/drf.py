"""Fair order: weighted DRF among flat roles and among a role's frameworks, and dynamic H-DRF in role trees.

To *rate* a node is to compute its share and put it in its place. Each node keeps the children that have demand in a
sorted queue. The first client is found by walking down the queues, and only the paths of clients that changed are
rated again, when an order is next asked for.

Equal shares go to the node that was served longest ago, and then to the older one. A queue entry is therefore
`(key, served, serial, node)`.

A parent's share (Bhattacharya et al., SoCC 2013, section 3.4) is taken from the sum of its children's vectors, with
each child that has demand scaled down to the least share among those. Two things differ from the paper, since a master
cannot see demand. A client has demand if it could take what is on offer now, so the caller says who has. And the
resources that count toward a parent's share are those that the clients with demand below it use.

The paper assumes infinitely small tasks. With real ones, a parent with more children than tasks always has a child with
nothing. Its other children would be scaled down to zero, and the parent would go first for ever. A parent's share
therefore has a *floor*, which is the smallest fraction that it really has of a resource that is both:

- *relied on*: cpus, mem or the dominant resource, in the tasks of a client with demand below the parent; and
- *scarce*: across the cluster, at least 75% (`SCARCE`) as full as the fullest resource that is relied on.

Say that a parent has 40% of the cpus and 20% of the mem, and that all cpus are taken. If half of the cluster's mem is
taken, only cpus are scarce and the floor is 0.4. If 80% is, both are scarce and the floor is 0.2.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from math import inf
from operator import add, sub
from typing import Any

from offerd.allocator.constants import SCARCE, UNNOTICED_DISCOUNT
from offerd.allocator.state import State
from offerd.allocator.state.clients import switched, without
from offerd.allocator.state.records import Branch, Client, ClientGroup, Node, Role
from offerd.allocator.state.structures.vectors import CPUS_AND_MEM

SKIPS_PER_RATING = 32  # Skipping this many queue entries costs as much as rating one client.
MANY_CLIENTS = 2000  # Fewer can all be rated in one turn.
RATINGS_PER_TURN = 400

# `needs` packs three counts of clients into each lane, so that one addition keeps them all: those that use the
# resource, those that rely on it (see the floor, above), and those that never launched.
_COUNT = (1 << 24) - 1
_USES, _RELIES_ON, _NEVER_LAUNCHED = 0, 24, 48  # The last is only in the first lane.


class DRFSorter:
    def __init__(self, state: State, draw: Callable[[], float]) -> None:
        self._vectors, self._roles, self._clients = state.vectors, state.roles, state.clients
        self._shares, self._to_rate, self._draw = state.shares, state.clients.to_rate, draw
        self._random_roles = state.settings.role_sorter == "random"
        self._random_frameworks = state.settings.framework_sorter == "random"
        self.listed = 0  # The clients that the queues take to have demand.
        self.skipped = 0  # Queue entries that picks have passed over, since clients without demand were last shed.
        self._is_behind = False
        self.is_large = False  # It has too many clients to rate them all in one turn.
        self.flat = 0  # Clients in a top-level role without children: their demand changes nobody's share.
        self._fullness: list[float] | None = None  # The root's fractions, for all ratings of one pass.

    def first(self, among: int, with_demand: int) -> Client:
        """Return the first client of `among`, which must be a part of `with_demand`, and not empty."""
        if among.bit_count() == 1:
            return self._clients.by_index[among.bit_length() - 1]
        self._bring_up_to_date(with_demand)
        node: Any = self._roles.root
        while type(node) is Role:
            node = self._choose(node, among, self._random_roles) if node.children else node.own
        client: Client = self._choose(node, among, self._random_frameworks)
        return client

    def is_ready(self, with_demand: int) -> bool:
        """Whether `first` would have few clients to rate. If not, they are left to `catch_up`."""
        self._list(with_demand, may_shed=True)
        return len(self._to_rate) <= RATINGS_PER_TURN

    def is_discounted(self, role: Role) -> bool:
        """Whether a child with little has a parent on the role's path rated at noticeably less than it really has."""
        return any(it.is_discounted for it in role.path if it.children)

    def mark_served(self, client: Client) -> int:
        """Put the client and its roles last among equal shares. Return the serial of the offer that it is getting."""
        client.served = client.role.own.served = serial = next(self._roles.serials)
        newcomer = None if client.next_task else client
        for role in client.role.path:
            role.served, role.newcomer = serial, newcomer
        return serial

    def expect(self, mask: int) -> None:
        """Let `catch_up` rate these clients ahead of time, since they are about to have demand."""
        self._to_rate.update(dict.fromkeys(self._clients.members(without(mask, self.listed))))
        self.listed |= mask

    def catch_up(self) -> bool:
        """Do a part of the rating that `first` would do all at once. Return whether none is left."""
        if not self.is_large:
            return True
        if not self._is_behind:
            self._rescale()
        if self._roles.reshaped:
            self._update_reshaped_roles()
        self._mark_changed()
        self._fullness = None
        self._is_behind = self._rate_some(self._roles.root, RATINGS_PER_TURN) <= 0
        return not self._is_behind

    def add(self, client: Client) -> None:
        role = client.role
        self.flat = switched(self.flat, client.mask, not role.is_in_tree)
        self.is_large = len(self._clients.by_index) >= MANY_CLIENTS
        if len(role.own.clients) == 2:  # The first was not rated while it was alone.
            self._to_rate.update(role.own.clients)

    def remove(self, client: Client) -> None:
        group, self.is_large = client.role.own, len(self._clients.by_index) > MANY_CLIENTS
        self.listed = without(self.listed, client.mask)
        self._to_rate.pop(client, None)
        _dequeue(group, client)
        if client in group.stale:
            group.stale = [it for it in group.stale if it is not client]
        group.needs -= client.needs
        for role in client.role.path:
            if role.newcomer is client:
                role.newcomer = None
        self.mark_stale(client.role)

    def remove_role(self, role: Role, parent: Role) -> None:
        parent.stale.pop(role, None)
        _subtract_from_parent(parent, role)
        _dequeue(parent, role)
        role.stale.clear()
        role.queue.clear()
        role.entry = role.own.entry = None
        if parent.parent:
            self.mark_stale(parent)

    def mark_stale(self, role: Role) -> None:
        """Have the role and its ancestors rated again."""
        role.stale[role.own] = None
        while (parent := role.parent) is not None and role not in parent.stale:
            parent.stale[role] = None
            role = parent

    def _choose(self, parent: Branch, among: int, at_random: bool) -> Any:
        """Return the first child with a client of `among` below it, or else draw such a child by weight."""
        queue, cursor = parent.queue, parent.cursor
        if not at_random:
            # Callers rule out one client after another, and would otherwise skip them all again each time.
            start = bisect_left(queue, cursor[1]) if cursor and among & cursor[0] == among else 0
            for place in range(start, len(queue)):
                if (entry := queue[place])[3].mask & among:
                    self.skipped += place - start
                    if place > SKIPS_PER_RATING:
                        parent.cursor = among, entry[:3]
                    return entry[3]
        nodes = [entry[3] for entry in queue if entry[3].mask & among]
        self.skipped += len(queue) - len(nodes)
        left = self._draw() * sum(node.weight for node in nodes)
        for node in nodes:
            if (left := left - node.weight) < 0:
                return node
        return nodes[-1]

    def _bring_up_to_date(self, with_demand: int) -> None:
        self._rescale()
        if self._roles.reshaped:
            self._update_reshaped_roles()
        self._list(with_demand, may_shed=not self.is_large)  # A large sorter sheds where it can pause, in `is_ready`.
        if self._to_rate:
            self._mark_changed()
        if self._roles.root.stale:
            self._fullness = None
            self._rate_children(self._roles.root)

    def _list(self, with_demand: int, may_shed: bool) -> None:
        # Flat clients stay listed when they have no demand, until skipping them has cost more than to shed them.
        listed = with_demand | self.listed & self.flat
        skipped = self.skipped if may_shed else 0
        if skipped > SKIPS_PER_RATING and skipped > SKIPS_PER_RATING * (listed ^ with_demand).bit_count():
            listed, self.skipped = with_demand, 0
        if listed != self.listed:
            for client in self._clients.members(listed ^ self.listed):
                self._to_rate[client] = None
            self.listed = listed

    def _mark_changed(self) -> None:
        for client in self._to_rate:
            client.role.own.stale.append(client)
            self.mark_stale(client.role)
        self._to_rate.clear()

    def _rate_some(self, role: Role, most: int) -> int:
        """Do `_rate_children` for at most `most` roles, and return how much of that budget is left."""
        taken: dict[Role | ClientGroup, None] = {}
        for child in role.stale:
            if isinstance(child, Role) and child.children:
                most = self._rate_some(child, most)
            if most <= 0:
                break
            taken[child], most = None, most - 1
        for child in taken:
            del role.stale[child]
        later, role.stale = role.stale, taken
        self._rate_children(role)
        role.stale = later
        return most

    def _update_reshaped_roles(self) -> None:
        for role in self._roles.reshaped:
            self.flat = switched(self.flat, role.mask, not role.is_in_tree)
            self._to_rate.update(role.own.clients)
            _subtract_from_parent(role, role.own)
            _dequeue(role, role.own)
            self.mark_stale(role)
        self._roles.reshaped.clear()

    def _rescale(self) -> None:
        if self._shares.rescale(len(self._clients.by_index)):
            self._to_rate.update(dict.fromkeys(self._clients.members(self.listed)))
            for role in self._roles.by_name.values():
                role.added_fractions = role.own.added_fractions = None
                role.rescaled, role.unscaled = [], []
                role.needs = 0
                self.mark_stale(role)

    def _rate_children(self, role: Role) -> None:
        """Rate the stale children of a role that has child roles, and put those with demand back in its queue."""
        for child in role.stale:
            _subtract_from_parent(role, child)
            _dequeue(role, child)
            if not isinstance(child, Role):
                name, has_demand = role.name, self._rate_group(child, role)
            else:
                name, has_demand = child.name, self._rate_parent(child) if child.children else self._rate_leaf(child)
            if has_demand:
                _enqueue(role, child, self._shares.key(child, name, None))
            if role.parent is not None:
                _add_to_parent(role, child)
        role.stale.clear()

    def _rate_leaf(self, role: Role) -> bool:
        """A role without child roles has the share of its own group. Like the next two, return if it has demand."""
        has_demand = self._rate_group(own := role.own, role)
        role.stale.clear()
        role.fractions, role.added_needs = own.fractions, own.needs
        role.share, role.next_task_share = own.share / role.weight, own.next_task_share / role.weight
        return has_demand

    def _rate_parent(self, role: Role) -> bool:
        self._rate_children(role)
        role.added_needs = needs = role.needs
        if not role.queue:
            role.fractions, role.share, role.is_discounted = role.unscaled, 0.0, False
            return False
        first: Any = role.queue[0][3]
        real, after_next_task = self._shares.fractions(role), first.share + first.next_task_share
        role.fractions = []
        share = next_share = real_share = 0.0  # Each is the largest fraction of a resource that counts.
        for lane, shift in enumerate(self._shares.shifts):
            scaled, unscaled = role.rescaled[lane], role.unscaled[lane]
            role.fractions.append(fraction := first.share * scaled + unscaled)
            if needs >> shift + _USES & _COUNT:
                if fraction > share:
                    share = fraction
                if (fraction := after_next_task * scaled + unscaled) > next_share:
                    next_share = fraction
                if real[lane] > real_share:
                    real_share = real[lane]
        # The floor must not starve a child, so it is at most the share that the first child's next task leads to.
        floor = self._floor(role, real)
        if first.next_task_share and next_share < floor:
            floor = next_share
        if floor > share:
            share = floor
        role.share, role.is_discounted = share / role.weight, share < real_share * (1 - UNNOTICED_DISCOUNT)
        role.next_task_share = first.next_task_share * first.weight / role.weight
        return True

    def _floor(self, role: Role, fractions: list[float]) -> float:
        """Return the least share that a parent is taken to have, as the top of this file explains."""
        has_new_client = role.needs >> _NEVER_LAUNCHED & _COUNT
        if has_new_client and not (role.newcomer and role.newcomer.granted):
            return 0.0  # A client that never launched may need anything, so one at a time is served with no floor.
        fullness = self._fullness = self._fullness or self._shares.fractions(self._roles.root)
        relied_on, fullest, floor = [], 0.0, inf
        for lane, shift in enumerate(self._shares.shifts):
            if role.needs >> shift + _RELIES_ON & _COUNT:
                relied_on.append(lane)
                if fullness[lane] > fullest:
                    fullest = fullness[lane]
        for lane in relied_on:
            if fullness[lane] >= SCARCE * fullest and fractions[lane] < floor:
                floor = fractions[lane]
        return floor if relied_on else max(fractions, default=0.0)

    def _needs(self, client: Client) -> int:
        if not (used := client.used or client.next_task):
            return 1 << _NEVER_LAUNCHED
        uses = self._vectors.ones(used)
        return uses << _USES | (uses & CPUS_AND_MEM | 1 << self._shares.dominant(used)[1]) << _RELIES_ON

    def _rate_group(self, group: ClientGroup, role: Role) -> bool:
        shares, alone, nested = self._shares, len(group.clients) == 1, role.is_in_tree
        for client in group.stale:
            if not (has_demand := client.mask & self.listed):
                _dequeue(group, client)
            elif not alone:
                _dequeue(group, client)
                client.share = max(shares.fractions(client), default=0.0)
                _enqueue(group, client, shares.key(client, role.name, client.framework.name))
            elif client.entry is None:
                _enqueue(group, client, 0.0)
            needs = self._needs(client) if has_demand and nested else 0
            group.needs += needs - client.needs
            client.needs = needs
        group.stale.clear()
        group.fractions, group.added_needs = shares.fractions(group), group.needs
        group.share = max(group.fractions) if group.fractions else 0.0
        if nested and group.queue:
            first: Any = group.queue[0][3]
            group.next_task_share = shares.dominant(first.next_task)[0]
        return bool(group.queue)


def _enqueue(parent: Branch, child: Node, key: float) -> None:
    child.entry = entry = (key, child.served, child.serial, child)
    insort(parent.queue, entry)
    if parent.cursor and entry < parent.cursor[1] and child.mask & parent.cursor[0]:
        parent.cursor = parent.cursor[0], entry[:3]


def _dequeue(parent: Branch, child: Node) -> None:
    if child.entry is not None:
        del parent.queue[bisect_left(parent.queue, child.entry)]
        child.entry = None


def _add_to_parent(role: Role, child: Branch) -> None:
    if not role.unscaled:
        role.unscaled = role.rescaled = [0.0] * len(child.fractions)
    role.needs += child.added_needs
    if child.entry is None:
        child.added_fractions = child.fractions
        role.unscaled = list(map(add, role.unscaled, child.added_fractions))
    else:
        scale = 1 / child.share if child.share > 1e-12 else 0.0
        child.added_fractions = [fraction * scale for fraction in child.fractions]
        role.rescaled = list(map(add, role.rescaled, child.added_fractions))


def _subtract_from_parent(role: Role, child: Branch) -> None:
    """Undo `_add_to_parent`, before the child leaves the queue."""
    if child.added_fractions is None:
        return
    role.needs -= child.added_needs
    if child.entry is None:
        role.unscaled = list(map(sub, role.unscaled, child.added_fractions))
    else:
        role.rescaled = list(map(sub, role.rescaled, child.added_fractions))
    child.added_fractions = None
