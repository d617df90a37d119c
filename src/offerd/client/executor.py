"""A custom executor: a program that an agent starts, and hands tasks to. `Executor` is the public class."""

import asyncio
import logging
import os
import time
import traceback
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

from yarl import URL

from offerd.client.connection.http import PROTOBUF, Http
from offerd.client.jobs.placement import ports_of
from offerd.client.racing import race
from offerd.model.errors import ConflictError, InvalidError, NotFoundError, OfferdError, UnavailableError
from offerd.model.parsers import duration
from offerd.model.resources.decoding import from_messages
from offerd.net.client import ClientResponse
from offerd.wire import recordio
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Call, Event

log = logging.getLogger(__name__)

MAX_DATA_BYTES = 1 << 20  # Updates and messages pass through the master, and agents store updates.
MAX_MESSAGE_LENGTH = 1000
RETRY_SECONDS = 0.1  # A restarted agent waits only two seconds for its executors.


class Assignment:
    """A task as its executor sees it."""

    def __init__(self, executor: "Executor", agent: "AgentConnection", info: pb.TaskInfo) -> None:
        self.executor = executor
        self.raw = info  # The protobuf message.
        self.id, self.name, self.data = info.task_id.value, info.name, info.data
        self.labels = {label.key: label.value for label in info.labels.labels}
        self.ports = ports_of(from_messages(info.resources))
        self._agent = agent
        self._has_ended = False

    def __repr__(self) -> str:
        return f"<Assignment {self.id}>"

    def report(self, message: str = "", *, data: bytes = b"", healthy: bool | None = None) -> None:
        """Tell the scheduler how the running task is doing. Unlike a message, a report is sure to arrive."""
        if self._has_ended:
            raise ConflictError(f"Task {self.id} has ended, so it cannot report.")
        self._update(pb.TASK_RUNNING, message, _checked(data), healthy)

    def _update(
        self, state: pb.TaskState.ValueType, message: str = "", data: bytes = b"", healthy: bool | None = None
    ) -> None:
        self._has_ended = state != pb.TASK_RUNNING
        text = message[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
        self._agent.update(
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
        self._agent = AgentConnection(self._receive)
        self.id, self.framework_id = self._agent.executor_id, self._agent.framework_id
        self.hostname = ""  # The agent's hostname. Set before the first task starts.
        self._running: dict[str, asyncio.Task[bytes]] = {}
        self._stopping = asyncio.Event()
        self._shutting_down = asyncio.Event()

    async def serve(self) -> None:
        """Run until the agent orders a shutdown, `stop` is called, or the task that has the executor's ID has ended."""
        try:
            await race(self._agent.run(), self._until_stopped(), self._until_out_of_time())
        finally:
            self._kill_all()

    def send(self, data: bytes) -> None:
        """Send a message to the scheduler. As in Mesos, it is sent once and may be lost."""
        self._agent.send(_checked(data))

    def stop(self) -> None:
        """Have `serve` return once no task runs, and the agent has all updates."""
        self._stopping.set()

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        await self._agent.drain()
        while self._running:
            await asyncio.wait(self._running.values())
            await self._agent.drain()

    async def _until_out_of_time(self) -> None:
        await self._shutting_down.wait()
        await asyncio.sleep(self._agent.grace_period)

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
        task = Assignment(self, self._agent, info)
        self._agent.received(info)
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


class AgentConnection:
    """An executor's subscription to its agent. Unacknowledged updates are kept, and sent again on resubscribing."""

    def __init__(self, on_event: Callable[[Event], None]) -> None:
        self._url = URL(f"http://{_variable('MESOS_AGENT_ENDPOINT')}/api/v1/executor")
        self.framework_id, self.executor_id = _variable("MESOS_FRAMEWORK_ID"), _variable("MESOS_EXECUTOR_ID")
        self.grace_period = duration(os.environ.get("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", "5secs"))
        # An agent sets this only for a framework that checkpoints.
        self._recovery_timeout = duration(os.environ.get("MESOS_RECOVERY_TIMEOUT", "0secs"))
        token = os.environ.get("MESOS_EXECUTOR_AUTHENTICATION_TOKEN")
        self._headers = PROTOBUF | ({"Authorization": f"Bearer {token}"} if token else {})
        self._on_event = on_event
        self._tasks: dict[str, pb.TaskInfo] = {}  # Tasks that have no acknowledged update yet.
        self._updates: dict[bytes, Call.Update] = {}
        self._all_acknowledged = asyncio.Event()
        self._calls: asyncio.Queue[bytes] = asyncio.Queue()
        self._connected = asyncio.Event()

    def received(self, task: pb.TaskInfo) -> None:
        # The agent reads only the IDs, and many whole tasks would make SUBSCRIBE too large.
        self._tasks[task.task_id.value] = pb.TaskInfo(name="", task_id=task.task_id, agent_id=task.agent_id)

    def update(self, status: pb.TaskStatus) -> None:
        status.executor_id.value, status.source = self.executor_id, pb.TaskStatus.SOURCE_EXECUTOR
        status.uuid, status.timestamp = uuid.uuid4().bytes, time.time()
        update = self._updates[status.uuid] = Call.Update(status=status)
        self._calls.put_nowait(self._encode(Call(type=Call.UPDATE, update=update)))

    def send(self, data: bytes) -> None:
        self._calls.put_nowait(self._encode(Call(type=Call.MESSAGE, message=Call.Message(data=data))))

    async def drain(self) -> None:
        while self._updates:
            self._all_acknowledged.clear()
            await self._all_acknowledged.wait()
        await self._calls.join()

    async def run(self) -> NoReturn:
        """Stay subscribed. Raises once the agent has been away for longer than the recovery timeout."""
        deadline = time.monotonic() + self._recovery_timeout
        async with Http("agent") as http:
            while True:
                try:
                    await self._subscribe(http)
                except (UnavailableError, NotFoundError):  # Mesos listens before it has its routes.
                    if self._connected.is_set():
                        self._connected.clear()
                        deadline = time.monotonic() + self._recovery_timeout
                    if time.monotonic() >= deadline:
                        raise
                await asyncio.sleep(RETRY_SECONDS)

    def _encode(self, call: Call) -> bytes:
        call.framework_id.value, call.executor_id.value = self.framework_id, self.executor_id
        return call.SerializeToString()

    async def _subscribe(self, http: Http) -> NoReturn:
        """Unacknowledged updates are sent after SUBSCRIBE, not in it, where they could exceed the size limit."""
        while not self._calls.empty():
            self._calls.get_nowait()
            self._calls.task_done()
        for update in self._updates.values():
            self._calls.put_nowait(self._encode(Call(type=Call.UPDATE, update=update)))
        subscribe = Call.Subscribe(unacknowledged_tasks=self._tasks.values())
        body = self._encode(Call(type=Call.SUBSCRIBE, subscribe=subscribe))
        async with http.open(self._url, body, self._headers, endless=True) as response:
            await race(self._read(response), self._post(http))
        raise UnavailableError(f"The agent at {self._url.authority} closed the connection.")

    async def _read(self, response: ClientResponse) -> None:
        decoder = recordio.Decoder()
        async for data in response.chunks():
            for event in map(Event.FromString, decoder.feed(data)):
                self._connected.set()
                if event.type == Event.ERROR:
                    raise OfferdError(f"The agent refuses executor {self.executor_id!r}: {event.error.message}")
                if event.type == Event.ACKNOWLEDGED:
                    self._tasks.pop(event.acknowledged.task_id.value, None)
                    self._updates.pop(event.acknowledged.uuid, None)
                    if not self._updates:
                        self._all_acknowledged.set()
                self._on_event(event)

    async def _post(self, http: Http) -> None:
        await self._connected.wait()
        while True:
            body = await self._calls.get()
            try:
                await http.fetch_when_ready(self._url, body, self._headers)
            finally:
                self._calls.task_done()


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


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise InvalidError(
            f"${name} is not set. An agent starts an executor: launch this program with Command(..., executor=True)."
        )
    return value
