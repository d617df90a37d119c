"""Fair order: weighted DRF among flat roles and among a role's frameworks, and dynamic H-DRF in role trees.

Each node keeps the children that have demand in a sorted queue. The first client is found by walking down the queues,
and only the paths of clients that changed are rated again, when an order is next asked for.

A parent's share (Bhattacharya et al., SoCC 2013, section 3.4) is taken from the sum of its children's vectors, with
each child that has demand scaled down to the least share among those. Two things differ from the paper, since a master
cannot see demand. A client has demand if it could take what is on offer now, so the caller says who has. And the
resources that count toward a parent's share are those that the clients with demand below it use.

The paper's tasks are slivers. With real ones, a parent with more leaves than tasks always has an empty leaf, so its
share would stay at zero and it would take everything. A parent's share therefore has a floor: the least that it really
holds of any scarce resource that a client with demand below it relies on, be that cpus, mem or its dominant one.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from operator import add, sub
from typing import cast

from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.clients import Demand, switched, without
from offerd.allocator.state.records import Client
from offerd.allocator.state.roles import Branch, Entry, Group, Node, Role, Roles
from offerd.allocator.state.shares import Shares
from offerd.allocator.state.vectors import VITAL, Lanes

STEPS_PER_RATING = 32
MANY_CLIENTS = 2000  # Fewer can all be rated in one turn.
RATINGS_PER_TURN = 1000
SCARCE = 0.75  # A resource is scarce if it is at least this full, next to the fullest.

# `needs` packs three counts of clients into each lane, so that one addition keeps them all.
_COUNT = (1 << 24) - 1
_USES, _RELIES_ON, _NEVER_LAUNCHED = 0, 24, 48  # The last is only in the first lane.


class FairOrder:
    def __init__(
        self,
        settings: AllocatorSettings,
        lanes: Lanes,
        roles: Roles,
        demand: Demand,
        shares: Shares,
        draw: Callable[[], float],
    ) -> None:
        self._lanes, self._roles, self._demand, self._shares, self._draw = lanes, roles, demand, shares, draw
        self._random_roles = settings.role_sorter == "random"
        self._random_frameworks = settings.framework_sorter == "random"
        self.changed: dict[Client, None] = {}  # Whoever changes what a client holds adds it here.
        self.listed = 0  # The clients that the queues take to have demand.
        self._stepped_over, self._is_behind = 0, False
        self._flat = 0  # Those in a top-level role without children: their demand changes nobody's share.

    def first(self, view: int, among: int) -> Client:
        """The first of `among`, which is not empty, if the clients with demand are `view`, which includes them."""
        if among.bit_count() == 1:
            return self._demand.clients[among.bit_length() - 1]
        self._bring_up_to_date(view)
        node: Branch = self._roles.root
        while type(node) is Role:
            node = cast("Branch", self._choose(node.queue, among, self._random_roles))
        return cast("Client", self._choose(node.queue, among, self._random_frameworks))

    def expect(self, mask: int) -> None:
        """These clients are about to have demand, so `catch_up` may as well rate them."""
        self.changed.update(dict.fromkeys(self._demand.members(without(mask, self.listed))))
        self.listed |= mask

    def catch_up(self) -> bool:
        """Do a part of the rating that `first` would do all at once. Returns whether none is left."""
        if len(self._demand.clients) < MANY_CLIENTS:
            return True
        if not self._is_behind:
            self._rescale()
        if self._roles.reshaped:
            self._follow_reshaping()
        self._mark_changed()
        self._is_behind = self._rate_some(self._roles.root, RATINGS_PER_TURN) <= 0
        return not self._is_behind

    def add(self, client: Client) -> None:
        role = client.role
        self._flat = switched(self._flat, client.mask, not role.is_in_tree)
        if len(role.own.clients) == 2:  # The first was not rated while it was alone.
            self.changed.update(role.own.clients)

    def remove(self, client: Client) -> None:
        group = client.role.own
        self.listed = without(self.listed, client.mask)
        self.changed.pop(client, None)
        _dequeue(group, client)
        if client in group.stale:
            group.stale = [it for it in group.stale if it is not client]
        group.needs -= client.needs
        for role in client.role.path:
            if role.newcomer is client:
                role.newcomer = None
        self.touch(client.role)

    def remove_role(self, role: Role, parent: Role) -> None:
        parent.stale.pop(role, None)
        _withdraw(parent, role)
        _dequeue(parent, role)
        role.stale.clear()
        role.queue.clear()
        role.entry = role.own.entry = None
        if parent.parent:
            self.touch(parent)

    def touch(self, role: Role) -> None:
        """Have it and its ancestors rated again."""
        role.stale[role.own] = None
        while (parent := role.parent) is not None and role not in parent.stale:
            parent.stale[role] = None
            role = parent

    def _choose(self, queue: list[Entry], among: int, at_random: bool) -> Node:
        if not at_random:
            for steps, entry in enumerate(queue):
                if entry[3].mask & among:
                    self._stepped_over += steps
                    return entry[3]
        nodes = [entry[3] for entry in queue if entry[3].mask & among]
        self._stepped_over += len(queue) - len(nodes)
        left = self._draw() * sum(node.weight for node in nodes)
        for node in nodes:
            if (left := left - node.weight) < 0:
                return node
        return nodes[-1]

    def _bring_up_to_date(self, view: int) -> None:
        demand, changed = self._demand, self.changed
        self._rescale()
        if self._roles.reshaped:
            self._follow_reshaping()
        # Flat clients stay listed when they have no demand, until stepping over them has cost more than to remove them.
        listed = view | self.listed & self._flat
        if (
            self._stepped_over > STEPS_PER_RATING
            and self._stepped_over > STEPS_PER_RATING * (listed ^ view).bit_count()
        ):
            listed, self._stepped_over = view, 0
        if listed != self.listed:
            changed.update(dict.fromkeys(demand.members(listed ^ self.listed)))
            self.listed = listed
        self._mark_changed()
        self._rate_children(self._roles.root)

    def _mark_changed(self) -> None:
        for client in self.changed:
            client.role.own.stale.append(client)
            self.touch(client.role)
        self.changed.clear()

    def _rate_some(self, role: Role, most: int) -> int:
        """`_rate_children`, until so many roles are rated. Returns how many of those are left over."""
        taken: dict[Role | Group, None] = {}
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

    def _follow_reshaping(self) -> None:
        for role in self._roles.reshaped:
            self._flat = switched(self._flat, role.mask, not role.is_in_tree)
            self.changed.update(role.own.clients)
            self.touch(role)
        self._roles.reshaped.clear()

    def _rescale(self) -> None:
        if self._shares.rescale(len(self._demand.clients)):
            self.changed.update(dict.fromkeys(self._demand.members(self.listed)))
            for role in self._roles.by_name.values():
                role.part = role.own.part = None
                role.rescaled, role.plain = [], []
                role.needs = 0
                self.touch(role)

    def _rate_children(self, role: Role) -> None:
        sums = role.parent is not None and bool(role.children)
        for child in role.stale:
            if child.part is not None:
                _withdraw(role, child)
            _dequeue(role, child)
            if isinstance(child, Role):
                self._rate_role(child)
            else:
                self._rate_group(child, role)
            if child.queue:
                # A lone child has nobody to be compared with.
                key = (
                    self._shares.key(child, (child if isinstance(child, Role) else role).name, None)
                    if role.children
                    else 0
                )
                child.entry = (key, child.served, child.serial, child)
                insort(role.queue, child.entry)
            if sums:
                _contribute(role, child)
        role.stale.clear()

    def _rate_role(self, role: Role) -> None:
        self._rate_children(role)
        if not role.children:
            role.vector, role.wants = role.own.vector, role.own.needs
            role.share, role.step = role.own.share / role.weight, role.own.step / role.weight
            return
        role.wants = role.needs
        if not role.queue:
            role.vector, role.share = role.plain, 0.0
            return
        first = cast("Branch", role.queue[0][3])
        role.vector = _scaled(role, first.share)
        floor = self._floor(role)
        if first.step:  # A child that is more than a task behind is starving, and its parent must not look content.
            floor = min(floor, max(self._entries(_scaled(role, first.share + first.step), role.needs), default=0.0))
        role.share = max([floor, *self._entries(role.vector, role.needs >> _USES)]) / role.weight
        role.step = first.step * first.weight / role.weight

    def _floor(self, role: Role) -> float:
        # A client that never launched may need anything. One at a time is given the benefit of the doubt.
        if role.needs >> _NEVER_LAUNCHED & _COUNT and not (role.newcomer and role.newcomer.held):
            return 0.0
        real = self._shares.vector(role)
        if not (held := self._entries(real, relied_on := role.needs >> _RELIES_ON)):
            return max(real, default=0.0)
        taken = self._entries(self._shares.vector(self._roles.root), relied_on)
        scarce = SCARCE * max(taken)
        return min([part for part, of_all in zip(held, taken, strict=True) if of_all >= scarce])

    def _entries(self, vector: list[float], counts: int) -> list[float]:
        return [part for part, shift in zip(vector, self._shares.shifts, strict=True) if counts >> shift & _COUNT]

    def _needs(self, client: Client) -> int:
        if not (used := client.used or client.last_launch):
            return 1 << _NEVER_LAUNCHED
        uses = self._lanes.ones(used)
        return uses << _USES | (uses & VITAL | 1 << self._shares.dominant(used)[1]) << _RELIES_ON

    def _rate_group(self, group: Group, role: Role) -> None:
        shares, alone, nested = self._shares, len(group.clients) == 1, role.is_in_tree
        for client in group.stale:
            _dequeue(group, client)
            needs = 0
            if client.mask & self.listed:
                key = 0.0
                if not alone:
                    client.share = max(shares.vector(client), default=0.0)
                    key = shares.key(client, role.name, client.framework.name)
                client.entry = (key, client.served, client.serial, client)
                insort(group.queue, client.entry)
                if nested:
                    needs = self._needs(client)
            group.needs += needs - client.needs
            client.needs = needs
        group.stale.clear()
        group.vector, group.wants = shares.vector(group), group.needs
        group.share = max(group.vector, default=0.0)
        if nested and group.queue:
            group.step = shares.dominant(cast("Client", group.queue[0][3]).last_launch)[0]


def _scaled(role: Role, share: float) -> list[float]:
    """Its vector, with each child that has demand taken to have this share."""
    return [share * scaled + plain for scaled, plain in zip(role.rescaled, role.plain, strict=True)]


def _dequeue(parent: Branch, child: Node) -> None:
    if child.entry is not None:
        del parent.queue[bisect_left(parent.queue, child.entry)]
        child.entry = None


def _contribute(role: Role, child: Branch) -> None:
    if not role.plain:
        role.plain = role.rescaled = [0.0] * len(child.vector)
    role.needs += child.wants
    if child.entry is None:
        child.part = child.vector
        role.plain = list(map(add, role.plain, child.part))
    else:
        scale = 1 / child.share if child.share > 1e-12 else 0.0
        child.part = [fraction * scale for fraction in child.vector]
        role.rescaled = list(map(add, role.rescaled, child.part))


def _withdraw(role: Role, child: Branch) -> None:
    """Undo `_contribute`, before the child leaves the queue."""
    if child.part is None:
        return
    role.needs -= child.wants
    if child.entry is None:
        role.plain = list(map(sub, role.plain, child.part))
    else:
        role.rescaled = list(map(sub, role.rescaled, child.part))
    child.part = None
