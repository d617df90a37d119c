"""The calls on containers: launching one, attaching to it, and waiting for, signalling or removing it.

An ID may name an executor, a task of a group, a container that these calls have launched, or a session.
"""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from offerd.agent.executors import api_containers, terminations
from offerd.agent.host import HostError, ProcessReport
from offerd.agent.protocol.unsupported import unsupported_in_launch
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import AgentPhase
from offerd.agent.state.records import ApiContainer, Executor, ExecutorKind, Termination
from offerd.daemons.agent.operator_api.process_io import OutputResponse, copy_logs
from offerd.daemons.agent.operator_api.sessions import Sessions
from offerd.model.errors import ConflictError, InvalidError, NotFoundError, UnavailableError, UnsupportedError
from offerd.model.identifiers import validate_id
from offerd.model.phrases import LAUNCH_FAILED
from offerd.net.http import ACCEPTED, OK, Response, Takeover
from offerd.runtime.sandboxes.directories import Sandboxes
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call

MAX_CONTAINERS = 10_000  # Live containers that were launched through these calls.
MAX_NESTED_CONTAINERS = 1000  # Such containers that are nested in those of one framework.
MAX_NESTED_ENVIRONMENT_BYTES = 64 << 20

WaitResult = dict[str, Any]  # The fields of a WaitContainer response.


class ContainerWaits:
    """The calls that wait for a container to start or end. The core wakes them through its `DaemonHooks`."""

    def __init__(self) -> None:
        self._waits: dict[Executor, asyncio.Future[WaitResult]] = {}
        self._changes: dict[ApiContainer, asyncio.Event] = {}

    async def until_terminated(self, executor: Executor) -> WaitResult:
        return await asyncio.shield(self._waits.setdefault(executor, asyncio.get_running_loop().create_future()))

    async def until(self, container: ApiContainer, is_wanted: Callable[[ProcessReport], bool]) -> ProcessReport:
        while not (container.report and is_wanted(container.report)):
            await self._changes.setdefault(container, asyncio.Event()).wait()
        return container.report

    def on_container_changed(self, container: ApiContainer) -> None:
        if changed := self._changes.pop(container, None):
            changed.set()

    def on_executor_terminated(self, executor: Executor, termination: Termination, status: int | None) -> None:
        if waiting := self._waits.pop(executor, None):
            cause = {} if termination.reason is None else {"state": termination.state, "reason": termination.reason}
            waiting.set_result({"exit_status": status, "message": termination.message or None, **cause})


