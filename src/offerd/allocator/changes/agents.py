"""Agents: their coming and going, and changes to their resources."""

from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

from offerd.allocator.state.ledger import BYTES_PER_ENTRY, count_entries, reserved_entries
from offerd.allocator.state.records import Agent, Allocation
from offerd.allocator.state.vectors import is_firm
from offerd.model.constraints import REGION, Facts
from offerd.model.errors import ConflictError
from offerd.model.resources.algebra import NOTHING, Draft, Resources, ShortfallError
from offerd.model.resources.operations import Conversion

if TYPE_CHECKING:
    from offerd.allocator.loop import Parts

MAX_ENTRIES = 30_000  # In one agent's resources. Each of its offers may list them all, and is made in one step.
SPARE_ENTRIES, FEW_ENTRIES = 3000, 100  # Beyond those, for roles that have few, so that no role locks the others out.


class Fleet:
    def __init__(self, parts: "Parts") -> None:
        self._parts = parts
        self.expected = 0  # After a failover.
        self.gives_up_at = inf

    def add(self, agent: Agent, total: Resources) -> None:
        parts = self._parts
        parts.survey.add(agent)
        # Agents start at different idle clients, so that each of those is offered something every interval.
        agent.turn = agent.next_turn = len(parts.survey.agents) % max(len(parts.demand.clients), 1)
        self._set_total(agent, total)
        parts.ledger.set_free(agent, total - agent.shared if agent.shared else total)
        parts.agenda.due[agent] = None
        if self.expected:
            self.check_recovery()

    def update(self, agent: Agent, facts: Facts, total: Resources) -> None:
        parts = self._parts
        if facts == agent.facts and total == agent.total:
            return
        self._withdraw(agent)
        if facts != agent.facts:
            self._forget_verdicts(agent)
            parts.survey.remove(agent)
            agent.facts = facts
            parts.survey.add(agent)
            parts.matcher.search_anew()
        self._set_total(agent, total)
        parts.ledger.recount_free(agent)
        parts.agenda.due[agent] = None

    def set_active(self, agent: Agent, active: bool) -> None:
        agent.active = active
        self._parts.ledger.changed_agents.add(agent)
        if active:
            self._parts.agenda.due[agent] = None
        else:
            self._withdraw(agent)
            self._parts.agenda.forget(agent)
        self._parts.planner.agents_changed()

    def remove(self, agent: Agent) -> None:
        parts = self._parts
        self.set_active(agent, False)
        for allocation in list(agent.allocations):
            parts.roster.release(allocation)
        self._forget_verdicts(agent)
        self._set_total(agent, NOTHING)
        parts.ledger.recount_free(agent)
        parts.survey.remove(agent)
        parts.agenda.forget(agent)
        parts.matcher.agent_left()
        parts.ledger.changed_agents.discard(agent)
        agent.owner = None

    def take_from_free(self, agent: Agent, allocations: list[Allocation]) -> None:
        """For allocations that came from no offer. They may be more than is free, or overlap."""
        parts = self._parts
        parts.ledger.give_back_released()
        try:
            parts.ledger.set_free(agent, agent.free - Resources.disjoint_sum([it.taken for it in allocations]))
        except ShortfallError:
            parts.desk.rescind(agent.offers)
            parts.ledger.recount_free(agent)

    def convert_free(self, agent: Agent, conversion: Conversion) -> None:
        parts = self._parts
        parts.ledger.give_back_released()
        exclusive = conversion.consumed.filter(lambda kind: not kind.shared)
        unused = Resources.sum([agent.free, agent.shared, *(offer.taken for offer in agent.offers)])
        conversion.apply(unused)
        self.convert(agent, conversion, total := Draft(agent.total))
        self.end_conversions(agent, total)
        for offer in list(agent.offers):
            if offer.taken & (exclusive - (exclusive & agent.free)):
                parts.desk.rescind([offer])
        parts.ledger.recount_free(agent)
        parts.agenda.returned(agent)

    def convert(self, agent: Agent, conversion: Conversion, total: Draft) -> None:
        """Change a draft of the total. The caller has what is consumed, and sees to what it becomes."""
        parts, (consumed, converted) = self._parts, conversion
        old = agent.volumes.as_created(total.part([*consumed.kinds(), *converted.kinds()]))
        new = conversion.apply(old)
        if (growth := count_entries(new) - count_entries(old)) > 0 and agent.entries + growth > MAX_ENTRIES:
            _require_spare_entries(agent, growth, reserved_entries(new))
        if volumes := consumed.filter(lambda kind: kind.shared):
            if any(map(agent.volumes.is_in_use, volumes.scalars)):
                raise ConflictError(f"Persistent volumes in use: {volumes}")
            for acceptance in [it for it in parts.ledger.paused if it.agent is agent]:
                if acceptance.rest.part(volumes.scalars):
                    acceptance.cancel()
            parts.desk.rescind(offer for offer in agent.offers if volumes & offer.resources)
        total.change(consumed, converted)
        agent.all_plain = False
        for role in parts.ledger.replace_part(agent, old, new):
            parts.roster.prune(role)

    def end_conversions(self, agent: Agent, total: Draft) -> None:
        if total.resources() is not agent.total:
            agent.total = total.resources()
            self._parts.ledger.changed_agents.add(agent)
            agent.all_plain = all(map(is_firm, agent.total.kinds()))
            self._follow_total(agent)

    def await_agents(self, count: int) -> None:
        parts = self._parts
        if count and parts.roles.quotas:
            self.expected, self.gives_up_at = count, parts.agenda.now + parts.settings.recovery_timeout
            parts.quotas.returning = parts.quotas.blind = True
            self.check_recovery()

    def check_recovery(self) -> None:
        parts, quotas = self._parts, self._parts.quotas
        back = self.expected if parts.agenda.now >= self.gives_up_at else len(parts.survey.agents)
        state = back < self.expected, quotas.blind and back < int(self.expected * parts.settings.recovery_factor)
        if state != (quotas.returning, quotas.blind):
            quotas.returning, quotas.blind = state
            parts.reconsider()
        if not quotas.returning:
            self.expected, self.gives_up_at = 0, inf

    def _set_total(self, agent: Agent, total: Resources) -> None:
        parts, settings = self._parts, self._parts.settings
        for role in parts.ledger.set_total(agent, total):
            parts.roster.prune(role)
        parts.quotas.follow_lanes()
        region = agent.facts.values.get(REGION)
        agent.gpu = settings.filter_gpu_resources and "gpus" in total.quantities
        agent.remote = region is not None and region != settings.region
        self._follow_total(agent)

    def _follow_total(self, agent: Agent) -> None:
        parts, plan = self._parts, agent.plan
        if plan is not None and parts.survey.capacity(plan.request, agent) < plan.slots[agent]:
            parts.planner.drop(plan)
        parts.quotas.loosen(parts.roles.root)
        parts.planner.agents_changed()

    def _withdraw(self, agent: Agent) -> None:
        for acceptance in [it for it in self._parts.ledger.paused if it.agent is agent]:
            acceptance.cancel()
        self._parts.desk.rescind(agent.offers)
        if agent.plan is not None:
            self._parts.planner.drop(agent.plan)

    def _forget_verdicts(self, agent: Agent) -> None:
        """A framework's filters and constraints were about the agent as it was."""
        self._parts.filters.clear_agent(agent)
        for client in self._parts.demand.members(agent.unmatched):
            client.unmatched.remove(agent)
        agent.unmatched = 0


def _require_spare_entries(agent: Agent, growth: int, roles: Iterable[str]) -> None:
    most = max((agent.reserved_entries.get(role, 0) for role in roles), default=0)
    if most + growth > FEW_ENTRIES or agent.entries + growth > MAX_ENTRIES + SPARE_ENTRIES:
        raise ConflictError(
            f"An agent may have at most {MAX_ENTRIES} different reservations and volumes, where each "
            f"{BYTES_PER_ENTRY} bytes of labels count as one more; unreserve or destroy some"
        )
