"""A job as its user sees it, and the record of its tasks."""

import asyncio
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator, Mapping

from offerd.client.connection.call_limits import check_task
from offerd.client.jobs.command import Command
from offerd.client.jobs.placement import Place, ports_of
from offerd.client.jobs.request import Request
from offerd.client.jobs.task import Slot, Task, sandbox_of
from offerd.model.errors import InvalidError
from offerd.model.resources.encoding import to_messages
from offerd.wire.proto import mesos_pb2 as pb

ID_BYTES = 8  # With half as many, two of 20,000 jobs would share an ID in one run of twenty.

_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")  # It starts the IDs of the job's tasks, up to their first dot.


class Job:
    """Tasks that belong together. `Scheduler.submit` makes one, and so does a launch on an offer."""

    request: Request  # Only a job from `Scheduler.submit` has one.

    def __init__(self, job_id: str, most_unread: int | None = None) -> None:
        self.id = job_id  # Its name, if it was given one.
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
        """Each task whenever it changes, until all have ended. Each update is read once.

        None is missed, except that a job with `keep_alive` holds only the latest of very many that are not read.
        """
        while self._updates or not self._is_closed:
            if self._updates:
                yield self._updates.popleft()
            else:
                await self._changed.wait()
        if self._error:
            raise self._error

    async def wait(self) -> list[Task]:
        """`tasks`, once all have ended. This and `updates` raise if the scheduler cannot go on."""
        while not self._is_closed:
            await self._changed.wait()
        if self._error:
            raise self._error
        return self.tasks


class TrackedJob(Job):
    """The scheduler's side of a job. A task that ends is not replaced."""

    def __init__(self, name: str | None, most_unread: int | None = None) -> None:
        if name is not None and not _NAME.fullmatch(name):
            raise InvalidError(f"{name!r} cannot name a job. Use up to 100 letters, digits, '-' and '_'.")
        super().__init__(name or secrets.token_hex(ID_BYTES), most_unread)
        self._name = name

    def describe(
        self, command: Command, index: int, where: Place, framework: pb.FrameworkInfo, variables: Mapping[str, str]
    ) -> pb.TaskInfo:
        agent, ports = where.lot.agent, ports_of(where.resources)
        info = pb.TaskInfo(
            name=self._name or framework.name,
            task_id=pb.TaskID(value=f"{self.id}.{index}{self._suffix(index)}"),
            agent_id=pb.AgentID(value=agent.id),
            resources=to_messages(where.resources, where.lot.role),
        )
        own = {"OFFERD_TASK_INDEX": str(index), "OFFERD_HOST": agent.hostname}
        if ports:
            own |= {"OFFERD_PORT": str(ports[0]), "OFFERD_PORTS": ",".join(map(str, ports))}
        command.fill(info, ports, {**variables, **own})
        check_task(info)
        return info

    def start(self, info: pb.TaskInfo, slot: Slot, framework_id: str, executor_id: str | None = None) -> Task:
        task_id, executor_id = info.task_id.value, executor_id or info.executor.executor_id.value or None
        labels = {label.key: label.value for label in info.labels.labels}
        sandbox = sandbox_of(framework_id, task_id, executor_id)
        return self.add(Task(task_id, slot, sandbox, name=info.name, labels=labels, executor_id=executor_id))

    def add(self, task: Task) -> Task:
        self.live[task.id] = self._latest[task.index] = task
        self.launched += 1
        return task

    def adopt(self, task: Task) -> bool:
        """Take a task that an earlier scheduler launched, if it is wanted."""
        if not self.killed:
            self._publish(self.add(task))
        return not self.killed

    def record(self, status: pb.TaskStatus, was_killed: bool) -> Task | None:
        """The task in its new state, or None if that is no news to the job's reader."""
        before = self.live[status.task_id.value]
        task = before.after(status)
        if not _is_news(before, task, is_report=bool(status.uuid)):
            return None
        self.live[task.id] = self._latest[task.index] = task
        if task.ended:
            del self.live[task.id]
            if not (ended := self._follow_up(before, task, was_killed)):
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
        """A name is used again, also by later schedulers, and a task's ID must not be."""
        return f".{secrets.token_hex(4)}" if self._name else ""

    def _follow_up(self, before: Task, task: Task, was_killed: bool) -> Task | None:
        """What the reader is told of a task that has ended."""
        return task


def _is_news(before: Task, task: Task, is_report: bool) -> bool:
    """Updates are repeated, and one from the master lacks the executor's words."""
    if (task.state, task.healthy, task.check) != (before.state, before.healthy, before.check):
        return True
    has_words = bool(task.data or (task.message and task.executor_id))
    return is_report and has_words and (task.data, task.message) != (before.data, before.message)
