"""Reading and answering the REQUEST call, by which a framework asks for slots.

A new request *searches* the unwanted agents once, and marks those that may fit as dirty. After that it takes part in
the round of each agent that changes. A gang notes its free slots agent by agent, and is answered when they add up.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain, islice, zip_longest
from math import inf

from offerd.allocator.constants import PICKS_PER_AGENT
from offerd.allocator.holds import Holds
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.indexes import RequestSet
from offerd.allocator.state.records import Agent, Client, Framework, Request
from offerd.allocator.state.subscription import match_cost_of
from offerd.model.constraints import (
    HOSTNAME,
    Constraint,
    Selector,
    check_count,
    read_constraint,
    read_selector,
)
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Resources
from offerd.model.resources.decoding import from_messages, require_few_resources
from offerd.model.roles import lineage
from offerd.model.slots.fitting import SlotSpec
from offerd.model.slots.placement import Site
from offerd.model.slots.queues import MAX_COUNT, MAX_REQUESTS
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps, map_in_steps

SCAN_SLICE = 64  # Agents that a search passes over in one go.
SCAN_COST = 4  # The cost of that, as round.py counts it. Each constraint adds ten times as much.


class Matcher:
    def __init__(self, state: State, stages: Stages, holds: Holds) -> None:
        self._vectors, self._agents, self._queue, self._index = state.vectors, state.agents, state.queue, state.requests
        self._order, self._cut, self._commit = stages.order, stages.cut, stages.commit
        self._ledger, self._feasibility, self._holds = state.ledger, stages.feasibility, holds
        self._time = state.time
        self.searching = RequestSet()
        self._departures = 0  # Agents that have left since waiting gangs last forgot such agents.

    # Opening and closing

    def replace(self, framework: Framework, requests: list[Request]) -> None:
        """Replace the framework's requests. One that repeats an old one keeps its hold, and does not search again."""
        old, framework.requests = framework.requests, requests
        reopened = set(self._commit.reopened)  # Their next search has yet to begin.
        waiting = (it for it in old if it.missing and it not in reopened)
        searched = {(it.need, it.at_once): it for it in waiting if not (it.search or it.taken_values)}
        since = {it.name: it.since for it in old if it.missing and it.name}
        for request in requests:
            request.since = since.get(request.name or "", self._time.now)
            self._feasibility.prepare(request)
            self._ledger.note_request(request)
            if (earlier := searched.get((request.need, request.at_once))) and request.is_equivalent(earlier):
                self._index.add(request)
                request.found = earlier.found
            else:
                self.open(request)
        self._holds.transfer(framework)
        for request in old:
            self._cancel(request)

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
        self._holds.drop(request)
        request.found = request.new_placement() if request.is_gang else None
        request.search = self._scan(request)
        self.searching.add(request)

    def restart_searches(self) -> None:
        for requests in list(self._index.open.by_client.values()):
            for request in list(requests):
                self.open(request)

    def agents_changed(self) -> None:
        """Agents have changed, or who may have them, so a request that could never fit may fit now."""
        self._feasibility.agents_changed()
        self._holds.retry_infeasible()

    def agent_left(self) -> None:
        """Make waiting gangs forget removed agents, but only once more agents have left than remain."""
        self._departures += 1
        if self._departures > len(self._agents.by_id):
            self._departures = 0
            for requests in self._index.open.by_client.values():
                for request in requests:
                    if request.found:
                        request.found.keep_only(lambda agent: agent.active)

    def _cancel(self, request: Request) -> None:
        request.replaced = True
        self._close(request)

    def _close(self, request: Request) -> None:
        if request in self._index.open:
            self._index.remove(request)
        self._holds.drop(request)
        request.found = None
        self._end_search(request)

    # Searching

    def search(self) -> int:
        """Take the search of the first client in order one agent further. Return the cost of that."""
        client = self._order.first(self.searching.mask)[0]
        request = next(iter(self.searching.by_client[client]))
        agent = next(request.search, False) if request.search and self._cut.has_quota_for(request) else False
        if agent is False:
            self._end_search(request)
        elif not isinstance(agent, Agent):
            return SCAN_COST * (1 + 10 * len(request.constraints))
        elif request.is_gang:
            self._gather(request, agent, self._free_for(request, agent))
        else:
            self._queue.mark_dirty(agent)
        return 2

    def _scan(self, request: Request) -> Iterator[Agent | None]:
        """Yield the agents on which a slot may be free, and None wherever a long search may pause."""
        queue, need, fits = self._queue, request.need, self._vectors.fits
        unwanted = queue.unwanted_for(request.slot.resources)
        indexed = self._by_attribute(request) if len(unwanted) > SCAN_SLICE else None
        agents: Iterator[Agent | None] = indexed or queue.candidates(unwanted, need, SCAN_SLICE)
        while some := list(islice(agents, request.most_agents(SCAN_SLICE))):
            for agent in filter(None, some):
                if fits(need, agent.free_size) and request.admits(agent) and not queue.awaits_answer(agent):
                    yield agent
            yield None

    def _by_attribute(self, request: Request) -> Iterator[Agent | None] | None:
        """Return the agents that may match, in the order that ends a search soonest, if attributes suggest one.

        Agents may come and go while the result is read. None in it stands for a value that was passed over.
        """

        def groups(selector: Selector | None) -> Iterable[tuple[str, list[Agent]]]:
            return self._agents.by_attribute.get(selector, {}).copy().items()

        if request.anchor is not None:
            return iter(list(self._agents.having(request.anchor)))
        if request.same is not None:
            return (agent for _, agents in groups(request.same) for agent in agents[:])
        for constraint in request.constraints:
            if (test := constraint.test) is not None and not constraint.negated:
                by_value = groups(constraint.selector)
                return (agent for value, agents in by_value for agent in (agents[:] if test(value) else [None]))
        if request.distinct not in (None, HOSTNAME):
            return chain.from_iterable(zip_longest(*(agents[:] for _, agents in groups(request.distinct))))
        return None

    def _end_search(self, request: Request) -> None:
        request.search = None
        if request in self.searching:
            self.searching.remove(request)
        self._holds.requests_changed(request.client)

    # Answering

    def serve(self, client: Client, agent: Agent, past_holder: bool, has_rivals: bool) -> bool:
        """Answer the client's first request that fits. Return False if there is nothing more for it on the agent."""
        for request in self._index.requests(client, agent):
            is_holder = agent.held_for is request
            pool = self._holds.not_held(agent) if past_holder and not is_holder else agent.free
            if pool is not agent.free and not self._vectors.fits(request.need, self._vectors.measure(pool)[0]):
                continue
            if request.is_gang:
                if self._gather(request, agent, pool):
                    return True
            elif self._answer(request, agent, pool, has_rivals):
                return True
            past_holder = past_holder or is_holder
        return False

    def _answer(self, request: Request, agent: Agent, pool: Resources, has_rivals: bool) -> bool:
        slots, pool = self._feasibility.slots_in(request, agent, pool)
        if not slots:
            return False
        if has_rivals:  # Requests share an agent slot by slot, which ordinary offers cannot do.
            slots = max(1, slots // PICKS_PER_AGENT)
        if not (self._holds.candidates and self._holds.before_offer(agent, request.client, request)):
            self._offer(request, agent, request.slot.take(pool, slots), slots)
        return True

    def _gather(self, request: Request, agent: Agent, pool: Resources) -> bool:
        """Note the gang's free slots on the agent. Answer the gang and return True if that makes enough."""
        if request.found is None:
            return False
        slots = self._feasibility.slots_in(request, agent, pool)[0]
        if not slots and not request.matches(agent):
            return False
        site = request.found.record(agent, slots)
        if not slots:
            return False
        if site.slots >= request.missing and self._cut.has_quota_for(request) and self._answer_gang(request, site):
            return True
        self._holds.slots_freed(request, agent, slots)
        return False

    def _answer_gang(self, request: Request, site: Site[Agent]) -> bool:
        """Offer all slots or none. What was noted may be gone, so each agent is checked again before any offer."""
        outranks = cache(lambda holder: self._order.is_ahead(request.client, holder.client))
        parts: list[tuple[Agent, Resources, int]] = []
        missing, spent, values = request.missing, 0, set()
        for agent in sorted(site.agents, key=lambda it: it.held_for is not request):
            value = agent if request.distinct is None else agent.facts.values[request.distinct]
            if value in values:
                continue
            free = agent.free if agent.held_for and outranks(agent.held_for) else self._free_for(request, agent)
            slots, pool = self._feasibility.slots_in(request, agent, free, spent)
            if slots < site.agents[agent] and request.found:
                request.found.record(agent, self._feasibility.slots_in(request, agent, free)[0])
            if slots := min(slots, missing):
                parts.append((agent, resources := request.slot.take(pool, slots), slots))
                values.add(value)
                spent += self._vectors.measure(resources)[1]
                if not (missing := missing - slots):
                    for part in parts:
                        self._offer(request, *part)
                    return True
        return False

    def _free_for(self, request: Request, agent: Agent) -> Resources:
        return agent.free if agent.held_for is request else self._holds.not_held(agent)

    def _offer(self, request: Request, agent: Agent, resources: Resources, slots: int) -> None:
        self._commit.offer_slots(request, agent, resources, slots)
        self._holds.drop(request)
        if agent.held_for is not None:
            self._holds.update(agent)
        if not request.missing:
            self._close(request)


def read_requests(
    state: State, framework: Framework, messages: Sequence[pb.Request], client_of: Callable[[str], Client]
) -> Steps[list[Request]]:
    if len(messages) > MAX_REQUESTS:
        raise InvalidError(f"The call has {len(messages)} requests, and the most is {MAX_REQUESTS}: use 'count'")
    check_count(len(message.constraints) for message in messages)
    requests, limits = [], state.settings.regex_limits
    for position, message in enumerate(messages):
        try:
            constraints = yield from map_in_steps(partial(read_constraint, limits=limits), message.constraints)
            requests.append(_read_request(_requester(framework, message, client_of), position, message, constraints))
            _check_time_limit(requests[-1], state.run_times.maximums)
        except InvalidError as error:
            raise InvalidError(
                f"Invalid request {repr(message.name) if message.name else position + 1}: {error}"
            ) from None
        yield None
    return requests


def _read_request(client: Client, position: int, message: pb.Request, constraints: list[Constraint]) -> Request:
    if not 1 <= message.count <= MAX_COUNT:
        raise InvalidError(f"'count' must be from 1 to {MAX_COUNT}, not {message.count}")
    require_few_resources(message.resources)
    slot = SlotSpec(from_messages(message.resources))
    for kind in slot.resources.kinds():
        if not kind.allocatable_to(client.role.name):
            raise InvalidError(f"{kind} is reserved for a role other than '{client.role.name}'")
        if not client.framework.subscription.understands(kind):
            raise InvalidError(f"the framework lacks the capability to be offered {kind}")
    if message.HasField("spread") and message.HasField("same") and message.spread == message.same:
        raise InvalidError("'spread' and 'same' name one attribute, and the slots cannot both differ and agree in it")
    return Request(
        client=client,
        position=position,
        name=message.name if message.HasField("name") else None,
        slot=slot,
        count=message.count,
        missing=message.count,
        agent_id=message.agent_id.SerializeToString() if message.HasField("agent_id") else None,
        constraints=constraints,
        match_cost=match_cost_of(message.constraints)
        + client.framework.subscription.match_costs.get(client.role.name, 0),
        is_gang=message.together,
        distinct=read_selector(message.distinct) if message.HasField("distinct") else None,
        same=read_selector(message.same) if message.HasField("same") else None,
        spread=read_selector(message.spread) if message.HasField("spread") else None,
        time_limit=message.time_limit.nanoseconds / 1e9 if message.HasField("time_limit") else inf,
        priority=message.priority,
        preemptible=message.preemptible,
    )


def _check_time_limit(request: Request, maximums: Mapping[str, float]) -> None:
    if (seconds := request.time_limit) <= 0:
        raise InvalidError(f"'time_limit' must be above zero, not {seconds:g} s; leave it out for no limit")
    for role in lineage(request.client.role.name) if seconds < inf else ():
        if seconds > maximums.get(role, inf):
            raise InvalidError(
                f"its time limit of {seconds:.10g} s is above the maximum run time of role '{role}', which is "
                f"{maximums[role]:.10g} s; ask for less, or use another role"
            )


def _requester(framework: Framework, message: pb.Request, client_of: Callable[[str], Client]) -> Client:
    roles = framework.subscription.roles
    role = message.role if message.HasField("role") or len(roles) != 1 else next(iter(roles))
    if role in roles:
        return client_of(role)
    raise InvalidError(
        f"'role' must be one of the framework's roles ({', '.join(sorted(roles)[:10]) or 'it has none'})"
    )
