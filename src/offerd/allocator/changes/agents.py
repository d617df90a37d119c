"""Agents join, change and leave, and operations convert their resources."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any

import msgspec

from offerd.allocator.changes.frameworks import FrameworkChanges
from offerd.allocator.changes.roles import RoleChanges
from offerd.allocator.holds import Holds
from offerd.allocator.requests import Matcher
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.ledger import BYTES_PER_ENTRY, count_entries, reserved_entries
from offerd.allocator.state.records import Agent, Allocation, Framework
from offerd.model.constraints import REGION, Facts
from offerd.model.errors import ConflictError
from offerd.model.resources.algebra import NOTHING, Draft, Resources, ShortfallError
from offerd.model.resources.operations import Conversion

MAX_ENTRIES = 30_000  # In one agent's resources. Each of its offers may list them all, and is made in one step.
# Beyond that, there are spare entries for the roles that have few, so that no role can lock the others out.
SPARE_ENTRIES, FEW_ENTRIES = 3000, 100


class Reported(msgspec.Struct):
    """Tasks, or an executor, that a returning agent runs for one framework and role."""

    framework: Framework
    role: str
    uses: list[tuple[Resources, Any]]  # The resources of each, and their owner.
    ages: Sequence[float] = (0.0,)  # For how many seconds each has run.
    time_limit: float = inf


class AgentChanges:
    def __init__(
        self,
        state: State,
        stages: Stages,
        holds: Holds,
        matcher: Matcher,
        roles: RoleChanges,
        frameworks: FrameworkChanges,
    ) -> None:
        self._state, self._stages, self._ledger, self._queue = state, stages, state.ledger, state.queue
        self._holds, self._matcher, self._role_changes, self._framework_changes = holds, matcher, roles, frameworks

    def add(self, agent: Agent, total: Resources) -> None:
        self._state.agents.add(agent)
        self._stages.idle_turns.agent_added(agent)
        self._set_total(agent, total)
        self._ledger.set_free(agent, total - agent.shared if agent.shared.scalars else total)
        self._queue.mark_dirty(agent)
        if self._role_changes.expected_agents:
            self._role_changes.check_recovery()

    def update(self, agent: Agent, facts: Facts, total: Resources) -> None:
        if facts == agent.facts and total == agent.total:
            return
        self._withdraw(agent)
        if facts != agent.facts:
            self._forget_filters_and_mismatches(agent)
            self._state.agents.remove(agent)
            agent.facts = facts
            self._state.agents.add(agent)
            self._matcher.restart_searches()
        self._set_total(agent, total)
        self._ledger.recount_free(agent)
        self._queue.mark_dirty(agent)

    def set_active(self, agent: Agent, active: bool) -> None:
        agent.active = active
        self._ledger.changed_agents.add(agent)
        if active:
            self._queue.mark_dirty(agent)
        else:
            self._withdraw(agent)
            self._queue.forget(agent)
        self._matcher.agents_changed()

    def remove(self, agent: Agent) -> None:
        self.set_active(agent, False)
        for allocation in list(agent.allocations):
            self._framework_changes.release(allocation)
        self._forget_filters_and_mismatches(agent)
        self._set_total(agent, NOTHING)
        self._ledger.recount_free(agent)
        self._state.agents.remove(agent)
        self._queue.forget(agent)
        self._matcher.agent_left()
        self._ledger.changed_agents.discard(agent)
        agent.owner = None

    def charge(self, agent: Agent, reported: Iterable[Reported]) -> list[list[Allocation]]:
        """Allocate what a returning agent reports. It came from no offer, so it may overlap or exceed what is free."""
        ledger, started, groups = self._ledger, self._state.run_times.started, []
        for alike in reported:
            client = self._framework_changes.client(alike.framework, alike.role)
            groups.append(allocations := [ledger.allocate(client, agent, *use) for use in alike.uses])
            ledger.count_use(client, allocations, 1)
            for allocation, age in zip(allocations, alike.ages, strict=True):
                started(allocation, age, alike.time_limit)
        ledger.flush_released()
        try:
            taken = Resources.disjoint_sum([it.taken for group in groups for it in group])
            ledger.set_free(agent, agent.free - taken)
        except ShortfallError:
            self._stages.commit.rescind(agent.offers)
            ledger.recount_free(agent)
        return groups

    def convert_unused(self, agent: Agent, conversion: Conversion) -> None:
        """Apply an operator's operation to resources that are free or on offer."""
        self._ledger.flush_released()
        exclusive = conversion.consumed.filter(lambda kind: not kind.shared)
        conversion.apply(Resources.sum([agent.free, agent.shared, *(offer.taken for offer in agent.offers)]))
        self.convert(agent, conversion, total := Draft(agent.total))
        self.end_conversions(agent, total)
        for offer in list(agent.offers):
            if offer.taken & (exclusive - (exclusive & agent.free)):
                self._stages.commit.rescind([offer])
        self._ledger.recount_free(agent)
        self._queue.offer_returned(agent)

    def convert(self, agent: Agent, conversion: Conversion, total: Draft) -> None:
        """Apply the conversion to a draft of the agent's total. The caller has the resources, and accounts for them."""
        consumed, converted = conversion
        old = agent.volumes.as_created(total.part([*consumed.kinds(), *converted.kinds()]))
        new = conversion.apply(old)
        if (growth := count_entries(new) - count_entries(old)) > 0 and agent.entries + growth > MAX_ENTRIES:
            _require_spare_entries(agent, growth, reserved_entries(new))
        if volumes := consumed.filter(lambda kind: kind.shared):
            if any(map(agent.volumes.is_in_use, volumes.scalars)):
                raise ConflictError(f"Persistent volumes in use: {volumes}")
            for accept in self._ledger.paused_on(agent):
                if accept.rest.part(volumes.scalars):
                    accept.cancel()
            self._stages.commit.rescind(offer for offer in agent.offers if volumes & offer.resources)
        total.change(consumed, converted)
        for role in self._ledger.count_conversion(agent, old, new):
            self._role_changes.prune(role)

    def end_conversions(self, agent: Agent, total: Draft) -> None:
        if total.resources() is not agent.total:
            self._ledger.end_conversions(agent, total.resources())
            self._total_changed(agent)

    def _set_total(self, agent: Agent, total: Resources) -> None:
        settings = self._state.settings
        for role in self._ledger.count_conversion(agent, agent.total, total):
            self._role_changes.prune(role)
        self._ledger.end_conversions(agent, total)
        self._state.quotas.apply_new_lanes()
        region = agent.facts.values.get(REGION)
        agent.gpu = settings.filter_gpu_resources and "gpus" in total.quantities
        agent.remote = region is not None and region != settings.region
        self._total_changed(agent)

    def _total_changed(self, agent: Agent) -> None:
        if agent.holds:
            self._queue.mark_dirty(agent)
        self._state.quotas.note_more_room(self._state.roles.root)
        self._matcher.agents_changed()

    def _withdraw(self, agent: Agent) -> None:
        """End all that is promised on the agent: long ACCEPTs, offers and its holds."""
        for accept in self._ledger.paused_on(agent):
            accept.cancel()
        self._stages.commit.rescind(agent.offers)
        for hold in agent.holds[:]:
            self._holds.drop(hold)

    def _forget_filters_and_mismatches(self, agent: Agent) -> None:
        self._state.filters.clear_agent(agent)
        self._stages.eligible.forget_agent_mismatches(agent)


def _require_spare_entries(agent: Agent, growth: int, roles: Iterable[str]) -> None:
    most = max((agent.reserved_entries.get(role, 0) for role in roles), default=0)
    if most + growth > FEW_ENTRIES or agent.entries + growth > MAX_ENTRIES + SPARE_ENTRIES:
        raise ConflictError(
            f"An agent may have at most {MAX_ENTRIES} different reservations and volumes, where each "
            f"{BYTES_PER_ENTRY} bytes of labels count as one more; unreserve or destroy some"
        )
