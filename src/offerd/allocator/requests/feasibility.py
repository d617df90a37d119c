"""Which agents could serve a request, were they empty."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, zip_longest

from offerd.allocator.requests.reading import Anchor, Request
from offerd.allocator.stages.cut import Cutter
from offerd.allocator.state.records import Agent
from offerd.allocator.state.vectors import Lanes
from offerd.model.constraints import HOSTNAME, Selector


class Survey:
    def __init__(self, lanes: Lanes, cutter: Cutter) -> None:
        self._lanes, self._cutter = lanes, cutter
        self.agents: dict[bytes, Agent] = {}
        self.generation = 0  # Counts changes to agents, and to who may have them.
        self._by_fact: dict[Selector | None, dict[str, list[Agent]]] = {}

    def add(self, agent: Agent) -> None:
        self.agents[agent.id] = agent
        for selector, value in agent.facts.values.items():
            self._by_fact.setdefault(selector, {}).setdefault(value, []).append(agent)

    def remove(self, agent: Agent) -> None:
        del self.agents[agent.id]
        for selector, value in agent.facts.values.items():
            by_value = self._by_fact[selector]
            by_value[value].remove(agent)
            if not by_value[value]:
                del by_value[value]
            if not by_value:
                del self._by_fact[selector]

    def having(self, anchor: Anchor | None) -> Collection[Agent]:
        if anchor is None:
            return self.agents.values()
        if isinstance(value := anchor[1], bytes):
            return [self.agents[value]] if value in self.agents else []
        return self._by_fact.get(anchor[0], {}).get(value, ())

    def shortcut(self, request: Request) -> Iterator[Agent | None] | None:
        """The agents that may match, in an order that ends a search soonest, if the index knows one.

        Agents may come and go while this is read. None stands for a value that was passed over.
        """
        if request.anchor is not None:
            return iter(list(self.having(request.anchor)))
        if request.same is not None:
            return (agent for _, agents in self._groups(request.same) for agent in agents[:])
        for constraint in request.constraints:
            if (test := constraint.test) is not None and not constraint.negated:
                groups = self._groups(constraint.selector)
                return (agent for value, agents in groups for agent in (agents[:] if test(value) else [None]))
        if request.distinct not in (None, HOSTNAME):
            return chain.from_iterable(zip_longest(*(agents[:] for _, agents in self._groups(request.distinct))))
        return None

    def best_anchor(self, request: Request) -> Anchor | None:
        return min(request.anchors(), key=lambda anchor: len(self.having(anchor)), default=None)

    def reaches(self, request: Request, agent: Agent) -> bool:
        """Whether the request may be answered on the agent, whatever is free there."""
        return self._may_use(request, agent) and (request.same is None or self._has_roomy_site(request, agent))

    def capacity(self, request: Request, agent: Agent) -> int:
        """How many slots the agent could hold."""
        if not self._lanes.fits(request.need, agent.size):
            return 0
        return request.slot.count(self._cutter.usable(request.client, agent, agent.total))

    def is_hopeless(self, request: Request) -> bool:
        self._refresh(request)
        return request.hopeless

    def _groups(self, selector: Selector | None) -> Iterable[tuple[str, list[Agent]]]:
        return self._by_fact.get(selector, {}).copy().items()

    def _may_use(self, request: Request, agent: Agent) -> bool:
        client, cutter = request.client, self._cutter
        return bool(
            agent.active
            and request.admits(agent)
            and cutter.allowed(agent, client.mask)
            and cutter.admits(client, agent)
        )

    def _has_roomy_site(self, request: Request, agent: Agent) -> bool:
        """The first slot fixes the value of `same`, so it must not go where the others could never follow."""
        if request.same is None or request.is_gang or request.same_value is not None:
            return True
        self._refresh(request)
        room = self._room(request, agent.facts.values[request.same])
        if room >= request.missing or request.distinct is not None:
            return room >= request.missing
        # If they fit nowhere at once, they follow each other where most of them fit.
        if request.most_room is None:
            request.most_room = 0
            for value in self._by_fact[request.same]:
                request.most_room = max(request.most_room, self._room(request, value))
                if request.most_room >= request.missing:
                    break
        return room >= request.most_room

    def _room(self, request: Request, value: str) -> int:
        if value not in request.room:
            placement = request.placement()
            for other in self.having((request.same, value)):
                slots = self._may_use(request, other) and self.capacity(request, other)
                if slots and placement.record(other, slots).slots >= request.missing:
                    break
            request.room[value] = placement.most()
        return request.room[value]

    def _refresh(self, request: Request) -> None:
        if request.generation != self.generation:
            request.generation, request.hopeless, request.room, request.most_room = self.generation, False, {}, None
