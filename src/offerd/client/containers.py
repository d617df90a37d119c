"""A task's container, through its agent: its logs, and commands inside it."""

import asyncio
import re
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import NoReturn

from yarl import URL

from offerd.client.connection.http import PROTOBUF, Http
from offerd.client.racing import race
from offerd.client.sandbox import read_file
from offerd.model.errors import ConflictError, NotFoundError, UnavailableError
from offerd.model.listings.records import ContainerId, TaskDetail
from offerd.net.client import ClientResponse
from offerd.wire import recordio
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call, ProcessIO, Response

POLL_SECONDS = 0.5
HEARTBEAT_SECONDS = 30
SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS

_RECORDIO, _RECORD = "application/recordio", PROTOBUF["Accept"]
_OUTPUT = {**PROTOBUF, "Accept": _RECORDIO, "Message-Accept": _RECORD}
_INPUT = {**PROTOBUF, "Content-Type": _RECORDIO, "Message-Content-Type": _RECORD}


async def read_logs(
    http: Http, task: TaskDetail, *, until: Callable[[], Awaitable[bool]] | None = None
) -> AsyncGenerator[ProcessIO.Data]:
    """The task's stdout and stderr, each from its oldest rotated file on. With `until`, follow them to the task's end.

    offerd's agent ends the stream by itself. Mesos's serves only files, so `until` is asked whether the task has ended.
    """
    agent = _agent_of(task)
    if b"offerd_version" in await http.fetch(agent / "version", None, {}):
        async with aclosing(stream_logs(http, str(agent), task.sandbox, follow=bool(until))) as output:
            async for data in output:
                yield data
        return
    sandbox = re.sub(r"/runs/[^/]+(/containers/[^/]+)?$", r"/runs/latest\1", task.sandbox)  # Mesos serves no other run.
    offsets, is_last = {ProcessIO.Data.STDOUT: 0, ProcessIO.Data.STDERR: 0}, False
    while not is_last:
        is_last = until is None or await until()
        for stream in offsets:
            path, end = f"{sandbox}/{ProcessIO.Data.Type.Name(stream).lower()}", None
            while end is None or offsets[stream] < end:
                piece, size = await read_file(http, str(agent), path, offsets[stream])
                offsets[stream], end = offsets[stream] + len(piece), (end or size) if piece else 0
                yield ProcessIO.Data(type=stream, data=piece)
        await asyncio.sleep(0 if is_last else POLL_SECONDS)


async def stream_logs(http: Http, agent_url: str, sandbox: str, follow: bool) -> AsyncGenerator[ProcessIO.Data]:
    """The logs in a sandbox, from one of offerd's agents."""
    url = URL(agent_url).with_path("/offerd/logs").with_query(path=sandbox, follow="true" if follow else "false")
    async with http.open(url, None, _OUTPUT, endless=True) as response:
        async for data in _output(response):
            if data.type == ProcessIO.Data.UNKNOWN:
                raise ConflictError(
                    f"The agent cannot read the logs in {sandbox}: {data.data.decode(errors='replace')}"
                )
            yield data


