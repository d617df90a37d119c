"""What of an agent's free resources a client may be offered. Allocation, contests and explanations all ask here."""

from collections import Counter
from typing import NamedTuple

from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.stages.delegation import Delegation
from offerd.allocator.stages.order import Precedence
from offerd.allocator.state.clients import Demand, without
from offerd.allocator.state.filters import refusers
from offerd.allocator.state.holds import Plan
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Agent, Client, Grant
from offerd.allocator.state.roles import Role, Roles
from offerd.allocator.state.subscription import Subscription, meets
from offerd.allocator.state.vectors import CPUS_LANE, MEM_LANE, VITAL, Lanes, Packed, is_firm
from offerd.model.resources.algebra import NOTHING, Resources
from offerd.model.roles import DEFAULT_ROLE, lineage

FEW = 4  # So many clients are quicker to try one by one than to rule out together.
MANY_KINDS = 200


class _Seen(NamedTuple):
    """The last large pool. Clients below the same reservations, and of equal capabilities, can use the same part."""

    pool: Resources
    shared: Resources
    roles: set[str]
    usable: dict[tuple[str, bool, bool, bool], Resources]


class Cutter:
    def __init__(
        self,
        settings: AllocatorSettings,
        lanes: Lanes,
        roles: Roles,
        demand: Demand,
        quotas: Quotas,
        precedence: Precedence,
    ) -> None:
        self._minimum, self._lanes, self._demand, self._quotas = settings.min_allocatable, lanes, demand, quotas
        self._roles, self._root, self._precedence = roles.by_name, roles.root, precedence
        self.plans: dict[Client, Plan] = {}
        self.delegation = Delegation(lanes)
        self._seen: _Seen | None = None

    def takers(self, agent: Agent) -> int:
        """A quick first test for all clients at once. It keeps all that could take an offer, and perhaps a few more."""
        demand = self._demand
        mask = without(demand.offerable, agent.unmatched)
        if agent.gpu or agent.remote or self._quotas.blind:
            mask = self.allowed(agent, mask)
        if not mask:
            return 0
        common, favoured = agent.free, 0  # What anybody could be offered at most, and who could be offered more.
        if not agent.all_plain or self._root.owed_below or agent.plan:
            common, favoured = self._common(agent)
        if not meets(common, self._minimum):
            mask &= favoured | demand.own_minimum if common else favoured
        if capped := mask & self._quotas.capped.mask:
            capped = without(capped, favoured | demand.own_minimum | demand.borrowers | self._quotas.owed.mask)
            # No task fits in what such a role may have. Mesos offers it that of every agent; here a few will do.
            mask ^= capped & demand.laden
            if (capped := capped & mask).bit_count() > FEW:
                mask ^= self._left_with_too_little(capped, common)
        if agent.refusals:
            mask ^= refusers(agent, common, without(mask, favoured))
        return mask

    def allowed(self, agent: Agent, mask: int) -> int:
        mask = self._demand.capable(agent, mask)
        return without(mask, self._quotas.ruled.mask) if self._quotas.blind else mask

    def admits(self, client: Client, agent: Agent) -> bool:
        """By its offer constraints."""
        if client.agent_filter is None or client.agent_filter.admits(agent.facts):
            return True
        agent.unmatched |= client.mask
        client.unmatched.add(agent)
        return False

    def accepts(self, client: Client, agent: Agent, resources: Resources) -> bool:
        return meets(resources, client.minimum) and not (agent.refusals and refusers(agent, resources, client.mask))

    def wanting_more(self, agent: Agent, pool: Resources, among: int) -> int:
        """Those whose minimum is more than all of the pool."""
        pool = pool + agent.shared if agent.shared else pool
        return sum([it.mask for it in self._demand.members(among) if not meets(pool, it.minimum)])

    def usable(self, client: Client, agent: Agent, pool: Resources) -> Resources:
        """What its role and capabilities let it have of the pool, and of the agent's shared volumes."""
        if agent.all_plain:
            return pool
        role, subscription = client.role.name, client.framework.subscription
        if len(pool.scalars) + len(agent.shared.scalars) < MANY_KINDS:
            return _usable(agent, pool, role, subscription)
        if self._seen is None or self._seen.pool is not pool or self._seen.shared is not agent.shared:
            self._seen = _Seen(pool, agent.shared, {kind.role for kind in (*pool.kinds(), *agent.shared.scalars)}, {})
        owner = next((it for it in lineage(role) if it in self._seen.roles), DEFAULT_ROLE)
        if (
            key := (owner, subscription.revocable, subscription.shared, subscription.refinement)
        ) not in self._seen.usable:
            self._seen.usable[key] = _usable(agent, pool, role, subscription)
        return self._seen.usable[key]

    def cut(self, client: Client, agent: Agent, pool: Resources, spent: Packed = 0) -> Resources:
        """What is usable and within quota, if it had already been given `spent`."""
        resources = self.usable(client, agent, pool)
        if not (client.role.ruled or self._root.owed_below):
            return resources
        firm = agent.free_firm if resources is agent.free else self._lanes.measure(resources)[1]
        room = self.room(client, firm + spent)
        if self._lanes.fits(firm + spent, room):
            return resources
        self._quotas.note_shortfall(client.role, firm + spent, room)
        return self._lanes.clip(resources, self._lanes.beyond(room, spent))

    def room(self, client: Client, wanted: Packed) -> Packed:
        """What is set aside for clients ahead of it counts as theirs, or small tasks would use up their room."""
        room = self._quotas.room(client.role)
        if not self.plans or self._lanes.fits(wanted + sum(plan.total_aside for plan in self.plans.values()), room):
            return room
        aside: Counter[Role] = Counter()
        for planner, plan in self.plans.items():
            if self._precedence.is_ahead(planner, client):
                aside[planner.role] += plan.total_aside
        with self._quotas.pretending(aside):
            return self._quotas.room(client.role)

    def loan(self, client: Client, agent: Agent, cut: Resources) -> Resources:
        """What it may borrow of what is free besides its cut, marked revocable."""
        lanes, quotas = self._lanes, self._quotas
        held_back = agent.plan.short if agent.plan else self._root.owed_below  # A complete plan calls its loans in.
        if quotas.returning or not held_back or agent.reclaimed_by & self.owners():
            return NOTHING
        own_revocable = {kind.name for kind in agent.total.scalars if kind.revocable}
        spare = {
            kind: amount - cut.scalars.get(kind, 0)
            for kind, amount in agent.free.scalars.items()
            if is_firm(kind) and not kind.has_disk_info and kind.name not in own_revocable
        }
        room = lanes.beyond(lanes.least(self.lendable(), quotas.room_to_borrow(client.role)), lanes.measure(cut)[1])
        return lanes.clip(Resources(spare), room).map_kinds(lambda kind: kind.as_revocable)

    def lendable(self) -> Packed:
        """What is free, less what the owners of guarantees want."""
        owners = self.owners()
        wanted = sum(role.slack for role in self._quotas.owed.roles if role.mask & owners) if owners else 0
        return self._lanes.beyond(self._quotas.unconsumed(), self._root.borrowed + wanted)

    def recallable(self, client: Client, loan: Grant) -> Packed:
        """What it gains by calling the loan in. A borrower's own mem must not keep an owner from its cpus."""
        is_owner = loan.lent & self._lanes.support(self._quotas.entitlement(client.role))
        return loan.lent + loan.firm if is_owner else loan.lent

    def owners(self) -> int:
        """The clients that want a guarantee that is not met."""
        demand = self._demand
        return demand.wanting & self._quotas.owed.mask & (demand.offerable | demand.asking)

    def _left_with_too_little(self, capped: int, common: Resources) -> int:
        """Those whose limits leave less than the minimum."""
        no_cpus, no_mem = (capped & self._quotas.out_of[lane].mask for lane in (CPUS_LANE, MEM_LANE))
        mask = 0
        for clients, lanes in ((no_cpus, CPUS_LANE), (no_mem, MEM_LANE), (no_cpus & no_mem, VITAL)):
            if clients and not meets(self._lanes.clip(common, self._lanes.plenty & ~lanes), self._minimum):
                mask |= clients
        return mask

    def _common(self, agent: Agent) -> tuple[Resources, int]:
        common, favoured, borrowers = agent.free, self._demand.borrowers if agent.plan else 0, self._demand.borrowers
        if not agent.all_plain:
            common = common.filter(is_firm)
            for kind in (*agent.free.kinds(), *agent.shared.scalars):
                if kind.revocable:
                    favoured |= borrowers
                elif kind.reserved:
                    favoured |= self._roles[kind.role].mask
        if self._root.owed_below and not self._lanes.fits(agent.free_firm, surplus := self._quotas.surplus()):
            self._quotas.note_shortfall(self._root, agent.free_firm, surplus)
            common = self._lanes.clip(common, surplus)
            favoured |= self._quotas.owed.mask | borrowers
        return common, favoured


def _usable(agent: Agent, pool: Resources, role: str, subscription: Subscription) -> Resources:
    pool = pool + agent.shared if agent.shared and pool is not agent.total else pool
    return pool.filter(lambda kind: kind.allocatable_to(role) and subscription.understands(kind))
