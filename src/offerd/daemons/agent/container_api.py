"""The calls on containers: a session inside one, its input, and waiting for or signalling either."""

import asyncio
import dataclasses
import signal
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from offerd.agent import runs
from offerd.agent.environment import guest_command
from offerd.agent.records import Executor, Kind, Phase, Verdict
from offerd.agent.state import Agent
from offerd.agent.support import unsupported_in_command
from offerd.daemons.agent.session import Session, Stream
from offerd.model.errors import ConflictError, InvalidError, NotFoundError, UnavailableError, UnsupportedError
from offerd.net.http import Response, Takeover, chunk
from offerd.wire import recordio
from offerd.wire.codec import Encoding
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call, ProcessIO

MAX_SESSIONS = 256
MAX_ENDED_SESSIONS = 1000  # Kept for WAIT_CONTAINER.
MAX_UNSENT_BYTES = 1 << 20  # Past this, the command waits for the client.
DRAIN_POLL_SECONDS = 0.01
HEARTBEAT_SECONDS = 30
_HEARTBEAT = ProcessIO(
    type=ProcessIO.CONTROL,
    control=ProcessIO.Control(
        type=ProcessIO.Control.HEARTBEAT,
        heartbeat=ProcessIO.Control.Heartbeat(interval=pb.DurationInfo(nanoseconds=HEARTBEAT_SECONDS * 10**9)),
    ),
)

Ending = dict[str, Any]  # The fields of a WaitContainer response.


class ContainerApi:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._sessions: dict[tuple[str, str], Session] = {}  # By the parent's ID and their own.
        self._waits: dict[str, asyncio.Future[Ending]] = {}
        self._streams: set[asyncio.Task[None]] = set()
        agent.on_run_ended = self._on_run_ended

    async def launch_session(
        self, call: Call.LaunchNestedContainerSession, encoding: Encoding, head: Response
    ) -> Takeover:
        """The answer streams the output. The command is killed when the client goes."""
        executor = self._check_session(call)
        terminal = call.container.tty_info if call.container.HasField("tty_info") else None
        session = self._sessions[_name(call.container_id)] = Session(terminal)
        command = guest_command(self._agent, executor, call.command)
        environment = {"TERM": "xterm", **command.environment} if terminal else command.environment
        command = dataclasses.replace(command, environment=environment, stdio=session.stdio())
        session.key = runs.start_guest(self._agent, executor, command, session.on_report)
        try:
            await session.started.wait()
            if session.report and session.report.pid <= 0:
                raise InvalidError(f"Failed to launch container: {session.report.error}")
        except BaseException:
            self._end(session)
            raise
        return Takeover(partial(self._begin_output, session, encoding, head))

    async def attach_input(self, first: Call.AttachContainerInput, rest: AsyncIterator[Call]) -> None:
        if first.type != Call.AttachContainerInput.CONTAINER_ID or not first.HasField("container_id"):
            raise InvalidError("Expecting 'attach_container_input.type' to be CONTAINER_ID, with a 'container_id'")
        session = self._sessions.get(_name(first.container_id))
        if session is None:
            self._running(first.container_id)
            raise UnsupportedError("Input can be attached to a session, and not to a task or an executor")
        if session.is_attached:
            raise ConflictError("Multiple input connections are not allowed")
        session.is_attached = True
        try:
            async for call in rest:
                await _take_input(session, call.attach_container_input.process_io)
        finally:
            session.detach()

    async def wait(self, container_id: pb.ContainerID) -> Ending:
        if session := self._sessions.get(_name(container_id)):
            await session.ended.wait()
            report = session.report
            return {"exit_status": report.status, "message": report.error or None} if report else {}
        key = self._running(container_id).run.container_id
        return await asyncio.shield(self._waits.setdefault(key, asyncio.get_running_loop().create_future()))

    def kill(self, call: Call.KillContainer | Call.KillNestedContainer) -> None:
        number = call.signal if call.HasField("signal") else int(signal.SIGKILL)
        if number not in signal.valid_signals():
            raise InvalidError(f"{number} is not a signal")
        session = self._sessions.get(_name(call.container_id))
        if session and not session.ended.is_set():
            self._agent.host.signal(session.key, number)
            return
        executor = self._running(call.container_id)
        for target in executor.children.values() if executor.kind is Kind.DEFAULT else [executor]:
            runs.send_signal(self._agent, target, number)

    def remove(self, container_id: pb.ContainerID) -> None:
        """As in Mesos, a container that is not known has been removed."""
        session = self._sessions.get(_name(container_id))
        if container_id.value in self._agent.runs or (session and not session.ended.is_set()):
            raise ConflictError(f"Container {container_id.value} has not terminated yet")
        self._sessions.pop(_name(container_id), None)

    def _running(self, container_id: pb.ContainerID) -> Executor:
        executor = self._agent.runs.get(container_id.value)
        if executor is None or executor.run.parent != container_id.parent.value:
            raise NotFoundError(f"Container {container_id.value} cannot be found")
        return executor

    def _check_session(self, call: Call.LaunchNestedContainerSession) -> Executor:
        if not call.container_id.HasField("parent") or not call.command.value:
            raise InvalidError("A session needs a 'container_id' with a 'parent', and a 'command' with a 'value'")
        executor = self._running(call.container_id.parent)
        if lacking := _unsupported_in_session(call, executor):
            raise UnsupportedError(f"A session does not support {', '.join(lacking)}")
        if executor.phase is Phase.TERMINATED or not executor.pid:
            raise ConflictError(f"Container {executor.run.container_id} has no process to join; name a running task's")
        if _name(call.container_id) in self._sessions:
            raise ConflictError(f"Container {call.container_id.value} has been launched already")
        ended = [name for name, session in self._sessions.items() if session.ended.is_set()]
        if len(self._sessions) - len(ended) >= MAX_SESSIONS:
            raise UnavailableError(f"{MAX_SESSIONS} sessions are open on this agent; end one first")
        for name in ended[:-MAX_ENDED_SESSIONS]:
            del self._sessions[name]
        return executor

    def _begin_output(
        self, session: Session, encoding: Encoding, head: Response, transport: asyncio.Transport
    ) -> Callable[[], object]:
        transport.write(head.head("Transfer-Encoding: chunked"))
        self._streams.add(stream := asyncio.create_task(_stream_output(session, encoding, transport)))
        stream.add_done_callback(self._streams.discard)
        stream.add_done_callback(lambda _: self._end(session))
        return stream.cancel

    def _end(self, session: Session) -> None:
        session.close_outputs()
        if not session.ended.is_set():
            self._agent.host.signal(session.key, int(signal.SIGKILL))

    def _on_run_ended(self, executor: Executor, verdict: Verdict, status: int | None) -> None:
        if waiting := self._waits.pop(executor.run.container_id, None):
            cause = {} if verdict.reason is None else {"state": verdict.state, "reason": verdict.reason}
            waiting.set_result({"exit_status": status, "message": verdict.message or None, **cause})


