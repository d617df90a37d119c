"""Holds keep freed resources for a waiting gang or large slot, so that small tasks do not starve it.

A hold is made when a waiting request is about to be overtaken. It names agents enough for the whole request, and no
agent is in two holds, so no hold ever waits for another. `Holds` makes, moves and drops them.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, islice
from math import inf

from offerd.allocator.constants import (
    HOLD_PAUSE_SECONDS,
    HOLD_STALL_INTERVALS,
    MAX_HOLD_ATTEMPTS,
    MAX_HOLD_CANDIDATES,
    MAX_HOLDS,
    SPARE_HOLD_CANDIDATES,
)
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import switched, without
from offerd.allocator.state.records import Agent, Client, Framework, Hold, Request
from offerd.allocator.state.structures.vectors import LANE, Vector
from offerd.allocator.state.subscription import SMALL_MATCH_COST
from offerd.model.resources.algebra import Resources
from offerd.model.slots.placement import Placement, Site

RETRY_SECONDS_PER_AGENT = 0.0001  # Keeps fruitless searches to a few hundredths of a core.


class Holds:
    def __init__(self, state: State, stages: Stages) -> None:
        self._state, self._stages, self._vectors, self._time = state, stages, state.vectors, state.time
        self._order, self._by_client, self._open = stages.order, state.holds, state.requests.open.by_client
        self._choice = AgentChoice(state, stages)
        self.candidates = 0  # Clients with a waiting request and no hold. Without any, `before_offer` can be skipped.
        self._retrying = 0  # Clients that could not have a hold, and are candidates again at `_retry_at`.
        self._infeasible = 0  # Clients whose requests cannot fit until agents change.
        self._retry_at = inf
        self._review_at: float | None = inf  # When the first hold is due. None if holds have changed since.

    # Calls from a round

    def before_offer(self, agent: Agent, winner: Client, answered: Request | None) -> bool:
        """Give holds to waiting clients that the winner would overtake. Return True if one takes this agent."""
        among, before = self.candidates, agent.held_for
        if answered is not None and self._waiting(winner) in (answered, None):
            among = without(among, winner.mask)
        rival = winner.mask if answered is not None or not winner.mask & self._state.clients.idle else 0
        for _ in range(MAX_HOLD_ATTEMPTS):
            if not among or agent.held_for is not before:
                break
            if not (client := self._order.first(among | rival)[0]).mask & among:
                relatives = among & top.mask if (top := winner.role.top).guarantee else 0
                if not (relatives and self._yields_to(winner, client := self._order.first(relatives)[0])):
                    break
            if not self._yields_to(client, winner):
                self._attempt(client, [agent])
            among = without(among & self.candidates, client.mask)
        if among.bit_count() > MAX_HOLD_ATTEMPTS:  # Too many wait to be considered at every offer.
            self._retry_later(among)
        return agent.held_for is not before and agent.held_for is not None

    def not_held(self, agent: Agent) -> Resources:
        """Return what is free on the agent, less what is held."""
        if (request := agent.held_for) is None:
            return agent.free
        pool = self._stages.cut.usable(request.client, agent, agent.free)
        return agent.free - (agent.free & request.slot.take(pool, self._by_client[request.client].slots[agent]))

    def update(self, agent: Agent) -> None:
        """Count again what is held on the agent, after a change in what is free."""
        if (request := agent.held_for) is None:
            return
        hold, pool = self._by_client[request.client], self._choice.obtainable(request, agent)
        amount = self._vectors.measure(request.slot.take(pool, hold.slots[agent]))[1]
        if not self._vectors.fits(amount, hold.held.get(agent, amount)):
            hold.progressed.add(agent)
        self._set_held(hold, agent, amount)
        hold.reclaimed = False
        if request.slot.count(pool) < hold.slots[agent]:
            hold.short[agent] = None
        else:
            hold.short.pop(agent, None)

    def slots_freed(self, request: Request, agent: Agent, free_slots: int) -> None:
        """Hold slots that are free now in place of some that the request's hold still waits for."""
        if (hold := self._hold_of(request)) is None:
            return
        if agent.held_for not in (None, request) or request.new_placement().site_key(agent) != hold.site:
            return
        same_value = None if request.distinct is None else hold.by_value.get(agent.facts.values[request.distinct])
        while hold.short and (spare := min(free_slots, request.most_per_agent) - hold.slots.get(agent, 0)) > 0:
            if (other := same_value or next(reversed(hold.short))) not in hold.short or other is agent:
                return
            lacking = hold.slots[other] - request.slot.count(self._choice.obtainable(request, other))
            moved = max(0, min(spare, lacking))
            self._assign(hold, other, hold.slots[other] - moved)
            self._assign(hold, agent, hold.slots.get(agent, 0) + moved)

    # Calls about requests and agents

    def requests_changed(self, client: Client) -> None:
        is_candidate = client in self._open and client not in self._by_client
        self.candidates = switched(self.candidates, client.mask, is_candidate)

    def transfer(self, framework: Framework) -> None:
        """Pass each of the framework's holds to the first of its new requests that is equivalent to the old one."""
        for client in framework.clients.values():
            if (hold := self._by_client.get(client)) is not None:
                hold.request = next((it for it in framework.requests if it.is_equivalent(hold.request)), hold.request)
                for agent in hold.slots:
                    agent.held_for = hold.request

    def drop(self, request: Request | None) -> None:
        """End the request's hold, if it has one."""
        if request is None or (hold := self._hold_of(request)) is None:
            return
        del self._by_client[request.client]
        self._review_at = None
        for agent in list(hold.slots):
            self._assign(hold, agent, 0)
        self._state.quotas.note_more_room(request.client.role)
        self.requests_changed(request.client)

    def pause(self, framework: Framework) -> None:
        """End the framework's holds, and make none for it for a while."""
        framework.holds_paused_until = self._time.now + HOLD_PAUSE_SECONDS
        for client in framework.clients.values():
            if client in self._by_client:
                self.drop(self._by_client[client].request)

    def total_changed(self, agent: Agent) -> None:
        request = agent.held_for
        if request and self._stages.feasibility.capacity(request, agent) < self._by_client[request.client].slots[agent]:
            self.drop(request)

    def retry_infeasible(self) -> None:
        if self._infeasible:
            self._retry_later(self._infeasible)
            self._infeasible = 0

    # Calls from lending

    def to_reclaim(self, owners: int) -> Iterator[tuple[Request, Agent, int]]:
        """Yield the slots of each hold that lacks only lent resources. A hold is yielded again only if it changes."""
        # The gangs of a guarantee's owners get holds at once, since what they lack may be lent out.
        for client in self._state.clients.members(self.candidates & owners):
            if (request := self._waiting(client)) is not None and request.is_gang:
                self._attempt(client, [])
        for hold in list(self._by_client.values()):
            if hold.request.client.mask & owners and not hold.request.is_gang:
                continue  # Lending serves an owner's other requests slot by slot.
            if not (hold.short or hold.reclaimed) and self._stages.cut.has_quota_for(hold.request):
                hold.reclaimed = True
                for agent, slots in list(hold.slots.items()):
                    yield hold.request, agent, slots

    # Calls from the loop

    def fire_timers(self) -> None:
        if self.next_time() > (now := self._time.now):
            return
        if self._retry_at <= now:
            for client in self._state.clients.members(self._retrying & self._state.clients.requesting):
                self.requests_changed(client)
            self._retrying, self._retry_at, self._choice.examined = 0, inf, 0
        for client, hold in list(self._by_client.items()) if self.next_time() <= now else ():
            if self._by_client.get(client) is not hold or hold.next_time() > now:
                continue
            if hold.ends_at <= now:
                self.pause(client.framework)
            else:
                self._leave_stalled_agents(hold)

    def next_time(self) -> float:
        if self._review_at is None:
            self._review_at = min([hold.next_time() for hold in self._by_client.values()], default=inf)
        return min(self._retry_at, self._review_at)

    def _hold_of(self, request: Request) -> Hold | None:
        hold = self._by_client.get(request.client)
        return hold if hold is not None and hold.request is request else None

    def _waiting(self, client: Client) -> Request | None:
        """Return the client's first request that has finished its search and could fit."""
        is_infeasible = self._stages.feasibility.is_infeasible
        return next((it for it in self._open.get(client, ()) if it.search is None and not is_infeasible(it)), None)

    def _yields_to(self, client: Client, winner: Client) -> bool:
        """Whether the two share a parent's guarantee, and the client has its part while the winner has not."""
        part_left, top = self._stages.delegation.part_left, client.role.top
        if not (top.children and top.guarantee and winner.mask & top.mask):
            return False
        claimants = self._state.clients.with_demand()
        # Either may be idle or suppressed, and has a part only if it counts as a claimant.
        has_its_part = part_left(client.role, claimants | client.mask) == 0
        return has_its_part and bool(part_left(winner.role, claimants | winner.mask))

    def _attempt(self, client: Client, likely: list[Agent]) -> None:
        if (request := self._waiting(client)) is None:
            self.candidates = without(self.candidates, client.mask)
            self._infeasible |= client.mask
        elif not self._may_hold(request):
            self._retry_later(client.mask)
        elif not self._make_room(client):
            self._retry_later(self.candidates)
        else:
            now, settings = self._time.now, self._state.settings
            stall_seconds = HOLD_STALL_INTERVALS * settings.allocation_interval
            hold = Hold(request, None, now + settings.set_aside_timeout, stall_seconds, now)
            if not self._place(hold, likely) and not request.infeasible:
                self._retry_later(client.mask)

    def _may_hold(self, request: Request) -> bool:
        client, need, quotas = request.client, request.need * request.at_once, self._state.quotas
        # A pause does not keep an owner from its guarantee, where only borrowers are in the way.
        entitled = self._vectors.lanes_of(quotas.entitlement(client.role))
        by_guarantee = need & entitled & self._vectors.lanes_of(self._state.roles.root.borrowed)
        paused = client.framework.holds_paused_until > self._time.now
        return bool(by_guarantee or not paused) and quotas.could_allow(client, need)

    def _make_room(self, client: Client) -> bool:
        if len(self._by_client) >= MAX_HOLDS:
            behind = next((it for it in self._by_client.values() if self._may_displace(client, it)), None)
            if behind is None:
                return False
            self._displace(behind)
        return True

    def _may_displace(self, client: Client, hold: Hold) -> bool:
        # In a tree, who is ahead depends on who else has demand, so two clients could displace each other without end.
        has_lost = client.displaced_at == self._time.now or client.mask & hold.displaced
        return not has_lost and self._order.is_ahead(client, hold.request.client)

    def _displace(self, hold: Hold) -> None:
        hold.request.client.displaced_at = self._time.now
        self.drop(hold.request)

    def _place(self, hold: Hold, likely: Iterable[Agent]) -> bool:
        """Choose the hold's agents afresh. It may take them from holds that are behind it in fair order."""
        request, client, holds = hold.request, hold.request.client, self._by_client
        outranks = cache(lambda other: other is request or self._may_displace(client, holds[other.client]))
        found = [agent for site in request.found.sites.values() for agent in site.agents] if request.found else []
        choice = self._choice.choose(
            request,
            (*likely, *found, *{loan.agent: None for loan in reversed(self._state.ledger.loans)}),
            lambda agent: agent not in hold.tried and (agent.held_for is None or outranks(agent.held_for)),
        )
        if choice is None:
            return False
        for agent in list(hold.slots):
            self._assign(hold, agent, 0)
        hold.site, slots = choice
        holds[client], self._review_at = hold, None
        for agent, count in slots.items():
            if agent.held_for is not None:
                loser = holds[agent.held_for.client]
                hold.displaced |= loser.displaced | loser.request.client.mask
                self._displace(loser)
            self._assign(hold, agent, count)
        self._stages.sorter.win_ties(client)
        self.requests_changed(client)
        return True

    def _leave_stalled_agents(self, hold: Hold) -> None:
        """Move off agents whose tasks may never end. The wait doubles with each move, so long tasks are outwaited."""
        if stalled := hold.short.keys() - hold.progressed:
            hold.tried |= stalled
            hold.stall_seconds *= 2
            if not self._place(hold, list(hold.slots)):
                hold.tried.clear()
        hold.progressed.clear()
        hold.reviewed_at, self._review_at = self._time.now, None

    def _assign(self, hold: Hold, agent: Agent, slots: int) -> None:
        """Set how many slots are held on the agent. Zero lets the agent go."""
        distinct = hold.request.distinct
        if slots:
            agent.held_for, hold.slots[agent] = hold.request, slots
            if distinct is not None:
                hold.by_value[agent.facts.values[distinct]] = agent
            self.update(agent)
        elif agent in hold.slots:
            agent.held_for = None
            del hold.slots[agent]
            self._set_held(hold, agent, 0)
            del hold.held[agent]
            hold.short.pop(agent, None)
            hold.progressed.discard(agent)
            if distinct is not None:
                del hold.by_value[agent.facts.values[distinct]]
        if agent.free:
            self._state.queue.mark_dirty(agent)

    def _set_held(self, hold: Hold, agent: Agent, amount: Vector) -> None:
        before, hold.held[agent] = hold.held.get(agent, 0), amount
        hold.total += amount - before
        if not self._vectors.fits(before, amount):  # What is held counts against the quota of later clients.
            self._state.quotas.note_more_room(hold.request.client.role)

    def _retry_later(self, mask: int) -> None:
        self.candidates = without(self.candidates, mask)
        self._retrying |= mask
        delay = self._state.settings.allocation_interval + self._choice.examined * RETRY_SECONDS_PER_AGENT
        self._retry_at = min(self._retry_at, self._time.now + delay)


class AgentChoice:
    """Chooses the agents on which a waiting request will have to wait least."""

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
        request.infeasible = infeasible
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
