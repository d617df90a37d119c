"""Runs the master's long jobs a slice at a time. Anything may change between two steps of a job."""

from collections import deque
from collections.abc import Hashable

from offerd.model.services import Clock
from offerd.wire.steps import Job, Slice

STEPS_PER_TURN = 250
SLICE_SECONDS = 0.01  # Steps differ in size, so a slice also ends by the clock.
FIRST_SLICES_SECONDS = 0.04  # The time in one turn for all the jobs that `in_order` begins at once.


class Backlog:
    """Jobs that wait share one slice in each turn, so that many of them hold the loop no longer than one does."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._jobs: deque[Job] = deque()
        self._next_runs: dict[Hashable, Job | None] = {}  # For each repeated job that is under way.
        self.queues: dict[Hashable, deque[Job]] = {}  # By caller. The first job of each is under way.
        self._first_slices_seconds = 0.0
        self.has_time = True  # Whether `in_order` would still begin a job in this turn.
        self._is_due = False

    def begin(self, steps: Job) -> None:
        """Run the job's first slice now, and the rest in later turns."""
        if not (budget := self._new_slice()).run(steps):
            self.add(steps, budget.wait)

    def add(self, steps: Job, wait: float = 0.0) -> None:
        """Queue the job, after `wait` seconds, without running any of it now."""
        if wait:
            self._clock.call_later(wait, self.add, steps)
        else:
            self._jobs.append(steps)
            self._schedule_work()

    def in_order(self, caller: Hashable, steps: Job) -> None:
        """Run the job after the caller's earlier ones. With none, it begins now, unless this turn's time is used up."""
        if caller in self.queues:
            self.queues[caller].append(steps)
            return
        self._schedule_work()  # The turn's time is counted anew in `_work`.
        wait = 0.0
        if self.has_time:
            budget = self._new_slice()
            has_ended, wait = budget.run(steps), budget.wait
            self._first_slices_seconds += self._clock.monotonic() - budget.started
            self.has_time = self._first_slices_seconds <= FIRST_SLICES_SECONDS
            if has_ended:
                return
        self.queues[caller] = deque([steps])
        self.add(self._jobs_of(caller), wait)

    def hold(self, caller: Hashable) -> Job:
        """Keep back the jobs of a caller who has none yet. They run when the returned job does."""
        self.queues[caller] = deque()
        return self._jobs_of(caller)

    def repeat(self, job: Hashable, steps: Job) -> None:
        """Like `begin`, for a job of which one run serves all who asked before it began.

        If a run with the same key is under way, one more follows it, however often this is called meanwhile.
        """
        is_under_way = job in self._next_runs
        self._next_runs[job] = steps
        if not is_under_way:
            self.begin(self._runs_of(job))

    def take_slice(self, steps: Job) -> bool:
        """Run one slice of a job that the caller keeps, and return whether steps may be left."""
        return not self._new_slice().run(steps)

    def _new_slice(self) -> Slice:
        return Slice(self._clock.monotonic, SLICE_SECONDS, STEPS_PER_TURN)

    def _jobs_of(self, caller: Hashable) -> Job:
        queue = self.queues[caller]
        try:
            while queue:
                yield from queue[0]
                queue.popleft()
                if queue:
                    yield None
        finally:
            del self.queues[caller]

    def _runs_of(self, job: Hashable) -> Job:
        try:
            while steps := self._next_runs[job]:
                self._next_runs[job] = None
                yield from steps
        finally:
            del self._next_runs[job]

    def _schedule_work(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._clock.call_soon(self._work)

    def _work(self) -> None:
        self._is_due, self._first_slices_seconds, self.has_time = False, 0.0, True
        budget = self._new_slice()
        try:
            while self._jobs and not budget.is_spent:
                if not budget.run(steps := self._jobs.popleft()):
                    self.add(steps, budget.wait)
        finally:
            if self._jobs:
                self._schedule_work()
