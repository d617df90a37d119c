"""Choosing the agents on which a waiting request will have to wait least."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, islice

from offerd.allocator.placement import Placement, Site
from offerd.allocator.requests.feasibility import Survey
from offerd.allocator.requests.reading import Request
from offerd.allocator.stages.cut import Cutter
from offerd.allocator.state.records import Agent
from offerd.allocator.state.subscription import SMALL_EFFORT
from offerd.allocator.state.vectors import LANE, Lanes
from offerd.model.resources.algebra import Resources

MANY_AGENTS = 5000  # For a request with very many constraints, only the time for so many is spent.
SPARE_CANDIDATES = 32  # Looked at beyond those that would do. A better agent is swapped in when it frees a slot.


class Chooser:
    def __init__(self, lanes: Lanes, cutter: Cutter, survey: Survey) -> None:
        self._lanes, self._cutter, self._survey = lanes, cutter, survey
        self.examined = 0

    def choose(
        self, request: Request, likely: Iterable[Agent], available: Callable[[Agent], bool]
    ) -> tuple[Hashable, dict[Agent, int]] | None:
        """A value of `same`, and slots by agent. It marks the request if no agents at all would do."""
        wanted = request.at_once
        placement = self._candidates(request, likely, available)
        choices = [(key, self._spread(request, site)) for key, site in placement.sites.items() if site.slots >= wanted]
        return max(choices, key=lambda choice: self._readiness(request, choice[1]), default=None)

    def obtainable(self, request: Request, agent: Agent) -> Resources:
        """What is free for it on the agent, or only lent."""
        pool = agent.free
        if agent.lent:
            pool += self._lanes.resources(sum(self._cutter.recallable(request.client, it) for it in agent.loans()))
        return self._cutter.usable(request.client, agent, pool)

    def _candidates(self, request: Request, likely: Iterable[Agent], available: Callable[[Agent], bool]) -> Placement:
        survey, wanted, spare = self._survey, request.at_once, SPARE_CANDIDATES
        possible, placement, seen = request.placement(), request.placement(), set()
        agents, hopeless = self._unplanned_first(request), True
        if request.effort > SMALL_EFFORT and (most := request.most_agents(MANY_AGENTS)) < len(
            survey.having(request.anchor)
        ):
            likely, agents, hopeless = islice(likely, most), islice(agents, most), False
        for agent in chain(likely, agents):
            self.examined += 1
            if agent in seen or not self._lanes.fits(request.need, agent.size) or not survey.reaches(request, agent):
                continue
            seen.add(agent)
            slots = survey.capacity(request, agent)
            if hopeless:
                hopeless = possible.record(agent, slots).slots < wanted
            if slots and available(agent) and placement.record(agent, slots).slots >= wanted:
                spare -= 1
            if not spare:
                break
        request.hopeless = hopeless
        return placement

    def _unplanned_first(self, request: Request) -> Iterator[Agent]:
        """An agent in another's plan is a last resort, unless a slot is free there, and costs a comparison."""
        planned = []
        for agent in self._survey.having(request.anchor):
            if agent.plan is None or self._lanes.fits(request.need, agent.free_size + agent.lent):
                yield agent
            else:
                planned.append(agent)
        yield from planned

    def _spread(self, request: Request, site: Site) -> dict[Agent, int]:
        """First what is free, then what is lent, then the agents that are closest to another slot."""
        closeness, fits = self._closeness(request), self._lanes.fits
        agents = sorted(
            site.agents,
            key=lambda it: (not it.plan, self._would_gain(request, it), closeness(it), it.freed_at),
            reverse=True,
        )
        measures: list[Callable[[Agent], int]] = [
            lambda it: (
                fits(request.need, it.free_size)
                and request.slot.count(self._cutter.usable(request.client, it, it.free))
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
        """A slot that only one of its own tasks can free brings it no nearer to its share."""
        if request.is_gang or not request.client.held:
            return True
        client = request.client
        own = sum([it.size for it in (*agent.allocations, *agent.offers) if it.client is client])
        return self._lanes.fits(request.need + own, agent.size)

    def _readiness(self, request: Request, slots: dict[Agent, int]) -> float:
        closeness = self._closeness(request)
        return sum(min(count, closeness(agent)) for agent, count in slots.items())

    def _closeness(self, request: Request) -> Callable[[Agent], float]:
        """How many slots are free or lent on an agent, with the fraction."""
        needs = [(self._lanes[name], amount) for name, amount in self._lanes.unpack(request.need).items()]
        return lambda it: min([(it.free_size + it.lent >> shift & LANE) / amount for shift, amount in needs] or [0.0])