def _name(container_id: pb.ContainerID) -> tuple[str, str]:
    return container_id.parent.value, container_id.value


def _unsupported_in_session(call: Call.LaunchNestedContainerSession, executor: Executor) -> list[str]:
    lacking = [f"container.{it.name}" for it, _ in call.container.ListFields() if it.name not in ("type", "tty_info")]
    if call.command.uris:
        lacking.append("command.uris")
    if executor.user is not None and call.command.user not in ("", executor.user):
        lacking.append(f"a command.user other than its container's, '{executor.user}'")
    return [*lacking, *unsupported_in_command(call.command, "command")]


async def _take_input(session: Session, record: ProcessIO) -> None:
    if record.type == ProcessIO.DATA and record.data.type == ProcessIO.Data.STDIN:
        await session.write(record.data.data)
    elif record.type == ProcessIO.CONTROL:
        session.resize(record.control.tty_info)
    else:
        raise InvalidError("Expecting 'attach_container_input.process_io' to be STDIN data, or a control message")


async def _stream_output(session: Session, encoding: Encoding, transport: asyncio.Transport) -> None:
    async def send(record: ProcessIO) -> None:
        if not transport.is_closing():
            transport.write(chunk(recordio.encode(encoding.encode(record))))
        await asyncio.sleep(0)
        while transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            await asyncio.sleep(DRAIN_POLL_SECONDS)

    async def deliver(stream: Stream, data: bytes) -> None:
        await send(ProcessIO(type=ProcessIO.DATA, data=ProcessIO.Data(type=stream, data=data)))

    async with asyncio.TaskGroup() as copies:
        for stream in session.outputs:
            copies.create_task(session.copy_output(stream, deliver))
        while not await _is_set_within(session.ended, HEARTBEAT_SECONDS):
            await send(_HEARTBEAT)
    if not transport.is_closing():
        transport.write(chunk(b""))
        transport.close()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    try:
        return await asyncio.wait_for(event.wait(), seconds)
    except TimeoutError:
        return False