class ContainerSession:
    """One command inside a running task's container. Leaving the block of `run` kills the command."""

    def __init__(self, http: Http, task: TaskDetail) -> None:
        if task.ended or task.container_id is None or task.state in ("TASK_STAGING", "TASK_STARTING"):
            raise ConflictError(f"Task {task.id!r} is not running: it is {task.state}.")
        self._http, self._api = http, _agent_of(task) / "api/v1"
        self._id = pb.ContainerID(value=str(uuid.uuid4()), parent=_message(task.container_id))

    @asynccontextmanager
    async def run(
        self, argv: Sequence[str], environment: Mapping[str, str], terminal: pb.TTYInfo | None = None
    ) -> AsyncIterator[AsyncIterator[ProcessIO.Data]]:
        """Start the command, and give its output."""
        launch = Call.LaunchNestedContainerSession(
            container_id=self._id,
            command=pb.CommandInfo(shell=False, value=argv[0], arguments=argv),
            container=None if terminal is None else pb.ContainerInfo(type=pb.ContainerInfo.MESOS, tty_info=terminal),
        )
        for name, value in environment.items():
            launch.command.environment.variables.add(name=name, value=value)
        call = Call(type=Call.LAUNCH_NESTED_CONTAINER_SESSION, launch_nested_container_session=launch)
        async with self._http.open(self._api, call.SerializeToString(), _OUTPUT, endless=True) as response:
            yield _output(response)

    async def feed(self, inputs: "asyncio.Queue[bytes | pb.TTYInfo]") -> None:
        """Send bytes for stdin, and changes of the window, until cancelled. Empty bytes close stdin."""
        async with self._http.open(self._api, self._input_records(inputs), _INPUT, endless=True):
            pass

    async def signal(self, number: int) -> None:
        kill = Call.KillContainer(container_id=self._id, signal=number)
        await self._call(Call(type=Call.KILL_CONTAINER, kill_container=kill))

    async def wait(self) -> int:
        """Wait for the command to end, and return its status as `waitpid` gives it."""
        wait = Call.WaitContainer(container_id=self._id)
        ending = (await self._call(Call(type=Call.WAIT_CONTAINER, wait_container=wait))).wait_container
        if not ending.HasField("exit_status"):
            raise UnavailableError(f"The agent does not know how the command ended: {ending.message}")
        return ending.exit_status

    async def _call(self, call: Call) -> Response:
        return Response.FromString(await self._http.fetch(self._api, call.SerializeToString()))

    async def _input_records(self, inputs: "asyncio.Queue[bytes | pb.TTYInfo]") -> AsyncIterable[bytes]:
        part = Call.AttachContainerInput(type=Call.AttachContainerInput.CONTAINER_ID, container_id=self._id)
        while True:
            call = Call(type=Call.ATTACH_CONTAINER_INPUT, attach_container_input=part)
            yield recordio.encode(call.SerializeToString())
            record = await _next_input(inputs)
            part = Call.AttachContainerInput(type=Call.AttachContainerInput.PROCESS_IO, process_io=record)


def _agent_of(task: TaskDetail) -> URL:
    if task.agent_url is None:
        raise NotFoundError(f"The agent of task {task.id!r}, {task.agent_id}, is not in the cluster now.")
    return URL(task.agent_url)


def _message(container: ContainerId) -> pb.ContainerID:
    return pb.ContainerID(value=container.value, parent=_message(container.parent) if container.parent else None)


async def _next_input(inputs: "asyncio.Queue[bytes | pb.TTYInfo]") -> ProcessIO:
    control = ProcessIO.Control
    try:
        async with asyncio.timeout(HEARTBEAT_SECONDS):
            given = await inputs.get()
    except TimeoutError:
        beat = control.Heartbeat(interval=pb.DurationInfo(nanoseconds=HEARTBEAT_SECONDS * 10**9))
        return ProcessIO(type=ProcessIO.CONTROL, control=control(type=control.HEARTBEAT, heartbeat=beat))
    if isinstance(given, bytes):
        return ProcessIO(type=ProcessIO.DATA, data=ProcessIO.Data(type=ProcessIO.Data.STDIN, data=given))
    return ProcessIO(type=ProcessIO.CONTROL, control=control(type=control.TTY_INFO, tty_info=given))


async def _time_out() -> NoReturn:
    """In a race, this loses to output that came while the process was suspended. `asyncio.timeout` would not."""
    await asyncio.sleep(SILENCE_SECONDS)
    raise TimeoutError


async def _output(response: ClientResponse) -> AsyncIterator[ProcessIO.Data]:
    decoder, pieces = recordio.Decoder(), response.chunks()
    while piece := await race(anext(pieces, b""), _time_out()):
        for record in map(ProcessIO.FromString, decoder.feed(piece)):
            if record.type == ProcessIO.DATA:
                yield record.data
