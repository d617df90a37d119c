"""What the master relays between a framework and its agents: status updates, acknowledgements and messages."""

import structlog

from offerd.master import events
from offerd.master.state.master import Master
from offerd.master.state.records import Framework, Task
from offerd.master.tasks.accounting import complete_task, record_status, remove_executor
from offerd.master.tasks.reconciliation import reconcile_task
from offerd.model.errors import InvalidError
from offerd.model.identifiers import MAX_ID_BYTES, UUID_BYTES
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire import ids
from offerd.wire.framing import writer
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.steps import Job

# Bounds on the kills of unknown tasks that are kept for absent agents: for one framework, and for all together.
MAX_UNKNOWN_KILLS, MAX_KEPT_KILLS = 10_000, 100_000
UNSTORED_KILL_SECONDS = 0.2

_ACKNOWLEDGEMENT = internal.StatusUpdateAcknowledgementMessage.DESCRIPTOR.full_name
_KILL = internal.KillTaskMessage.DESCRIPTOR.full_name

_acknowledgement = writer(internal.StatusUpdateAcknowledgementMessage, "slave_id", "framework_id", "task_id", "uuid")

log = structlog.get_logger()


def on_status_update(master: Master, sender: str, message: views.StatusUpdateMessage) -> None:
    update = message.update
    agent = master.agent_sending(sender, update.slave_id)
    if agent is None:  # The agent sends the update again once it has registered.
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
    elif master.is_removed(framework_id):  # Otherwise the agent would retry the update for ever.
        master.tell(agent.pid, internal.ShutdownFrameworkMessage(framework_id=pb.FrameworkID.FromString(framework_id)))
    if task:
        record_status(master, task, status, encoded, update.latest_state if update.HasField("latest_state") else None)
    if not (task and task.framework.stream):
        master.counts["invalid_status_updates"] += 1


def acknowledge(master: Master, framework: Framework, call: views.SchedulerCall.Acknowledge) -> None:
    task_id, uuid = call.task_id, call.uuid
    check_uuid(uuid)
    agent = master.agents.get(call.agent_id)
    task = agent.tasks.get((framework.id, task_id)) if agent else None
    # Drop the acknowledgement of an update that an earlier master forwarded, so that the agent retries the update and
    # this master sees it. The task may also be in a part of the agent's report that is not applied yet.
    is_early = task.update_state is None if task else call.agent_id in master.agents_in_transit
    if agent is None or not agent.connected or is_early:
        master.counts["invalid_status_update_acknowledgements"] += 1
        return
    if task and task.update_state in TERMINAL_TASK_STATES and task.update_uuid == uuid:
        complete_task(master, task)
    master.mailer.send(agent.pid, _ACKNOWLEDGEMENT, _acknowledgement(agent.id, framework.id, task_id, uuid))


def check_uuid(uuid: bytes) -> None:
    if len(uuid) != UUID_BYTES:
        raise InvalidError(f"Not a valid UUID: it has {len(uuid)} bytes, and needs the {UUID_BYTES} of the update")


def kill(master: Master, framework: Framework, call: views.SchedulerCall.Kill) -> None:
    task_id, agent_id, policy = call.task_id, call.agent_id, call.kill_policy or None
    task = live = framework.tasks.get(task_id)
    if live and agent_id not in (b"", live.agent.id):
        task = agent.tasks.get((framework.id, task_id)) if (agent := master.agents.get(agent_id)) else None
    if task:
        send_kill(master, task, policy)
        return
    if (away := framework.unreachable_tasks.get(task_id)) and agent_id in (b"", away.agent.id):
        send_kill(master, away, policy)
    else:
        _keep_kill_of_unknown(master, framework, call)
    if live:
        log.warning("a kill names another agent than that of the live task", task_id=ids.text(task_id))
    else:
        reconcile_task(master, framework, task_id, agent_id)


def send_kill(master: Master, task: Task, policy: bytes | None = None, cause: internal.KillCause | None = None) -> None:
    """Ask the task's agent to kill it. `cause` explains a kill that the framework did not ask for.

    The agent may miss the message, so it is stored until the task ends. Most tasks end at once, so for a connected
    agent the write is put off briefly, and is then usually not needed.
    """
    encoded_cause = cause.SerializeToString() if cause else None
    task.kill = views.KillTaskMessage(
        framework_id=task.framework.id, task_id=task.id, kill_policy=policy, cause=encoded_cause
    ).SerializeToString()
    if cause or not task.agent.connected:
        _store_kill(master, task)
    else:
        if not master.recent_kills:
            master.clock.call_later(UNSTORED_KILL_SECONDS, master.spread, _store_recent_kills(master))
        master.recent_kills.append(task)
    repeat_kill(master, task)


def repeat_kill(master: Master, task: Task) -> None:
    if task.agent.connected:
        master.mailer.send(task.agent.pid, _KILL, task.kill)


def _store_recent_kills(master: Master) -> Job:
    tasks, master.recent_kills = master.recent_kills, []
    for task in tasks:
        _store_kill(master, task)
        yield None


def _store_kill(master: Master, task: Task) -> None:
    may_run = task.holding or task.framework.unreachable_tasks.get(task.id) is task
    if may_run and master.registry.has_agent(task.agent.id):
        master.registry.kills.put(task.agent.id, (task.framework.id, task.id), task.kill)


def _keep_kill_of_unknown(master: Master, framework: Framework, call: views.SchedulerCall.Kill) -> None:
    """Keep the kill of an unknown task, since the task may be on an agent that has yet to re-register."""
    agent_id, key, kills = call.agent_id, (framework.id, call.task_id), master.registry.kills
    if agent_id:
        is_away = agent_id not in master.agents or agent_id in master.agents_in_transit
        may_run = is_away and master.registry.has_agent(agent_id)
    else:
        may_run = bool(master.awaited_agents)
    kept = len(kills) + len(master.kills_without_agent)
    has_room = framework.kills_of_unknown_tasks < MAX_UNKNOWN_KILLS and kept < MAX_KEPT_KILLS
    if may_run and has_room and len(ids.raw(call.task_id)) <= MAX_ID_BYTES:
        framework.kills_of_unknown_tasks += 1
        message = views.KillTaskMessage(framework_id=key[0], task_id=key[1], kill_policy=call.kill_policy or None)
        if agent_id:
            kills.put(agent_id, key, message.SerializeToString())
        else:
            master.kills_without_agent[key] = message.SerializeToString()


def shut_down_executor(
    master: Master, framework: Framework, agent_id: bytes, executor_id: bytes, cause: internal.KillCause | None = None
) -> None:
    if (agent := master.agents.get(agent_id)) is None:
        return
    named = pb.ExecutorID.FromString(executor_id)
    message = internal.ShutdownExecutorMessage(executor_id=named, framework_id=framework.info.id, cause=cause)
    if executor := agent.executor(framework.id, executor_id):
        executor.shutdown = message
    if agent.connected:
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
    """Remove the executor. Its tasks are left alone, since the agent sends an update for each."""
    agent = master.agent_sending(sender, agent_id := message.slave_id.SerializeToString())
    keys = message.framework_id.SerializeToString(), message.executor_id.SerializeToString()
    if (report := master.waiting_reports.get(agent_id)) and report.pid == sender:  # The report is older than this exit.
        report.executors = [it for it in report.executors if (it.framework_id, it.spec.id) != keys]
    if agent and (executor := agent.executor(*keys)):
        remove_executor(master, executor)
        executor.framework.send(events.failure(message.slave_id, message.executor_id, message.status))
