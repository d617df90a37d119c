"""Sets of clients, as masks: who wants offers, and on what subscription."""

from collections.abc import Iterator
from heapq import heappop, heappush

from offerd.allocator.state.records import Agent, Client
from offerd.allocator.state.roles import Role


class Demand:
    def __init__(self) -> None:
        self.clients: dict[int, Client] = {}
        self._spare_indexes: list[int] = []  # A heap, so that masks stay short.

        self.offerable = 0  # Active, subscribed to the role, and not suppressed.
        self.asking = 0  # With an open request.
        self.idle = 0
        self.last = 0  # Lost a contested offer, and has answered none since.
        self.laden = 0  # With several offers unanswered.
        self.wanting = 0  # Has not declined since it last subscribed, revived, requested or launched.

        self.gpus = 0
        self.regions = 0
        self.borrowers = 0
        self.own_minimum = 0

    def new_index(self) -> int:
        return heappop(self._spare_indexes) if self._spare_indexes else len(self.clients)

    def update(self, client: Client) -> None:
        """Follow a change in its framework's subscription, suppression or activity."""
        framework, role, bit = client.framework, client.role.name, client.mask
        subscription = framework.subscription
        offerable = framework.active and role in subscription.roles and role not in framework.suppressed_roles
        self.offerable = switched(self.offerable, bit, offerable)
        self.gpus = switched(self.gpus, bit, subscription.gpus)
        self.regions = switched(self.regions, bit, subscription.regions)
        self.borrowers = switched(self.borrowers, bit, subscription.revocable)
        self.own_minimum = switched(self.own_minimum, bit, role in subscription.minimums)

    def remove(self, client: Client) -> None:
        """It is no longer offerable or asking, and `update` sets the other masks for the next owner of the bit."""
        others = ~client.mask
        self.idle &= others
        self.last &= others
        self.wanting &= others
        del self.clients[client.index]
        heappush(self._spare_indexes, client.index)

    def is_only_idle(self) -> bool:
        return not self.asking and self.offerable & self.idle == self.offerable

    def capable(self, agent: Agent, mask: int) -> int:
        """Those that may be offered an agent with GPUs, or in another region, if this is one."""
        if agent.gpu:
            mask &= self.gpus
        if agent.remote:
            mask &= self.regions
        return mask

    def members(self, mask: int) -> Iterator[Client]:
        while mask:
            client = self.clients[mask.bit_length() - 1]
            mask ^= client.mask
            yield client


class Marked:
    """Some roles, and the mask of all clients at or below any of them."""

    def __init__(self) -> None:
        self.roles: dict[Role, None] = {}
        self.mask = 0
        self._below: dict[Role, set[Role]] = {}

    def set(self, role: Role, marked: bool) -> None:
        if marked == (role in self.roles):
            return
        ancestors = role.path[1:-1]
        if marked:
            self.roles[role] = None
            self.mask |= role.mask
            for ancestor in ancestors:
                self._below.setdefault(ancestor, set()).add(role)
            return
        del self.roles[role]
        for ancestor in ancestors:
            self._below[ancestor].remove(role)
            if not self._below[ancestor]:
                del self._below[ancestor]
        if self.roles.keys().isdisjoint(ancestors):
            self.mask ^= role.mask
            for descendant in self._below.get(role, ()):
                self.mask |= descendant.mask

    def follow(self, client: Client, present: bool) -> None:
        self.mask = switched(self.mask, client.mask, present and not self.roles.keys().isdisjoint(client.role.path))


def switched(mask: int, bits: int, on: bool) -> int:
    return mask | bits if on else without(mask, bits)


def without(mask: int, bits: int) -> int:
    """Quicker than `mask & ~bits`, which makes a negative number as long as the longer of the two."""
    return mask ^ mask & bits if bits else mask