class ContainerApi:
    def __init__(self, agent: Agent, sandboxes: Sandboxes, waits: ContainerWaits) -> None:
        self._agent, self._sandboxes, self._waits = agent, sandboxes, waits
        self._sessions = Sessions(agent)

    async def launch(self, call: Call.LaunchContainer) -> Response:
        """Launch a container. The answer comes once its files and image are fetched and its command runs."""
        agent, known = self._agent, self._find(call.container_id)
        if self._sessions.get(call.container_id) or (known and agent.is_live(known)):
            return ACCEPTED
        parent = self._parent_of(call.container_id)
        self._admit(call, parent)
        try:
            container = api_containers.launch(agent, call, parent)
        except HostError as error:
            raise InvalidError(f"{LAUNCH_FAILED}: {error}") from None
        report = await self._waits.until(container, lambda it: bool(it.pid) or not it.running)
        if report.pid <= 0:
            raise InvalidError(f"{LAUNCH_FAILED}: {report.error or 'it was killed first'}")
        return OK

    def launch_nested(self, call: Call.LaunchNestedContainer) -> Awaitable[Response]:
        _require_parent(call.container_id)
        return self.launch(Call.LaunchContainer(**{field.name: value for field, value in call.ListFields()}))

    def launch_session(self, call: Call.LaunchNestedContainerSession, answer: OutputResponse) -> Awaitable[Takeover]:
        _require_parent(call.container_id)
        if self._find(call.container_id):
            raise ConflictError(f"Container {call.container_id.value} has been launched already")
        return self._sessions.launch(call, self._running(call.container_id.parent), answer)

    async def attach_input(self, first: Call.AttachContainerInput, rest: AsyncIterator[Call]) -> None:
        if first.type != Call.AttachContainerInput.CONTAINER_ID or not first.HasField("container_id"):
            raise InvalidError("Expecting 'attach_container_input.type' to be CONTAINER_ID, with a 'container_id'")
        if session := self._sessions.get(first.container_id):
            return await session.feed(rest)
        self._running(first.container_id)
        raise UnsupportedError("Input can only be attached to a session")

    def attach_output(self, call: Call.AttachContainerOutput, answer: OutputResponse) -> Takeover:
        if self._sessions.get(call.container_id):
            raise ConflictError("The output of a session goes to the client that launched it")
        record = self._known(call.container_id)
        is_live = partial(self._agent.is_live, record)
        return answer.of(partial(copy_logs, self._sandboxes.anchored_path(record.run), is_live))

    async def wait(self, container_id: pb.ContainerID) -> WaitResult:
        if session := self._sessions.get(container_id):
            await session.ended.wait()
            return _wait_result(session.report) if session.report else {}
        record = self._known(container_id)
        if isinstance(record, ApiContainer):
            return _wait_result(await self._waits.until(record, lambda it: not it.running))
        return await self._waits.until_terminated(record)

    def kill(self, call: Call.KillContainer | Call.KillNestedContainer) -> None:
        agent, number = self._agent, call.signal if call.HasField("signal") else int(signal.SIGKILL)
        if number not in signal.valid_signals():
            raise InvalidError(f"{number} is not a signal")
        if (session := self._sessions.get(call.container_id)) and not session.ended.is_set():
            agent.host.signal(session.key, number)
        elif isinstance(record := self._running(call.container_id), ApiContainer):
            agent.signal(record.run.container_id, number)
        else:
            for target in record.children.values() if record.kind is ExecutorKind.DEFAULT else [record]:
                target.operator_signal = number
                agent.signal(target.name, number)

    def remove(self, container_id: pb.ContainerID) -> None:
        """As in Mesos, removing an unknown container succeeds."""
        session, record = self._sessions.get(container_id), self._find(container_id)
        if (record and self._agent.is_live(record)) or (session and not session.ended.is_set()):
            raise ConflictError(f"Container {container_id.value} has not terminated yet")
        self._sessions.forget(container_id)
        if not session and not container_id.parent.HasField("parent"):
            _validate(container_id)
            parent = self._parent_of(container_id)
            try:
                api_containers.remove(self._agent, container_id.value, parent)
            except HostError as error:
                raise ConflictError(f"Failed to remove container {container_id.value}: {error}") from None

    def _find(self, container_id: pb.ContainerID) -> Executor | ApiContainer | None:
        name, parent = container_id.value, container_id.parent.value
        executor = self._agent.executors.get(name)
        nested = self._agent.containers_by_parent.get(parent, {})
        return executor if executor and executor.run.parent == parent else nested.get(name)

    def _known(self, container_id: pb.ContainerID) -> Executor | ApiContainer:
        if record := self._find(container_id):
            return record
        raise NotFoundError(f"Container {container_id.value} cannot be found")

    def _running(self, container_id: pb.ContainerID) -> Executor | ApiContainer:
        if self._agent.is_live(record := self._known(container_id)):
            return record
        raise NotFoundError(f"Container {container_id.value} cannot be found: it has ended")

    def _parent_of(self, container_id: pb.ContainerID) -> Executor | ApiContainer | None:
        return self._running(container_id.parent) if container_id.HasField("parent") else None

    def _admit(self, call: Call.LaunchContainer, parent: Executor | ApiContainer | None) -> None:
        _validate(call.container_id)
        if lacking := list(unsupported_in_launch(call)):
            raise InvalidError(f"{LAUNCH_FAILED}: offerd does not support {', '.join(lacking)}")
        is_default = isinstance(parent, Executor) and parent.kind is ExecutorKind.DEFAULT
        if parent and not parent.launched and not is_default:
            raise ConflictError(f"Container {parent.name} has not started yet")
        if self._agent.phase is AgentPhase.TERMINATING:
            raise UnavailableError("The agent is stopping")
        if len(self._agent.containers) >= MAX_CONTAINERS:
            raise UnavailableError(f"{MAX_CONTAINERS} containers have been launched on this agent; end one first")
        if isinstance(parent, Executor):
            nested = [it for it in self._agent.containers.values() if it.run.framework_id == parent.framework.id]
            size = sum(it.environment_bytes for it in nested)
            if len(nested) >= MAX_NESTED_CONTAINERS or size > MAX_NESTED_ENVIRONMENT_BYTES:
                raise UnavailableError(
                    f"This framework has {len(nested)} nested containers on this agent, with {size >> 20} MB of "
                    "environment, and may have no more; end one first"
                )


def _wait_result(report: ProcessReport) -> WaitResult:
    reason = terminations.LIMITATIONS[report.limitation] if report.limitation else None
    cause = {"state": pb.TASK_FAILED, "reason": reason} if report.limitation else {}
    return {"exit_status": report.status, "message": report.error or None, **cause}


def _require_parent(container_id: pb.ContainerID) -> None:
    if not container_id.HasField("parent"):
        raise InvalidError("Expecting 'container_id.parent' to be present")


def _validate(container_id: pb.ContainerID) -> None:
    try:
        validate_id(container_id.value.encode())
    except InvalidError as error:
        raise InvalidError(f"'container_id' is invalid: {error}") from None
