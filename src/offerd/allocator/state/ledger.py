"""The books: what each agent has, what is free on it, and what each client and role holds."""

from collections.abc import Iterable
from itertools import filterfalse
from typing import TYPE_CHECKING

from offerd.allocator.stages.drf import FairOrder
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Agent, Allocation, Client, Grant, Offer
from offerd.allocator.state.roles import Role, Roles
from offerd.allocator.state.shares import Shares
from offerd.allocator.state.vectors import Lanes, Packed, is_firm
from offerd.model.resources.algebra import LONG, Draft, Resources, is_long
from offerd.model.resources.kinds import Kind

if TYPE_CHECKING:
    from offerd.allocator.changes.acceptance import Acceptance

BYTES_PER_ENTRY = 512


class Ledger:
    def __init__(self, lanes: Lanes, roles: Roles, quotas: Quotas, shares: Shares, order: FairOrder) -> None:
        self._lanes, self._roles, self._quotas, self._shares = lanes, roles, quotas, shares
        self._root, self._changed = roles.root, order.changed
        self.used: Packed = 0
        self.revocable_used: Packed = 0
        self.loans: dict[Grant, None] = {}  # Offers and allocations with lent resources, oldest first.
        self.doomed: dict[Allocation, None] = {}  # Preempted, and still running.
        self.released: dict[Agent, list[Allocation]] = {}  # Not yet in `free`: see `give_back_released`.
        self.paused: dict[Acceptance, None] = {}
        self.changed_agents: set[Agent] = set()

    def set_total(self, agent: Agent, total: Resources) -> list[Role]:
        """The caller sees to `free`. Returns the roles that lost a reservation, and so may be out of use."""
        unreserved = self.replace_part(agent, agent.total, total)
        agent.total, agent.all_plain = total, all(map(is_firm, total.kinds()))
        return unreserved

    def replace_part(self, agent: Agent, old: Resources, new: Resources) -> list[Role]:
        """`set_total` for all that it has of some kinds, except that the caller sets `total` and `plain`."""
        self.changed_agents.add(agent)
        self._count_total(new, 1)
        unreserved = self._count_total(old, -1)
        agent.size += self._lanes.measure(new)[0] - self._lanes.measure(old)[0]
        agent.entries += count_entries(new) - count_entries(old)
        for resources, sign in ((new, 1), (old, -1)):
            for role, entries in reserved_entries(resources).items():
                if left := agent.reserved_entries.pop(role, 0) + entries * sign:
                    agent.reserved_entries[role] = left
        agent.volumes.replace(old, new)
        if agent.volumes.kinds or agent.shared:
            old, new = old.filter(_is_shared), new.filter(_is_shared)
            agent.shared = agent.shared - old + new if old or new else agent.shared
        return unreserved

    def recount_free(self, agent: Agent) -> None:
        """From the records, for when the running sum will not do."""
        self.released.pop(agent, None)
        grants: list[Grant] = [*agent.allocations, *agent.offers]
        accepted = [self.weigh(agent, it.remaining)[0] for it in self.paused if it.agent is agent]
        free, overdrawn = Draft(agent.total - agent.shared), False
        for taken in (*(grant.taken for grant in grants), *accepted):
            if taken in free:
                free.change(taken)
            else:
                overdrawn = True
                free.change(taken & free.part(taken.kinds()))
        agent.overdrawn = overdrawn
        self.set_free(agent, free.resources())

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
        if size == firm and agent.all_plain:
            return resources, size, firm, 0
        taken = resources.filter(lambda kind: not kind.shared)
        if lent := {kind for kind in taken.scalars if kind.revocable and kind not in agent.total.scalars}:
            taken = taken.map_kinds(lambda kind: kind.as_non_revocable if kind in lent else kind)
            return taken, size, firm, self._lanes.measure(taken)[1] - firm
        return taken, size, firm, 0

    def hold(self, client: Client, agent: Agent, resources: Resources, owner: object) -> Allocation:
        """The caller has taken the resources from an offer, or takes them from `free`. It then calls `count_use`."""
        if agent.volumes.kinds:
            resources = agent.volumes.as_created(resources)
        taken, size, firm, lent = self.weigh(agent, resources)
        if size != firm or taken is not resources:
            agent.volumes.count_holder(resources, 1)
        allocation = Allocation(client, agent, resources, taken, size, firm, lent, owner)
        agent.allocations[allocation] = client.allocations[allocation] = None
        client.last_launch = size
        self.changed_agents.add(agent)
        return allocation

    def release(self, allocation: Allocation) -> None:
        allocation.open, allocation.owner = False, None
        del allocation.agent.allocations[allocation], allocation.client.allocations[allocation]
        if allocation.size != allocation.firm or allocation.taken is not allocation.resources:
            allocation.agent.volumes.count_holder(allocation.resources, -1)
        if allocation.lent:
            self.doomed.pop(allocation, None)
        self.count_use(allocation.client, (allocation,), -1)
        agent, taken = allocation.agent, allocation.taken
        self.changed_agents.add(agent)
        if agent.entries > LONG or (taken.members and any(map(is_long, agent.free.members.values()))):
            self.released.setdefault(agent, []).append(allocation)
        else:
            self.give_back(agent, taken, allocation.size, allocation.firm + allocation.lent)

    def give_back_released(self) -> None:
        """Each addition copies all that is free, so where that is a long list, those of one turn are made together."""
        while self.released:
            agent, held = self.released.popitem()
            size, firm = sum([it.size for it in held]), sum([it.firm + it.lent for it in held])
            self.give_back(agent, Resources.sum([it.taken for it in held]), size, firm)

    def count_offer(self, offer: Offer, sign: int) -> None:
        """Add it to its client's and its roles' sums, or take it off."""
        self._count(offer.client, offer.size, offer.firm, sign)
        self.changed_agents.add(offer.agent)
        if offer.lent:
            self._count_loan(offer, sign)

    def count_accepted(self, client: Client, size: Packed, firm: Packed, lent: Packed, sign: int) -> None:
        """The same for what remains of a paused acceptance, which cannot be called in like other loans."""
        self._count(client, size, firm, sign)
        for role in client.role.path:
            role.borrowed += lent * sign

    def count_use(self, client: Client, allocations: Iterable[Allocation], sign: int) -> None:
        """The same for allocations. The roles above are walked once for them all."""
        size = firm = 0
        for allocation in allocations:
            size += allocation.size
            firm += allocation.firm
            client.tally.add(allocation.resources, sign)
            if allocation.size != allocation.firm:
                self.revocable_used += sign * self._lanes.measure(allocation.resources.filter(_is_revocable))[0]
            if allocation.lent:
                self._count_loan(allocation, sign)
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
        kinds: dict[str, int] = {}
        sizes: dict[str, Packed] = {}
        for kind in filterfalse(is_firm, total.kinds()):
            size = total.scalars[kind] * sign << self._lanes[kind.name] if kind in total.scalars else 0
            if kind.revocable:
                self._shares.total += size
            else:
                kinds[kind.role], sizes[kind.role] = kinds.get(kind.role, 0) + sign, sizes.get(kind.role, 0) + size
        reserved_for = []
        for name, size in sizes.items():
            self._shares.total += size
            self._quotas.capacity += size
            reserved_for.append(role := self._roles.ensure(name))
            for it in role.path:
                it.reservations += kinds[name]
                it.reserved += size
                it.consumed += size
            self._quotas.changed(role, sign < 0)
        return reserved_for


def count_entries(resources: Resources) -> int:
    """One for each kind, and more for one with long labels."""
    return sum(map(_entries_of, resources.kinds()))


def reserved_entries(resources: Resources) -> dict[str, int]:
    """`count_entries` of what is reserved, by top-level role."""
    counts: dict[str, int] = {}
    for kind in resources.kinds():
        if kind.reserved:
            role = kind.role.partition("/")[0]
            counts[role] = counts.get(role, 0) + _entries_of(kind)
    return counts


def _entries_of(kind: Kind) -> int:
    return 1 + len(kind.template) // BYTES_PER_ENTRY


def _is_shared(kind: Kind) -> bool:
    return kind.shared


def _is_revocable(kind: Kind) -> bool:
    return kind.revocable
