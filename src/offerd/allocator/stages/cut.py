"""Stage 3: what a client gets of an agent's free resources.

A client is offered all that its role and capabilities let it use, less what quota forbids.
"""

from collections import Counter
from typing import NamedTuple

from offerd.allocator.stages.order import OrderStage
from offerd.allocator.state import State
from offerd.allocator.state.quotas import Extra
from offerd.allocator.state.records import Agent, Client, Request
from offerd.allocator.state.structures.vectors import Vector
from offerd.allocator.state.subscription import Subscription
from offerd.model.resources.algebra import Resources
from offerd.model.roles import DEFAULT_ROLE, lineage

MANY_KINDS = 200  # With this many in a pool, the usable part is cached.


class _CachedPool(NamedTuple):
    """The last large pool. Clients below the same reservations, and of equal capabilities, can use the same part."""

    pool: Resources
    shared: Resources
    roles: set[str]
    usable: dict[tuple[str, bool, bool, bool], Resources]


class CutStage:
    def __init__(self, state: State, order: OrderStage) -> None:
        self._vectors, self._quotas, self._holds = state.vectors, state.quotas, state.holds
        self._root, self._order = state.roles.root, order
        self._cached: _CachedPool | None = None

    def within_quota(
        self, client: Client, agent: Agent, pool: Resources, spent: Vector = 0, extra: Extra = None
    ) -> Resources:
        """Return what the client may be offered of the pool, if it had already been given `spent`."""
        resources = self.usable(client, agent, pool)
        if not (client.role.quota_path or self._root.unmet_below or extra):
            return resources
        wanted = spent + (agent.free_plain if resources is agent.free else self._vectors.measure(resources)[1])
        room, extra = self._room(client, wanted, extra)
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

    def has_quota_for(self, request: Request) -> bool:
        """A quick test of whether quota may allow all the slots that must come at once."""
        role = request.client.role
        if not (role.quota_path or self._root.unmet_below):
            return True
        wanted = self._vectors.beyond(request.need * request.at_once, role.top.reserved)
        room, extra = self._room(request.client, wanted, None)
        if self._vectors.fits(wanted, room):
            return True
        self._quotas.note_capped(role, wanted, room, extra)
        return False

    def _room(self, client: Client, wanted: Vector, extra: Extra) -> tuple[Vector, Extra]:
        """Return the room that quota leaves the client, and the extra consumption that was supposed for it."""
        room = self._quotas.room(client.role, extra)
        if not self._holds or self._vectors.fits(wanted + sum([it.total for it in self._holds.values()]), room):
            return room, extra
        # What is held for clients ahead of this one counts as theirs, or small tasks would use up their quota.
        supposed = Counter(extra or {})
        for holder, hold in self._holds.items():
            if self._order.is_ahead(holder, client):
                supposed[holder.role] += hold.total
        return self._quotas.room(client.role, supposed), supposed


def _usable(agent: Agent, pool: Resources, role: str, subscription: Subscription) -> Resources:
    pool = pool + agent.shared if agent.shared and pool is not agent.total else pool
    return pool.filter(lambda kind: kind.allocatable_to(role) and subscription.understands(kind))
