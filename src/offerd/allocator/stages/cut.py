"""Stage 3: what a client gets of an agent's free resources.

A client is offered all that its role and capabilities let it use, less what is held for others and what quota forbids.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.holds import account_of
from offerd.allocator.state.quotas import Extra
from offerd.allocator.state.records import Agent, Allocation, Client, Hold, Request, Role
from offerd.allocator.state.structures.vectors import Vector
from offerd.allocator.state.subscription import Subscription
from offerd.model.resources.algebra import Resources
from offerd.model.roles import DEFAULT_ROLE, lineage

MANY_KINDS = 200  # With this many in a pool, the usable part is cached.
FEW_REQUESTERS = 4  # This many are quicker to try one by one than to rule out together.


class _CachedPool(NamedTuple):
    """The last large pool. Clients below the same reservations, and of equal capabilities, can use the same part."""

    pool: Resources
    shared: Resources
    roles: set[str]
    usable: dict[tuple[str, bool, bool, bool], Resources]


class CutStage:
    def __init__(self, state: State) -> None:
        self._vectors, self._quotas, self._holds = state.vectors, state.quotas, state.holds
        self._state, self._root = state, state.roles.root
        self._cached: _CachedPool | None = None

    def unheld(self, client: Client, request: Request | None, agent: Agent) -> Resources:
        """Return what is free on the agent, less the holds that bind the client. An ordinary offer has no request."""
        return self.beside(self._holds.binding(agent, client, request), agent) if agent.holds else agent.free

    def beside(self, holds: list[Hold], agent: Agent) -> Resources:
        pool, vectors = agent.free, self._vectors
        if holds and agent.is_uniform and all(hold.request.is_uniform for hold in holds):
            return vectors.clip(pool, self.size_beside(holds, agent))
        for hold in holds:
            kept, most = self.part_for(hold, agent, pool), self._most_kept(hold, agent)
            pool -= kept if most == hold.need * hold.agents[agent].slots else vectors.clip(kept, most)
        return pool

    def size_beside(self, holds: list[Hold], agent: Agent) -> Vector:
        if not agent.is_uniform:
            return self._vectors.measure(self.beside(holds, agent))[0]
        return self._vectors.beyond(agent.free_size, sum([self._most_kept(hold, agent) for hold in holds]))

    def _most_kept(self, hold: Hold, agent: Agent) -> Vector:
        """The tasks that the hold waits for anyway will free a part of its slots, so that part need not be kept."""
        held = hold.agents[agent]
        ending = [it for it in held.blockers if it.open and not it.lent]
        if agent.all_plain:
            coming = sum([it.size for it in ending])
        else:  # Some of what they free may be reserved for other roles.
            pool = self.usable(hold.request.client, agent, Resources.sum([it.taken for it in ending]))
            coming = self._vectors.measure(pool)[0]
        return self._vectors.beyond(hold.need * held.slots, coming)

    def part_for(self, hold: Hold, agent: Agent, pool: Resources) -> Resources:
        """Return as much of the hold's slots on the agent as the pool has."""
        request = hold.request
        return pool & request.slot.take(self.usable(request.client, agent, pool), hold.agents[agent].slots)

    def within_quota(
        self,
        client: Client,
        agent: Agent,
        pool: Resources,
        spent: Vector = 0,
        extra: Extra = None,
        request: Request | None = None,
    ) -> Resources:
        """Return what the client may be offered of the pool, if it had already been given `spent`."""
        resources = self.usable(client, agent, pool)
        if not (client.role.quota_path or self._root.unmet_below or extra):
            return resources
        wanted = spent + (agent.free_plain if resources is agent.free else self._vectors.measure(resources)[1])
        room = self._room(request, client.role, extra)
        # What is held counts as consumed, or small tasks would use up the quota that the holders need.
        if (promised := self._root.promised) and not self._vectors.fits(wanted + promised, room):
            claims = self._holds.claims_against(client, request, agent)
            claims.update(extra or {})
            room, extra = self._vectors.least(room, self._quotas.room(client.role, claims)), claims
        if self._vectors.fits(wanted, room):
            return resources
        self._quotas.note_capped(client.role, wanted, room, extra)
        return self._vectors.clip(resources, self._vectors.beyond(room, spent))

    def usable(self, client: Client, agent: Agent, pool: Resources) -> Resources:
        """Return what the client's role and capabilities let it have of the pool, and of the agent's shared volumes."""
        if agent.all_plain:
            return pool
        role, subscription, cached = client.role.name, client.framework.subscription, self._cached
        if len(pool.scalars) + len(agent.shared.scalars) < MANY_KINDS:
            return _usable(agent, pool, role, subscription)
        if cached is None or cached.pool is not pool or cached.shared is not agent.shared:
            roles = {kind.role for kind in (*pool.kinds(), *agent.shared.scalars)}
            cached = self._cached = _CachedPool(pool, agent.shared, roles, {})
        owner = next((it for it in lineage(role) if it in cached.roles), DEFAULT_ROLE)
        if (key := (owner, subscription.revocable, subscription.shared, subscription.refinement)) not in cached.usable:
            cached.usable[key] = _usable(agent, pool, role, subscription)
        return cached.usable[key]

    def without_quota(self, role: Role, agent: Agent, requesters: int) -> int:
        """Judge at once the requesters under the same quota as the role. Return those that it leaves no slot here."""
        if not (agent.all_plain and (role.quota_path or self._root.unmet_below)):
            return 0
        account, state = account_of(role), self._state
        among = without(requesters & account.mask, self._holds.requests.mask | state.requests.preemptible.mask)
        if among.bit_count() <= FEW_REQUESTERS:
            return 0
        for guaranteed in self._quotas.below_guarantee.roles:
            if guaranteed is not account and account in guaranteed.path:
                among = without(among, guaranteed.mask)
        claims = Counter(self._holds.claims)
        for hold in agent.holds:
            claims.subtract(hold.claims)
        room = self._vectors.least(self._quotas.room(account), self._quotas.room(account, claims))
        if lacking := without(among, state.requests.requesters(agent, room)):
            self._quotas.note_capped(account, agent.free_plain, room, claims)
        return lacking

    def has_quota_for(self, request: Request) -> bool:
        """A quick test of whether quota may allow all the slots that must come at once, on some agent."""
        role = request.client.role
        is_free = not (role.quota_path or self._root.unmet_below)
        return is_free or not self._lacking(request, self._holds.awaited(request.client, request))

    def lacking_to_hold(self, request: Request, hold: Hold | None = None, ending: Iterable[Allocation] = ()) -> Vector:
        """Return the quota that a hold will lack beside all others, once their blockers and those `ending` are gone.

        Without `hold`, the question is about a new one.
        """
        if not (request.client.role.quota_path or self._quotas.guarantee_sums):
            return 0
        claims = self._holds.awaited(request.client, request)
        claims.update(self._holds.claims)
        if hold is not None:
            claims[hold.account] -= sum([held.claimed for held in hold.agents.values()])
        for allocation in ending:
            claims[account_of(allocation.client.role)] -= allocation.plain
        return self._lacking(request, claims)

    def _lacking(self, request: Request, extra: Extra) -> Vector:
        role = request.client.role
        wanted = self._vectors.beyond(request.need * request.at_once, role.top.reserved)
        if lacking := self._vectors.beyond(wanted, room := self._room(request, role, extra)):
            self._quotas.note_capped(role, wanted, room, extra)
        return lacking

    def _room(self, request: Request | None, role: Role, extra: Extra) -> Vector:
        room = self._quotas.room(role, extra)
        if request is not None and request.preemptible and role.quota_path:  # What it borrows counts toward limits too.
            return self._vectors.least(room, self._quotas.room_to_borrow(role))
        return room


def _usable(agent: Agent, pool: Resources, role: str, subscription: Subscription) -> Resources:
    pool = pool + agent.shared if agent.shared and pool is not agent.total else pool
    return pool.filter(lambda kind: kind.allocatable_to(role) and subscription.understands(kind))
