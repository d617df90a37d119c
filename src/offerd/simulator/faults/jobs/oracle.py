"""Holds what the jobs framework says and does against what users were promised, and what tasks really did."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations, pairwise
from math import inf

from offerd.jobs.state.stored import StoredJob
from offerd.model.errors import require
from offerd.model.listings.jobs import AttemptRecord, AttemptState, JobState, ServiceState
from offerd.simulator.clock import EPOCH
from offerd.simulator.faults.jobs.daemon import SimulatedJobs
from offerd.simulator.faults.jobs.tasks import FAILURE, ScriptedTask
from offerd.simulator.faults.jobs.user import FOLLOWER, INTERVAL, SCHEDULED, SCHEDULED_RUNS, WEB, SimulatedUsers
from offerd.wire import ids


class JobsOracle:
    def __init__(self, jobs: SimulatedJobs, users: SimulatedUsers) -> None:
        self._jobs, self._users, self._env = jobs, users, jobs.env

    def check_kill(self, task: ScriptedTask) -> None:
        """An instance that users reach is stopped only for another that serves, or that a fault has taken since."""
        if task.work == WEB and task.was_listed and task.is_serving and not self._was_lost(task):
            others = [it for it in self._started(WEB) if it.index == task.index and it is not task and it.has_served]
            is_replaced = any(not it.kill_was_sent or (self._was_lost(it) and it.ended > task.began) for it in others)
            require(is_replaced, "an update dropped below the wanted number of healthy instances", task=task.id)

    def check_acknowledged(self) -> None:
        core = self._jobs.core
        for it in (it for it in self._users.submissions if it.job):
            found = [job for job in core.queue.by_id.values() if job.name == it.name]
            require(len(found) < 2, "a repeated submission made a second job", name=it.name)
            require(found and found[0].id == it.job, "an acknowledged job was lost", name=it.name)
            require(
                not it.is_cancelled or found[0].state is JobState.CANCELLED, "an acknowledged cancellation was lost"
            )
        for name, version in self._users.versions.items():
            service = core.services.by_name.get(name)
            require(service and service.stored.newest >= version, "an acknowledged update was lost", service=name)
        require(
            SCHEDULED in core.schedules.by_name or not self._users.has_schedule, "an acknowledged schedule was lost"
        )

    def unfinished(self) -> Iterator[str]:
        """The goal is that all jobs have ended, and that just the wanted instances run."""
        core = self._jobs.core
        if not (self._jobs.process.alive and self._jobs.master.process.alive):
            yield "a daemon is down"
        yield from (f"{it.name} is not submitted" for it in self._users.submissions if not it.job)
        yield from (f"job {it.id} has not ended: {it.wait()}" for it in core.queue.unended.values())
        yield from (f"{it.name} is still to run" for it in core.schedules.by_name.values() if it.stored.next_due)
        for service in core.services.by_name.values():
            if service.condition is not ServiceState.RUNNING and not self._cannot_run(service.name):
                yield f"{service.name} is {service.condition}: {service.wait()}"
        listed = {it.task_id for service in core.services.by_name.values() for it in service.live.values()}
        running = {it.id for it in self._jobs.tasks.values() if it.running}
        if running != listed:
            yield f"{sorted(running)} run, and the services have {sorted(listed)}"
        if undelivered := self._env.oracle.undelivered():
            yield f"updates of {undelivered} have not arrived"

    def leftovers(self) -> Iterator[str]:
        yield from (f"{name} is not removed" for name in self._jobs.core.services.by_name)
        yield from (f"{it.id} runs" for it in self._jobs.tasks.values() if it.running)
        yield from (f"{it.task_id} is still stored" for it in self._jobs.core.state.live_attempts())
        yield from (f"{it} are still stored" for it in ("retries", "services", "homes") if self._jobs.disk.tables[it])

    def check_outcomes(self) -> None:
        """Call this once nothing is `unfinished`."""
        core = self._jobs.core
        known = {str(it) for it in core.queue.by_id} | core.services.by_name.keys()
        for task in self._jobs.tasks.values():
            require(task.work in known, "a task of no job or service was launched", task=task.id)
        for job in core.queue.by_id.values():
            self._check_job(job)
        if SCHEDULED in core.schedules.by_name:
            self._check_schedule()

    def _started(self, work: str) -> list[ScriptedTask]:
        return [it for it in self._jobs.tasks.values() if it.started and it.work == work]

    def _was_lost(self, task: ScriptedTask) -> bool:
        """Whether it was lost with its agent, its supervisor or its framework."""
        return task.was_reported_lost or task.updates_waived or task.framework_id in self._env.oracle.removed_frameworks

    def _is_in_doubt(self, task: ScriptedTask) -> bool:
        """Whether the jobs framework cannot know that the task has succeeded, if it has."""
        return self._was_lost(task) or task.was_reported_killed

    def _cannot_run(self, name: str) -> bool:
        """Whether the service has no version that works, or a volume on an agent that is gone."""
        service, agents = self._jobs.core.services.by_name[name], self._jobs.master.core.agents
        if "SECONDS" in service.release.settings.env and not service.stored.good:
            return True
        homes = service.homes.by_index.values() if service.release.settings.persistent_volume else ()
        return any(ids.encode(it.agent_id) not in agents for it in homes)

    def _check_job(self, job: StoredJob) -> None:
        core, tasks = self._jobs.core, self._started(str(job.id))
        settings = core.queue.settings_of(job)
        history = [it for chunk in core.state.history.read(str(job.id)) for _, it in chunk]
        records = {it.task_id: it for it in reversed(history)}  # The latest record of an attempt counts.
        for task in (it for it in tasks if not it.updates_waived):
            require(task.id in records, "an attempt is not recorded", task=task.id)
        for record in records.values():
            self._check_record(record)
        attempts = Counter((it.index, it.variables["OFFERD_TASK_ATTEMPT"]) for it in tasks if not it.updates_waived)
        require(max(attempts.values(), default=0) < 2, "an attempt started twice", job=job.id)
        for first, second in (pair for pair in combinations(tasks, 2) if pair[0].index == pair[1].index):
            require(first.ended <= second.began or self._was_lost(first), "a task ran twice at once", task=first.id)
            is_needed = first.status != 0 or self._is_in_doubt(first) or settings.gang
            require(is_needed, "a task ran again after it had succeeded", task=first.id)
        if job.state is JobState.SUCCEEDED:
            succeeded = {it.index for it in tasks if it.status == 0}
            require(len(succeeded) == job.count == job.succeeded, "a job succeeded without all its tasks", job=job.id)
        elif job.state is JobState.FAILED:
            failures = [it for it in records.values() if it.state is AttemptState.FAILED]
            require(len(failures) > settings.retries, "a job failed with retries left", job=job.id)
        for earlier in job.after if tasks else ():
            done = {it.index for it in self._started(str(earlier)) if it.status == 0 and it.ended <= tasks[0].began}
            require(
                len(done) == core.queue.by_id[earlier].count, "a job ran before its dependency succeeded", job=job.id
            )

    def _check_record(self, record: AttemptRecord) -> None:
        if (task := self._jobs.tasks.get(record.task_id)) is None or not task.started:
            is_true = record.state is not AttemptState.SUCCEEDED
        elif record.state is AttemptState.SUCCEEDED:
            is_true = task.status == 0
        elif record.state is AttemptState.LOST:
            is_true = self._was_lost(task)
        elif record.state is AttemptState.FAILED:
            is_true = (task.status == FAILURE << 8 and record.exit_code == FAILURE) or self._is_in_doubt(task)
        else:
            is_true = task.was_reported_killed
        require(is_true, "an attempt is not recorded truly", record=record, status=task and task.status)

    def _check_schedule(self) -> None:
        """Each due time has one run, or is among those that a later run has recorded as missed."""
        core = self._jobs.core
        runs = [it for it in core.queue.by_id.values() if it.definition == SCHEDULED]
        first = EPOCH + ((core.schedules.by_name[SCHEDULED].stored.applied - EPOCH) // INTERVAL + 1) * INTERVAL
        dues = [it.due or inf for it in runs]
        require(len(set(dues)) == len(dues), "a due time has two runs", due=dues)
        is_whole = dues[:1] + dues[-1:] == [first, first + (SCHEDULED_RUNS - 1) * INTERVAL]
        for run, (due, next_due) in zip(runs, pairwise(dues), strict=False):
            is_whole &= next_due == due + INTERVAL or (run.state is JobState.MISSED and run.submitted >= next_due > due)
        require(is_whole, "a due time has no run, and is not recorded as missed", due=dues)
        for run in (it for it in runs if it.state is JobState.SKIPPED):
            require(not self._started(str(run.id)), "a run that was skipped has run", job=run.id)
        followed = [it.due for it in core.queue.by_id.values() if it.definition == FOLLOWER]
        made = [it.due for it in runs if it.state not in (JobState.MISSED, JobState.SKIPPED)]
        require(followed == made, "a run was not followed just once by the job that comes after it", due=followed)
