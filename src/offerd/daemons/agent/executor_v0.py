"""Executors on the v0 driver. Their libprocess messages become v1 calls, and v1 events become their messages."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from google.protobuf.message import Message

from offerd.agent.executors import executor_calls
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import ExecutorPhase
from offerd.agent.state.records import Executor
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.wire import codec
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Call, Event

NOBODY = "@0.0.0.0:0"  # Old drivers require a scheduler's pid, and this is what Mesos sends for none.
EXECUTOR_MESSAGES: tuple[type[Message], ...] = (
    internal.RegisterExecutorMessage,
    internal.ReregisterExecutorMessage,
    internal.StatusUpdateMessage,
    internal.ExecutorToFrameworkMessage,
)


class ExecutorDriverStream:
    """The `EventStream` of one driver."""

    def __init__(self, agent: Agent, executor: Executor, pid: str, *, is_reregistering: bool) -> None:
        self._agent, self._framework, self._run = agent, executor.framework, executor.run
        self._pid, self._is_reregistering = pid, is_reregistering

    @property
    def backlog(self) -> int:
        return self._agent.mailer.backlog(self._pid)

    def send(self, event: bytes) -> None:
        for message in self._translate(Event.FromString(event)):
            self._agent.mailer.send(self._pid, message.DESCRIPTOR.full_name, message.SerializeToString())

    def close(self) -> None:
        """The link closes when the executor exits."""

    def _translate(self, event: Event) -> Iterator[Message]:
        agent_id, framework_id = pb.AgentID(value=self._run.agent_id), pb.FrameworkID(value=self._run.framework_id)
        executor_id = pb.ExecutorID(value=self._run.executor_id)
        match event.type:
            case Event.SUBSCRIBED if self._is_reregistering:
                yield internal.ExecutorReregisteredMessage(slave_id=agent_id, slave_info=event.subscribed.agent_info)
            case Event.SUBSCRIBED:
                yield internal.ExecutorRegisteredMessage(
                    executor_info=event.subscribed.executor_info,
                    framework_id=framework_id,
                    framework_info=event.subscribed.framework_info,
                    slave_id=agent_id,
                    slave_info=event.subscribed.agent_info,
                )
            case Event.LAUNCH | Event.LAUNCH_GROUP:  # The driver knows no groups, so it gets their tasks one by one.
                info, scheduler = pb.FrameworkInfo.FromString(self._framework.info), self._framework.pid or NOBODY
                for task in event.launch_group.task_group.tasks or [event.launch.task]:
                    yield internal.RunTaskMessage(framework_id=framework_id, framework=info, task=task, pid=scheduler)
            case Event.KILL:
                policy = event.kill.kill_policy if event.kill.HasField("kill_policy") else None
                yield internal.KillTaskMessage(
                    framework_id=framework_id, task_id=event.kill.task_id, kill_policy=policy
                )
            case Event.ACKNOWLEDGED:
                task_id, uuid = event.acknowledged.task_id, event.acknowledged.uuid
                yield internal.StatusUpdateAcknowledgementMessage(
                    slave_id=agent_id, framework_id=framework_id, task_id=task_id, uuid=uuid
                )
            case Event.MESSAGE:
                yield internal.FrameworkToExecutorMessage(
                    slave_id=agent_id, framework_id=framework_id, executor_id=executor_id, data=event.message.data
                )
            case Event.SHUTDOWN:
                yield internal.ShutdownExecutorMessage(framework_id=framework_id, executor_id=executor_id)


def handlers(agent: Agent) -> dict[str, Callable[[str, bytes], None]]:
    return {kind.DESCRIPTOR.full_name: partial(_receive, agent, kind) for kind in EXECUTOR_MESSAGES}


def _receive(agent: Agent, kind: type[Message], sender: str, body: bytes) -> None:
    match message := codec.parse(kind, body):
        case internal.RegisterExecutorMessage():
            call = _call(message, Call.SUBSCRIBE, subscribe=Call.Subscribe())
            _subscribe(agent, sender, call, is_reregistering=False)
        case internal.ReregisterExecutorMessage():
            updates = map(_update, message.updates)
            request = Call.Subscribe(unacknowledged_tasks=message.tasks, unacknowledged_updates=updates)
            _subscribe(agent, sender, _call(message, Call.SUBSCRIBE, subscribe=request), is_reregistering=True)
        case internal.StatusUpdateMessage():
            _handle(agent, sender, _call(message.update, Call.UPDATE, update=_update(message.update)))
        case internal.ExecutorToFrameworkMessage():
            _handle(agent, sender, _call(message, Call.MESSAGE, message=Call.Message(data=message.data)))


def _subscribe(agent: Agent, sender: str, call: Call, *, is_reregistering: bool) -> None:
    try:
        executor = executor_calls.caller_of(agent, call)
        if executor.phase is ExecutorPhase.RUNNING and executor.driver != sender:
            raise InvalidError(f"The executor '{call.executor_id.value}' has registered already")
    except InvalidError:
        agent.send(internal.ShutdownExecutorMessage(), to=sender)  # Otherwise the driver would wait for ever.
        raise
    if executor.phase is not ExecutorPhase.RUNNING:  # A repeat would drop the tasks that are still on their way.
        executor.driver = sender
        checkpoints.save_executor(agent, executor)
        stream = ExecutorDriverStream(agent, executor, sender, is_reregistering=is_reregistering)
        executor_calls.subscribe(agent, executor, call.subscribe, stream)


def _handle(agent: Agent, sender: str, call: Call) -> None:
    executor = executor_calls.caller_of(agent, call)
    if executor.driver != sender:
        raise ForbiddenError(f"The executor '{call.executor_id.value}' has not registered from this address")
    executor_calls.handle(agent, executor, call)


def _call(origin: Any, kind: Call.Type.ValueType, **payload: Any) -> Call:
    return Call(type=kind, framework_id=origin.framework_id, executor_id=origin.executor_id, **payload)


def _update(update: internal.StatusUpdate) -> Call.Update:
    """A driver puts the UUID beside the status, and leaves the source to the agent."""
    call = Call.Update(status=update.status)
    call.status.uuid, call.status.source = update.uuid, pb.TaskStatus.SOURCE_EXECUTOR
    call.status.ClearField("executor_id")
    return call
