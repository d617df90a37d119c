"""One job that has not ended: which of its tasks wait, which are tried again, and when it is over.

An array is stored as a count of the tasks that have begun. Only tasks that run, or are to run again, have records.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Protocol

from msgspec.structs import replace

from offerd.client.jobs.definitions import BatchJob
from offerd.client.jobs.gangs import gang_variables
from offerd.client.jobs.placement import MergedOffer, Place, place, ports_of
from offerd.client.jobs.request import Request
from offerd.client.jobs.task import Slot
from offerd.jobs.state.attempts import End
from offerd.jobs.state.framework import refusing_on_error
from offerd.jobs.state.history import PastAttempt
from offerd.jobs.state.state import State, TaskMaker
from offerd.jobs.state.stored import Attempt, Retry, StoredJob, Table
from offerd.model.listings.jobs import AttemptState, JobState, Wait
from offerd.model.resources.ranges import Ranges
from offerd.model.units import format_time
from offerd.wire.proto import mesos_pb2 as pb

MAX_ATTEMPTS_KEPT = 3_000_000  # Of one job.
MAX_RETRYING = 10_000  # While so many of a job's tasks wait to run again, no new one begins.
MAX_LOSSES = 20  # A task that is lost more often may be what brings its agents down, so further losses are failures.
LONGEST_BACKOFF_SECONDS = 600.0  # Doubling stops here, unless the job's own `backoff` is longer.
LOSS_BACKOFF_SECONDS = 0.5  # For each loss after the first.

_NOT_ITS_FAULT = (AttemptState.LOST, AttemptState.PREEMPTED, AttemptState.DRAINED)


class Queue(Protocol):
    """What a job needs of the queue that it is in."""

    state: State
    retries: Table[Retry]
    used_values: Table[str]

    def settings_of(self, job: StoredJob) -> BatchJob: ...

    def indexes_of(self, job: StoredJob) -> Ranges: ...

    def save(self, job: StoredJob) -> None: ...

    def finish(self, job: StoredJob) -> None: ...


class Job:
    """A `Waiter`. Its settings are decoded only once it launches, since there may be very many jobs that wait."""

    __slots__ = (
        "_due",
        "_framework",
        "_in_series",
        "_maker",
        "_queue",
        "_retries",
        "_unbegun",
        "id",
        "live",
        "request",
        "role",
        "stored",
        "used_values",
    )

    def __init__(self, queue: Queue, stored: StoredJob, request: Request) -> None:
        self._queue, self.stored, self.request = queue, stored, request
        self._framework = queue.state.frameworks[stored.framework]
        self.id, self.role = str(stored.id), self._framework.role
        self.live: dict[int, Attempt] = {}  # By index.
        self.used_values: dict[int, str] = {}  # By index, the value of `one_per` of each task that has ended for good.
        self._in_series: set[int] = set()  # The live indexes that were launched to run after another on its slot.
        self._retries: dict[int, Retry] = {}
        self._due: dict[int, None] = {}  # The indexes of the retries whose back-off is over.
        self._maker: tuple[TaskMaker, BatchJob] | None = None
        self._unbegun: Iterator[int] | None = None

    @property
    def is_stopping(self) -> bool:
        return self.stored.state not in (JobState.WAITING, JobState.RUNNING)

    @property
    def waiting(self) -> int:
        stored = self.stored
        if stored.unmet or stored.behind or self.is_stopping:
            return 0
        ready = len(self._due) + min(stored.count - stored.begun, stored.count * (len(self._retries) < MAX_RETRYING))
        if self.request.gang:
            return ready if ready == stored.count else 0
        return min(ready, max(0, stored.max_running - len(self.live)))

    @property
    def running(self) -> int:
        return len(self.live) - sum(self.live[index].started is None for index in self._in_series)

    def wait(self) -> Wait | None:
        stored = self.stored
        if self.waiting:
            wait = self._framework.wait_of(self)
            if stored.same is not None:
                return replace(wait, reason=f"{wait.reason} It needs the {self.request.same} {stored.same!r}.")
            if self.used_values:
                return replace(wait, reason=f"{wait.reason} It needs a {self.request.one_per} that no task has had.")
            return wait
        if stored.unmet:
            return Wait(f"Waiting for job {', '.join(map(str, stored.unmet[:10]))} to succeed.")
        if stored.behind:
            return Wait(f"Waiting for the run before it, job {stored.behind}, to end.")
        if self.is_stopping or not (self._retries or stored.begun < stored.count):
            return None
        if len(self.live) >= stored.max_running:
            return Wait(f"It runs as many tasks as its `max_running` allows, which is {stored.max_running:,}.")
        left = min(it.not_before for it in self._retries.values()) - self._queue.state.clock.time()
        return Wait(f"Backing off: the next retry is in {format_time(max(0, left))}.")

    def recount(self) -> None:
        """Ask for places for the tasks that wait, or end the job if nothing is left to do."""
        stored = self.stored
        self._framework.recount(self)
        if self.live or not (self.is_stopping or (stored.begun == stored.count and not self._retries)):
            return
        if not self.is_stopping:
            stored.state = JobState.FAILED if stored.failed else JobState.SUCCEEDED
            stored.exit_code = stored.exit_code if stored.failed else 0
        for index in self.used_values:
            self._queue.used_values.delete(f"{self.id}/{index}")
        self._queue.finish(stored)

    def stop(self, state: JobState, reason: str) -> None:
        """Start nothing more, and kill what runs."""
        if self.is_stopping:
            return
        self.stored.state, self.stored.reason = state, reason
        self._queue.save(self.stored)
        for index in list(self._retries):
            self._drop_retry(index)
        for attempt in self.live.values():
            self._framework.kill(attempt)
        self.recount()

    def refuse(self, reason: str) -> None:
        self.stop(JobState.FAILED, reason)

    def find_places(self, offers: Sequence[MergedOffer], count: int) -> list[Place]:
        request, occupied, same = self.request, set(self.used_values.values()), self.stored.same
        if request.one_per:
            occupied.update(it.agent.attributes[request.one_per] for it in self.live.values())
        if request.same:
            same = next((it.agent.attributes[request.same] for it in self.live.values()), same)
        agents = (it.agent for it in self.live.values())
        return place(request, count, offers, occupied, same, agents)

    def launch(self, places: Sequence[Place], framework: pb.FrameworkInfo) -> list[pb.TaskInfo]:
        stored = self.stored
        with refusing_on_error(self):
            launches = self._make_tasks(places)
        for number, (attempt, _) in enumerate(launches):
            if number and places[number] is places[number - 1]:
                self._in_series.add(attempt.index)
            if retry := self._drop_retry(attempt.index):
                attempt.number, attempt.failures, attempt.losses = retry.number, retry.failures, retry.losses
            else:
                stored.begun += 1
            self.live[attempt.index] = attempt
            self._framework.save(attempt)
        stored.state, stored.started = JobState.RUNNING, stored.started or self._queue.state.clock.time()
        self._queue.save(stored)
        return [info for _, info in launches]

    def changed(self, status: pb.TaskStatus) -> None:
        if not self.stored.image_digest and (digest := status.container_status.image_digest):
            self.stored.image_digest = digest
            self._queue.save(self.stored)

    def ended(self, attempt: Attempt, end: End, record: PastAttempt) -> None:
        del self.live[attempt.index]
        self._in_series.discard(attempt.index)
        was_waiting, is_failure = self.waiting, self._is_failure(attempt, end)
        if end.state is AttemptState.STOPPED:
            cause = self.stored.reason if self.is_stopping else "Another task of its gang did not succeed."
            record = replace(record, cause=cause)
        if is_failure or not end.never_ran:
            self._queue.state.history.add(self.id, record, MAX_ATTEMPTS_KEPT)
        if end.state is AttemptState.SUCCEEDED:
            self.stored.succeeded += 1
        if end.is_refused and not self.is_stopping:
            self.stored.failed += 1
            self.stop(JobState.FAILED, end.cause)
            return
        if self.is_stopping:
            pass
        elif self.request.gang:
            self._end_member(attempt, end, is_failure)
        elif is_failure and attempt.failures >= self.stored.retries:
            self.stored.failed += 1
            self._note_cause(attempt, end)
            self._keep_place(attempt)
        elif end.state is AttemptState.SUCCEEDED:
            self._keep_place(attempt)
        else:
            self.add_retry(attempt.index, self._retry_after(attempt, end, is_failure), is_new=True)
        self._queue.save(self.stored)
        # Most ends change nothing that the master needs to hear of.
        if self.waiting != was_waiting or not self.live or self.stored.max_running < self.stored.count:
            self.recount()

    def found_successful(self, attempt: Attempt) -> None:
        """An attempt that was given up as lost had succeeded, so its task need not run again."""
        if not self.request.gang and self._drop_retry(attempt.index):
            self.stored.succeeded += 1
            self._keep_place(attempt)
            self._queue.save(self.stored)
            self.recount()

    def add_retry(self, index: int, retry: Retry, *, is_new: bool) -> None:
        self._retries[index] = retry
        clock = self._queue.state.clock
        if is_new:
            self._queue.retries.put(f"{self.id}/{index}", retry)
        else:  # It may have been stored by a clock that was ahead of this one.
            longest = max(self._backoff_after(retry.failures), LOSS_BACKOFF_SECONDS * retry.losses)
            retry.not_before = min(retry.not_before, clock.time() + longest)
        if (seconds := retry.not_before - clock.time()) > 0:
            clock.call_later(seconds, self._end_backoff, index, retry)
        else:
            self._due[index] = None

    def _prepare(self) -> tuple[TaskMaker, BatchJob]:
        if self._maker is None:
            settings, state = self._queue.settings_of(self.stored), self._queue.state
            maker = TaskMaker(state, self._framework, self.id, self.stored.name, self.request, settings.to_command())
            self._maker = maker, settings
        return self._maker

    def _make_tasks(self, places: Sequence[Place]) -> list[tuple[Attempt, pb.TaskInfo]]:
        (maker, settings), stored = self._prepare(), self.stored
        self._unbegun = self._unbegun or islice(self._queue.indexes_of(stored), stored.begun, None)
        indexes = sorted(islice(self._due, len(places)))
        indexes += islice(self._unbegun, len(places) - len(indexes))
        shared = {"OFFERD_TASK_COUNT": str(settings.count), "OFFERD_JOB_ID": self.id}
        if stored.due is not None:
            shared["OFFERD_SCHEDULED_TIME"] = str(round(stored.due))
        slots = [Slot(index, it.offer.agent, ports_of(it.resources)) for index, it in zip(indexes, places, strict=True)]
        launches = []
        for index, where, of_gang in zip(indexes, places, gang_variables(self.request, slots), strict=True):
            retry = self._retries.get(index) or Retry()
            own = {"OFFERD_TASK_RETRY": str(retry.failures), "OFFERD_TASK_ATTEMPT": str(retry.number)}
            launches.append(maker.make(index, where, shared | of_gang | own, stored.image_digest))
        return launches

    def _is_failure(self, attempt: Attempt, end: End) -> bool:
        if end.state is AttemptState.LOST:
            return attempt.losses >= MAX_LOSSES and not end.has_missed_turn
        return end.state is AttemptState.FAILED

    def _retry_after(self, attempt: Attempt, end: End, is_failure: bool) -> Retry:
        is_loss, seconds = end.state is AttemptState.LOST and not end.has_missed_turn, 0.0
        if is_failure:
            seconds = self._backoff_after(attempt.failures + 1)
        elif is_loss:
            seconds = LOSS_BACKOFF_SECONDS * attempt.losses
        number = attempt.number + (is_failure or not end.never_ran)
        not_before = self._queue.state.clock.time() + seconds if seconds else 0.0
        return Retry(number, attempt.failures + is_failure, attempt.losses + is_loss, not_before)

    def _backoff_after(self, failures: int) -> float:
        first = self.stored.backoff
        return min(first * 2.0 ** min(failures - 1, 64), max(first, LONGEST_BACKOFF_SECONDS))

    def _note_cause(self, attempt: Attempt, end: End) -> None:
        if not (stored := self.stored).reason:
            task = f"Task {attempt.index}" if stored.count > 1 else "Its task"
            stored.exit_code, stored.reason = end.exit_code, f"{task} failed on {attempt.agent.hostname}: {end.cause}"

    def _keep_place(self, attempt: Attempt) -> None:
        """`one_per` and `same` also hold between a task that has ended for good and those that start later."""
        request, attributes = self.request, attempt.agent.attributes
        if request.same:
            self.stored.same = attributes[request.same]
        if request.one_per:
            value = self.used_values[attempt.index] = attributes[request.one_per]
            self._queue.used_values.put(f"{self.id}/{attempt.index}", value)

    def _end_member(self, attempt: Attempt, end: End, is_failure: bool) -> None:
        """A gang's tasks know each other's addresses, so if one does not succeed, all end and start again."""
        stored = self.stored
        if end.state in _NOT_ITS_FAULT and not is_failure:
            # The others may have failed for want of this one, long before its agent counted as lost.
            stored.gang_end = end.state
        elif is_failure and stored.gang_end is None:
            stored.gang_end = AttemptState.FAILED
            self._note_cause(attempt, end)
        if stored.gang_end is None:
            return
        for other in self.live.values():
            self._framework.kill(other)
        if self.live:
            return
        has_failed = stored.gang_end is AttemptState.FAILED
        if has_failed and attempt.failures >= stored.retries:
            stored.failed = stored.count - stored.succeeded
            return
        retry = self._retry_after(attempt, End(stored.gang_end, end.time), has_failed)
        stored.gang_end, stored.succeeded, stored.exit_code, stored.reason = None, 0, None, ""
        for index in range(stored.count):
            self.add_retry(index, retry, is_new=True)

    def _end_backoff(self, index: int, retry: Retry) -> None:
        if self._retries.get(index) is retry:
            self._due[index] = None
            self.recount()

    def _drop_retry(self, index: int) -> Retry | None:
        if retry := self._retries.pop(index, None):
            self._due.pop(index, None)
            self._queue.retries.delete(f"{self.id}/{index}")
        return retry
