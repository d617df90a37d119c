"""The eligible stage for requests: which agents may answer one, and with how many slots."""

from operator import attrgetter

from offerd.allocator.stages.cut import CutStage
from offerd.allocator.stages.eligible import EligibleStage
from offerd.allocator.state import State
from offerd.allocator.state.filters import filtered
from offerd.allocator.state.quotas import Extra
from offerd.allocator.state.records import Agent, Anchor, Request
from offerd.allocator.state.structures.vectors import Vector
from offerd.model.constraints import HOSTNAME
from offerd.model.resources.algebra import Resources

_text_of = attrgetter("text")


class Feasibility:
    def __init__(self, state: State, eligible: EligibleStage, cut: CutStage) -> None:
        self._vectors, self._agents, self._eligible, self._cut = state.vectors, state.agents, eligible, cut
        self.generation = 0  # Rises when agents change, or who may have them. Requests then drop what they cached.

    def prepare(self, request: Request) -> None:
        """Work out the keys by which a new request is indexed."""
        slot, constraints = request.slot, request.constraints
        request.need = self._vectors.pack_known(slot.quantities)
        request.is_uniform = slot.is_amounts and slot.quantities.keys() <= self._vectors.keys()
        if constraints or request.agent_id is not None:
            equalities = sorted(constraints, key=lambda constraint: constraint.selector != HOSTNAME)
            anchors: list[Anchor] = [] if request.agent_id is None else [(None, request.agent_id)]
            anchors += [(it.selector, it.equals) for it in equalities if it.equals is not None]
            request.anchor = min(anchors, key=lambda anchor: len(self._agents.having(anchor)), default=None)
        where = request.agent_id, *map(_text_of, constraints), request.distinct, request.same
        terms = request.is_gang and request.count, request.spread, request.time_limit, request.preemptible
        request.key = request.client, slot.key, where, terms

    def agents_changed(self) -> None:
        self.generation += 1

    def reaches(self, request: Request, agent: Agent) -> bool:
        """Whether the request may be answered on the agent, whatever is free there."""
        return self._may_use(request, agent) and (request.same is None or self._site_has_room(request, agent))

    def capacity(self, request: Request, agent: Agent) -> int:
        """Return how many slots would fit on the agent if it were empty."""
        if request.is_uniform and agent.is_uniform:
            return self._vectors.times(request.need, agent.size)
        if not self._vectors.fits(request.need, agent.size):
            return 0
        return request.slot.count(self._cut.usable(request.client, agent, agent.total))

    def slots_in(
        self, request: Request, agent: Agent, pool: Resources, spent: Vector = 0, extra: Extra = None
    ) -> tuple[int, Resources]:
        """Return how many slots the pool could answer within quota, and the part of it that they would come from."""
        if not self.reaches(request, agent):
            return 0, pool
        pool = self._cut.within_quota(request.client, agent, pool, spent, extra, request)
        return min(request.slot.count(pool), request.most_per_agent), pool

    def is_infeasible(self, request: Request) -> bool:
        """Whether a look at all agents, since they last changed, found that not even an empty cluster would do."""
        self._refresh(request)
        return request.infeasible

    def _may_use(self, request: Request, agent: Agent) -> bool:
        if request.is_minimum and agent.filters and filtered(agent, request.slot.resources, request.client.mask):
            return False
        return request.admits(agent) and self._eligible.may_use(request.client, agent)

    def _site_has_room(self, request: Request, agent: Agent) -> bool:
        """The first slot fixes the value of `same`, so that slot must not go where the others could never follow."""
        if request.same is None or request.is_gang or request.same_value is not None:
            return True
        self._refresh(request)
        room = self._room(request, agent.facts.values[request.same])
        if room >= request.missing or request.distinct is not None:
            return room >= request.missing
        # If the slots fit nowhere all at once, they follow each other where most of them fit.
        if request.most_room is None:
            request.most_room = 0
            for value in self._agents.by_attribute[request.same]:
                request.most_room = max(request.most_room, self._room(request, value))
                if request.most_room >= request.missing:
                    break
        return room >= request.most_room

    def _room(self, request: Request, value: str) -> int:
        if value not in request.room:
            placement = request.new_placement()
            for other in self._agents.having((request.same, value)):
                slots = self._may_use(request, other) and self.capacity(request, other)
                if slots and placement.record(other, slots).slots >= request.missing:
                    break
            request.room[value] = placement.most()
        return request.room[value]

    def _refresh(self, request: Request) -> None:
        if request.generation != self.generation:
            request.generation, request.infeasible, request.room, request.most_room = self.generation, False, {}, None
