"""A job as its user sees it, and the record of its tasks."""

import asyncio
import os
import re
from collections import deque
from collections.abc import AsyncIterator, Mapping

from offerd.client.connection.call_limits import check_task
from offerd.client.jobs.command import Command
from offerd.client.jobs.image_pins import ImagePins
from offerd.client.jobs.placement import Place, ports_of
from offerd.client.jobs.request import Request
from offerd.client.jobs.task import Slot, Task, sandbox_path
from offerd.client.uploads.upload import Upload
from offerd.model.errors import InvalidError
from offerd.model.resources.encoding import to_messages
from offerd.wire.proto import mesos_pb2 as pb

ID_BYTES = 8  # With half as many bytes, two of 20,000 jobs would share an ID in one run of twenty.

_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")  # No dot, since a task's ID is the job's name, a dot, and more.


class Job:
    """Tasks that belong together. `Scheduler.submit` makes one, and so does a launch on an offer."""

    request: Request  # Only a job from `Scheduler.submit` has one.

    def __init__(self, job_id: str, most_unread: int | None = None) -> None:
        self.id = job_id  # The job's name, or else a random ID.
        self.live: dict[str, Task] = {}  # By ID, the tasks that have been launched and have not ended.
        self.launched = 0
        self.killed = False
        self._latest: dict[int, Task] = {}
        self._updates: deque[Task] = deque(maxlen=most_unread)
        self._changed = asyncio.Event()
        self._is_closed = False
        self._error: Exception | None = None

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.waiting} waiting, {len(self.live)} live, {self.launched} launched>"

    @property
    def waiting(self) -> int:
        """How many tasks have no place yet."""
        return 0

    @property
    def done(self) -> bool:
        return not self.waiting and not self.live

    @property
    def tasks(self) -> list[Task]:
        """The last try of every task that has been launched, by index."""
        return [self._latest[index] for index in sorted(self._latest)]

    async def updates(self) -> AsyncIterator[Task]:
        """Yield each task whenever it changes, until all have ended. Each update goes to one reader.

        No update is missed, except that a job with `keep_alive` drops the oldest once very many are unread.
        """
        while self._updates or not self._is_closed:
            if self._updates:
                yield self._updates.popleft()
            else:
                await self._changed.wait()
        if self._error:
            raise self._error

    async def wait(self) -> list[Task]:
        """Return `tasks` once all have ended. This and `updates` raise if the scheduler fails."""
        while not self._is_closed:
            await self._changed.wait()
        if self._error:
            raise self._error
        return self.tasks


class TrackedJob(Job):
    """A job with the methods that the scheduler uses. This class does not replace a task that ends."""

    def __init__(self, name: str | None, most_unread: int | None = None) -> None:
        if name is not None and not _NAME.fullmatch(name):
            raise InvalidError(f"{name!r} cannot name a job. Use up to 100 letters, digits, '-' and '_'.")
        super().__init__(name or os.urandom(ID_BYTES).hex(), most_unread)
        self._name, self._pins = name, ImagePins()
        self.uploads: set[Upload] = set()  # Those of all its commands so far.

    def describe(
        self, command: Command, index: int, where: Place, framework: pb.FrameworkInfo, variables: Mapping[str, str]
    ) -> pb.TaskInfo:
        task_id = f"{self.id}.{index}{self._suffix(index)}"
        info = describe_task(command, self._name or framework.name, task_id, index, where, variables)
        if command.image:
            self._pins.apply(info, variables)
        check_task(info)
        self.uploads.update(command.uploads.values())
        return info

    def start(self, info: pb.TaskInfo, slot: Slot, framework_id: str, executor_id: str | None = None) -> Task:
        task_id, executor_id = info.task_id.value, executor_id or info.executor.executor_id.value or None
        labels = {label.key: label.value for label in info.labels.labels}
        sandbox = sandbox_path(framework_id, task_id, executor_id)
        return self.add(Task(task_id, slot, sandbox, name=info.name, labels=labels, executor_id=executor_id))

    def add(self, task: Task) -> Task:
        self.live[task.id] = self._latest[task.index] = task
        self.launched += 1
        return task

    def adopt(self, task: Task) -> bool:
        """Take over a task that an earlier scheduler launched. Returns False if the job does not want it."""
        if not self.killed:
            self._publish(self.add(task))
        return not self.killed

    def record(self, status: pb.TaskStatus, was_killed: bool) -> Task | None:
        """Apply a status update. Returns the task in its new state, or None if the job's reader is not told."""
        before = self.live[status.task_id.value]
        task = before.after(status)
        self._pins.learn(status, has_ended=task.ended)
        if not _has_changed(before, task, is_report=bool(status.uuid)):
            return None
        self.live[task.id] = self._latest[task.index] = task
        if task.ended:
            del self.live[task.id]
            if not (ended := self._on_ended(before, task, was_killed)):
                return None
            task = self._latest[task.index] = ended
        self._publish(task)
        return task

    def kill(self) -> None:
        self.killed = True

    def close(self, error: Exception | None = None) -> None:
        self._error = self._error or error
        self._is_closed = True
        self._changed.set()

    def _publish(self, task: Task) -> None:
        self._updates.append(task)
        self._changed.set()
        self._changed.clear()

    def _suffix(self, index: int) -> str:
        """The end of a task's ID. A job's name can be used again, also by a later scheduler, but a task's ID cannot."""
        return f".{os.urandom(4).hex()}" if self._name else ""

    def _on_ended(self, before: Task, task: Task, was_killed: bool) -> Task | None:
        """The task as the job's reader is to see it, or None to hide its end. A subclass may start it again here."""
        return task


def describe_task(
    command: Command, name: str, task_id: str, index: int, where: Place, variables: Mapping[str, str]
) -> pb.TaskInfo:
    agent, ports = where.offer.agent, ports_of(where.resources)
    info = pb.TaskInfo(
        name=name,
        task_id=pb.TaskID(value=task_id),
        agent_id=pb.AgentID(value=agent.id),
        resources=to_messages(where.resources, where.offer.role),
        may_skip_states=True,
    )
    own = {"OFFERD_TASK_INDEX": str(index), "OFFERD_HOST": agent.hostname}
    if ports:
        own |= {"OFFERD_PORT": str(ports[0]), "OFFERD_PORTS": ",".join(map(str, ports))}
    command.fill(info, ports, {**variables, **own})
    return info


def _has_changed(before: Task, task: Task, is_report: bool) -> bool:
    """Whether an update says anything new. Updates may be repeated, and the master's lack the executor's message."""
    if (task.state, task.healthy, task.check) != (before.state, before.healthy, before.check):
        return True
    has_content = bool(task.data or (task.message and task.executor_id))
    return is_report and has_content and (task.data, task.message) != (before.data, before.message)
