"""All jobs: those that wait or run, with their dependencies, and those that have ended and are still kept."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from offerd.client.jobs.definitions import BatchJob
from offerd.client.jobs.request import Request, seconds_of
from offerd.jobs.batch.job import MAX_ATTEMPTS_KEPT, Job
from offerd.jobs.state.attempts import End
from offerd.jobs.state.history import PastAttempt
from offerd.jobs.state.state import State
from offerd.jobs.state.stored import Attempt, Owner, Retry, StoredJob, Submitter, Table, read_settings
from offerd.model.errors import ConflictError, UnavailableError
from offerd.model.listings.jobs import AttemptState, JobState
from offerd.model.resources.ranges import Ranges

# Jobs that have not ended, and the bytes of their settings. All users together may have twice as many.
MAX_JOBS_PER_USER, MAX_BYTES_PER_USER = 150_000, 64 << 20
# Ended jobs are forgotten, the oldest first, past any of these. The bytes are those of settings and attempts.
KEEP_SECONDS, MAX_ENDED_JOBS, MAX_ENDED_BYTES = 30 * 86400.0, 100_000, 96 << 20
PRUNE_SECONDS = 3600.0
JOBS_PER_TURN = 500


class JobQueue:
    def __init__(self, state: State, in_use: Container[int]) -> None:
        """The ended jobs that are `in_use` are not forgotten."""
        self.state, self._in_use = state, in_use
        self._jobs, self._counters = Table(state.store, "jobs", StoredJob), Table(state.store, "counters", int)
        self._settings_table = Table(state.store, "settings", msgspec.Raw)
        self._indexes_table = Table(state.store, "indexes", Ranges)
        self.retries = Table(state.store, "retries", Retry)
        self.used_values = Table(state.store, "used_values", str)
        self._settings = {int(key): bytes(raw) for key, raw in self._settings_table.load()}
        jobs = (it for _, it in self._jobs.load() if it.id in self._settings and it.framework in state.frameworks)
        self.by_id = {it.id: it for it in sorted(jobs, key=lambda it: it.id)}
        self.unended: dict[int, Job] = {}
        self._indexes = {int(key): ranges for key, ranges in self._indexes_table.load()}  # Only of resubmitted jobs.
        self._last_id = dict(self._counters.load()).get("job", 0)
        self._by_token = {it.token: it for it in self.by_id.values() if it.token}
        self._ended = deque(sorted((it for it in self.by_id.values() if it.ended), key=lambda it: it.ended or 0))
        self._spared: list[StoredJob] = []  # Ended jobs that would have been forgotten, were they not `in_use`.
        self._ended_bytes = sum(len(self._settings[it.id]) for it in self._ended)
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()  # By shape.
        self._counts, self._bytes = Counter[str](), Counter[str]()  # Of the unended jobs, by user.
        self._dependents: defaultdict[int, list[Job]] = defaultdict(list)
        self._unblocked: deque[Job] = deque()  # Each has a dependency that has ended.
        self._watchers: defaultdict[int, list[Callable[[], object]]] = defaultdict(list)
        self._is_due = False

    def resume(self) -> None:
        """Take up the stored jobs. Call this once, before anything else."""
        for stored in self.by_id.values():
            if stored.ended is None:
                self._activate(stored)
        for attempt in self.state.live_attempts():
            if not attempt.version and (job := self.unended.get(int(attempt.work))):
                job.live[attempt.index] = attempt
            elif not attempt.version:
                attempt.give_up()
        for key, retry in self.retries.load():
            job_id, index = map(int, key.split("/"))
            if job := self.unended.get(job_id):
                job.add_retry(index, retry, is_new=False)
        for key, value in self.used_values.load():
            job_id, index = map(int, key.split("/"))
            if job := self.unended.get(job_id):
                job.used_values[index] = value
        for job in list(self.unended.values()):
            self._check_dependencies(job)
        self._prune_hourly()

    def find(self, name: str, user: str) -> StoredJob | None:
        """The job with this ID, or else the user's latest with this name, or else anybody's."""
        if name.isascii() and name.isdigit() and len(name) < 20:
            return self.by_id.get(int(name))
        named = (it for it in reversed(self.by_id.values()) if it.name == name)
        if (latest := next(named, None)) and self.owner_of(latest).name != user:
            return next((it for it in named if self.owner_of(it).name == user), latest)
        return latest

    def owner_of(self, job: StoredJob) -> Owner:
        return self.state.frameworks[job.framework].owner

    def settings_of(self, job: StoredJob) -> BatchJob:
        settings, problem = read_settings(BatchJob, self._settings[job.id])
        if problem:
            raise ConflictError(f"{problem} Submit the job anew.")
        return settings

    def plain_settings_of(self, job: StoredJob) -> dict[str, Any]:
        return msgspec.json.decode(self._settings[job.id], type=dict[str, Any])

    def encoded_settings_of(self, job: StoredJob) -> bytes:
        return self._settings[job.id]

    def indexes_of(self, job: StoredJob) -> Ranges:
        return self._indexes.get(job.id) or Ranges((0, job.count))

    def submitted_with(self, token: str, settings: BatchJob) -> StoredJob | None:
        if (job := self._by_token.get(token)) and self.settings_of(job) != settings:
            raise ConflictError(f"Job {job.id} was submitted with the same token and other settings. Use a new token.")
        return job

    def check_room(self, user: str, count: int = 1) -> None:
        is_full = len(self.unended) + count > 2 * MAX_JOBS_PER_USER or self._bytes.total() > 2 * MAX_BYTES_PER_USER
        if is_full or self._counts[user] + count > MAX_JOBS_PER_USER or self._bytes[user] > MAX_BYTES_PER_USER:
            raise UnavailableError(
                f"The queue is full: {user} has {self._counts[user]:,} of the {len(self.unended):,} jobs that have not "
                "ended. Wait for some, cancel some, or submit many tasks as one job with a count."
            )

    def submit(
        self,
        submitter: Submitter,
        name: str,
        settings: BatchJob,
        after: Sequence[int] = (),
        indexes: Ranges | None = None,
        **fields: Any,
    ) -> StoredJob:
        """`fields` are those of `StoredJob`. With a `state` and a `reason` among them, the job is only recorded."""
        request, count = settings.to_request(), indexes.size if indexes else settings.count
        shape = hashlib.blake2b(request.message(request.prefer, "", 1).SerializeToString(), digest_size=7).digest()
        self._last_id += 1
        job = StoredJob(
            self._last_id,
            name,
            self.state.framework_of(submitter).number,
            int.from_bytes(shape),
            count,
            min(settings.max_running or count, count),
            settings.retries,
            seconds_of("backoff", settings.backoff),
            self.state.clock.time(),
            after=tuple(after),
            unmet=tuple(after),
            **fields,
        )
        # The copy lacks the encoder's spare room, which is up to half as much again.
        self.by_id[job.id], self._settings[job.id] = job, bytes(memoryview(msgspec.json.encode(settings)))
        self._counters.put("job", job.id)
        self._settings_table.put(job.id, msgspec.Raw(self._settings[job.id]))
        if indexes:
            self._indexes[job.id] = indexes
            self._indexes_table.put(job.id, indexes)
        if job.token:
            self._by_token[job.token] = job
        self.save(job)
        self._check_dependencies(self._activate(job, request))
        return job

    def save(self, job: StoredJob) -> None:
        self._jobs.put(job.id, job)

    def watch(self, job: StoredJob, on_end: Callable[[], object]) -> Callable[[], None]:
        """Call back when the job ends, which it must not have yet. Returns a function that stops the watch."""

        def stop() -> None:
            if on_end in self._watchers.get(job.id, ()):
                self._watchers[job.id].remove(on_end)

        self._watchers[job.id].append(on_end)
        return stop

    def ended(self, attempt: Attempt, end: End, record: PastAttempt) -> None:
        job = self.unended.get(int(attempt.work))
        if job and not attempt.is_lost:
            job.ended(attempt, end, record)
        elif int(attempt.work) in self.by_id and end.state in (AttemptState.SUCCEEDED, AttemptState.FAILED):
            self.state.history.add(attempt.work, record, MAX_ATTEMPTS_KEPT)
            if job and end.state is AttemptState.SUCCEEDED:
                job.found_successful(attempt)

    def finish(self, job: StoredJob) -> None:
        if self.unended.pop(job.id, None) is None:
            return
        job.ended, job.unmet, job.behind = self.state.clock.time(), (), 0
        self.save(job)
        self._count(job, -1)
        self._ended.append(job)
        self._ended_bytes += len(self._settings[job.id])
        self._unblocked += self._dependents.pop(job.id, ())
        for on_end in self._watchers.pop(job.id, ()):
            on_end()
        self._tidy_soon()

    def _activate(self, stored: StoredJob, request: Request | None = None) -> Job:
        if (shared := self._requests.get(stored.shape)) is None:
            shared = self._share_request(stored, request)
        job = self.unended[stored.id] = Job(self, stored, shared)
        self._count(stored, 1)
        for other in {*stored.unmet, stored.behind}:
            if (earlier := self.by_id.get(other)) and not earlier.ended:
                self._dependents[other].append(job)
        return job

    def _share_request(self, stored: StoredJob, request: Request | None) -> Request:
        if request is None:
            settings, problem = read_settings(BatchJob, self._settings[stored.id])
            if problem:  # Its tasks run on, and it fails when it launches another.
                return Request(cpus=0.001, mem=0, gang=settings.gang)
            request = settings.to_request()
        shared = self._requests[stored.shape] = replace(request, count=1)
        return shared

    def _count(self, job: StoredJob, sign: int) -> None:
        user = self.owner_of(job).name
        self._counts[user] += sign
        self._bytes[user] += sign * len(self._settings[job.id])
        if not self._counts[user]:
            del self._counts[user], self._bytes[user]

    def _check_dependencies(self, job: Job) -> None:
        stored = job.stored
        if stored.ended:
            return
        if ended := [it for it in (*stored.unmet, stored.behind) if it and it not in self.unended]:
            obstacles = [self._obstacle(it) for it in ended if it in stored.unmet]
            stored.unmet = tuple(it for it in stored.unmet if it in self.unended)
            stored.behind *= stored.behind in self.unended
            self.save(stored)
            if obstacle := next(filter(None, obstacles), None):
                job.stop(JobState.SKIPPED, f"Its dependency {obstacle}, so it did not run.")
        job.recount()

    def _obstacle(self, job_id: int) -> str | None:
        """What became of an ended job, unless it succeeded."""
        if (job := self.by_id.get(job_id)) is None:
            return f"(job {job_id}) cannot be read"
        fate = "failed" if job.state is JobState.FAILED else f"was {job.state}"
        return None if job.state is JobState.SUCCEEDED else f"{job.name} (job {job.id}) {fate}"

    def _tidy_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self.state.clock.call_later(0, self._tidy)

    def _tidy(self) -> None:
        """Go on with the jobs whose dependencies have ended. Only then may those dependencies be forgotten."""
        self._is_due = False
        for _ in range(JOBS_PER_TURN):
            if self._unblocked:
                self._check_dependencies(self._unblocked.popleft())
            elif not self._forget_oldest():
                return
        self._tidy_soon()

    def _prune_hourly(self) -> None:
        self._ended.extendleft(reversed(self._spared))
        self._spared.clear()
        self._tidy_soon()
        self.state.clock.call_later(PRUNE_SECONDS, self._prune_hourly)

    def _forget_oldest(self) -> bool:
        """Deal with the job that ended first if it is past the limits, and return whether it was. The last is kept."""
        ended, now = self._ended, self.state.clock.time()
        is_full = len(ended) > MAX_ENDED_JOBS or self._ended_bytes + self.state.history.bytes > MAX_ENDED_BYTES
        if not (ended and ((is_full and len(ended) > 1) or now - (ended[0].ended or 0) > KEEP_SECONDS)):
            return False
        if (job := ended.popleft()).id in self._in_use:
            self._spared.append(job)
            return True
        del self.by_id[job.id]
        self._ended_bytes -= len(self._settings.pop(job.id))
        self._by_token.pop(job.token, None)
        self._jobs.delete(job.id)
        self._settings_table.delete(job.id)
        if self._indexes.pop(job.id, None):
            self._indexes_table.delete(job.id)
        self.state.history.forget(str(job.id))
        return True
