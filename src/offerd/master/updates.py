"""What passes between a framework and its agents: updates, acknowledgements, kills and messages."""

import structlog

from offerd.master import events
from offerd.master.reconciliation import reconcile_task
from offerd.master.records import Framework, Task
from offerd.master.state import Master
from offerd.master.tasks import complete_task, record_status, remove_executor
from offerd.model.errors import InvalidError
from offerd.model.names import UUID_BYTES
from offerd.model.states import TERMINAL_TASK_STATES
from offerd.wire import ids
from offerd.wire.framing import writer
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

_ACKNOWLEDGEMENT = internal.StatusUpdateAcknowledgementMessage.DESCRIPTOR.full_name
_KILL = internal.KillTaskMessage.DESCRIPTOR.full_name

_acknowledgement = writer(internal.StatusUpdateAcknowledgementMessage, "slave_id", "framework_id", "task_id", "uuid")

log = structlog.get_logger()


def on_status_update(master: Master, sender: str, message: views.StatusUpdateMessage) -> None:
    update = message.update
    agent = master.agent_sending(sender, update.slave_id)
    if agent is None:  # It sends the update again once it has registered.
        master.counts["invalid_status_updates"] += 1
        return
    status, framework_id, uuid = update.status, update.framework_id, update.uuid
    check_uuid(uuid)
    status.agent_id, status.uuid, status.timestamp = agent.id, uuid, update.timestamp
    if executor_id := update.executor_id:
        status.executor_id = executor_id
    task = agent.tasks.get((framework_id, status.task_id))
    if task and task.preempted and status.state in TERMINAL_TASK_STATES and status.state != pb.TASK_FINISHED:
        status.reason = pb.TaskStatus.REASON_CONTAINER_PREEMPTED
    encoded = status.SerializeToString()
    if framework := master.frameworks.get(framework_id):
        framework.send(events.update(encoded))
    elif removed := master.completed_frameworks.get(framework_id):  # Or else the agent would repeat this for ever.
        master.tell(agent.pid, internal.ShutdownFrameworkMessage(framework_id=removed.info.id))
    if task:
        record_status(master, task, status, encoded, update.latest_state if update.HasField("latest_state") else None)
    if not (task and task.framework.stream):
        master.counts["invalid_status_updates"] += 1


def acknowledge(master: Master, framework: Framework, call: views.SchedulerCall.Acknowledge) -> None:
    task_id, uuid = call.task_id, call.uuid
    check_uuid(uuid)
    agent = master.agents.get(call.agent_id)
    task = agent.tasks.get((framework.id, task_id)) if agent else None
    # If no update of the task has passed this master, an earlier one sent it, and this one must not miss its repeat.
    if agent is None or not agent.connected or (task and task.update_state is None):
        master.counts["invalid_status_update_acknowledgements"] += 1
        return
    if task and task.update_state in TERMINAL_TASK_STATES and task.update_uuid == uuid:
        complete_task(master, task)
    master.mailer.send(agent.pid, _ACKNOWLEDGEMENT, _acknowledgement(agent.id, framework.id, task_id, uuid))


def check_uuid(uuid: bytes) -> None:
    if len(uuid) != UUID_BYTES:
        raise InvalidError(f"Not a valid UUID: it has {len(uuid)} bytes, and needs the {UUID_BYTES} of the update")


def kill(master: Master, framework: Framework, call: views.SchedulerCall.Kill) -> None:
    task = framework.tasks.get(call.task_id)
    if task and call.agent_id not in (b"", task.agent.id):
        agent = master.agents.get(call.agent_id)
        if not (task := agent.tasks.get((framework.id, call.task_id)) if agent else None):
            log.warning("ignored a kill that names the wrong agent", task_id=ids.text(call.task_id))
            return
    if task:
        send_kill(master, task, call.kill_policy or None)
    else:
        reconcile_task(master, framework, call.task_id, call.agent_id)


def send_kill(master: Master, task: Task, policy: bytes | None = None, cause: internal.KillCause | None = None) -> None:
    """`cause` is for a kill that its framework did not ask for. An agent that is away is asked when it returns."""
    task.kill = views.KillTaskMessage(
        framework_id=task.framework.id, task_id=task.id, kill_policy=policy, cause=cause and cause.SerializeToString()
    ).SerializeToString()
    repeat_kill(master, task)


def repeat_kill(master: Master, task: Task) -> None:
    if task.agent.connected:
        master.mailer.send(task.agent.pid, _KILL, task.kill)


def shut_down_executor(
    master: Master, framework: Framework, agent_id: bytes, executor_id: bytes, cause: internal.KillCause | None = None
) -> None:
    if (agent := master.agents.get(agent_id)) and agent.connected:
        executor = pb.ExecutorID.FromString(executor_id)
        message = internal.ShutdownExecutorMessage(executor_id=executor, framework_id=framework.info.id, cause=cause)
        master.tell(agent.pid, message)


def message_executor(master: Master, framework: Framework, call: views.SchedulerCall.Message) -> None:
    if (agent := master.agents.get(call.agent_id)) and agent.connected:
        message = internal.FrameworkToExecutorMessage(
            slave_id=pb.AgentID.FromString(agent.id),
            framework_id=framework.info.id,
            executor_id=pb.ExecutorID.FromString(call.executor_id),
            data=call.data,
        )
        master.tell(agent.pid, message)
    else:
        master.counts["invalid_framework_to_executor_messages"] += 1


def on_executor_message(master: Master, sender: str, message: internal.ExecutorToFrameworkMessage) -> None:
    framework = master.frameworks.get(message.framework_id.SerializeToString())
    if framework and master.agent_sending(sender, message.slave_id.SerializeToString()):
        framework.send(events.message(message.slave_id, message.executor_id, message.data))
    else:
        master.counts["invalid_executor_to_framework_messages"] += 1


def on_executor_exit(master: Master, sender: str, message: internal.ExitedExecutorMessage) -> None:
    """Its tasks are not touched: the agent sends an update for each."""
    agent = master.agent_sending(sender, message.slave_id.SerializeToString())
    keys = message.framework_id.SerializeToString(), message.executor_id.SerializeToString()
    if agent and (executor := agent.executor(*keys)):
        remove_executor(master, executor)
        executor.framework.send(events.failure(message.slave_id, message.executor_id, message.status))
