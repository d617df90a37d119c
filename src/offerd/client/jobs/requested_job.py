"""The tasks of one request: which of them wait for a place, and which are started again."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from offerd.client.jobs.command import Command
from offerd.client.jobs.gangs import gang_variables
from offerd.client.jobs.job import TrackedJob
from offerd.client.jobs.placement import MergedOffer, Place, place, ports_of
from offerd.client.jobs.request import Request
from offerd.client.jobs.task import Slot, Task
from offerd.model.errors import InvalidError
from offerd.model.tasks import next_backoff
from offerd.wire.proto import mesos_pb2 as pb

MAX_PLACEMENTS = 10  # How often a task is placed if its launches keep being dropped.
MIN_UNREAD, UNREAD_PER_TASK = 1000, 10

CommandSource: TypeAlias = Command | Callable[[Slot], Command]


class RequestedJob(TrackedJob):
    def __init__(
        self,
        request: Request,
        role: str,
        command: CommandSource,
        name: str | None,
        retries: int,
        keep_alive: bool,
        on_waiting: Callable[["RequestedJob"], None],
    ) -> None:
        """`on_waiting` is called when tasks begin to wait again, and when they stop waiting without a launch."""
        if not isinstance(retries, int | float) or retries < 0:
            raise InvalidError(f"`retries` is how many more times to try a task, so it cannot be {retries!r}.")
        if keep_alive and request.gang:
            raise InvalidError("A gang's tasks cannot be kept alive one by one. `retries` starts it again as a whole.")
        if not (isinstance(command, Command) or callable(command)):
            raise InvalidError(f"{command!r} is not a command. Write Command(['echo', 'hello']).")
        # A service has no end, so its updates would fill the memory of a scheduler that never reads them.
        super().__init__(name, max(MIN_UNREAD, UNREAD_PER_TASK * request.count) if keep_alive else None)
        self.request, self.role = command.completed(request) if isinstance(command, Command) else request, role
        self._command, self._retries, self._keep_alive, self._on_waiting = command, retries, keep_alive, on_waiting
        self._next_index = 0
        self._vacant: OrderedDict[int, None] = OrderedDict()  # The indexes below `_next_index` that wait again.
        self._drops: Counter[int] = Counter()
        self._failures: Counter[int] = Counter()
        self._displacements: Counter[int] = Counter()  # Preemptions and missed turns, which are not the task's fault.
        self._is_regrouping = False  # A gang has lost a task, and waits again once the rest have ended.
        self._backoffs: dict[int, asyncio.TimerHandle] = {}
        self._last_backoffs: dict[int, tuple[float, float]] = {}  # By index: the delay, and when it ended.
        self._occupied: set[str] = set()  # The values of the attribute `one_per` that have a task.
        self._same: str | None = None

    @property
    def waiting(self) -> int:
        return 0 if self.killed or self._error else self.request.count - self._next_index + len(self._vacant)

    @property
    def done(self) -> bool:
        return super().done and not self._backoffs

    def find_places(self, offers: Sequence[MergedOffer], count: int) -> list[Place]:
        return place(self.request, count, offers, self._occupied, self._same, (it.agent for it in self.live.values()))

    def launch(self, places: Sequence[Place], framework: pb.FrameworkInfo) -> list[pb.TaskInfo]:
        """If the user's function raises, nothing is launched, and the job's readers get the exception at its end."""
        slots = [Slot(self._take_index(), it.offer.agent, ports_of(it.resources)) for it in places]
        try:
            members = zip(slots, places, gang_variables(self.request, slots), strict=True)
            infos = [self._describe(slot, where, framework, of_gang) for slot, where, of_gang in members]
        except Exception as error:
            self._error = error
            raise
        for info, slot in zip(infos, slots, strict=True):
            self.start(info, slot, framework.id.value)
        return infos

    def add(self, task: Task) -> Task:
        attributes = task.agent.attributes
        if self.request.one_per and self.request.one_per in attributes:
            self._occupied.add(attributes[self.request.one_per])
        if self.request.same:
            self._same = attributes.get(self.request.same, self._same)
        return super().add(task)

    def adopt(self, task: Task) -> bool:
        if self._next_index <= task.index < self.request.count:
            self._vacant |= dict.fromkeys(range(self._next_index, task.index + 1))
            self._next_index = task.index + 1
        if task.index not in self._vacant or not super().adopt(task):
            return False
        del self._vacant[task.index]
        self._on_waiting(self)
        return True

    def kill(self) -> None:
        super().kill()
        self._cancel_backoffs()
        self._on_waiting(self)

    def refuse(self, error: Exception) -> None:
        """Start no more tasks. The job's readers get the error once those that run have ended."""
        self._error = error
        self._cancel_backoffs()
        self._on_waiting(self)

    def close(self, error: Exception | None = None) -> None:
        self._cancel_backoffs()
        super().close(error)

    def _describe(self, slot: Slot, where: Place, framework: pb.FrameworkInfo, of_gang: dict[str, str]) -> pb.TaskInfo:
        command = self._command if isinstance(self._command, Command) else self._command(slot)
        if not isinstance(command, Command):
            raise InvalidError(f"A job's function must return a Command, and returned {command!r}.")
        variables = {"OFFERD_TASK_COUNT": str(self.request.count), **of_gang}
        if self._retries or self._keep_alive:
            variables["OFFERD_TASK_RETRY"] = str(self._failures[slot.index])
        info = self.describe(command, slot.index, where, framework, variables)
        if limit := self.request.nanoseconds:  # offerd's master would do this too, but not Mesos's.
            info.max_completion_time.nanoseconds = min(info.max_completion_time.nanoseconds or limit, limit)
        return info

    def _suffix(self, index: int) -> str:
        earlier = self._drops[index] + self._failures[index] + self._displacements[index]
        return super()._suffix(index) or (f".{earlier}" if earlier else "")

    def _take_index(self) -> int:
        if self._vacant:
            return self._vacant.popitem(last=False)[0]
        self._next_index += 1
        return self._next_index - 1

    def _on_ended(self, before: Task, task: Task, was_killed: bool) -> Task | None:
        index = task.index
        if self.killed or self._error:
            return task
        if self.request.gang:
            return self._on_member_ended(task, was_killed)
        if was_killed and not self._keep_alive:
            return task
        has_missed_turn = task.state == "TASK_DROPPED" and task.raw is not None and task.raw.has_missed_turn
        if task.was_preempted:
            self._displacements[index] += 1
            self._vacate(task)
        elif has_missed_turn or (_never_ran(before, task) and self._drops[index] + 1 < MAX_PLACEMENTS):
            (self._displacements if has_missed_turn else self._drops)[index] += 1
            self._vacate(task)
            if before.state == "TASK_STAGING":
                del self._latest[index]
                return None
        elif self._keep_alive:
            self._failures[index] += 1
            self._back_off(task)
        elif not task.succeeded and self._failures[index] < self._retries:
            self._failures[index] += 1
            self._vacate(task)
        else:
            return task
        return replace(task, is_retried=True)

    def _on_member_ended(self, task: Task, was_killed: bool) -> Task:
        """A gang's tasks have been told each other's addresses, so they can only start again all together."""
        if not self._is_regrouping:
            if task.was_preempted:
                self._displacements.update(range(self.request.count))
            elif not (task.succeeded or was_killed) and self._failures[task.index] < self._retries:
                self._failures.update(range(self.request.count))
            else:
                return task
        self._is_regrouping = bool(self.live)
        if not self.live:
            self._next_index, self._same = 0, None
            self._occupied.clear()
            self._on_waiting(self)
        return replace(task, is_retried=True)

    def _back_off(self, task: Task) -> None:
        last, since = self._last_backoffs.get(task.index, (0.0, 0.0))
        seconds = next_backoff(last, time.monotonic() - since)
        self._last_backoffs[task.index] = seconds, time.monotonic() + seconds
        self._backoffs[task.index] = asyncio.get_running_loop().call_later(seconds, self._vacate, task)

    def _cancel_backoffs(self) -> None:
        while self._backoffs:
            self._backoffs.popitem()[1].cancel()

    def _vacate(self, task: Task) -> None:
        self._backoffs.pop(task.index, None)
        self._vacant[task.index] = None
        self._occupied.discard(task.agent.attributes.get(self.request.one_per or "", ""))
        if len(self._vacant) == self._next_index:
            self._same = None
        self._on_waiting(self)


def _never_ran(before: Task, task: Task) -> bool:
    """Whether the launch was dropped or lost. A lost one shows as a staging task that its own agent does not know."""
    if task.state == "TASK_DROPPED":
        return before.state in ("TASK_STAGING", "TASK_STARTING")
    return (before.state, task.state, task.reason) == ("TASK_STAGING", "TASK_GONE", "REASON_RECONCILIATION")
