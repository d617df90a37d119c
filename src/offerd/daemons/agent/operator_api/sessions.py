"""The calls that start a session inside a container, and give it its input."""

import dataclasses
import signal
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial

from offerd.agent.executors import runs
from offerd.agent.executors.environment import exec_spec
from offerd.agent.protocol.unsupported import unsupported_in_command
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import ApiContainer, Executor
from offerd.daemons.agent.operator_api.process_io import OutputResponse
from offerd.daemons.agent.operator_api.session_io import ContainerSession
from offerd.model.errors import ConflictError, InvalidError, UnavailableError, UnsupportedError
from offerd.net.http import Takeover
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call, ProcessIO

MAX_SESSIONS = 1024
MAX_SESSIONS_OF_ONE = 64  # In the containers of one framework, or in standalone ones.
MAX_ENDED_SESSIONS = 1000  # Kept for WAIT_CONTAINER.
MAX_NAME_LENGTH = 255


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
        """The answer streams the output. The command is killed when the client goes."""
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
                raise InvalidError(f"Failed to launch container: {session.report.error}")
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


async def feed(session: ContainerSession, calls: AsyncIterator[Call]) -> None:
    if session.is_attached:
        raise ConflictError("Multiple input connections are not allowed")
    session.is_attached = True
    try:
        async for call in calls:
            await _take_input(session, call.attach_container_input.process_io)
    finally:
        session.detach()


def _name(container_id: pb.ContainerID) -> tuple[str, str]:
    return container_id.parent.value, container_id.value


def _unsupported(call: Call.LaunchNestedContainerSession, user: str | None) -> list[str]:
    lacking = [f"container.{it.name}" for it, _ in call.container.ListFields() if it.name not in ("type", "tty_info")]
    if call.command.uris:
        lacking.append("command.uris")
    if user is not None and call.command.user not in ("", user):
        lacking.append(f"a command.user other than its container's, '{user}'")
    return [*lacking, *unsupported_in_command(call.command, "command")]


async def _take_input(session: ContainerSession, record: ProcessIO) -> None:
    if record.type == ProcessIO.DATA and record.data.type == ProcessIO.Data.STDIN:
        await session.write(record.data.data)
    elif record.type == ProcessIO.CONTROL:
        session.resize(record.control.tty_info)
    else:
        raise InvalidError("Expecting 'attach_container_input.process_io' to be STDIN data, or a control message")
