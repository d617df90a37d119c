"""Looking after holds, from when they are made until they are answered.

A hold with agents does not time out. It *moves* a slot to another agent only if that agent is expected to have room
sooner, so progress is never given up. Forecasts age, so each hold is *reviewed* from time to time. A gang's hold also
*surveys* all agents, which makes its expected start the earliest that can be had.

A hold that waits *in line* has no agent yet. It needs no forecasts, and ends if no slot has come by its first review.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from math import inf

from offerd.allocator.constants import HOLD_PAUSE_SECONDS, LONGEST_REVIEW_INTERVALS
from offerd.allocator.holds.forecast import FREE_NOW, Forecaster
from offerd.allocator.holds.planning import AGENTS_PER_STEP, Planner
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Allocation, Client, Framework, Hold, Lack, Request, Role
from offerd.allocator.state.structures.timetable import Timetable
from offerd.wire.steps import Job

FORECASTS_PER_STEP = 16
MOST_ASKED_IN_LINE = 8  # Of the holds of one size, for each task that ends. A round finds the others.
STEP_COST = 100  # Of a step of a review or a survey, as round.py counts it.
SURVEY_SECONDS_PER_AGENT = 0.0005  # The pause after a survey, which keeps surveys to about a tenth of a core.


class Holds:
    def __init__(self, state: State, stages: Stages) -> None:
        self._state, self._stages, self._index, self._time = state, stages, state.holds, state.time
        self._interval = state.settings.allocation_interval
        self.forecaster = Forecaster(state, stages)
        self.planner = Planner(state, stages, self.forecaster)
        self.lacking_loans: dict[Hold, None] = {}  # All that these wait for is lent, and can be taken back.
        self.more_room: dict[Role, None] = {}  # Scopes of holds without agents, in which quota may have come free.
        self._due: Timetable[Hold] = Timetable(state.time, self._interval)
        self._reviews: OrderedDict[Hold, Job] = OrderedDict()
        self._surveys: OrderedDict[Hold, Job] = OrderedDict()
        self._next_survey = -inf

    # Making and ending

    def make(self, request: Request) -> Hold:
        """The caller must go on to `place`, `put_in_line` or `await_quota`."""
        return self._index.add(request)

    def put_in_line(self, hold: Hold, seconds: float) -> None:
        """Wait for a task of the slot's size to end, which is expected in that time. Give up after twice as long."""
        hold.lack, hold.ready_at = Lack.TASKS, self._time.now + seconds
        hold.review_at = self._due.add(hold, hold.ready_at + seconds)

    def await_quota(self, hold: Hold, scope: Role) -> None:
        """Hold only the quota of that role, since agents would stand idle until there is enough."""
        for agent in list(hold.agents):
            self._assign(hold, agent, 0)
        self._stop_work(hold)
        self._index.set_scope(hold, scope)
        self._index.count(hold)
        self._forecast_quota(hold, scope)
        self._schedule(hold)

    def place(self, hold: Hold, plan: dict[Agent, int]) -> None:
        client = hold.request.client
        if client.line_paused_until == inf:
            client.line_paused_until = self._time.now + client.role.usual_seconds
        self._index.clear_scope(hold)
        for agent in [it for it in hold.agents if it not in plan]:
            self._assign(hold, agent, 0)
        for agent, slots in plan.items():
            self._assign(hold, agent, slots)
        if len(plan) > FORECASTS_PER_STEP:
            self._sum_up(hold)
            self._reviews[hold] = self._review(hold)
        elif self._refresh(hold, plan):
            self._schedule(hold)

    def drop(self, hold: Hold) -> None:
        for agent in list(hold.agents):
            self._assign(hold, agent, 0)
        self._stop_work(hold)
        if hold.scope is not None:
            self.more_room[hold.scope] = None
        self._index.remove(hold)
        self._state.quotas.note_more_room(hold.request.client.role)
        self.reconsider(hold.request.client)

    def give_up(self, hold: Hold) -> None:
        """End a hold that cannot be answered. The next is not made at once, in case it would fail in the same way."""
        hold.request.retry_at = self._time.now + self._interval
        hold.request.client.line_paused_until = inf  # Until a run after its next hold with an agent, however late.
        self.drop(hold)

    def drop_all(self, requests: Iterable[Request]) -> None:
        for request in requests:
            request.plan = None
            for hold in list(request.holds):
                self.drop(hold)

    def answered(self, request: Request, agent: Agent) -> None:
        """End the holds that an answer has served. Those on other agents stay, since they counted in its fair order."""
        for hold in [it for it in request.holds if request.is_gang or it.scope is not None] or [
            it for it in agent.holds if it.request is request and it.lack is Lack.NOTHING
        ]:
            self.drop(hold)
        while request.holds and self._stages.cut.lacking_to_hold(request, furthest := _furthest(request)):
            self.drop(furthest)
        if len(request.holds) > request.missing:
            self.pass_on(request, self._state.requests.like(request))

    def pass_on(self, request: Request, others: Iterable[Request]) -> None:
        """Give the holds that the request has no use for to equivalent requests, and end what is left."""
        kept = 0 if request.replaced else request.answers
        for other in others if len(request.holds) > kept else ():
            if other is not request and len(other.holds) < other.answers and other.key == request.key:
                for hold in list(request.holds)[kept:][: other.answers - len(other.holds)]:
                    self._index.pass_on(hold, other)
                if len(request.holds) <= kept:
                    break
        for hold in sorted(request.holds, key=lambda it: it.ready_at)[kept:]:
            self.drop(hold)

    def pause(self, framework: Framework) -> None:
        """End the framework's holds, and make none for it for a while."""
        framework.holds_paused_until = self._time.now + HOLD_PAUSE_SECONDS
        self.drop_all(framework.requests)

    def reconsider(self, client: Client) -> None:
        """Something has changed for the client, so it may get a hold that it was refused."""
        clients = self._state.clients
        self._state.guesses.forget(client.mask)
        clients.refused, clients.capped = without(clients.refused, client.mask), without(clients.capped, client.mask)

    def task_ended(self, allocation: Allocation) -> None:
        self.reconsider(client := allocation.client)
        self._state.guesses.forget(client.role.own.mask)
        if allocation.agent.holds:
            self._index.task_ended(allocation)
        elif self._index.all and allocation.agent.is_uniform and not allocation.lent:
            self._give_to_next_in_line(allocation)
        if self._index.without_agents:
            self.more_room.update({it: None for it in client.role.path if it in self._index.without_agents})

    def _give_to_next_in_line(self, ended: Allocation) -> None:
        """The agent's round then answers that hold. If an older one has an agent, the round moves that one here."""
        for hold in islice(self._index.by_size.get((ended.size, ended.size), ()), MOST_ASKED_IN_LINE):
            if hold.lack and self._stages.feasibility.reaches(hold.request, ended.agent):
                if hold.is_in_line:
                    self._index.set_slots(hold, ended.agent, 1)
                    hold.lack = Lack.NOTHING
                return

    def not_kept_out(self, agent: Agent, requesters: int) -> int:
        """Judge all requesters of a held agent at once. Return those that the holds may leave a slot for."""
        state, left = self._state, requesters
        for hold in agent.holds:
            exempt = self._exempt(hold, agent, left)
            if without(left, exempt):
                rest = self._stages.cut.size_beside([hold], agent)
                admitted = left & (exempt | state.requests.requesters(agent, rest))
                hold.agents[agent].kept_out |= left ^ admitted
                left = admitted
        if left != requesters:
            self.kept_out(agent)
        return left

    def bound_by_all(self, agent: Agent, among: int) -> int:
        """Return those whose requests could have none of what is held on the agent, as far as vectors tell."""
        among = among & self._state.clients.requesting if agent.is_uniform else 0
        for hold in agent.holds:
            among = without(among, self._exempt(hold, agent, among))
        return among

    def _exempt(self, hold: Hold, agent: Agent, requesters: int) -> int:
        """Return a mask with all those of the requesters whom the hold may not bind."""
        state, guaranteed = self._state, self._state.quotas.below_guarantee.mask
        exempt = state.requests.preemptible.mask
        for it in agent.holds:
            if it.serial <= hold.serial:  # The younger hold gives way.
                exempt |= it.request.client.role.own.mask
        if not hold.request.client.mask & guaranteed and state.vectors.fits(hold.need, agent.free_size):
            exempt |= guaranteed
        if hold.open_until > self._time.now >= hold.agents[agent].closed_until:
            exempt |= self._short_enough(hold, requesters)
        return exempt

    def keeps_out(self, request: Request, agent: Agent) -> bool:
        """Whether the agent's holds leave too little for one slot of the request."""
        binding = self._index.binding(agent, request.client, request)
        if not binding or self._state.vectors.fits(request.need, self._stages.cut.size_beside(binding, agent)):
            return False
        if not request.is_gang:
            self.kept_out(agent)
        return True

    def kept_out(self, agent: Agent) -> None:
        """Somebody could have used what is held on the agent, so its holds count toward their roles' shares."""
        for hold in agent.holds:
            self._index.set_backfilled(hold, False)

    # Following the agents

    def update(self, agent: Agent) -> None:
        """Forecast the agent's holds again if it has changed. Which of two holds binds the other changes with time."""
        for hold in agent.holds[:]:
            held = hold.agents[agent]
            is_current = held.changes == agent.changes and (len(agent.holds) == 1 or held.forecast_at == self._time.now)
            if (is_current or self._refresh(hold, [agent])) and hold.open_until > held.closed_until > self._time.now:
                self._state.queue.wake(agent, held.closed_until)

    def improve(self, hold: Hold, agent: Agent, *, free_only: bool = False) -> bool:
        """Move slots to the agent for as long as it would have them sooner than the last agent. Return if any moved."""
        request, within, has_moved = hold.request, self.forecaster.slots_within, False
        if not (hold.lack and self._state.vectors.fits(request.need, agent.size)):
            return False
        if not self._stages.feasibility.reaches(request, agent) or (agent in hold.agents and not request.is_gang):
            return False
        if any(other.request is request and other is not hold for other in agent.holds):
            return False
        if hold.is_in_line and within(request, agent, FREE_NOW):
            self.place(hold, {agent: 1})
            return True
        if request.is_gang and request.site_of(agent) != request.site_of(next(iter(hold.agents))):
            return False
        twin = None if request.distinct is None else hold.by_value.get(agent.facts.values[request.distinct])
        while (last := twin or hold.last) is not None and last is not agent and last in hold.agents:
            held = hold.agents[last]
            if not free_only and held.forecast_at < self._time.now and not self._refresh(hold, [last]):
                return True
            seconds = (
                FREE_NOW if free_only else _sooner(held.ready_at - held.doubt / 2 - self._time.now - self._interval)
            )
            here = hold.agents[agent].slots if agent in hold.agents else 0
            if (spare := within(request, agent, seconds) - here) <= 0:
                break
            if (moved := min(spare, held.slots - within(request, last, seconds))) <= 0:
                break
            has_moved = True
            self._assign(hold, last, held.slots - moved)
            self._assign(hold, agent, here + moved)
            if not self._refresh(hold, [it for it in (agent, last) if it in hold.agents]):
                break
        return has_moved

    def _assign(self, hold: Hold, agent: Agent, slots: int) -> None:
        self._index.set_slots(hold, agent, slots)
        if agent.free:
            self._state.queue.mark_dirty(agent)

    def _refresh(self, hold: Hold, agents: Iterable[Agent]) -> bool:
        """Forecast these agents of the hold again. End it and return False if one of them will not do any more."""
        request, reaches, is_latest_known = hold.request, self._stages.feasibility.reaches, True
        for agent in agents:
            held = hold.agents[agent]
            lacked, spare, is_unchanged = held.lacking, held.spare, held.changes == agent.changes
            if not (reaches(request, agent) and self.forecaster.forecast(request, agent, held)):
                self.give_up(hold)
                return False
            hold.lacking += held.lacking - lacked
            self._index.note_blockers(hold, agent)
            if is_unchanged and held.kept_out and not self._state.vectors.fits(held.spare, spare):
                self._state.queue.mark_dirty(agent)  # It waits for other tasks now, and so keeps less.
            # Most changes are to agents that decide nothing, and then a large gang's other agents need no look.
            is_latest_known &= agent is not hold.last and agent is not hold.longest_open
            is_latest_known &= (held.lack, held.ready_at) <= (hold.lack, hold.ready_at)
            is_latest_known &= held.open_until <= hold.open_until or held.open_until <= self._time.now
        if is_latest_known and hold.last in hold.agents and hold.longest_open in hold.agents:
            self._index.count(hold)
        else:
            self._sum_up(hold)
        return True

    def _sum_up(self, hold: Hold) -> None:
        hold.last = hold.longest_open = None
        for agent, held in hold.agents.items():
            if hold.last is None or (held.lack, held.ready_at) > (hold.lack, hold.ready_at):
                hold.last, hold.lack, hold.ready_at = agent, held.lack, held.ready_at
            if hold.longest_open is None or held.open_until > hold.open_until:
                hold.longest_open, hold.open_until, hold.is_overdue = agent, held.open_until, held.is_overdue
        if hold.lack is Lack.LOANS:
            self.lacking_loans[hold] = None
        else:
            self.lacking_loans.pop(hold, None)
        self._index.count(hold)

    def _forecast_quota(self, hold: Hold, scope: Role) -> None:
        self.forecaster.forecast_quota(hold, scope, self._stages.cut.lacking_to_hold(hold.request, hold))

    # Calls from the loop

    def fire_timers(self, most: int) -> None:
        for hold in self._due.take_due(self._time.now, most):
            hold.review_at = inf
            self._reviews[hold] = self._review(hold)

    def next_timer(self) -> float:
        return self._due.next_time()

    def work(self) -> int:
        """Take a review or a survey one step further. Return the cost of that, or 0 if there is nothing to do."""
        while self._index.less_room:  # Holds may have counted on the quota of a task that none waits for any more.
            for hold in self._index.beyond_limit(self._index.less_room.popitem()[0]):
                self._reviews.setdefault(hold, self._review(hold))
        jobs = self._reviews or (self._surveys if self._next_survey <= self._time.now else None)
        if not jobs:
            return 0
        hold, job = next(iter(jobs.items()))
        if next(job, False) is False and jobs.get(hold) is job:
            del jobs[hold]
        return STEP_COST if hold.request.is_gang else STEP_COST // FORECASTS_PER_STEP

    def next_time(self) -> float:
        if self._reviews or self._index.less_room:
            return -inf
        return self._next_survey if self._surveys else inf

    def _review(self, hold: Hold) -> Job:
        request, state = hold.request, self._state
        if not state.quotas.could_allow(request.client.role, hold.size):
            self.drop(hold)
            return
        if hold.is_in_line:
            self.give_up(hold)
            return
        if (scope := hold.scope) is not None:
            scope = self._follow_quota(hold, scope)
            self.more_room[scope] = None
            self._forecast_quota(hold, scope)
        agents = [agent for agent, held in hold.agents.items() if held.lack]
        for first in range(0, len(agents), FORECASTS_PER_STEP):
            if first:
                yield None
            if not self._refresh(hold, [it for it in agents[first : first + FORECASTS_PER_STEP] if it in hold.agents]):
                return
        if scope is None and (short := self._short_of_quota(hold)) is not None:
            if short.parent is not None and self._index.may_await_quota(request, short, hold):
                self.await_quota(hold, short)  # Or smaller tasks would use up what it has gathered under the limit.
                state.quotas.note_more_room(request.client.role)
            else:
                self.give_up(hold)
            return
        # With a later start, or a shorter guess, those whom it has kept out may end in time.
        if hold.open_until > self._time.now and (backfillers := self._may_backfill(hold)):
            if scope is not None:
                state.quotas.note_more_room(request.client.role)
            for agent, held in hold.agents.items():
                if held.kept_out & backfillers and agent.free:
                    held.kept_out = 0
                    if held.closed_until > self._time.now:
                        state.queue.wake(agent, held.closed_until)
                    else:
                        state.queue.mark_dirty(agent)
        self._schedule(hold)

    def _follow_quota(self, hold: Hold, scope: Role) -> Role:
        """Move a hold without agents to the role whose quota is short now, which may be another than at first."""
        quotas, role = self._state.quotas, hold.request.client.role
        if self._state.vectors.fits(hold.size, quotas.room(role) + role.top.reserved):
            return scope
        if (short := quotas.limiting(role, hold.size, beside_holds=False)) is not scope:
            self._index.clear_scope(hold)
            self._index.set_scope(hold, short)
            self.more_room[scope] = None
        return short

    def _may_backfill(self, hold: Hold) -> int:
        clients = self._state.clients
        return clients.offerable | self._short_enough(hold, without(clients.requesting, clients.offerable))

    def _short_enough(self, hold: Hold, requesters: int) -> int:
        guesses = self._state.guesses
        short = guesses.within(hold.open_until - self._time.now, requesters)
        return short if self._index.takes_chances(hold) else without(short, guesses.unfounded)

    def _short_of_quota(self, hold: Hold) -> Role | None:
        """Return the role whose quota is too little for the hold, unless what it lacks is about to be given back."""
        if not (lacking := self._stages.cut.lacking_to_hold(hold.request, hold)):
            return None
        scope = self._state.quotas.limiting(hold.request.client.role, 0)
        return None if self.forecaster.will_return(hold, scope, lacking) else scope

    def _survey(self, hold: Hold) -> Job:
        request, now = hold.request, self._time.now
        agents = list(self._state.agents.having(request.anchor))
        if request.same is not None and hold.last is not None:  # Another site may be ready sooner, as a whole.
            seconds = _sooner((hold.ready_at - now) / 2)
            plan = yield from self.planner.plan_within(request, seconds)
            if plan and hold.lack is Lack.TASKS and self.is_usable(hold.request, plan):
                for agent in list(hold.agents):
                    self._assign(hold, agent, 0)
                self.place(hold, plan)
        per_step = request.most_agents(AGENTS_PER_STEP) // 4 or 1
        for number, agent in enumerate(agents, 1):
            if hold not in self._index.all or not hold.lack:
                break
            self.improve(hold, agent)
            if not number % per_step:
                yield None
        self._next_survey = self._time.now + len(agents) * SURVEY_SECONDS_PER_AGENT

    def is_usable(self, request: Request, plan: dict[Agent, int]) -> bool:
        """Whether a plan still stands, although agents may have changed while it was made."""
        agents, reaches = plan.keys(), self._stages.feasibility.reaches
        if sum(plan.values()) != request.at_once or not all(reaches(request, agent) for agent in agents):
            return False
        placement = request.new_placement()
        return max([placement.record(agent, plan[agent]).slots for agent in agents]) == request.at_once

    def _schedule(self, hold: Hold) -> None:
        """A forecast ages in proportion to the wait, so long waits are looked at seldom."""
        now, interval = self._time.now, self._interval
        waited = now - hold.since
        longest = max(LONGEST_REVIEW_INTERVALS * interval, hold.request.client.role.usual_seconds / 16)
        self._unschedule(hold)
        hold.review_at = self._due.add(hold, now + min(max(waited / 4, (hold.ready_at - now) / 4, interval), longest))
        # Where it is anybody's guess which task ends first, it is enough to move as they do end.
        is_guess = hold.last is None or not hold.agents or 4 * hold.agents[hold.last].doubt > hold.ready_at - now
        if hold.request.is_gang and hold.survey_at <= now and hold.agents and (hold.is_overdue or not is_guess):
            hold.survey_at = now + 4 * max(waited, longest)
            self._surveys.setdefault(hold, self._survey(hold))

    def _stop_work(self, hold: Hold) -> None:
        self._unschedule(hold)
        for work in (self._reviews, self._surveys, self.lacking_loans):
            work.pop(hold, None)

    def _unschedule(self, hold: Hold) -> None:
        if hold.review_at < inf:
            self._due.discard(hold, hold.review_at)
            hold.review_at = inf


def _sooner(seconds: float) -> float:
    """Any finite wait is sooner than the end of a service."""
    return min(seconds, sys.float_info.max)


def _furthest(request: Request) -> Hold:
    return max(request.holds, key=lambda hold: hold.ready_at)
