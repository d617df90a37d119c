"""An executor's link to its agent. What the agent has not acknowledged is kept, and told again on subscribing."""

import asyncio
import os
import time
import uuid
from collections.abc import Callable
from typing import NoReturn

from yarl import URL

from offerd.client.connection.http import PROTOBUF, Http
from offerd.client.racing import race
from offerd.model.errors import InvalidError, NotFoundError, OfferdError, UnavailableError
from offerd.model.parsers import duration
from offerd.net.client import ClientResponse
from offerd.wire import recordio
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Call, Event

RETRY_SECONDS = 0.1  # A restarted agent waits only two seconds for its executors.


class ExecutorLink:
    def __init__(self, on_event: Callable[[Event], None]) -> None:
        self._url = URL(f"http://{_variable('MESOS_AGENT_ENDPOINT')}/api/v1/executor")
        self.framework_id, self.executor_id = _variable("MESOS_FRAMEWORK_ID"), _variable("MESOS_EXECUTOR_ID")
        self.grace_period = duration(os.environ.get("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", "5secs"))
        self._patience = duration(os.environ.get("MESOS_RECOVERY_TIMEOUT", "0secs"))  # Only set with checkpointing.
        token = os.environ.get("MESOS_EXECUTOR_AUTHENTICATION_TOKEN")
        self._headers = PROTOBUF | ({"Authorization": f"Bearer {token}"} if token else {})
        self._on_event = on_event
        self._tasks: dict[str, pb.TaskInfo] = {}  # Those of which no update has been acknowledged.
        self._updates: dict[bytes, Call.Update] = {}
        self._all_acknowledged = asyncio.Event()
        self._calls: asyncio.Queue[bytes] = asyncio.Queue()
        self._connected = asyncio.Event()

    def received(self, task: pb.TaskInfo) -> None:
        # The agent looks only at the ID, and the whole of many tasks would be too large for a call.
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
        """Raises once the agent has been away for longer than tasks may outlive it."""
        deadline = time.monotonic() + self._patience
        async with Http("agent") as http:
            while True:
                try:
                    await self._subscribe(http)
                except (UnavailableError, NotFoundError):  # Mesos listens before it has its routes.
                    if self._connected.is_set():
                        self._connected.clear()
                        deadline = time.monotonic() + self._patience
                    if time.monotonic() >= deadline:
                        raise
                await asyncio.sleep(RETRY_SECONDS)

    def _encode(self, call: Call) -> bytes:
        call.framework_id.value, call.executor_id.value = self.framework_id, self.executor_id
        return call.SerializeToString()

    async def _subscribe(self, http: Http) -> NoReturn:
        """Updates follow one by one: together they could be over the limit of a call."""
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


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise InvalidError(f"${name} is not set. An agent starts an executor, for a Command(..., executor=True).")
    return value
