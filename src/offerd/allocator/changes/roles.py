"""Changes to weights and quota, the wait for agents after a failover, and the removal of unused roles."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping
from itertools import islice
from math import inf
from typing import cast

from offerd.allocator.changes.activity import Activity
from offerd.allocator.constants import HALF_LIVES_REMEMBERED
from offerd.allocator.requests import Matcher
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.quotas import GuaranteeSums, add_guarantees
from offerd.allocator.state.records import Offer, Role
from offerd.allocator.state.roles import NO_QUOTA, Quota
from offerd.model.errors import InvalidError
from offerd.model.phrases import FORCE_FLAG
from offerd.model.resources.algebra import Quantities, format_scalar
from offerd.model.roles import DEFAULT_ROLE, parent_of, validate_role
from offerd.wire.steps import Job, Steps, finish

_USE_FORCE = f"(use {FORCE_FLAG} to bypass this check)"
MAX_NAMED = 10
MAX_SHOWN = 100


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
        if (half_life := self._state.settings.fair_share_half_life) and any(role.usage):
            lingering[role] = now + HALF_LIVES_REMEMBERED * half_life
            lingering.move_to_end(role)
        self._remove_unused(role)
        while lingering and next(iter(lingering.values())) <= now:
            self._remove_unused(lingering.popitem(last=False)[0])

    def _remove_unused(self, role: Role) -> None:
        roles = self._state.roles
        while (parent := role.parent) and role.path and not roles.in_use(role) and role not in roles.lingering:
            self._stages.sorter.remove_role(role, parent)
            self._stages.leads.forget(role, role.own)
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


def check_quotas(changes: Mapping[str, Quota], present: Mapping[str, Quota]) -> None:
    """Raise `InvalidError` unless the quotas would agree with each other. Capacity and use are not checked."""
    guarantee_sums: GuaranteeSums = defaultdict(dict)
    for role, quota in present.items():
        add_guarantees(guarantee_sums[parent_of(role)], quota, 1)
    finish(check_quotas_in_steps(changes, present, guarantee_sums, {}, lambda role: {}, force=True))


def check_quotas_in_steps(
    changes: Mapping[str, Quota],
    present: Mapping[str, Quota],
    guarantee_sums: GuaranteeSums,
    capacity: Quantities,
    consumed: Callable[[str], Quantities],
    force: bool,
) -> Steps[None]:
    """Check only the roles that change and their parents, so that the cost follows the size of the call."""
    added: GuaranteeSums = defaultdict(dict)
    for role, quota in changes.items():
        _check_one(role, quota)
        if not force and quota.limits and not _within_limits(in_use := consumed(role), quota):
            raise InvalidError(
                f"Invalid QuotaConfig: Role '{role}' is already consuming '{format_quantities(in_use)}';"
                f" this is more than the requested limits '{format_quantities(quota.limits)}' {_USE_FORCE}"
            )
        add_guarantees(added[parent_of(role)], present.get(role, NO_QUOTA), -1)
        add_guarantees(added[parent_of(role)], quota, 1)
        yield None
    quotas = ChainMap(dict(changes), cast("dict[str, Quota]", present))
    for parent in (*changes, *added):
        if parent is not None:
            _check_parent(parent, quotas, _plus(guarantee_sums.get(parent, {}), added.get(parent, {})))
        yield None
    # A change that promises no more must go through even on a shrunken cluster, or quota could not be lowered.
    before, more = guarantee_sums.get(None, {}), added[None]
    if not force and any(it > 0 and before.get(name, 0) + it > capacity.get(name, 0) for name, it in more.items()):
        raise InvalidError(
            f"Invalid QuotaConfig: total quota guarantees '{format_quantities(_plus(before, more))}'"
            f" exceed cluster capacity '{format_quantities(capacity)}' {_USE_FORCE}"
        )


def format_quantities(quantities: Quantities) -> str:
    shown = [f"{name}:{format_scalar(amount)}" for name, amount in sorted(islice(quantities.items(), MAX_SHOWN))]
    return "; ".join(shown + ["..."] * (len(quantities) > MAX_SHOWN)) or "{}"


def _check_one(role: str, quota: Quota) -> None:
    if validate_role(role) == DEFAULT_ROLE and quota:
        raise InvalidError("Invalid QuotaConfig: the default role '*' cannot have quota; give the frameworks a role")
    if not _within_limits(quota.guarantees, quota):
        raise InvalidError(
            f"Invalid QuotaConfig: 'QuotaConfig.guarantees' {format_quantities(quota.guarantees)} of role '{role}'"
            f" is not contained within the 'QuotaConfig.limits' {format_quantities(quota.limits)}"
        )


def _check_parent(parent: str, quotas: Mapping[str, Quota], needed: Quantities) -> None:
    guarantees = quotas.get(parent, NO_QUOTA).guarantees
    if any(amount > guarantees.get(name, 0) for name, amount in needed.items()):
        children = {it: quotas[it].guarantees for it in quotas if parent_of(it) == parent and quotas[it].guarantees}
        named = [f"'{child}' has '{format_quantities(children[child])}'" for child in sorted(children)[:MAX_NAMED]]
        raise InvalidError(
            f"Invalid QuotaConfig: role '{parent}' would be guaranteed '{format_quantities(guarantees)}', which is less"
            f" than the '{format_quantities(needed)}' of its children ({', '.join(named)}). Raise the guarantee of"
            f" '{parent}' or lower theirs, first or in the same call."
        )


def _within_limits(quantities: Quantities, quota: Quota) -> bool:
    return all(quantities.get(name, 0) <= limit for name, limit in quota.limits.items())


def _plus(one: Quantities, other: Quantities) -> Quantities:
    return {name: total for name in {**one, **other} if (total := one.get(name, 0) + other.get(name, 0))}
