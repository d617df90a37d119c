"""What the master relays between a framework and its agents: status updates, acknowledgements and messages."""

from offerd.master import events
from offerd.master.state.lifecycle import CONNECTED_STATES
from offerd.master.state.master import Master
from offerd.master.state.records import Framework
from offerd.master.tasks.accounting import complete_task, record_status, remove_executor
from offerd.master.tasks.statuses import Update, set_reason
from offerd.model.errors import InvalidError
from offerd.model.identifiers import UUID_BYTES
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire.framing import writer
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

_ACKNOWLEDGEMENT = internal.StatusUpdateAcknowledgementMessage.DESCRIPTOR.full_name

_acknowledgement = writer(internal.StatusUpdateAcknowledgementMessage, "slave_id", "framework_id", "task_id", "uuid")


def on_status_update(master: Master, sender: str, update: Update) -> None:
    agent = master.agents.sender(sender, update.agent_id)
    if agent is None:  # The agent sends the update again once it has registered.
        master.metrics.counts["invalid_status_updates"] += 1
        return
    status, framework_id = update.status, update.framework_id
    check_uuid(status.uuid)
    task = agent.tasks.get((framework_id, update.task_id))
    if task and task.eviction is not None and status.state in TERMINAL_TASK_STATES and status.state != pb.TASK_FINISHED:
        set_reason(status, task.eviction)
    if framework := master.frameworks.get(framework_id):
        framework.send(events.update(status.encoded))
    elif master.is_removed(framework_id):  # Otherwise the agent would retry the update for ever.
        master.tell(agent.pid, internal.ShutdownFrameworkMessage(framework_id=pb.FrameworkID.FromString(framework_id)))
    if task:
        record_status(master, task, status, update.latest_state)
    if not (task and task.framework.stream):
        master.metrics.counts["invalid_status_updates"] += 1


def acknowledge(master: Master, framework: Framework, call: views.SchedulerCall.Acknowledge) -> None:
    agent_id, task_id, uuid = call.agent_id, call.task_id, call.uuid
    check_uuid(uuid)
    agent = master.agents.get(agent_id)
    task = agent.tasks.get((framework.id, task_id)) if agent else None
    # Drop the acknowledgement of an update that this master has not seen, so that the agent retries the update.
    # The task may also be in a part of the agent's report that is not applied yet.
    is_early = task.update_state is None if task else master.agents.is_in_transition(agent_id)
    if agent is None or agent.state not in CONNECTED_STATES or is_early:
        master.metrics.counts["invalid_status_update_acknowledgements"] += 1
        return
    is_last = False  # Then no update waits for the acknowledgement, and a launch on that agent is likely to follow.
    if task and task.update_uuid == uuid and task.update_state in TERMINAL_TASK_STATES:
        complete_task(master, task)
        is_last = True
    master.mailer.send(agent.pid, _ACKNOWLEDGEMENT, _acknowledgement(agent.id, framework.id, task_id, uuid), is_last)


def check_uuid(uuid: bytes) -> None:
    if len(uuid) != UUID_BYTES:
        raise InvalidError(f"Not a valid UUID: it has {len(uuid)} bytes, and needs the {UUID_BYTES} of the update")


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
        master.metrics.counts["invalid_framework_to_executor_messages"] += 1


def on_executor_message(master: Master, sender: str, message: internal.ExecutorToFrameworkMessage) -> None:
    framework = master.frameworks.get(message.framework_id.SerializeToString())
    if framework and master.agents.sender(sender, message.slave_id.SerializeToString()):
        framework.send(events.message(message.slave_id, message.executor_id, message.data))
    else:
        master.metrics.counts["invalid_executor_to_framework_messages"] += 1


def on_executor_exit(master: Master, sender: str, message: internal.ExitedExecutorMessage) -> None:
    """Remove the executor. Its tasks are left alone, since the agent sends an update for each."""
    agent = master.agents.sender(sender, agent_id := message.slave_id.SerializeToString())
    keys = message.framework_id.SerializeToString(), message.executor_id.SerializeToString()
    report = master.agents.pending_reports.get(agent_id)
    if report and report.pid == sender:  # The report is older than this exit.
        report.executors = [it for it in report.executors if (it.framework_id, it.spec.id) != keys]
    if agent and (executor := agent.executor(*keys)):
        remove_executor(master, executor)
        executor.framework.send(events.failure(message.slave_id, message.executor_id, message.status))
