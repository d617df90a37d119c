"""Changes to weights and quota, the wait for agents after a failover, and the removal of unused roles."""

from collections.abc import Mapping
from math import inf

from offerd.allocator.changes.activity import Activity
from offerd.allocator.constants import HALF_LIVES_REMEMBERED
from offerd.allocator.requests.matcher import Matcher
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.records import Offer, Role
from offerd.allocator.state.roles import Quota
from offerd.wire.steps import Job


class RoleChanges:
    def __init__(self, state: State, stages: Stages, matcher: Matcher, activity: Activity) -> None:
        self._state, self._stages, self._matcher, self._activity = state, stages, matcher, activity
        self.expected_agents = 0  # After a failover, until they are back or `recovery_ends_at` has come.
        self.recovery_ends_at = inf

    def set_weights(self, weights: Mapping[str, float]) -> None:
        self._state.roles.weights.update(weights)
        self._stages.delegation.clear_cache()
        for name, weight in weights.items():
            if (role := self._state.roles.by_name.get(name)) is not None:
                role.weight = weight
                self._stages.sorter.mark_stale(role)

    def set_quotas(self, quotas: Mapping[str, Quota]) -> Job:
        for name, quota in quotas.items():
            self._state.quotas.set(role := self._state.roles.ensure(name), quota)
            self.prune(role)
            yield None
        commit = self._stages.commit
        for offer in [*reversed(commit.fresh), *reversed(commit.stale)]:
            yield None
            if offer.open and self._breaks_quota(offer):
                commit.rescind([offer])
        self._reconsider_everything()

    def await_agents(self, count: int) -> None:
        state = self._state
        if count and state.roles.quotas:
            self.expected_agents, self.recovery_ends_at = count, state.time.now + state.settings.recovery_timeout
            state.quotas.awaiting_agents = state.quotas.recovering = True
            self.check_recovery()

    def check_recovery(self) -> None:
        state, quotas, expected = self._state, self._state.quotas, self.expected_agents
        back = expected if state.time.now >= self.recovery_ends_at else len(state.agents.by_id)
        waits = back < expected, quotas.recovering and back < int(expected * state.settings.recovery_factor)
        if waits != (quotas.awaiting_agents, quotas.recovering):
            quotas.awaiting_agents, quotas.recovering = waits
            self._reconsider_everything()
        if not quotas.awaiting_agents:
            self.expected_agents, self.recovery_ends_at = 0, inf

    def prune(self, role: Role) -> None:
        """Remove the role and its ancestors, as far as they are unused and have no history worth keeping."""
        lingering, now = self._state.roles.lingering, self._state.time.now
        if (half_life := self._state.settings.fair_share_half_life) and role.usage:
            lingering[role] = now + HALF_LIVES_REMEMBERED * half_life
            lingering.move_to_end(role)
        self._remove_unused(role)
        while lingering and next(iter(lingering.values())) <= now:
            self._remove_unused(lingering.popitem(last=False)[0])

    def _remove_unused(self, role: Role) -> None:
        roles = self._state.roles
        while (parent := role.parent) and role.path and not roles.in_use(role) and role not in roles.lingering:
            self._stages.sorter.remove_role(role, parent)
            self._state.quotas.uncapped.pop(role, None)
            roles.remove(role, parent)
            role = parent

    def _breaks_quota(self, offer: Offer) -> bool:
        """Whether the offer has a resource that is beyond a limit, or that another role's guarantee needs."""
        vectors, quotas, role = self._state.vectors, self._state.quotas, offer.client.role
        excess = sum(vectors.beyond(it.consumed + it.unmet_below, it.limit) & it.limited for it in role.quota_path)
        if short := quotas.overcommitment():
            excess += short - quotas.overcommitment({role: -offer.plain})
        return bool(offer.plain & vectors.lanes_of(excess))

    def _reconsider_everything(self) -> None:
        self._stages.delegation.clear_cache()
        self._activity.rescan_for(self._state.clients.offerable)
        self._matcher.agents_changed()
        self._matcher.restart_searches()
