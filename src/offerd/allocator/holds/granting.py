"""Who gets a hold: a waiting request that is about to be *overtaken*, by an offer to a client that is behind it.

A hold counts toward its role's share, so a role gets holds until it is not ahead any more. Before an offer, the holds
that exist may also move to the agent. All of this follows offers, and so costs nothing while nothing changes.
"""

from collections.abc import Hashable, Iterable, Iterator
from heapq import merge
from itertools import groupby, islice
from operator import attrgetter, itemgetter

from offerd.allocator.constants import HOLD_PAUSE_SECONDS, PART_OF_RUN_IN_LINE, SPARE_ENDS
from offerd.allocator.holds.keeping import Holds
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import switched, without
from offerd.allocator.state.holds import returning_of
from offerd.allocator.state.records import Agent, Client, HeldAgent, Hold, Offer, Request, Round
from offerd.allocator.state.structures.vectors import Vector
from offerd.model.constraints import HOSTNAME
from offerd.wire.steps import Job

ATTEMPT_COST = 4  # Of considering one client, as round.py counts it.
PLAN_STEP_COST = 100
CLIENTS_PER_COST = 16
QUOTA_CHECKS_PER_ROUND = 500
RETRY_SECONDS_PER_AGENT = 0.0002  # The pause after a plan has failed, which keeps those to a few hundredths of a core.


