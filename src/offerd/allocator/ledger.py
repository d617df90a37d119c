"""The books: what each agent has, what is free on it, and what each client and role holds."""

from collections.abc import Iterable
from itertools import filterfalse

from offerd.allocator.lanes import Lanes, Packed, is_firm
from offerd.allocator.order import FairOrder
from offerd.allocator.quota import Quotas
from offerd.allocator.records import Agent, Client, Grant, Holding, Offer
from offerd.allocator.shares import Shares
from offerd.allocator.tree import Role, Roles
from offerd.model.kinds import Kind
from offerd.model.resources import NOTHING, Resources


class Ledger:
    def __init__(self, lanes: Lanes, roles: Roles, quotas: Quotas, shares: Shares, order: FairOrder) -> None:
        self._lanes, self._roles, self._quotas, self._shares = lanes, roles, quotas, shares
        self._root, self._changed = roles.root, order.changed
        self.used: Packed = 0
        self.revocable_used: Packed = 0
        self.loans: dict[Grant, None] = {}  # Offers and holdings with lent resources, oldest first.
        self.doomed: dict[Holding, None] = {}  # Preempted, and still running.

    def set_total(self, agent: Agent, total: Resources) -> list[Role]:
        """The caller sees to `free`. Returns the roles that lost a reservation, and so may be out of use."""
        agent.plain = all(map(is_firm, total.kinds()))
        self._count_total(total, 1)
        unreserved = self._count_total(agent.total, -1)
        agent.total, agent.size = total, self._lanes.measure(total)[0]
        agent.shared = NOTHING if agent.plain else total.filter(lambda kind: kind.shared)
        return unreserved

    def recount_free(self, agent: Agent) -> None:
        """From the records, for when the running sum will not do."""
        exclusive = agent.total - agent.shared
        grants: list[Grant] = [*agent.holdings, *agent.offers]
        free, overdrawn = exclusive, False
        for grant in grants:
            overdrawn = overdrawn or grant.taken not in free
            free -= free & grant.taken
        agent.overdrawn = overdrawn
        self.set_free(agent, free)

    def set_free(self, agent: Agent, free: Resources) -> None:
        agent.free = free
        agent.free_size, agent.free_firm = self._lanes.measure(free)

    def give_back(self, agent: Agent, taken: Resources, size: Packed, firm: Packed) -> None:
        """`firm` includes what was lent."""
        if agent.overdrawn:
            self.recount_free(agent)
        else:
            agent.free += taken
            agent.free_size += size
            agent.free_firm += firm

    def weigh(self, agent: Agent, resources: Resources) -> tuple[Resources, Packed, Packed, Packed]:
        """The `taken`, `size`, `firm` and `lent` of a grant."""
        size, firm = self._lanes.measure(resources)
        if size == firm and agent.plain:
            return resources, size, firm, 0
        taken = resources.filter(lambda kind: not kind.shared)
        if any(kind.volume_id for kind in taken.scalars):
            taken = taken.spelled_as(agent.total)
        if lent := {kind for kind in taken.scalars if kind.revocable and kind not in agent.total.scalars}:
            taken = taken.map_kinds(lambda kind: kind.as_firm if kind in lent else kind)
            return taken, size, firm, self._lanes.measure(taken)[1] - firm
        return taken, size, firm, 0

    def hold(self, client: Client, agent: Agent, resources: Resources, owner: object) -> Holding:
        """The caller has taken the resources from an offer, or takes them from `free`. It then calls `count_use`."""
        taken, size, firm, lent = self.weigh(agent, resources)
        holding = Holding(client, agent, resources, taken, size, firm, lent, owner)
        agent.holdings[holding] = client.holdings[holding] = None
        client.last_launch = size
        return holding

    def release(self, holding: Holding) -> None:
        holding.open, holding.owner = False, None
        del holding.agent.holdings[holding], holding.client.holdings[holding]
        if holding.lent:
            self.doomed.pop(holding, None)
        self.count_use(holding.client, (holding,), -1)
        self.give_back(holding.agent, holding.taken, holding.size, holding.firm + holding.lent)

    def count_offer(self, offer: Offer, sign: int) -> None:
        """Add it to its client's and its roles' sums, or take it off."""
        self._count(offer.client, offer.size, offer.firm, sign)
        if offer.lent:
            self._count_loan(offer, sign)

    def count_use(self, client: Client, holdings: Iterable[Holding], sign: int) -> None:
        """The same for holdings. The roles above are walked once for them all."""
        size = firm = 0
        for holding in holdings:
            size += holding.size
            firm += holding.firm
            client.tally.add(holding.resources, sign)
            if holding.size != holding.firm:
                self.revocable_used += sign * self._lanes.measure(holding.resources.filter(_is_revocable))[0]
            if holding.lent:
                self._count_loan(holding, sign)
        self._count(client, size, firm, sign)
        size *= sign
        client.used += size
        self.used += size

    def _count(self, client: Client, size: Packed, firm: Packed, sign: int) -> None:
        role = client.role
        if sign < 0:
            size, firm = -size, -firm
        if self._shares.half_life:
            for node in (client, role.own, *role.path):
                self._shares.age(node)
        self._changed[client] = None
        client.held += size
        role.own.held += size
        for it in role.path:
            it.held += size
            it.consumed += firm
        if role.ruled or self._root.stinted:
            self._quotas.changed(role, sign < 0)

    def _count_loan(self, grant: Grant, sign: int) -> None:
        grant.agent.lent += grant.lent * sign
        for role in grant.client.role.path:
            role.borrowed += grant.lent * sign
        if sign > 0:
            self.loans[grant] = None
        else:
            del self.loans[grant]

    def _count_total(self, total: Resources, sign: int) -> list[Role]:
        firm = self._lanes.measure(total)[1] * sign
        self._shares.total += firm
        self._quotas.capacity += firm
        reserved_for = []
        for kind in filterfalse(is_firm, total.kinds()):
            size = total.scalars[kind] * sign << self._lanes[kind.name] if kind in total.scalars else 0
            self._shares.total += size
            if kind.revocable:
                continue
            self._quotas.capacity += size
            reserved_for.append(role := self._roles.ensure(kind.role))
            for it in role.path:
                it.reservations += sign
                it.reserved += size
                it.consumed += size
            self._quotas.changed(role, sign < 0)
        return reserved_for


def _is_revocable(kind: Kind) -> bool:
    return kind.revocable
