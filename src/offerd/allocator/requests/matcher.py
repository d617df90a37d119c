"""Answering requests. A new one searches the parked agents once; after that, agents that change come to it."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

from offerd.allocator.holds.manager import Planner
from offerd.allocator.placement import Site
from offerd.allocator.requests.feasibility import Survey
from offerd.allocator.requests.reading import Request
from offerd.allocator.stages.commit import Desk
from offerd.allocator.stages.cut import Cutter
from offerd.allocator.stages.order import Precedence
from offerd.allocator.state.agent_queue import Agenda
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Agent, Client, Framework
from offerd.allocator.state.request_index import Board, Pile
from offerd.allocator.state.vectors import Lanes, Packed
from offerd.model.resources.algebra import Resources

TURNS_FOR_SMALL_SLOTS = 32  # Where very many fit, a turn takes this part of them, and not just one.
SCAN_SLICE = 64  # Agents that a search passes over in one go.
SCAN_STEPS = 4  # What that costs in steps of the allocator's budget, and ten times that for each constraint.


class Matcher:
    def __init__(
        self,
        lanes: Lanes,
        quotas: Quotas,
        agenda: Agenda,
        desk: Desk,
        precedence: Precedence,
        cutter: Cutter,
        survey: Survey,
        board: Board,
        planner: Planner,
    ) -> None:
        self._lanes, self._quotas, self._agenda, self._desk = lanes, quotas, agenda, desk
        self._precedence, self._cutter, self._survey = precedence, cutter, survey
        self._board, self._planner = board, planner
        self.searching = Pile()
        self._departures = 0  # Of agents, since waiting gangs last forgot them.

    def replace(self, framework: Framework, requests: list[Request]) -> None:
        """A request that is sent again, perhaps with another count, keeps what was set aside for it if it can.

        Nor does it search again: what the last search passed over comes to it when that changes.
        """
        plans = self._planner.plans
        kept = [plans[client] for client in framework.clients.values() if client in plans]
        old, framework.requests = framework.requests, requests
        reopened = set(self._desk.reopened)  # Their next search has yet to begin.
        waiting = (it for it in old if it.missing and it not in reopened)
        searched = {(it.need, it.at_once): it for it in waiting if not (it.search or it.taken_values)}
        for request in requests:
            request.need = self._lanes.known(request.slot.quantities)
            request.client.last_launch = request.need  # It is the best guess at what comes next.
            request.anchor = self._survey.best_anchor(request)
            if (twin := searched.get((request.need, request.at_once))) is not None and request.waits_like(twin):
                self._board.post(request)
                request.found = twin.found
            else:
                self.open(request)
        for plan in kept:
            plan.request = next((request for request in requests if request.waits_like(plan.request)), plan.request)
        for request in old:
            self.cancel(request)

    def cancel(self, request: Request) -> None:
        request.replaced = True
        self._close(request)

    def open(self, request: Request) -> None:
        """Or search anew for one that is open."""
        if request.replaced:
            return
        if request not in self._board.open:
            self._board.post(request)
        if (plan := self._planner.plans.get(request.client)) and plan.request is request:
            self._planner.drop(plan)
        request.found = request.placement() if request.is_gang else None
        request.search = self._scan(request)
        self.searching.add(request)

    def search_anew(self) -> None:
        for requests in list(self._board.open.by_client.values()):
            for request in list(requests):
                self.open(request)

    def agent_left(self) -> None:
        """Waiting gangs may have noted it. They are gone through only when more agents have left than remain."""
        self._departures += 1
        if self._departures > len(self._survey.agents):
            self._departures = 0
            for requests in self._board.open.by_client.values():
                for request in requests:
                    if request.found:
                        request.found.forget_inactive()

    def search(self) -> int:
        """Take the search of the first client one agent further. Returns the steps that it took."""
        client = self._precedence.first(self.searching.mask)[0]
        request = next(iter(self.searching.by_client[client]))
        agent = next(request.search, False) if request.search and self.has_room(request) else False
        if agent is False:
            self._end_search(request)
        elif not isinstance(agent, Agent):
            return SCAN_STEPS * (1 + 10 * len(request.constraints))
        elif request.is_gang:
            self._gather(request, agent, self._pool(request, agent))
        else:
            self._agenda.due[agent] = None
        return 2

    def slots_on(self, request: Request, agent: Agent, pool: Resources, spent: Packed = 0) -> tuple[int, Resources]:
        """How many slots the pool could answer, and from what."""
        if not self._survey.reaches(request, agent):
            return 0, pool
        pool = self._cutter.cut(request.client, agent, pool, spent)
        return min(request.slot.count(pool), request.most_per_agent), pool

    def serve(self, client: Client, agent: Agent, guarded: bool, rivals: bool) -> bool:
        """It is the client's turn on the agent. False once there is nothing more that it asks for there."""
        for request in self._board.requests(client, agent):
            own = agent.plan is not None and agent.plan.request is request
            pool = self._planner.visible(agent) if guarded and not own else agent.free
            if pool is not agent.free and not self._lanes.fits(request.need, self._lanes.measure(pool)[0]):
                continue
            if request.is_gang:
                if self._gather(request, agent, pool):
                    return True
            elif self._answer(request, agent, pool, rivals):
                return True
            guarded = guarded or own
        return False

    def has_room(self, request: Request) -> bool:
        """A quick test of quota, for all the slots that must come at once."""
        role = request.client.role
        if not (role.ruled or role.path[-1].owed_below):
            return True
        firm = self._lanes.beyond(request.need * request.at_once, role.path[-2].reserved)
        if self._lanes.fits(firm, room := self._cutter.room(request.client, firm)):
            return True
        self._quotas.note_shortfall(role, firm, room)
        return False

    def _scan(self, request: Request) -> Iterator[Agent | None]:
        """Yields None now and then, so that a long search can be put aside."""
        agenda, need = self._agenda, request.need
        parked = agenda.parked_for(request.slot.resources)
        shortcut = self._survey.shortcut(request) if len(parked) > SCAN_SLICE else None
        agents: Iterator[Agent | None] = shortcut or agenda.candidates(parked, need, SCAN_SLICE)
        while some := list(islice(agents, request.most_agents(SCAN_SLICE))):
            for agent in filter(None, some):
                if self._lanes.fits(need, agent.free_size) and request.admits(agent) and not agenda.is_held(agent):
                    yield agent
            yield None

    def _answer(self, request: Request, agent: Agent, pool: Resources, rivals: bool) -> bool:
        slots, pool = self.slots_on(request, agent, pool)
        if rivals and slots:  # Requests share an agent slot by slot, which whole offers cannot do.
            slots = max(1, slots // TURNS_FOR_SMALL_SLOTS)
        if slots and self._planner.unplanned and self._planner.guard(agent, request.client, request):
            return True
        if slots:
            self._offer(request, agent, request.slot.take(pool, slots), slots)
        return slots > 0

    def _gather(self, request: Request, agent: Agent, pool: Resources) -> bool:
        """Note the gang's slots on the agent, and answer it if that makes enough."""
        if request.found is None:
            return False
        slots = self.slots_on(request, agent, pool)[0]
        if not slots and not request.matches(agent):
            return False
        site = request.found.record(agent, slots)
        if slots and site.slots >= request.missing and self.has_room(request) and self._answer_gang(request, site):
            return True
        if slots and (plan := self._planner.plans.get(request.client)) and plan.request is request:
            self._planner.swap_in(plan, agent, slots)
        return False

    def _answer_gang(self, request: Request, site: Site) -> bool:
        """What was noted may be gone by now, so each agent is looked at again before any offer is made."""
        outranks = cache(lambda plan: self._precedence.is_ahead(request.client, plan.request.client))
        parts: list[tuple[Agent, Resources, int]] = []
        missing, spent, values = request.missing, 0, set()
        for agent in sorted(site.agents, key=lambda it: it.plan is None or it.plan.request is not request):
            value = agent if request.distinct is None else agent.facts.values[request.distinct]
            if value in values:
                continue
            free = agent.free if agent.plan and outranks(agent.plan) else self._pool(request, agent)
            slots, pool = self.slots_on(request, agent, free, spent)
            if slots < site.agents[agent] and request.found:
                request.found.record(agent, self.slots_on(request, agent, free)[0])
            if slots := min(slots, missing):
                parts.append((agent, resources := request.slot.take(pool, slots), slots))
                values.add(value)
                spent += self._lanes.measure(resources)[1]
                if not (missing := missing - slots):
                    for part in parts:
                        self._offer(request, *part)
                    return True
        return False

    def _pool(self, request: Request, agent: Agent) -> Resources:
        return agent.free if agent.plan is None or agent.plan.request is request else self._planner.visible(agent)

    def _offer(self, request: Request, agent: Agent, resources: Resources, slots: int) -> None:
        if (earlier := next((it for it in agent.offers if it.request is request and not it.sent), None)) is None:
            request.fill(self._desk.make(request.client, agent, resources), slots)
        else:
            request.reopen(earlier)
            request.fill(self._desk.enlarge(earlier, resources), earlier.slots + slots)
        if (plan := self._planner.plans.get(request.client)) and plan.request is request:
            self._planner.drop(plan)
        if agent.plan is not None:
            self._planner.update(agent.plan, agent)
        if not request.missing:
            self._close(request)

    def _end_search(self, request: Request) -> None:
        request.search = None
        if request in self.searching:
            self.searching.remove(request)
        self._planner.follow(request.client)

    def _close(self, request: Request) -> None:
        if request in self._board.open:
            self._board.withdraw(request)
        if (plan := self._planner.plans.get(request.client)) and plan.request is request:
            self._planner.drop(plan)
        request.found = None
        self._end_search(request)
