"""Which job each live task belongs to. After a broken connection, reconciliation brings that up to date."""

from collections.abc import Callable, Iterable

from offerd.client.jobs.job import TrackedJob
from offerd.client.jobs.requested_job import RequestedJob
from offerd.client.jobs.task import Task
from offerd.client.scheduler.subscription import Subscription
from offerd.model.errors import ConflictError
from offerd.model.tasks import PARTITION_AWARE_STATES, TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call


class RecoveredJob(TrackedJob):
    """Tasks of an earlier scheduler, until a job of the same name takes them over."""

    def __init__(self, job_id: str) -> None:
        super().__init__(None)
        self.id = job_id


class TaskTracker:
    def __init__(
        self, subscription: Subscription, on_update: Callable[[Task], None], keep_uploads: Callable[[TrackedJob], None]
    ) -> None:
        self.jobs: dict[str, TrackedJob] = {}  # The jobs that are not done, by ID.
        self.unknown_tasks: set[str] = set()  # Live tasks of this framework that no job has.
        self._subscription = subscription
        self._on_update, self._keep_uploads = on_update, keep_uploads
        self._owners: dict[str, TrackedJob] = {}  # By task ID.
        self._unconfirmed: set[str] = set()  # Tasks that were live when the connection broke, and not heard of since.
        self._abandoned: set[str] = set()  # Tasks that may run, and that no job wants any more.
        self._killed: set[str] = set()

    @property
    def being_killed(self) -> int:
        return len(self._killed)

    def check_name(self, name: str | None) -> None:
        if name in self.jobs:
            raise ConflictError(f"Job {name!r} has not ended. Find it in `scheduler.jobs`, or choose another name.")

    def add(self, job: TrackedJob, task_ids: Iterable[str] = ()) -> None:
        self.jobs[job.id] = job
        self._owners |= dict.fromkeys(task_ids, job)
        if job.uploads:
            self._keep_uploads(job)

    def take_over(self, job: RequestedJob) -> None:
        """Add a job, with the tasks that an earlier scheduler ran under its name."""
        earlier = self.jobs.get(job.id)
        if not isinstance(earlier, RecoveredJob):
            self.check_name(job.id)
        self.add(job)
        if earlier:
            tasks, earlier.live = list(earlier.live.values()), {}
            earlier.close()
            is_whole = not job.request.gang or sorted(it.index for it in tasks) == list(range(job.request.count))
            for task in tasks:
                self._assign(task, job if is_whole and not earlier.killed else None)

    def recover(self, job_id: str, task: Task) -> None:
        self.unknown_tasks.discard(task.id)
        self._unconfirmed.add(task.id)
        if job_id not in self.jobs:
            self.add(RecoveredJob(job_id))
        job = self.jobs[job_id]
        self._assign(task, None if _is_gang(job) else job)  # A gang's other tasks are gone, or do not know it.
        if task.id in self._owners:
            self._on_update(task)

    def kill_job(self, job_id: str) -> None:
        if (job := self.jobs.get(job_id)) and not job.killed:
            job.kill()
            for task_id in job.live:
                self.kill_task(task_id)
            self._retire_if_done(job)

    def refuse(self, job: RequestedJob, error: Exception) -> None:
        job.refuse(error)
        self._retire_if_done(job)

    def kill_task(self, task_id: str) -> None:
        if task_id in self._owners:
            self._killed.add(task_id)
            self._send_kill(task_id)

    def resume(self) -> None:
        self._unconfirmed = set(self._owners)
        self.reconcile()
        for task_id in self._abandoned | self._killed:  # A KILL may have been lost with the connection.
            self._send_kill(task_id)

    def reconcile(self) -> None:
        call = Call(type=Call.RECONCILE)
        for task_id in self._unconfirmed:
            agent_id = self._owners[task_id].live[task_id].agent.id
            call.reconcile.tasks.add(task_id=pb.TaskID(value=task_id), agent_id=pb.AgentID(value=agent_id))
        if self._unconfirmed:
            self._subscription.send(call)

    def update(self, status: pb.TaskStatus) -> None:
        task_id = status.task_id.value
        if status.uuid:
            acknowledge = Call.Acknowledge(agent_id=status.agent_id, task_id=status.task_id, uuid=status.uuid)
            self._subscription.send(Call(type=Call.ACKNOWLEDGE, acknowledge=acknowledge))
        if job := self._owners.get(task_id):
            for skipped in job.live[task_id].skipped_by(status):
                self._record(job, task_id, skipped)
            if not _will_get_details(job.live[task_id], status, task_id in self._killed):
                self._record(job, task_id, status)
        elif status.state in TERMINAL_TASK_STATES:
            self._abandoned.discard(task_id)
            self.unknown_tasks.discard(task_id)
        elif status.state not in PARTITION_AWARE_STATES:
            if task_id in self._abandoned:
                self._send_kill(task_id)
            else:
                self.unknown_tasks.add(task_id)

    def fail(self, error: Exception) -> None:
        self._owners.clear()
        self._unconfirmed.clear()
        while self.jobs:
            self.jobs.popitem()[1].close(error)

    def _record(self, job: TrackedJob, task_id: str, status: pb.TaskStatus) -> None:
        was_killed = task_id in self._killed
        if task := job.record(status, was_killed):
            self._on_update(task)
        if task_id in job.live:
            if was_killed and task_id in self._unconfirmed:
                self._send_kill(task_id)  # A new master drops a KILL until the task's agent is back.
            self._unconfirmed.discard(task_id)
            return
        self._forget(task_id)
        if status.state not in TERMINAL_TASK_STATES:
            self._abandoned.add(task_id)
        self._retire_if_done(job)
        if not (task and _is_gang(job)):
            return
        # The gang's other tasks would wait for a peer that never came, or is gone.
        if task.is_retried and not was_killed:
            for other in job.live:
                self.kill_task(other)
        elif not (task.is_retried or task.succeeded):
            self.kill_job(job.id)

    def _assign(self, task: Task, job: TrackedJob | None) -> None:
        if job and job.adopt(task):
            self._owners[task.id] = job
        else:
            self._forget(task.id)
            self._abandoned.add(task.id)
            self._send_kill(task.id)

    def _forget(self, task_id: str) -> None:
        self._owners.pop(task_id, None)
        self._unconfirmed.discard(task_id)
        self._killed.discard(task_id)

    def _retire_if_done(self, job: TrackedJob) -> None:
        if job.done:
            del self.jobs[job.id]
            job.close()

    def _send_kill(self, task_id: str) -> None:
        self._subscription.send(Call(type=Call.KILL, kill=Call.Kill(task_id=pb.TaskID(value=task_id))))


def _is_gang(job: TrackedJob) -> bool:
    return isinstance(job, RequestedJob) and job.request.gang


def _will_get_details(task: Task, status: pb.TaskStatus, was_killed: bool) -> bool:
    """Whether to skip a reconciliation update: the agent will resend its own, with the exit code, cause or result."""
    has_details = (
        status.state == pb.TASK_FAILED
        or (status.state == pb.TASK_KILLED and not was_killed)
        or (status.state == pb.TASK_FINISHED and bool(task.executor_id))
    )
    return has_details and not status.uuid and status.reason == pb.TaskStatus.REASON_RECONCILIATION
