"""The allocator works in slices: each fires the timers that are due, then runs rounds and searches for about 10 ms."""

from functools import partial
from math import inf

from offerd.allocator.changes import Changes
from offerd.allocator.holds import HoldGranter, Holds
from offerd.allocator.lending import Lending
from offerd.allocator.requests import Matcher
from offerd.allocator.round import Rounds
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.records import Role
from offerd.model.services import Timer

COST_PER_SLICE = 1500  # About 10 ms, with the sending of the offers.
SLICE_SECONDS = 0.015  # Ends a slice whose rounds are slow, as on agents with very many reservations.
LEAST_SECONDS_FOR_ROUNDS = 0.005  # Of a slice that its other work has used up.
TIMERS_PER_SLICE = 300  # Of each kind.
TIMER_SLACK = 0.001  # An event loop may wake a little early.


class AllocationLoop:
    def __init__(
        self,
        state: State,
        stages: Stages,
        holds: Holds,
        granter: HoldGranter,
        lending: Lending,
        matcher: Matcher,
        changes: Changes,
    ) -> None:
        self._state, self._stages, self._changes = state, stages, changes
        self._holds, self._lending, self._matcher = holds, lending, matcher
        self._rounds = Rounds(state, stages, holds, granter, matcher)
        self._time, self._clock = state.time, state.time.clock
        self._is_scheduled = self._has_changed = False
        self._timer: Timer | None = None
        self._timer_at = inf

    def begin_change(self) -> Changes:
        """Read the clock, and have a slice run at the end of this turn of the event loop."""
        self._time.read()
        self._has_changed = True
        if not self._is_scheduled:
            self._is_scheduled = True
            self._clock.call_soon(self._allocate)
        return self._changes

    def _allocate(self) -> None:
        """Run one slice, arrange for the next, and tell the listener."""
        commit, now = self._stages.commit, self._time.read()
        if self._has_changed:
            self._lending.is_due = True
            if commit.stale:
                self._changes.offer_timeouts.recheck_stale()
        self._is_scheduled = self._has_changed = False
        if (when := self._run_slice()) <= now:
            self._is_scheduled = True
            self._clock.call_soon(self._allocate)
        elif when < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._clock.call_later(when - now + TIMER_SLACK, self._on_timer), when
        commit.send()

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, inf
        if not self._is_scheduled:
            self._allocate()

    def _run_slice(self) -> float:
        """Return the time at which there is more to do."""
        state, changes, now = self._state, self._changes, self._state.time.now
        if state.ledger.released:
            state.ledger.flush_released()
        if changes.frameworks.unsynced:
            changes.frameworks.sync_some()
        if state.jobs:
            state.jobs.step_all()
        if not self._stages.sorter.catch_up():
            return now

        if changes.roles.recovery_ends_at <= now:
            changes.roles.check_recovery()
        if state.time.due_at <= now:
            self._fire_timers()
        commit, monotonic = self._stages.commit, self._clock.monotonic
        deadline = max(now + SLICE_SECONDS, monotonic() + LEAST_SECONDS_FOR_ROUNDS)
        if state.queue.dirty and commit.stale:
            changes.offer_timeouts.recheck_stale()
        if changes.offer_timeouts.next_time() <= now:
            changes.offer_timeouts.run(TIMERS_PER_SLICE, lambda: monotonic() > deadline)
        self._start_rescans()
        self._run_rounds(deadline)
        self._lending.reclaim()

        is_busy = state.queue.is_busy or state.requests.searching.mask or commit.reopened or state.quotas.uncapped
        return now if is_busy or state.jobs or self._rounds.paused or changes.frameworks.unsynced else self._next_time()

    def _fire_timers(self) -> None:
        state, activity, self._lending.is_due = self._state, self._changes.activity, True
        state.filters.expire(TIMERS_PER_SLICE)
        activity.count_late_revives(TIMERS_PER_SLICE)
        self._holds.fire_timers(TIMERS_PER_SLICE)
        state.queue.fire_timers(TIMERS_PER_SLICE)
        state.time.due_at = min(
            state.filters.ends.next_time(),
            activity.late_revives.next_time(),
            self._holds.next_timer(),
            state.queue.next_timer(),
        )

    def _start_rescans(self) -> None:
        """Start the searches and rescans that the changes since the last slice call for."""
        state, reopened = self._state, self._stages.commit.reopened
        while reopened:
            self._matcher.open(reopened.pop())
        while state.quotas.uncapped:
            role = state.quotas.pop_uncapped()
            state.queue.rescan(role, partial(self._can_use_room, role), paced=True)
        self._lending.rescan_if_more_to_lend()

    def _run_rounds(self, deadline: float) -> None:
        queue, matcher, monotonic = self._state.queue, self._matcher, self._clock.monotonic
        searching, rounds = self._state.requests.searching, self._rounds
        budget = COST_PER_SLICE - self._holds.work()  # Some work on holds is done however many agents are dirty.
        to_send_at_once = self._stages.commit.unsent if self._state.settings.prompt else ()
        while budget > 0 and not to_send_at_once:
            if rounds.paused:
                budget -= rounds.resume(rounds.paused)
            elif searching.mask and not queue.dirty:
                budget -= matcher.search()
            elif (agent := queue.next_agent()) is not None:
                budget -= rounds.run(agent)
            elif cost := self._holds.work():
                budget -= cost
            else:
                break
            if rounds.paused or monotonic() > deadline:
                break
        self._lending.is_due |= budget != COST_PER_SLICE

    def _can_use_room(self, role: Role) -> bool:
        clients = self._state.clients
        return self._state.quotas.needs_rescan(role, clients.offerable | clients.requesting)

    def _next_time(self) -> float:
        return min(
            self._time.due_at,
            self._changes.offer_timeouts.next_time(),
            self._changes.roles.recovery_ends_at,
            self._holds.next_time(),
            self._lending.next_time,
        )