class HoldGranter:
    def __init__(self, state: State, stages: Stages, holds: Holds) -> None:
        self._state, self._stages, self._holds, self._index = state, stages, holds, state.holds
        self._clients, self._vectors, self._order = state.clients, state.vectors, stages.order
        # A drawn order does not follow shares, so they could not bound the number of holds.
        self._is_drawn = "random" in (state.settings.role_sorter, state.settings.framework_sorter)

    def begin(self, round: Round, on_offer: Vector) -> None:
        """Note who waits for a slot that the agent could have, and that is made of resources like those `on_offer`."""
        agent = round.agent
        state, clients = self._state, self._clients
        mask = state.requests.waiting_for(agent, on_offer) if clients.requesting else 0
        if minimums := state.minimums.open.mask & clients.offerable:
            mask |= state.minimums.waiting_for(agent, on_offer) & minimums
        mask = self._stages.eligible.allowed(agent, without(mask, clients.refused | agent.unmatched))
        if state.quotas.with_quota.roles:
            mask |= without(self._short_of_quota(), clients.refused)
        round.capped = mask & clients.capped
        round.waiting = mask ^ round.capped

    def before_offer(self, round: Round, winner: Client, answered: Request | None) -> bool:
        """Let others hold the agent before the winner has it. Return True if the next pick must be made again."""
        if self._index.all and self._move_holds(round, winner, answered):
            return True
        if relatives := round.capped & winner.role.top.mask:
            round.capped ^= relatives
            round.waiting |= relatives
        waiting = round.waiting
        if waiting and (
            self.hold_for_those_ahead(round, winner, answered) or self._for_the_first(round, winner, answered)
        ):
            return True
        # In a tree, those who turned out to have no use for the agent counted as demand when the winner was picked.
        if without(waiting ^ round.waiting, self._stages.sorter.flat | round.passed_over | winner.mask):
            return True
        round.passed_over = 0  # With this offer, their demand may begin to matter.
        for hold in round.agent.holds:
            if hold.request is not answered and self._index.ends_in_time(hold, winner, answered):
                self._index.set_backfilled(hold, True)
        return False

    def for_owner(self, client: Client) -> Job:
        """Give a hold to the first gang of a guarantee's owner, since what it lacks may be lent and not on offer."""
        requests = self._state.requests.open

        def needs_plan(request: Request) -> bool:
            is_waiting = request.is_gang and request in requests and not request.holds
            return is_waiting and self._may_have_another(request) and self._stages.cut.has_quota_for(request)

        for request in list(requests.by_client.get(client, ())):
            if needs_plan(request):
                plan = yield from self._holds.planner.first_plan(request, [])
                if needs_plan(request) and (plan := self._checked(request, plan)) is not None:
                    self._holds.place(self._holds.make(request), plan)
                yield None
            if request.holds:
                return

    def waits_for(self, hold: Hold, offer: Offer) -> bool:
        self._holds.update(offer.agent)
        return offer.agent in hold.agents and offer in hold.agents[offer.agent].blockers

    def _short_of_quota(self) -> int:
        state, clients = self._state, self._clients
        bound = (
            clients.requesting if state.roles.root.unmet_below else clients.requesting & state.quotas.with_quota.mask
        )
        for client in islice(clients.members(without(bound, clients.quota_checked)), QUOTA_CHECKS_PER_ROUND):
            is_short = not self._stages.cut.has_quota_for(next(iter(state.requests.open.by_client[client])))
            clients.short_of_quota = switched(clients.short_of_quota, client.mask, is_short)
            clients.quota_checked |= client.mask
        return clients.short_of_quota & bound

    # Holds that exist

    def _move_holds(self, round: Round, winner: Client, answered: Request | None) -> bool:
        holds, index, agent = self._holds, self._index, round.agent
        for scope in list(holds.more_room):
            awaiting = index.without_agents.get(scope, ())
            hold = next((it for it in awaiting if not self._stages.cut.lacking_to_hold(it.request, it)), None)
            if hold is None:
                del holds.more_room[scope]
            elif hold.request is not answered and (plan := self._plan_here(round, hold.request)):
                holds.place(hold, plan[0])
                return True
            elif round.is_postponed:
                return True
        if round.has_moved_holds:
            return False
        # A slot that is free here goes to the largest hold that can use it, which lets go of another agent in exchange.
        for request in self._movable(agent, answered):
            round.cost += 1
            if self._may_move(request, winner, answered):
                furthest = max(request.holds, key=attrgetter("lack", "ready_at"))
                if holds.improve(furthest, agent, free_only=True):
                    return True
        # The holds also take turns to compare the agent with the one that they will wait for longest.
        round.has_moved_holds = True
        index.all.move_to_end(hold := next(iter(index.all)))
        return bool(hold.agents) and self._may_move(hold.request, winner, answered) and holds.improve(hold, agent)

    def _movable(self, agent: Agent, answered: Request | None) -> Iterator[Request]:
        """Yield the requests with a hold and a slot that fits what is free: largest slot first, then oldest hold."""
        dominant, fits, by_size = self._state.shares.dominant, self._vectors.fits, self._index.by_size
        least = dominant(answered.need * answered.at_once if answered else 0)[0]
        sizes = [
            (-dominant(need)[0], need, size)
            for need, size in by_size
            if fits(need, agent.free_size) and dominant(size)[0] >= least
        ]
        for _, equals in groupby(sorted(sizes), itemgetter(0)):
            for hold in merge(*[by_size[it[1:]] for it in equals], key=attrgetter("serial")):
                if hold is next(iter(hold.request.holds)):
                    yield hold.request

    def _may_move(self, request: Request, winner: Client, answered: Request | None) -> bool:
        """A hold does not take the room of a larger answer, which would have to wait longer for the next."""
        if request is answered or self._index.outranks(winner, answered, request.client, request):
            return False
        dominant = self._state.shares.dominant
        return not answered or dominant(answered.need * answered.at_once) <= dominant(request.need * request.at_once)

    # New holds

    def hold_for_those_ahead(self, round: Round, winner: Client, answered: Request | None) -> bool:
        """Return True if a hold was made, or if the round must pause or be postponed."""
        order, level_won = self._order, answered.priority if answered else 0
        passed = round.passed_for_holds
        passed[level_won] = without(passed.get(level_won, 0), winner.mask)
        began, bound = round.cost, None
        while among := round.waiting:
            if round.is_long and round.cost > began:
                return True
            round.cost += ATTEMPT_COST
            client, by_guarantee = order.first_in(round, among | winner.mask)
            if by_guarantee and client.role is not winner.role and self._has_its_guarantee(round, client):
                continue
            if (pick := order.by_priority(client, among | winner.mask, passed)) is None:
                round.waiting = without(among, client.role.own.mask)
                continue
            client, level = pick
            if client is winner and level == level_won:
                return bool(answered and among & winner.mask and self._before_own(round, winner, answered))
            if bound is None:
                bound = self._holds.bound_by_all(round.agent, among) if round.agent.holds else 0
            may_gather = among & client.mask and self._may_gather(round, client, bound)
            if may_gather and self._attempt(round, client, level, winner):
                return True
            if client.role.own in self._state.requests.priorities:
                passed[level] = passed.get(level, 0) | client.mask
            else:
                self._pass_over(round, client)
        return False

    def _pass_over(self, round: Round, client: Client) -> None:
        """To take its demand away would have its parents rated twice, and mostly changes nothing."""
        round.waiting = without(round.waiting, client.mask)
        if not self._stages.sorter.is_discounted(client.role):
            round.passed_over |= client.mask

    def _for_the_first(self, round: Round, winner: Client, answered: Request | None) -> bool:
        """Give one hold to a client that is behind the winner, if the winner is not short of resources itself.

        Otherwise a trickle of small tasks, or of offers that are declined, would keep a large request out for ever.
        """
        among = without(round.waiting, self._index.requests.mask | winner.role.own.mask)
        if answered is None:
            is_content = bool(winner.mask & self._clients.idle)
        else:
            waits = without(winner.role.mask & self._clients.requesting, self._state.requests.searching.mask)
            is_content = answered.search is not None and not waits and not self._index.all
        if not (among and is_content):
            return False
        client = self._order.first(among, round.demand)
        if not self._was_served_lately(client) and self._attempt(round, client, None, winner):
            return True
        round.waiting = without(round.waiting, client.mask)
        return False

    def _was_served_lately(self, client: Client) -> bool:
        """Whether the client has started a task within the usual run time of its tasks, and so is not kept out."""
        newest = next(reversed(client.allocations), None)
        return newest is not None and self._state.time.now - newest.started < client.role.usual_seconds

    def _before_own(self, round: Round, client: Client, answered: Request) -> bool:
        """Keep a client's later requests from starving its first. Only one hold is made, as in EASY backfilling."""
        for request in self._state.requests.open.by_client.get(client, ()):
            if request is answered:
                return False
            if request.priority != answered.priority or request.position > answered.position:
                continue
            if any(hold is not client.role.own.backfilled for hold in request.holds):
                return False
            if not request.holds and self._may_have_another(request) and self._hold(round, request, client):
                return True
        return False

    def _has_its_guarantee(self, round: Round, client: Client) -> bool:
        """Take the client out of the first class if its holds would meet its guarantee, or its part of a shared one."""
        vectors, role = self._vectors, client.role
        lanes = vectors.lanes_of(client.next_task or vectors.unbounded)
        if not any(vectors.beyond(it.unmet_own, it.promised) & lanes for it in role.quota_path):
            round.no_guarantee |= client.mask
            return True
        if role.is_in_tree and not client.mask & round.had_part:
            left = self._stages.delegation.part_left(role, round.claimants | round.waiting)
            if left is not None and not vectors.beyond(left, role.promised) & lanes:
                round.had_part |= client.mask
                return True
        return False

    def _attempt(self, round: Round, client: Client, priority: int | None, winner: Client) -> bool:
        """Make a hold for the client's first request that can have one."""
        state, is_refused, tried = self._state, True, dict[Hashable, Request]()
        requests: Iterable[Request] = state.requests.open.by_client.get(client, ())
        if client.mask & self._clients.offerable:
            requests = [*requests, *state.minimums.open.by_client.get(client, ())]
        for request in requests:
            if request.search is not None or priority not in (None, request.priority):
                is_refused = False
            elif request.key not in tried and self._may_have_another(request):
                tried[request.key] = request
                round.cost += ATTEMPT_COST * (1 + len(round.agent.holds))
                if self._hold(round, request, winner):
                    return True
        if is_refused:
            possible = [it for it in tried.values() if state.quotas.could_allow(client.role, it.need * it.at_once)]
            if not possible:
                self._clients.refused |= client.mask
            elif all(state.quotas.limiting(client.role, it.need * it.at_once).parent is not None for it in possible):
                self._clients.capped |= client.mask
        return False

    def _may_gather(self, round: Round, client: Client, bound: int) -> bool:
        """A quick test of whether the client may get a hold in this round. All of the agent's holds bind `bound`."""
        state, agent, vectors = self._state, round.agent, self._vectors
        if client.mask & (state.requests.gangs.mask | state.minimums.open.mask):
            return True
        if client.role.quota_path or state.quotas.guarantee_sums:  # It may hold quota without the agent.
            return True
        held = sum([hold.need * hold.agents[agent].slots for hold in agent.holds]) if client.mask & bound else 0
        for need in state.requests.needs(client, agent):
            if (size := round.gatherable.get(need)) is None:
                size = round.gatherable[need] = self._holds.forecaster.gatherable(need, agent)
            if vectors.fits(need, vectors.beyond(size, held)):
                return True
        return False

    def _may_have_another(self, request: Request) -> bool:
        client, now, state = request.client, self._state.time.now, self._state
        if len(request.holds) >= request.answers or request.search is not None or request.retry_at > now:
            return False
        if self._stages.feasibility.is_infeasible(request):
            return False
        if request.is_minimum:
            # How much such a framework wants is not known, so it has to show that by using what it gets.
            if not client.mask & self._clients.wanting:
                return not request.holds and client.declined_at + HOLD_PAUSE_SECONDS <= now
            return len(request.holds) <= len(client.allocations) * (not self._is_drawn)
        # The slots of several holds could clash over the value of an attribute.
        if request.holds and (self._is_drawn or request.same is not None or request.distinct not in (None, HOSTNAME)):
            return False
        if self._index.waits_for_service(request):
            return False
        if client.framework.holds_paused_until <= now:
            return True
        # A pause does not keep an owner from its guarantee, where only borrowers are in the way.
        lent = self._vectors.lanes_of(state.roles.root.borrowed)
        return bool(request.need & lent & self._vectors.lanes_of(state.quotas.entitlement(client.role)))

    def _hold(self, round: Round, request: Request, winner: Client) -> bool:
        """Try to make a hold. Return True if that was done, or if the round must wait for a plan."""
        agent, cut, holds, scope = round.agent, self._stages.cut, self._holds, None
        # Guarantees that are met now would not stay so, if tasks had to end for more than they leave.
        if not self._state.quotas.could_allow(request.client.role, size := request.need * request.at_once):
            return False
        if seconds := self._seconds_in_line(request, winner):
            if is_overtaken := self._could_use(request, agent):
                holds.put_in_line(holds.make(request), seconds)
            return is_overtaken
        if cut.lacking_to_hold(request):
            # Quota is held only against those who use that same quota.
            scope = self._state.quotas.limiting(request.client.role, size)
            if not scope.mask & winner.mask:
                return False
        may_await_quota = scope is not None and self._index.may_await_quota(request, scope)
        if scope is not None and may_await_quota:  # A forecast of quota looks at every client in the scope.
            round.cost += scope.mask.bit_count() // CLIENTS_PER_COST
        if (here := self._plan_here(round, request)) is not None:
            plan, held = here
            if held is None:
                holds.place(hold := holds.make(request), plan)
                if scope is not None and hold.agents and cut.lacking_to_hold(request, hold):
                    if may_await_quota:
                        holds.await_quota(hold, scope)
                    else:
                        holds.give_up(hold)
                return True
            ending = () if agent.holds else returning_of(held)
            if held.lack and (scope is None or not cut.lacking_to_hold(request, None, ending)):
                holds.place(holds.make(request), plan)
                return True
        if scope is not None and may_await_quota and not round.is_postponed and (here or self._plan(round, request)):
            holds.await_quota(holds.make(request), scope)
            return True
        return round.is_postponed

    def _seconds_in_line(self, request: Request, winner: Client) -> float:
        """Return a short time within which a task of the slot's size should end and leave its place to it, or else 0.

        An agent that is held meanwhile would stand idle in vain, since the hold would move to that place.
        """
        state, client, need = self._state, request.client, request.need
        has_quota = client.role.quota_path or state.quotas.guarantee_sums  # Only a hold with agents claims quota.
        if has_quota or not request.fits_anywhere or client.line_paused_until > state.time.now:
            return 0.0
        seconds = PART_OF_RUN_IN_LINE * min(client.role.usual_seconds, winner.role.usual_seconds)
        older = len(self._index.by_size.get((need, need), ()))
        return seconds if state.run_times.ends_within(need, seconds) >= older + SPARE_ENDS else 0.0

    def _could_use(self, request: Request, agent: Agent) -> bool:
        feasibility = self._stages.feasibility
        return feasibility.reaches(request, agent) and feasibility.capacity(request, agent) > 0

    def _plan_here(self, round: Round, request: Request) -> tuple[dict[Agent, int], HeldAgent | None] | None:
        """Return slots for a hold that begins on the round's agent, and for a single slot also its forecast."""
        agent, forecaster = round.agent, self._holds.forecaster
        if not (self._vectors.fits(request.need, agent.size) and self._stages.feasibility.reaches(request, agent)):
            return None
        if any(hold.request is request for hold in agent.holds):
            return None
        if request.is_gang:
            plan = self._plan(round, request) if forecaster.capacity(request, agent) else None
            return None if plan is None else (plan, None)
        # With many roles, many ask for the same slot, and what was in vain for one is so for the rest.
        case = request.slot.key, request.preemptible, *self._index.binding(agent, request.client, request)
        if agent.all_plain and case in round.in_vain:
            return None
        if forecaster.forecast(request, agent, held := HeldAgent(1, self._state.time.now)):
            return {agent: 1}, held
        round.in_vain.add(case)
        return None

    def _plan(self, round: Round, request: Request) -> dict[Agent, int] | None:
        """Take the choice of agents one step further. If that does not finish it, the round is postponed."""
        if request.retry_at > self._state.time.now:
            return None
        request.plan = request.plan or self._holds.planner.first_plan(request, [round.agent])
        round.cost += PLAN_STEP_COST
        try:
            next(request.plan)
        except StopIteration as stop:
            request.plan = None
            return self._checked(request, stop.value)
        round.is_postponed = True
        return None

    def _checked(self, request: Request, plan: dict[Agent, int] | None) -> dict[Agent, int] | None:
        state = self._state
        if plan is not None and self._holds.is_usable(request, plan):
            return plan
        pause = state.settings.allocation_interval + len(state.agents.by_id) * RETRY_SECONDS_PER_AGENT
        request.retry_at = state.time.now + pause
        return None
