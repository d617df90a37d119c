"""Sessions: commands that an operator runs inside a container, connected by pipes or a terminal."""

import asyncio
import contextlib
import dataclasses
import fcntl
import os
import signal
import struct
import termios
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial

from offerd.agent.executors import runs
from offerd.agent.executors.environment import exec_spec
from offerd.agent.host import ProcessReport
from offerd.agent.protocol.unsupported import unsupported_in_command
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import ApiContainer, Executor
from offerd.daemons.agent.operator_api.process_io import Deliver, OutputResponse, Stream
from offerd.model.errors import ConflictError, InvalidError, UnavailableError, UnsupportedError
from offerd.model.phrases import LAUNCH_FAILED
from offerd.net.http import Takeover
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call, ProcessIO

MAX_SESSIONS = 1024
MAX_SESSIONS_OF_ONE = 64  # In the containers of one framework, or in standalone ones.
MAX_ENDED_SESSIONS = 1000  # Kept for WAIT_CONTAINER.
MAX_NAME_LENGTH = 255
READ_BYTES = 64 << 10
MAX_BYTES_AFTER_END = 2 << 20  # More than any pipe holds. A daemon that the command left could write for ever.
END_OF_TEXT = b"\x04"
_LARGEST_WINDOW = 0xFFFF


