"""Choosing the agents on which a waiting request will have to wait least."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from offerd.allocator.constants import MAX_HOLD_CANDIDATES, SPARE_HOLD_CANDIDATES
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.records import Agent, Request
from offerd.allocator.state.structures.vectors import LANE
from offerd.allocator.state.subscription import SMALL_MATCH_COST
from offerd.model.resources.algebra import Resources
from offerd.model.slots.placement import Placement, Site


class AgentChoice:
    def __init__(self, state: State, stages: Stages) -> None:
        self._vectors, self._agents, self._quotas = state.vectors, state.agents, state.quotas
        self._cut, self._feasibility = stages.cut, stages.feasibility
        self.examined = 0

    def choose(
        self, request: Request, likely: Iterable[Agent], available: Callable[[Agent], bool]
    ) -> tuple[str | None, dict[Agent, int]] | None:
        """Return a value of `same` and the slots by agent. Mark the request infeasible if no agents would do."""
        wanted = request.at_once
        placement = self._candidates(request, likely, available)
        choices = [(key, self._spread(request, site)) for key, site in placement.sites.items() if site.slots >= wanted]
        return max(choices, key=lambda choice: self._readiness(request, choice[1]), default=None)

    def obtainable(self, request: Request, agent: Agent) -> Resources:
        """Return what the request could use of what is free on the agent, or only lent."""
        pool = agent.free
        if agent.lent:
            pool += self._vectors.to_resources(sum(self._quotas.recallable(request.client, it) for it in agent.loans()))
        return self._cut.usable(request.client, agent, pool)

    def _candidates(
        self, request: Request, likely: Iterable[Agent], available: Callable[[Agent], bool]
    ) -> Placement[Agent]:
        feasibility, wanted, spare = self._feasibility, request.at_once, SPARE_HOLD_CANDIDATES
        possible, placement, seen = request.new_placement(), request.new_placement(), set()
        agents, infeasible, fits = self._unheld_first(request), True, self._vectors.fits
        most = request.most_agents(MAX_HOLD_CANDIDATES)
        if request.match_cost > SMALL_MATCH_COST and most < len(self._agents.having(request.anchor)):
            likely, agents, infeasible = islice(likely, most), islice(agents, most), False
        for agent in chain(likely, agents):
            self.examined += 1
            if agent in seen or not (fits(request.need, agent.size) and feasibility.reaches(request, agent)):
                continue
            seen.add(agent)
            slots = feasibility.capacity(request, agent)
            if infeasible:
                infeasible = possible.record(agent, slots).slots < wanted
            if slots and available(agent) and placement.record(agent, slots).slots >= wanted:
                spare -= 1
            if not spare:
                break
        feasibility.set_infeasible(request, infeasible)
        return placement

    def _unheld_first(self, request: Request) -> Iterator[Agent]:
        """An agent held for another request comes last, unless a slot is free there, since it costs a comparison."""
        held = []
        for agent in self._agents.having(request.anchor):
            if agent.held_for is None or self._vectors.fits(request.need, agent.free_size + agent.lent):
                yield agent
            else:
                held.append(agent)
        yield from held

    def _spread(self, request: Request, site: Site[Agent]) -> dict[Agent, int]:
        """Place the slots first on what is free, then on what is lent, then on the agents closest to another slot."""
        closeness, fits = self._closeness(request), self._vectors.fits
        agents = sorted(
            site.agents,
            key=lambda it: (not it.held_for, self._would_gain(request, it), closeness(it), it.freed_at),
            reverse=True,
        )
        measures: list[Callable[[Agent], int]] = [
            lambda it: (
                fits(request.need, it.free_size) and request.slot.count(self._cut.usable(request.client, it, it.free))
            ),
            lambda agent: request.slot.count(self.obtainable(request, agent)) if agent.lent else 0,
            site.agents.__getitem__,
        ]
        slots: dict[Agent, int] = {}
        missing, values = request.at_once, set()
        for measure in measures:
            for agent in agents:
                value = agent if request.distinct is None else agent.facts.values[request.distinct]
                if missing and value not in values and (more := min(missing, measure(agent) - slots.get(agent, 0))) > 0:
                    if request.distinct is not None:
                        values.add(value)
                        more = 1
                    slots[agent] = slots.get(agent, 0) + more
                    missing -= more
        return slots

    def _would_gain(self, request: Request, agent: Agent) -> bool:
        """Whether a slot fits without one of the client's own tasks ending, which would not raise its share."""
        if request.is_gang or not request.client.granted:
            return True
        client = request.client
        own = sum([it.size for it in (*agent.allocations, *agent.offers) if it.client is client])
        return self._vectors.fits(request.need + own, agent.size)

    def _readiness(self, request: Request, slots: dict[Agent, int]) -> float:
        closeness = self._closeness(request)
        return sum(min(count, closeness(agent)) for agent, count in slots.items())

    def _closeness(self, request: Request) -> Callable[[Agent], float]:
        """Return a function that gives how many slots are free or lent on an agent, with the fraction."""
        needs = [(self._vectors[name], amount) for name, amount in self._vectors.unpack(request.need).items()]
        return lambda it: min([(it.free_size + it.lent >> shift & LANE) / amount for shift, amount in needs] or [0.0])
