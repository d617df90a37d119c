"""A custom executor: a program that an agent starts, and hands tasks to."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from functools import partial

from offerd.client.executor_link import ExecutorLink
from offerd.client.jobs.placement import ports_of
from offerd.client.racing import race
from offerd.model.errors import ConflictError, InvalidError
from offerd.model.resources.decoding import from_messages
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Event

log = logging.getLogger(__name__)

MAX_DATA_BYTES = 1 << 20  # Updates and messages pass through the master, and agents store updates.
MAX_MESSAGE_LETTERS = 1000


class Assignment:
    """A task as its executor sees it."""

    def __init__(self, executor: "Executor", link: ExecutorLink, info: pb.TaskInfo) -> None:
        self.executor = executor
        self.raw = info  # The protobuf message.
        self.id, self.name, self.data = info.task_id.value, info.name, info.data
        self.labels = {label.key: label.value for label in info.labels.labels}
        self.ports = ports_of(from_messages(info.resources))
        self._link = link
        self._has_ended = False

    def __repr__(self) -> str:
        return f"<Assignment {self.id}>"

    def report(self, message: str = "", *, data: bytes = b"", healthy: bool | None = None) -> None:
        """Tell the scheduler how the running task is doing. Unlike a message, this is sure to arrive."""
        if self._has_ended:
            raise ConflictError(f"Task {self.id} has ended, so it cannot report.")
        self._update(pb.TASK_RUNNING, message, _checked(data), healthy)

    def _update(
        self, state: pb.TaskState.ValueType, message: str = "", data: bytes = b"", healthy: bool | None = None
    ) -> None:
        self._has_ended = state != pb.TASK_RUNNING
        text = message[:MAX_MESSAGE_LETTERS].encode(errors="replace").decode()
        self._link.update(
            pb.TaskStatus(task_id=self.raw.task_id, state=state, message=text, data=data or None, healthy=healthy)
        )


class Executor:
    """Calls `run` for each task. `asyncio.run(Executor(run).serve())` is a whole program.

    The task is running from the call on. It finishes with the bytes that `run` returns as its `data`, and fails if that
    raises. A kill cancels `run`. `on_message` is called with each message from the scheduler, and may return a reply.
    """

    def __init__(
        self,
        run: Callable[[Assignment], Awaitable[bytes | None]],
        *,
        on_message: Callable[[bytes], bytes | None] | None = None,
    ) -> None:
        self._run, self._on_message = run, on_message
        self._link = ExecutorLink(self._receive)
        self.id, self.framework_id = self._link.executor_id, self._link.framework_id
        self.hostname = ""  # The agent's, which is known before the first task.
        self._running: dict[str, asyncio.Task[bytes]] = {}
        self._stopping = asyncio.Event()
        self._shutting_down = asyncio.Event()

    async def serve(self) -> None:
        """Until the agent says to shut down, `stop` is called, or the one task of an executor of its own has ended."""
        try:
            await race(self._link.run(), self._until_stopped(), self._until_out_of_time())
        finally:
            self._kill_all()

    def send(self, data: bytes) -> None:
        """A message to the scheduler. As in Mesos, it is sent once and may be lost."""
        self._link.send(_checked(data))

    def stop(self) -> None:
        """Have `serve` return once no task runs, and the agent has all updates."""
        self._stopping.set()

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        await self._link.drain()
        while self._running:
            await asyncio.wait(self._running.values())
            await self._link.drain()

    async def _until_out_of_time(self) -> None:
        await self._shutting_down.wait()
        await asyncio.sleep(self._link.grace_period)

    def _receive(self, event: Event) -> None:
        match event.type:
            case Event.SUBSCRIBED:
                self.hostname = event.subscribed.agent_info.hostname
            case Event.LAUNCH:
                self._launch(event.launch.task)
            case Event.LAUNCH_GROUP:
                for info in event.launch_group.task_group.tasks:
                    self._launch(info)
            case Event.KILL:
                if running := self._running.get(event.kill.task_id.value):
                    _cancel_once(running)
            case Event.MESSAGE if self._on_message:
                try:
                    if (reply := self._on_message(event.message.data)) is not None:
                        self.send(reply)
                except Exception:  # One bad message must not end the tasks.
                    log.exception("A message was not handled.")
            case Event.SHUTDOWN:
                self._kill_all()
                self._shutting_down.set()
                self.stop()

    def _launch(self, info: pb.TaskInfo) -> None:
        task = Assignment(self, self._link, info)
        self._link.received(info)
        task.report()
        self._running[task.id] = asyncio.create_task(self._work(task))
        self._running[task.id].add_done_callback(partial(self._end, task))

    async def _work(self, task: Assignment) -> bytes:
        result = await self._run(task)
        return b"" if result is None else _checked(result)

    def _end(self, task: Assignment, outcome: asyncio.Task[bytes]) -> None:
        del self._running[task.id]
        if outcome.cancelled():
            task._update(pb.TASK_KILLED)
        elif error := outcome.exception():
            log.error("Task %s has failed.", task.id, exc_info=error)
            task._update(pb.TASK_FAILED, "".join(traceback.format_exception_only(error)).strip())
        else:
            task._update(pb.TASK_FINISHED, data=outcome.result())
        if task.id == self.id:
            self.stop()

    def _kill_all(self) -> None:
        for running in self._running.values():
            _cancel_once(running)


def _cancel_once(running: asyncio.Task[bytes]) -> None:
    """Kills are repeated, and a second cancellation would cut the task's clean-up short."""
    if not running.cancelling():
        running.cancel()


def _checked(data: bytes) -> bytes:
    if not isinstance(data, bytes):
        raise InvalidError(f"Results and messages are bytes, not {type(data).__name__}. Encode it first.")
    if len(data) > MAX_DATA_BYTES:
        raise InvalidError(
            f"{len(data):,} bytes are over the limit of {MAX_DATA_BYTES:,}. Write a file in the sandbox."
        )
    return data
