"""The tasks of one request, from waiting for a place to their end."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from offerd.client.placement import Agent, Lot, Place, place
from offerd.client.request import Prefer, Request
from offerd.client.tasks import Command, Slot, Task
from offerd.model.errors import InvalidError
from offerd.model.ranges import Ranges
from offerd.model.resource_encoding import to_messages
from offerd.model.states import TASK_STATE_NAMES
from offerd.wire.proto import mesos_pb2 as pb

MAX_PLACEMENTS = 10  # Of one task whose launches keep being dropped.


class Job:
    """Made by `Scheduler.submit`. Read it with either `updates` or `wait`."""

    def __init__(self, request: Request, command: Command | Callable[[Slot], Command], retries: int = 0) -> None:
        if retries and request.gang:
            raise InvalidError("A gang's tasks cannot be retried one by one, since they know each other's addresses.")
        self.id = secrets.token_hex(4)
        self.request = request
        self.live: dict[str, Task] = {}
        self.launched = 0
        self.killed = False
        # The master draws on reservations first, so the other strategies must choose from whole offers.
        self.uses_requests = request.prefer == Prefer.RESERVED
        self._command = command
        self._next_index = 0
        self._dropped: list[int] = []
        self._drops: Counter[int] = Counter()
        self._retries = retries
        self._failures: Counter[int] = Counter()
        self._used: dict[int, Agent] = {}  # By task index; only kept where it narrows the next placement.
        self._updates: asyncio.Queue[Task | Exception | None] = asyncio.Queue()

    @property
    def waiting(self) -> int:
        """How many tasks have no place yet."""
        return 0 if self.killed else self.request.count - self._next_index + len(self._dropped)

    @property
    def done(self) -> bool:
        return not self.waiting and not self.live

    async def updates(self) -> AsyncIterator[Task]:
        """Each task whenever its state changes, until all have ended. Raises if the scheduler cannot go on."""
        while isinstance(update := await self._updates.get(), Task):
            yield update
        self._updates.put_nowait(update)  # For the next reader.
        if update:
            raise update

    async def wait(self) -> list[Task]:
        """The last try of every task that was launched, by index, once all have ended."""
        last = {task.index: task async for task in self.updates() if task.ended}
        return [last[index] for index in sorted(last)]

    # The rest is for the scheduler.

    def find_places(self, lots: Sequence[Lot]) -> list[Place]:
        return place(self.request, self.waiting, lots, list(self._used.values()))

    def launch(self, places: Sequence[Place], framework: pb.FrameworkInfo) -> list[pb.TaskInfo]:
        slots = [Slot(self._take_index(), it.lot.agent, _ports(it)) for it in places]
        shared = {"OFFERD_TASK_COUNT": str(self.request.count)} | (_gang_variables(slots) if self.request.gang else {})
        self.launched += len(slots)
        return [self._launch(slot, it, shared, framework) for slot, it in zip(slots, places, strict=True)]

    def record(self, status: pb.TaskStatus) -> Task | None:
        """The task in its new state, or None if that is no news to the job's reader."""
        before = self.live[status.task_id.value]
        if (state := TASK_STATE_NAMES[status.state]) == before.state:
            return None
        reason = pb.TaskStatus.Reason.Name(status.reason) if status.HasField("reason") else None
        task = self.live[before.id] = replace(before, state=state, reason=reason, message=status.message)
        if task.ended:
            del self.live[task.id]
        if _never_ran(before, status) and self._may_place_again(task):
            self._drops[task.index] += 1
            self._place_again(task.index)
            if before.state == "TASK_STAGING":
                return None
            task = replace(task, is_retried=True)
        elif task.ended and not task.succeeded and not self.killed and self._failures[task.index] < self._retries:
            self._failures[task.index] += 1
            self._place_again(task.index)
            task = replace(task, is_retried=True)
        self._updates.put_nowait(task)
        return task

    def close(self, error: Exception | None = None) -> None:
        self._updates.put_nowait(error)

    def _may_place_again(self, task: Task) -> bool:
        # The other tasks of a gang have been told this one's address.
        return not (self.killed or self.request.gang) and self._drops[task.index] + 1 < MAX_PLACEMENTS

    def _place_again(self, index: int) -> None:
        self._dropped.append(index)
        if len(self._dropped) == self._next_index:
            self._used.clear()
        elif self.request.one_per:  # With `same` alone, the one entry stands for all the tasks.
            self._used.pop(index, None)

    def _take_index(self) -> int:
        if self._dropped:
            return self._dropped.pop()
        self._next_index += 1
        return self._next_index - 1

    def _launch(self, slot: Slot, where: Place, shared: dict[str, str], framework: pb.FrameworkInfo) -> pb.TaskInfo:
        failures = self._failures[slot.index]
        earlier = self._drops[slot.index] + failures
        info = pb.TaskInfo(
            name=framework.name,
            task_id=pb.TaskID(value=f"{self.id}.{slot.index}" + (f".{earlier}" if earlier else "")),
            agent_id=pb.AgentID(value=slot.agent.id),
            resources=to_messages(where.resources, framework.roles[0]),
        )
        own = {"OFFERD_TASK_INDEX": str(slot.index), "OFFERD_HOST": slot.agent.hostname}
        if self._retries:
            own["OFFERD_TASK_RETRY"] = str(failures)
        if slot.ports:
            own["OFFERD_PORTS"] = ",".join(map(str, slot.ports))
        (self._command if isinstance(self._command, Command) else self._command(slot)).fill(info, shared | own)
        executor_id = info.executor.executor_id.value or info.task_id.value
        sandbox = f"/frameworks/{framework.id.value}/executors/{executor_id}/runs/latest"
        self.live[info.task_id.value] = Task(info.task_id.value, slot, sandbox)
        if self.request.one_per or (self.request.same and not self._used):
            self._used[slot.index] = slot.agent
        return info


def _never_ran(before: Task, status: pb.TaskStatus) -> bool:
    """Dropped, or not known on its own agent although no update of it was ever acknowledged: the call was lost."""
    if status.state == pb.TASK_DROPPED:
        return before.state in ("TASK_STAGING", "TASK_STARTING")
    return (
        before.state == "TASK_STAGING"
        and status.state == pb.TASK_GONE
        and status.reason == pb.TaskStatus.REASON_RECONCILIATION
    )


def _ports(where: Place) -> tuple[int, ...]:
    return tuple(sorted(port for span in where.resources.members.values() if isinstance(span, Ranges) for port in span))


def _gang_variables(slots: Sequence[Slot]) -> dict[str, str]:
    return {
        "OFFERD_GANG_HOSTS": ",".join(slot.agent.hostname for slot in slots),
        "OFFERD_GANG_ADDRESSES": ",".join(":".join([slot.agent.hostname, *map(str, slot.ports)]) for slot in slots),
    }
