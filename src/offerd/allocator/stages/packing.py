"""The order in which a request tries the agents: first those where a slot leaves least of what is scarce.

Agents are compared by these, in turn:

1. how much is free of GPUs and other special resources, and then how much they have of those at all;
2. whether they are empty, so that whole machines stay free;
3. how much is free of cpus and mem, each weighted by how much of the cluster's the slot takes.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from itertools import chain

from offerd.allocator.state import State
from offerd.allocator.state.indexes import FreeSpace
from offerd.allocator.state.records import Agent, Request
from offerd.allocator.state.structures.vectors import LANE, WIDTH

FEW_AGENTS = 500  # So many are quicker to sort than to find among all. The order is the same either way.


class Packing:
    def __init__(self, state: State) -> None:
        self._state, self._vectors, self._agents, self._index = state, state.vectors, state.agents, state.queue.by_free

    def candidates(self, request: Request) -> Iterator[Agent | None]:
        """Yield, best first, the agents that may have a slot free. None marks a place where the search may pause."""
        if request.same is not None and request.anchor is None:  # A gang is complete soonest site by site.
            sites = list(self._agents.by_attribute.get(request.same, {}).values())
            yield from chain.from_iterable([*self.best_first(request, agents), None] for agents in sites)
        elif (few := (yield from self._few_matching(request))) is not None:
            yield from self.best_first(request, few)
        else:
            yield from self._index.with_room_for(request.need, self._score(request))

    def best_first(self, request: Request, agents: Iterable[Agent]) -> list[Agent]:
        return sorted([it for it in agents if self._vectors.fits(request.need, it.free_size)], key=self.key(request))

    def key(self, request: Request) -> Callable[[Agent], tuple[float, int, bool, float]]:
        score, space_of = self._score(request), self._index.space_of
        return lambda agent: score(space_of(agent))

    def _few_matching(self, request: Request) -> Generator[None, None, Collection[Agent] | None]:
        """Return the agents that one of the request's conditions leaves, if they are few."""
        if request.anchor is not None:
            return agents if len(agents := self._agents.having(request.anchor)) <= FEW_AGENTS else None
        for constraint in request.constraints:
            if (test := constraint.test) is not None and not constraint.negated:
                found: list[Agent] = []
                for value, agents in list(self._agents.by_attribute.get(constraint.selector, {}).items()):
                    if test(value):
                        found += agents
                        if len(found) > FEW_AGENTS:
                            return None
                    yield None
                return found
        return None

    def _score(self, request: Request) -> Callable[[FreeSpace], tuple[float, int, bool, float]]:
        total, need = self._state.totals.total, request.need
        special = [(shift, 1 / amount) for shift in self._index.special_shifts() if (amount := total >> shift & LANE)]
        per_cpu, per_mem = ((need >> shift & LANE) / ((total >> shift & LANE) or 1) ** 2 for shift in (0, WIDTH))

        def score(space: FreeSpace) -> tuple[float, int, bool, float]:
            free = space.free
            scarce = sum([(free >> shift & LANE) * scale for shift, scale in special]) if space.special else 0.0
            return scarce, space.special, space.is_empty, (free & LANE) * per_cpu + (free >> WIDTH & LANE) * per_mem

        return score
