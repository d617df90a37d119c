"""The master's orders for a framework on this agent: updates of its info, kills, messages and shutdowns."""

from offerd.agent import updates
from offerd.agent.executors import command_executor, custom_executor, default_executor, runs
from offerd.agent.protocol import pending_launches
from offerd.agent.state import budgets, checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import ExecutorPhase
from offerd.agent.state.records import Executor, ExecutorKind, Framework, KillCause, Task
from offerd.model.tasks import MAX_EVICTION_SECONDS
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Event

_REMOVED = KillCause("its framework was removed", pb.TaskStatus.REASON_FRAMEWORK_REMOVED)


def admit(agent: Agent, info: pb.FrameworkInfo, pid: str | None) -> Framework:
    """Add the framework, or update its info. With no pid, the known one stays."""
    framework = agent.add_framework(info.id.value)
    if pid is None:
        pid = framework.pid
    elif pid.startswith("@"):  # For a scheduler on the HTTP API, Mesos sends a pid without a name.
        pid = ""
    if (info.SerializeToString(), pid) != (framework.info, framework.pid):
        framework.set_info(info, pid)
        checkpoints.save_framework(agent, framework)
    return framework


def update(agent: Agent, message: internal.UpdateFrameworkMessage) -> None:
    if framework := _active(agent, message.framework_id):
        has_info = message.HasField("framework_info")
        info = message.framework_info if has_info else pb.FrameworkInfo.FromString(framework.info)
        info.id.value = framework.id
        admit(agent, info, message.pid)
        # The framework's scheduler has failed over, and should not wait for the next retry.
        for task in framework.tasks.values():
            updates.resume(agent, task)


def kill_task(agent: Agent, message: internal.KillTaskMessage) -> None:
    if not (framework := _active(agent, message.framework_id)):
        return
    task = framework.tasks.get(message.task_id.value)
    if task is None:
        reason = pb.TaskStatus.REASON_EXECUTOR_TERMINATED
        updates.drop_unknown(agent, framework, message.task_id.value, reason, "Cannot find executor")
    else:
        kill(agent, task, message.kill_policy if message.HasField("kill_policy") else None, _cause_in(message))


def kill(agent: Agent, task: Task, policy: pb.KillPolicy | None, cause: KillCause | None) -> None:
    if task.ended:
        return
    launch = task.launch or (task.executor.queue.get(task.id) if task.executor else None)
    for member in launch.tasks if launch else [task]:
        updates.set_kill_cause(agent, member, cause)
    if task.launch:
        pending_launches.kill(task.launch)
    elif task.executor and task.executor.is_command:
        command_executor.kill(agent, task.executor, policy or pb.KillPolicy())
        _limit_grace(agent, task.executor, cause)
    elif task.executor:
        custom_executor.kill(agent, task.executor, task, policy)


def reconcile(agent: Agent, message: internal.ReconcileTasksMessage) -> None:
    """Drop the tasks that the master takes to be on this agent, and that are not."""
    framework = agent.frameworks.get(message.framework_id.value)
    if framework is None:
        info = message.framework if message.HasField("framework") else pb.FrameworkInfo(user="", name="")
        info.id.CopyFrom(message.framework_id)
        framework = admit(agent, info, None)
    for status in message.statuses:
        if status.task_id.value not in framework.tasks and not framework.terminating:
            reason, text = pb.TaskStatus.REASON_RECONCILIATION, "Reconciliation: task unknown to the agent"
            updates.drop_unknown(agent, framework, status.task_id.value, reason, text)
    updates.remove_framework_if_idle(agent, framework)


def pass_message(agent: Agent, message: internal.FrameworkToExecutorMessage) -> None:
    framework = _active(agent, message.framework_id)
    executor = framework.executors.get(message.executor_id.value) if framework else None
    stream = executor.stream if executor and executor.phase is ExecutorPhase.RUNNING else None
    is_deliverable = stream and stream.backlog <= budgets.MAX_UNREAD_BYTES
    agent.counts["valid_framework_messages" if is_deliverable else "invalid_framework_messages"] += 1
    if executor and is_deliverable:
        event = Event(type=Event.MESSAGE, message=Event.Message(data=message.data))
        custom_executor.send_event(agent, executor, event.SerializeToString())


def on_shutdown_executor(agent: Agent, message: internal.ShutdownExecutorMessage) -> None:
    if framework := _active(agent, message.framework_id):
        executor_id, cause = message.executor_id.value, _cause_in(message)
        pending_launches.kill_all(agent, framework, executor_id, cause)
        if executor := framework.executors.get(executor_id):
            shut_down_executor(agent, executor, cause)


def on_shutdown_framework(agent: Agent, message: internal.ShutdownFrameworkMessage) -> None:
    if framework := _active(agent, message.framework_id):
        shut_down(agent, framework, _REMOVED)


def shut_down(agent: Agent, framework: Framework, cause: KillCause) -> None:
    framework.terminating = True
    agent.invalidate_dying_resources()
    checkpoints.save_framework(agent, framework)
    for executor_id in list(framework.pending_launches):
        pending_launches.kill_all(agent, framework, executor_id, cause)
    for task in list(framework.tasks.values()):
        updates.abandon(agent, task)
    for executor in framework.executors.values():
        shut_down_executor(agent, executor, cause)


def shut_down_executor(agent: Agent, executor: Executor, cause: KillCause | None) -> None:
    for holder in executor.with_children():
        for task in holder.tasks.values():
            updates.set_kill_cause(agent, task, cause)
    if executor.is_command:
        command_executor.stop(agent, executor, executor.shutdown_grace)
    elif executor.kind is ExecutorKind.DEFAULT:
        default_executor.shut_down(agent, executor)
    else:
        custom_executor.shut_down(agent, executor)
    _limit_grace(agent, executor, cause)


def _limit_grace(agent: Agent, executor: Executor, cause: KillCause | None) -> None:
    if cause and cause.reason == pb.TaskStatus.REASON_CONTAINER_PREEMPTED:
        runs.shorten_grace(agent, executor, MAX_EVICTION_SECONDS)


def _cause_in(message: internal.KillTaskMessage | internal.ShutdownExecutorMessage) -> KillCause | None:
    cause = message.cause
    return KillCause(cause.message, cause.reason if cause.HasField("reason") else None) if cause.message else None


def _active(agent: Agent, framework_id: pb.FrameworkID) -> Framework | None:
    framework = agent.frameworks.get(framework_id.value)
    return None if framework is None or framework.terminating else framework
