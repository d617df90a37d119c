"""The calls of the v1 executor API. Each is checked in full before it changes anything."""

import contextlib

from offerd.agent import updates
from offerd.agent.executors import custom_executor, terminations
from offerd.agent.host import ExecutorStream
from offerd.agent.state import budgets, checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import ExecutorEvent, ExecutorPhase, TaskPhase
from offerd.agent.state.records import Executor, ExecutorKind, Framework
from offerd.model.errors import ForbiddenError, InvalidError, UnavailableError, UnsupportedError
from offerd.model.identifiers import UUID_BYTES
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Call, Event

_PAYLOADS = {Call.SUBSCRIBE: "subscribe", Call.UPDATE: "update", Call.MESSAGE: "message"}


def caller_of(agent: Agent, call: Call) -> Executor:
    """Validate the call, and return the executor that made it."""
    _validate(call)
    framework = agent.frameworks.get(call.framework_id.value)
    if framework is None:
        raise InvalidError("Framework cannot be found")
    executor = framework.executors.get(call.executor_id.value)
    if executor is None or executor.kind is not ExecutorKind.CUSTOM:
        raise InvalidError("Executor cannot be found")
    if executor.phase is ExecutorPhase.REGISTERING and call.type not in (Call.SUBSCRIBE, Call.HEARTBEAT):
        raise ForbiddenError("Executor is not subscribed")
    return executor


def subscribe(agent: Agent, executor: Executor, request: Call.Subscribe, stream: ExecutorStream) -> None:
    if executor.stream:
        agent.when_durable(executor.stream.close)
    executor.stream = stream
    taken = []
    for update in request.unacknowledged_updates:
        with contextlib.suppress(UnavailableError):  # The update is not acknowledged, so the executor keeps it.
            _take_update(agent, executor, update.status)
            taken.append(update.status)
    executor.transition(ExecutorEvent.SUBSCRIBED)
    if executor.phase is ExecutorPhase.TERMINATING:
        custom_executor.send_event(agent, executor, custom_executor.SHUTDOWN_EVENT)
        return
    executor.set_timer(None)
    _drop_undelivered(agent, executor, {task.task_id.value for task in request.unacknowledged_tasks})
    if executor.tasks or executor.has_reported:
        _send_subscribed(agent, executor, stream)
    else:  # The executor's first task was killed or dropped, and many executors would wait for one for ever.
        custom_executor.shut_down(agent, executor)
    for status in taken:
        _acknowledge(agent, executor, status)
    agent.on_arrived(executor)


def handle(agent: Agent, executor: Executor, call: Call) -> None:
    """Handle any call but SUBSCRIBE."""
    if call.type == Call.UPDATE:
        _take_update(agent, executor, call.update.status)
        _acknowledge(agent, executor, call.update.status)
    elif call.type == Call.MESSAGE:
        _pass_message(agent, executor.framework, call)


def _pass_message(agent: Agent, framework: Framework, call: Call) -> None:
    if not budgets.may_send(agent, framework, framework.pid):
        raise UnavailableError("Earlier messages of this framework's executors have yet to leave the agent")
    is_deliverable = agent.registered and not framework.terminating
    agent.counts["valid_framework_messages" if is_deliverable else "invalid_framework_messages"] += 1
    if is_deliverable:
        message = internal.ExecutorToFrameworkMessage(
            framework_id=call.framework_id, executor_id=call.executor_id, data=call.message.data
        )
        message.slave_id.value = agent.id
        budgets.send(agent, framework, message, to=framework.pid)


def _validate(call: Call) -> None:
    if not call.HasField("type"):
        raise _invalid("Expecting 'type' to be present")
    if call.type == Call.UNKNOWN:
        raise UnsupportedError("The call's type is UNKNOWN")
    if (payload := _PAYLOADS.get(call.type)) and not call.HasField(payload):  # type: ignore[arg-type]
        raise _invalid(f"Expecting '{payload}' to be present")
    for update in [call.update] if call.type == Call.UPDATE else call.subscribe.unacknowledged_updates:
        _validate_status(update.status, call.executor_id.value)
    if call.type == Call.UPDATE and call.update.status.source != pb.TaskStatus.SOURCE_EXECUTOR:
        raise _invalid("Received an update with invalid source, expecting 'SOURCE_EXECUTOR'")


def _validate_status(status: pb.TaskStatus, executor_id: str) -> None:
    if not status.HasField("uuid"):
        raise _invalid("Expecting 'uuid' to be present")
    if len(status.uuid) != UUID_BYTES:
        raise _invalid(f"Not a valid UUID: it has {len(status.uuid)} bytes, and must have {UUID_BYTES}")
    if status.HasField("executor_id") and status.executor_id.value != executor_id:
        raise _invalid(f"ExecutorID in Call: {executor_id} does not match the one in TaskStatus")
    if status.state == pb.TASK_STAGING:
        raise _invalid("Received TASK_STAGING from an executor, which is not allowed")


def _invalid(cause: str) -> InvalidError:
    return InvalidError(f"Failed to validate Executor::Call: {cause}")


def _take_update(agent: Agent, executor: Executor, status: pb.TaskStatus) -> None:
    """Record an update, unless it is a repeat or follows the task's end: the first terminal state stands."""
    task = executor.tasks.get(status.task_id.value)
    is_repeat = task and (status.uuid in task.pending or status.uuid in task.acknowledged)
    if task is None or task.phase is TaskPhase.QUEUED or is_repeat:
        agent.counts["invalid_status_updates"] += 1
        return
    budgets.admit_update(agent, task, status)
    if not executor.has_reported:
        executor.has_reported = True
        checkpoints.save_executor(agent, executor)
    status.source = pb.TaskStatus.SOURCE_EXECUTOR
    updates.record(agent, task, status)


def _acknowledge(agent: Agent, executor: Executor, status: pb.TaskStatus) -> None:
    event = Event(type=Event.ACKNOWLEDGED, acknowledged=Event.Acknowledged(task_id=status.task_id, uuid=status.uuid))
    custom_executor.send_event(agent, executor, event.SerializeToString())


def _drop_undelivered(agent: Agent, executor: Executor, received: set[str]) -> None:
    """Drop the tasks that were sent to the executor and never arrived. Sending one again could run it twice."""
    for task in list(executor.tasks.values()):
        if task.state == pb.TASK_STAGING and task.phase is TaskPhase.LAUNCHED and task.id not in received:
            updates.generate(agent, task, *terminations.DROPPED_IN_RESTART)


def _send_subscribed(agent: Agent, executor: Executor, stream: ExecutorStream) -> None:
    subscribed = Event.Subscribed(
        executor_info=pb.ExecutorInfo.FromString(executor.info),
        framework_info=pb.FrameworkInfo.FromString(executor.framework.info),
        agent_info=agent.info(),
        container_id=pb.ContainerID(value=executor.run.container_id),
    )
    # SUBSCRIBED must be the first event, and depends on no write, so it does not wait for the store.
    stream.send(Event(type=Event.SUBSCRIBED, subscribed=subscribed).SerializeToString())
    queue, executor.queue = executor.queue, {}
    for task_id, queued in queue.items():
        if task_id == queued.tasks[0].id:
            custom_executor.deliver(agent, executor, queued)