class ContainerSession:
    def __init__(self, terminal: pb.TTYInfo | None, framework_id: str) -> None:
        self.key, self.framework_id = "", framework_id
        self.report: ProcessReport | None = None
        self.started, self.ended = asyncio.Event(), asyncio.Event()
        self._is_attached = False
        self._is_terminal = terminal is not None
        self._wakers: set[asyncio.Event] = set()
        self._input: int | None
        self.outputs: dict[Stream, int]
        with contextlib.ExitStack() as undo:
            if terminal is None:
                (stdin, self._input), (out, stdout), (err, stderr) = (_pair(os.pipe, undo) for _ in range(3))
                self._theirs = [stdin, stdout, stderr]
                self.outputs = {ProcessIO.Data.STDOUT: out, ProcessIO.Data.STDERR: err}
            else:
                out, theirs = _pair(os.openpty, undo)
                self._input, self._theirs, self.outputs = os.dup(out), [theirs], {ProcessIO.Data.STDOUT: out}
                self._resize(terminal)
            undo.pop_all()
        for descriptor in (self._input, *self.outputs.values()):
            os.set_blocking(descriptor, False)

    def stdio(self) -> tuple[str, str, str]:
        """Paths by which the supervisor opens the command's ends."""
        stdin, stdout, stderr = (f"/proc/{os.getpid()}/fd/{it}" for it in (self._theirs * 3)[:3])
        return stdin, stdout, stderr

    def on_report(self, report: ProcessReport) -> None:
        self.report = report
        if report.running and not report.pid:
            return
        while self._theirs:
            os.close(self._theirs.pop())
        self.started.set()
        if not report.running:
            self.ended.set()
            for waker in self._wakers:
                waker.set()
            if not self._is_attached:
                self._close_input()

    async def copy_outputs(self, deliver: Deliver) -> None:
        """Return once the command has ended and all that it wrote has been delivered."""
        async with asyncio.TaskGroup() as copies:
            for stream in self.outputs:
                copies.create_task(self._copy_output(stream, deliver))
        await self.ended.wait()

    async def _copy_output(self, stream: Stream, deliver: Deliver) -> None:
        descriptor, loop, left = self.outputs[stream], asyncio.get_running_loop(), MAX_BYTES_AFTER_END
        while left > 0:
            try:
                data = os.read(descriptor, READ_BYTES)
            except BlockingIOError:
                if self.ended.is_set():
                    return
                await self._until_ready(descriptor, loop.add_reader, loop.remove_reader)
                continue
            except OSError:  # How a terminal says that its other side has closed.
                return
            if not data:
                return
            left -= len(data) * self.ended.is_set()
            await deliver(stream, data)

    async def feed(self, calls: AsyncIterator[Call]) -> None:
        """Pass a client's input to the command, until the client's stream ends."""
        if self._is_attached:
            raise ConflictError("Multiple input connections are not allowed")
        self._is_attached = True
        try:
            async for call in calls:
                await self._take_input(call.attach_container_input.process_io)
        finally:
            self._is_attached = False
            if self.ended.is_set():
                self._close_input()

    async def _take_input(self, record: ProcessIO) -> None:
        if record.type == ProcessIO.DATA and record.data.type == ProcessIO.Data.STDIN:
            await self._write(record.data.data)
        elif record.type == ProcessIO.CONTROL:
            self._resize(record.control.tty_info)
        else:
            raise InvalidError("Expecting 'attach_container_input.process_io' to be STDIN data, or a control message")

    async def _write(self, data: bytes) -> None:
        """Write to the command's input. Empty data ends it, and what the command does not read is dropped."""
        if not data and not self._is_terminal:
            self._close_input()
            return
        left, loop = memoryview(data or END_OF_TEXT), asyncio.get_running_loop()
        while left and self._input is not None and not self.ended.is_set():
            try:
                left = left[os.write(self._input, left) :]
            except BlockingIOError:
                await self._until_ready(self._input, loop.add_writer, loop.remove_writer)
            except OSError:
                return

    def _resize(self, terminal: pb.TTYInfo) -> None:
        if self._is_terminal and self._input is not None and terminal.HasField("window_size"):
            size = (min(it, _LARGEST_WINDOW) for it in (terminal.window_size.rows, terminal.window_size.columns))
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))

    def _close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def close_outputs(self) -> None:
        while self.outputs:
            os.close(self.outputs.popitem()[1])

    async def _until_ready(
        self, descriptor: int, watch: Callable[..., object], unwatch: Callable[[int], object]
    ) -> None:
        """Wait until the descriptor is ready, or the command ends."""
        self._wakers.add(ready := asyncio.Event())
        watch(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            unwatch(descriptor)
            self._wakers.remove(ready)


def _pair(make: Callable[[], tuple[int, int]], undo: contextlib.ExitStack) -> tuple[int, int]:
    pair = make()
    for descriptor in pair:
        undo.callback(os.close, descriptor)
    return pair


class Sessions:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._sessions: dict[tuple[str, str], ContainerSession] = {}  # By the parent's ID and their own.

    def get(self, container_id: pb.ContainerID) -> ContainerSession | None:
        return self._sessions.get(_name(container_id))

    def forget(self, container_id: pb.ContainerID) -> None:
        self._sessions.pop(_name(container_id), None)

    async def launch(
        self, call: Call.LaunchNestedContainerSession, owner: Executor | ApiContainer, answer: OutputResponse
    ) -> Takeover:
        """Start a session, and answer with a stream of its output. The command is killed when the client goes."""
        self._admit(call, owner)
        terminal = call.container.tty_info if call.container.HasField("tty_info") else None
        try:
            session = self._sessions[_name(call.container_id)] = ContainerSession(terminal, owner.run.framework_id)
        except OSError as error:
            raise UnavailableError(f"Cannot open the pipes or the terminal of a session: {error.strerror}") from None
        command = exec_spec(self._agent, owner, call.command)
        environment = {"TERM": "xterm", **command.environment} if terminal else command.environment
        command = dataclasses.replace(command, environment=environment, stdio=session.stdio())
        session.key = runs.start_exec(self._agent, owner, command, session.on_report)
        try:
            await session.started.wait()
            if session.report and session.report.pid <= 0:
                raise InvalidError(f"{LAUNCH_FAILED}: {session.report.error}")
        except BaseException:
            self._end(session)
            raise
        return answer.of(session.copy_outputs, partial(self._end, session))

    def _admit(self, call: Call.LaunchNestedContainerSession, owner: Executor | ApiContainer) -> None:
        if not call.command.value:
            raise InvalidError("A session needs a 'command' with a 'value'")
        if lacking := _unsupported(call, owner.user):
            raise UnsupportedError(f"A session does not support {', '.join(lacking)}")
        if not owner.pid:
            raise ConflictError(f"Container {owner.name} has no process to join; name a running task's")
        if len(call.container_id.value) > MAX_NAME_LENGTH:
            raise InvalidError(f"'container_id' is invalid: it has more than {MAX_NAME_LENGTH} characters")
        if self.get(call.container_id):
            raise ConflictError(f"Container {call.container_id.value} has been launched already")
        live = [it.framework_id for it in self._sessions.values() if not it.ended.is_set()]
        if live.count(owner.run.framework_id) >= MAX_SESSIONS_OF_ONE:
            raise UnavailableError(f"{MAX_SESSIONS_OF_ONE} sessions are open in this framework's tasks; end one first")
        if len(live) >= MAX_SESSIONS:
            raise UnavailableError(f"{MAX_SESSIONS} sessions are open on this agent; end one first")
        if len(self._sessions) - len(live) >= MAX_ENDED_SESSIONS:
            self._forget_one_ended()

    def _forget_one_ended(self) -> None:
        """Forget the oldest ended session of the framework that has the most."""
        ended: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for name, session in self._sessions.items():
            if session.ended.is_set():
                ended[session.framework_id].append(name)
        del self._sessions[max(ended.values(), key=len)[0]]

    def _end(self, session: ContainerSession) -> None:
        session.close_outputs()
        if not session.ended.is_set():
            self._agent.host.signal(session.key, int(signal.SIGKILL))


def _name(container_id: pb.ContainerID) -> tuple[str, str]:
    return container_id.parent.value, container_id.value


def _unsupported(call: Call.LaunchNestedContainerSession, user: str | None) -> list[str]:
    lacking = [f"container.{it.name}" for it, _ in call.container.ListFields() if it.name not in ("type", "tty_info")]
    if call.command.uris:
        lacking.append("command.uris")
    if user is not None and call.command.user not in ("", user):
        lacking.append(f"a command.user other than its container's, '{user}'")
    return [*lacking, *unsupported_in_command(call.command, "command")]
