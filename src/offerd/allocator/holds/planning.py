"""Choosing agents for a whole gang. Each search is a generator, since it may have to see every agent."""

from collections.abc import Callable, Iterable
from itertools import chain

from offerd.allocator.holds.forecast import FREE_NOW, Forecaster
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.records import Agent, Request
from offerd.model.slots.placement import Placement
from offerd.wire.steps import Steps

AGENTS_PER_STEP = 64


class Planner:
    def __init__(self, state: State, stages: Stages, forecaster: Forecaster) -> None:
        self._state, self._feasibility, self._forecaster = state, stages.feasibility, forecaster

    def first_plan(self, request: Request, at_hand: list[Agent]) -> Steps[dict[Agent, int] | None]:
        """Return the slots by agent: first those that are free, then those that are lent, then any.

        This stops as soon as it has enough, and a survey finds better agents afterwards. If there are not enough, it
        notes whether that is so even without the other holds.
        """
        state, within, feasibility = self._state, self._forecaster.slots_within, self._feasibility
        found = [agent for site in request.found.sites.values() for agent in site.agents] if request.found else []
        likely = dict.fromkeys([*at_hand, *found, *state.queue.dirty])
        lenders = dict.fromkeys([loan.agent for loan in reversed(state.ledger.loans)])
        every = dict.fromkeys([*likely, *state.agents.having(request.anchor)])
        possible = request.new_placement()

        def capacity(agent: Agent) -> int:
            possible.record(agent, slots := feasibility.capacity(request, agent))
            return self._forecaster.capacity(request, agent) if agent.holds else slots

        plan = yield from self._plan(
            request,
            (likely, lambda agent: within(request, agent, FREE_NOW)),
            (lenders, lambda agent: within(request, agent, 0.0)),
            (every, capacity),
        )
        request.infeasible = plan is None and possible.most() < request.at_once
        return plan

    def plan_within(self, request: Request, seconds: float) -> Steps[dict[Agent, int] | None]:
        """Return the slots by agent, if all can be expected to be free in that time."""
        agents = list(self._state.agents.having(request.anchor))
        return self._plan(request, (agents, lambda agent: self._forecaster.slots_within(request, agent, seconds)))

    def _plan(
        self, request: Request, *passes: tuple[Iterable[Agent], Callable[[Agent], int]]
    ) -> Steps[dict[Agent, int] | None]:
        placement, steps = request.new_placement(), list[tuple[Agent, int]]()
        per_step, fits = request.most_agents(AGENTS_PER_STEP), self._state.vectors.fits
        looks = chain.from_iterable([[(agent, count) for agent in agents] for agents, count in passes])
        for number, (agent, count) in enumerate(looks, 1):
            if fits(request.need, agent.size) and self._feasibility.reaches(request, agent) and (slots := count(agent)):
                steps.append((agent, slots))
                if placement.record(agent, slots).slots >= request.at_once:
                    return _fill(request, placement, placement.site_key(agent), steps)
            if not number % per_step:
                yield None
        return None


def _fill(
    request: Request, placement: Placement[Agent], site: str | None, steps: list[tuple[Agent, int]]
) -> dict[Agent, int]:
    """Take the slots of one site in the order in which they were found."""
    plan: dict[Agent, int] = {}
    missing, values = request.at_once, set()
    for agent, slots in steps:
        if missing and agent in placement.sites[site].agents:
            value = agent if request.distinct is None else agent.facts.values.get(request.distinct)
            if value not in values and (more := min(missing, slots - plan.get(agent, 0), request.most_per_agent)) > 0:
                plan[agent] = plan.get(agent, 0) + more
                missing -= more
                if request.distinct is not None:
                    values.add(value)
    return plan
