"""Opening, searching for and answering requests.

A new request *searches* the agents once, best first, and marks those that may fit as dirty. After that it takes part in
the round of each agent that changes. A gang notes its free slots agent by agent, and is answered when they add up.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from math import inf
from operator import attrgetter

import msgspec

from offerd.allocator.holds import HoldGranter, Holds
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.indexes import RequestSet
from offerd.allocator.state.records import Agent, Client, Framework, Hold, Request, Round
from offerd.allocator.state.structures.vectors import Vector
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import NOTHING, Quantities, Resources
from offerd.model.slots.fitting import SlotSpec
from offerd.model.slots.placement import Site
from offerd.model.slots.queues import MAX_COUNT, MAX_REQUESTS
from offerd.wire.steps import Job

SCAN_SLICE = 64  # Agents that a search passes over in one go.
SCAN_COST = 4  # The cost of that, as round.py counts it. Each constraint adds ten times as much.
PART_COST = 8  # Of checking one agent of a gang again.
ENDS_SLICE = 1_000_000  # A cost.
RESTARTS_PER_STEP = 250
MAX_MINIMUMS = 8  # Of a framework's alternative minimum offers, the first so many can get holds.


class Matcher:
    def __init__(self, state: State, stages: Stages, holds: Holds, granter: HoldGranter) -> None:
        self._state, self._stages, self._holds, self._granter = state, stages, holds, granter
        self._vectors, self._agents, self._queue, self._index = state.vectors, state.agents, state.queue, state.requests
        self._cut, self._commit, self._feasibility = stages.cut, stages.commit, stages.feasibility
        self._searching = state.requests.searching
        self._begun = RequestSet()  # The open requests whose search has taken its first step, or has ended.
        self._departures = 0  # Agents that have left since waiting gangs last forgot such agents.

    # Opening and closing

    def replace(self, framework: Framework, requests: list[Request]) -> None:
        """Replace the framework's requests. Those that it has already stay as they are, in their new order."""
        state, old = self._state, framework.requests
        if self._stages.leads.next_time <= state.time.now:
            self._stages.leads.count()
        framework.requests, kept = requests, set(old).intersection(requests)
        for position, request in enumerate(requests):
            request.position = position
        if len(kept) < len(requests):
            self._add([it for it in requests if it not in kept], old, kept)
        for client, last in {it.client: it for it in requests}.items():
            state.ledger.note_request(last)
            self._holds.reconsider(client)
            self._index.open.sort(client)
        for request in old:
            if request not in kept:
                self._cancel(request)

    def _add(self, requests: list[Request], old: list[Request], kept: set[Request]) -> None:
        """Open new requests. One that is like an old one goes on from where that is, and does not search again."""
        searched = defaultdict[Hashable, deque[Request]](deque)
        reopened = set(self._commit.reopened)  # Their next search has yet to begin.
        for it in old:
            has_searched = it.missing and not (it.search or it.taken_values or it in reopened)
            if has_searched and (it not in kept if it.is_gang else not it.same):
                searched[it.key].append(it)
        since = {it.name: it.since for it in old if it.missing and it.name}
        on_offer = {it.name: it for it in old if it.offers and it.name}
        for request in requests:
            request.since = since.get(request.name or "", self._state.time.now)
            self._feasibility.prepare(request)
            earlier = on_offer.get(request.name or "") if request.includes_offered else None
            if earlier and earlier.key == request.key:
                request.take_offers(earlier)
            if not request.missing:
                continue
            if alike := searched.get(request.key):
                self._index.add(request)
                self._begun.add(request)
                request.take_over(alike.popleft() if request.is_gang else alike[0])
            else:
                self.open(request)

    def replace_minimums(self, client: Client, minimums: Sequence[Quantities]) -> None:
        """Keep a request for each minimum offer that the client has declared, so that it can get holds."""
        index = self._state.minimums
        self._holds.drop_all(old := list(index.open.by_client.get(client, ())))
        for request in old:
            index.remove(request)
        for position, quantities in enumerate(minimums[:MAX_MINIMUMS]):
            with suppress(InvalidError):  # No offer has half a port.
                slot = SlotSpec.of(quantities)
                request = Request(
                    client=client,
                    position=MAX_REQUESTS + position,
                    name=None,
                    slot=slot,
                    missing=MAX_COUNT,
                    is_minimum=True,
                )
                self._feasibility.prepare(request)
                index.add(request)

    def cancel_in_roles_left(self, framework: Framework) -> None:
        for request in framework.requests:
            if request.client.role.name not in framework.subscription.roles:
                self._cancel(request)
        framework.requests = [request for request in framework.requests if not request.replaced]

    def open(self, request: Request) -> None:
        """Open the request if it is not open, and start its search from the beginning."""
        if request.replaced:
            return
        if request not in self._index.open:
            self._index.add(request)
        request.found = request.new_placement() if request.is_gang else None
        request.search, request.plan, request.may_borrow = self._search(request), None, False
        self._searching.add(request)
        if request in self._begun:
            self._begun.remove(request)
        self._holds.reconsider(request.client)

    def restart_searches(self) -> None:
        """Begin again after a change of quota or attributes. Holds that are still allowed come back at once."""
        self._state.jobs.start(self, self._restart())

    def _restart(self) -> Job:
        for number, request in enumerate([*self._state.minimums.open, *self._index.open], 1):
            self._holds.drop_all([request])
            if request in self._index.open:
                self.open(request)
            if not number % RESTARTS_PER_STEP:
                yield None

    def agents_changed(self) -> None:
        """Agents have changed, or who may have them, so a request that could never fit may fit now."""
        self._feasibility.agents_changed()
        self._state.clients.reconsider_holds()

    def agent_left(self) -> None:
        """Make waiting gangs forget removed agents, but only once more agents have left than remain."""
        self._departures += 1
        if self._departures > len(self._agents.by_id):
            self._departures = 0
            for request in self._index.open:
                if request.found:
                    request.found.keep_only(lambda agent: agent.active)

    def _cancel(self, request: Request) -> None:
        request.replaced = True
        if request.missing:
            self._close(request)

    def _close(self, request: Request) -> None:
        if request in self._index.open:
            self._index.remove(request)
        if request in self._begun:
            self._begun.remove(request)
        if request.holds:
            self._holds.pass_on(request, self._index.like(request))
        request.found = request.plan = None
        self._end_search(request)

    # Searching

    def search(self) -> int:
        """Take the search of the first client in order one agent further. Return the cost of that."""
        order, among = self._stages.order, self._searching.mask
        others = (sorter := self._stages.sorter).listed & self._index.open.mask
        if sorter.is_large and not order.is_ready(among, others):
            return ENDS_SLICE
        first = order.first(among, others)
        client = (order.by_priority(first, among, {}) or (first, 0))[0]
        requests = self._searching.by_client[client]
        request = (
            max(requests, key=attrgetter("priority"))
            if client.role.own in self._index.priorities
            else next(iter(requests))
        )
        self._begun.add(request)
        agent = next(request.search, False) if request.search else False
        if agent is False:
            self._end_search(request)
        elif not isinstance(agent, Agent):
            return SCAN_COST * (1 + 10 * len(request.constraints))
        elif request.is_gang:
            self._gather(request, agent, None)
        else:
            self._queue.mark_dirty(agent)
        return 2

    def will_search(self, requesters: int) -> bool:
        """Whether all requests of these clients are about to search, and will then choose the agents that suit best."""
        return not requesters & self._begun.mask

    def _search(self, request: Request) -> Iterator[Agent | None]:
        """Yield the agents on which a slot may be free, and None wherever a long search may pause."""
        yield from self._spread_out(request, lambda: self._cut.has_quota_for(request))
        request.may_borrow = request.preemptible
        if request.preemptible:
            yield from self._spread_out(request, self._stages.loans.are_possible)

    def _spread_out(self, request: Request, may_go_on: Callable[[], bool]) -> Iterator[Agent | None]:
        """A request that is spread scans with the most that one value may have, and raises that while it must."""
        if (spread := request.spread) is None:
            yield from self._scan(request, may_go_on)
            return
        grants = chain(request.client.spread_tasks.get(request.name or "", ()), request.offers)
        counts = request.spread_counts = Counter(it.agent.facts.values.get(spread, "") for it in grants)
        request.found = request.new_placement() if request.is_gang else None
        values = len(self._agents.by_attribute.get(spread, ())) or 1
        # Values with fewer tasks than the others catch up first.
        least = min(counts.values()) if len(counts) >= values else 0
        request.spread_most = least + max(request.missing // values, 1)
        while True:
            seen = set()
            for agent in self._scan(request, may_go_on):
                if agent is not None:
                    seen.add(value := agent.facts.values.get(spread, ""))
                yield agent if agent is not None and counts[value] < request.spread_most else None
            if not (full := [counts[value] for value in seen if counts[value] >= request.spread_most]):
                break
            noted = request.found.most() if request.found else 0
            request.spread_most = min(full) + max((request.missing - noted) // len(full), 1)
        request.spread_most = inf

    def _scan(self, request: Request, may_go_on: Callable[[], bool]) -> Iterator[Agent | None]:
        per_step = request.most_agents(SCAN_SLICE)
        for number, agent in enumerate(self._stages.packing.candidates(request) if may_go_on() else (), 1):
            if agent is not None and self._is_worth_a_look(request, agent):
                yield agent
            elif number % per_step:
                continue
            else:
                yield None
            if not may_go_on():
                return

    def _is_worth_a_look(self, request: Request, agent: Agent) -> bool:
        if not request.admits(agent) or self._queue.awaits_answer(agent):
            return False
        # A round would try all requests that pass the test of vectors, so a hopeless one must not cause any.
        if not (request.preemptible or self._feasibility.capacity(request, agent)):
            return False
        return not agent.holds or request.preemptible or not self._holds.keeps_out(request, agent)

    def _end_search(self, request: Request) -> None:
        if request.search is not None:
            request.search = None
            self._searching.remove(request)

    # Answering

    def serve(self, round: Round, client: Client, priority: int, has_rivals: bool) -> bool:
        """Answer the client's first request that fits. Return False if there is nothing more for it on the agent."""
        agent, failed = round.agent, set[Hashable]()
        for request in self._index.requests(client, agent):
            if request.priority != priority:
                continue
            round.cost += 1
            if request.is_gang:
                if self._gather(request, agent, round):
                    return True
            elif request.holds or request.key not in failed:
                if self._answer(round, request, has_rivals):
                    return True
                if request.spread is request.distinct is request.same is None and not request.preemptible:
                    failed.add(request.key)
        return False

    def serve_hold(self, hold: Hold, agent: Agent) -> None:
        """Answer a hold whose slots are free, or end it if that fails. Its next review deals with a lack of quota."""
        if not self._cut.has_quota_for(request := hold.request):
            return
        if request.is_gang:
            if parts := self._parts(request, {it: held.slots for it, held in hold.agents.items()}):
                self._offer(request, parts)
                return
        elif (part := self._part(request, agent, 1, 0)).slots:
            self._offer(request, [part])
            return
        # Others of its agents may have changed since they were forecast.
        for other in list(hold.agents):
            self._holds.update(other)
        if agent in hold.agents and not hold.lack:
            self._holds.give_up(hold)

    def _answer(self, round: Round, request: Request, has_rivals: bool) -> bool:
        agent = round.agent
        # Requests share an agent slot by slot, which ordinary offers cannot do.
        most = min(1 if has_rivals else request.missing, self._left_to_spread(request, agent))
        if most <= 0 or not (part := self._part(request, agent, int(most), 0)).slots:
            return False
        if not self._granter.before_offer(round, request.client, request):
            self._offer(request, [part])
        return True

    def _gather(self, request: Request, agent: Agent, round: Round | None) -> bool:
        """Note the gang's free slots on the agent. Answer the gang and return True if that makes enough."""
        if (found := request.found) is None or not request.matches(agent):
            return False
        if (site := found.sites.get(found.site_key(agent))) and self._adds_nothing(request, site, agent):
            return False
        slots = self._slots(request, agent, 0)[0]
        if request.spread is not None:
            before = found.slots_on(agent)
            slots = int(max(min(slots, before + self._left_to_spread(request, agent)), 0))
            request.spread_counts[agent.facts.values.get(request.spread, "")] += slots - before
        site = found.record(agent, slots)
        if not slots or site.slots < request.missing:
            return False
        if not (request.may_borrow or self._cut.has_quota_for(request)):
            return False
        # Its own held agents come first, and then those that pack best.
        agents = sorted(site.agents, key=self._stages.packing.key(request))
        agents.sort(key=lambda it: not any(hold.request is request for hold in it.holds))
        most = {it: site.agents[it] if request.spread is not None else request.missing for it in agents}
        if not (parts := self._parts(request, most)):
            if round is not None:
                round.cost += PART_COST * len(most)
            return False
        if round is None or not self._granter.before_offer(round, request.client, request):
            self._offer(request, parts)
        return True

    def _adds_nothing(self, request: Request, site: Site[Agent], agent: Agent) -> bool:
        """Whether the gang has noted all that the agent could give, and still has too few slots."""
        if not (noted := site.agents.get(agent)) or request.spread is not None or site.slots >= request.missing:
            return False
        return noted >= request.most_per_agent or not self._vectors.fits(request.need * (noted + 1), agent.free_size)

    def _parts(self, request: Request, most: Mapping[Agent, int]) -> list["_Part"]:
        """Return all slots of a gang, or none. What was noted may be gone, so each agent is checked again."""
        parts: list[_Part] = []
        missing, spent, values = request.missing, 0, set()
        for agent, slots in most.items():
            value = agent if request.distinct is None else agent.facts.values.get(request.distinct)
            if value in values:
                continue
            part = self._part(request, agent, min(slots, missing), spent)
            if request.found and part.slots < min(request.found.slots_on(agent), missing, slots):
                request.found.record(agent, min(self._slots(request, agent, 0)[0], slots))
            if part.slots:
                parts.append(part)
                values.add(value)
                size, plain = self._vectors.measure(part.resources)
                spent += size if part.is_lent else plain
                if not (missing := missing - part.slots):
                    return parts
        return []

    def _part(self, request: Request, agent: Agent, most: int, spent: Vector) -> "_Part":
        slots, pool, is_lent = self._slots(request, agent, spent)
        if not (slots := min(slots, most)):
            return _Part(agent, NOTHING, 0, False)
        resources = self._stages.loans.take(request, pool, slots) if is_lent else request.slot.take(pool, slots)
        return _Part(agent, resources, slots, is_lent)

    def _slots(self, request: Request, agent: Agent, spent: Vector) -> tuple[int, Resources, bool]:
        """Return how many slots the request may have on the agent now, from which pool, and whether they are lent."""
        if not self._vectors.fits(request.need, agent.free_size):  # As on many agents that a gang noted long ago.
            return 0, NOTHING, False
        unheld = self._cut.unheld(request.client, request, agent) if agent.holds else agent.free
        slots, pool = self._feasibility.slots_in(request, agent, unheld, spent)
        if request.may_borrow and (request.is_gang or not slots) and self._feasibility.reaches(request, agent):
            lent_slots, lent = self._stages.loans.slots_for(request, agent, spent)
            if lent_slots > slots:
                return lent_slots, lent, True
        if not (slots or request.is_gang) and unheld is not agent.free and request.admits(agent):
            self._holds.kept_out(agent)
            self._state.guesses.forget(request.client.mask)
        return slots, pool, False

    def _left_to_spread(self, request: Request, agent: Agent) -> float:
        if request.spread is None:
            return inf
        if request not in self._begun:
            return 0
        return request.spread_most - request.spread_counts[agent.facts.values.get(request.spread, "")]

    def _offer(self, request: Request, parts: list["_Part"]) -> None:
        for part in parts:
            self._commit.offer_slots(request, agent := part.agent, part.resources, part.slots, part.is_lent)
            if agent.reclaimed_by and not request.client.mask & self._state.clients.offerable:
                self._stages.loans.note_answered(request.client, agent)
            if request.spread is not None:
                request.spread_counts[agent.facts.values.get(request.spread, "")] += part.slots
        if request.holds:
            self._holds.answered(request, parts[0].agent)
        for part in parts:
            if part.agent.holds:
                self._holds.update(part.agent)
        if not request.missing:
            self._close(request)


class _Part(msgspec.Struct):
    """The slots of an answer that are on one agent."""

    agent: Agent
    resources: Resources
    slots: int
    is_lent: bool
