"""Which agents could serve a request, were they empty."""

from collections.abc import Collection

from offerd.allocator.cutter import Cutter
from offerd.allocator.lanes import Lanes
from offerd.allocator.records import Agent
from offerd.allocator.request import Anchor, Request


class Survey:
    def __init__(self, lanes: Lanes, cutter: Cutter) -> None:
        self._lanes, self._cutter = lanes, cutter
        self.agents: dict[bytes, Agent] = {}
        self.generation = 0  # Counts changes to agents, and to who may have them.
        self._by_fact: dict[Anchor, list[Agent]] = {}

    def add(self, agent: Agent) -> None:
        self.agents[agent.id] = agent
        for fact in agent.facts.values.items():
            self._by_fact.setdefault(fact, []).append(agent)

    def remove(self, agent: Agent) -> None:
        del self.agents[agent.id]
        for fact in agent.facts.values.items():
            self._by_fact[fact].remove(agent)
            if not self._by_fact[fact]:
                del self._by_fact[fact]

    def having(self, anchor: Anchor | None) -> Collection[Agent]:
        if anchor is None:
            return self.agents.values()
        if isinstance(value := anchor[1], bytes):
            return [self.agents[value]] if value in self.agents else []
        return self._by_fact.get(anchor, ())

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
        if request.same is None or request.together or request.same_value is not None:
            return True
        self._refresh(request)
        if (value := agent.facts.values[request.same]) not in request.roomy:
            placement = request.placement()
            for other in self._by_fact[request.same, value]:
                slots = self._may_use(request, other) and self.capacity(request, other)
                if slots and placement.record(other, slots).slots >= request.missing:
                    break
            request.roomy[value] = placement.most() >= request.missing
        return request.roomy[value]

    def _refresh(self, request: Request) -> None:
        if request.generation != self.generation:
            request.generation, request.hopeless, request.roomy = self.generation, False, {}
