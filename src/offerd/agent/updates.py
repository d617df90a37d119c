"""Status updates. Each task has a stream of them, of which only the oldest is out at any time.

The master learns a task's present state sooner than the framework does, from `latest_state`.
"""

from functools import partial

from offerd.agent import container_resources, master_link
from offerd.agent.probing import blank_check_status
from offerd.agent.state import budgets, checkpoints
from offerd.agent.state.agent import MAX_COMPLETED_FRAMEWORKS, Agent
from offerd.agent.state.lifecycles import ExecutorPhase, TaskEvent
from offerd.agent.state.records import Capability, Framework, KillCause, PendingUpdate, Reason, Task
from offerd.agent.state.retries import Retry
from offerd.model.tasks import FAILED_TASK_STATES, TERMINAL_TASK_STATES
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

MAX_STATUSES_KEPT = 16
MAX_KEPT_STATUS_BYTES = 8 << 10
KEPT_MESSAGE_LENGTH = 1000  # The message of a larger status is cut to this.
MAX_ACKNOWLEDGED_KEPT = 32
END_REPEAT_SECONDS = 2.0
_SMALL_FIELDS = frozenset(
    {"task_id", "state", "source", "reason", "agent_id", "executor_id", "timestamp", "uuid", "healthy"}
)
_STATES_OF_A_KILL = TERMINAL_TASK_STATES - {pb.TASK_FINISHED} | {pb.TASK_KILLING}
_METRIC_OF = {state: name.lower().replace("task_", "tasks_") for name, state in pb.TaskState.items()}


def generate(
    agent: Agent,
    task: Task,
    state: int,
    reason: int | None = None,
    message: str = "",
    details: bytes = b"",
    *,
    as_executor: bool = False,
) -> None:
    """Make an update in the agent's own name or, with `as_executor`, in that of the command executor."""
    status = pb.TaskStatus(
        state=task.framework.compatible_state(state),
        source=pb.TaskStatus.SOURCE_EXECUTOR if as_executor else pb.TaskStatus.SOURCE_AGENT,
        reason=None if reason is None else Reason(reason),
        message=message or None,
        uuid=agent.new_uuid(),
    )
    status.task_id.value = task.id
    if task.executor and task.executor.checks:
        status.MergeFrom(blank_check_status(pb.TaskInfo.FromString(task.executor.checks).check))
    status.MergeFromString(details)
    record(agent, task, status)


def drop_unknown(agent: Agent, framework: Framework, task_id: str, reason: Reason, message: str) -> None:
    """Tell a framework that a task which it takes to be here is not."""
    task = framework.tasks[task_id] = Task(task_id, framework, None, b"")
    generate(agent, task, pb.TASK_DROPPED, reason, message)


def set_kill_cause(agent: Agent, task: Task, cause: KillCause | None) -> None:
    """Record why a task will be killed. The first cause stands, and a task that is being stopped gets none."""
    if cause and not (task.cause or task.ended or (task.executor and task.executor.termination)):
        task.cause = cause
        checkpoints.save_task(agent, task)


def record(agent: Agent, task: Task, status: pb.TaskStatus) -> None:
    """Apply a new status to the task, store it, and send it when its turn comes."""
    if task.cause and status.state in _STATES_OF_A_KILL:
        _explain(status, task.cause)
    if agent.drain is not None and status.state in (pb.TASK_KILLING, pb.TASK_KILLED):
        status.reason = pb.TaskStatus.REASON_AGENT_DRAINING
        is_partition_aware = Capability.PARTITION_AWARE in task.framework.capabilities
        if agent.drain.mark_gone and is_partition_aware and status.state == pb.TASK_KILLED:
            status.state = pb.TASK_GONE_BY_OPERATOR
    agent.counts["valid_status_updates"] += 1
    update = _wrap(agent, task, status)
    _apply_status(agent, task, update.status)
    if task.framework.terminating:  # Nobody is left to acknowledge it.
        _advance_stream(agent, task)
    elif task.executor is None and not budgets.has_room(agent, task.framework):
        # A refusal is sent once and not kept. If it is lost, so is the link, and the master then asks about the task.
        agent.send(internal.StatusUpdateMessage(update=update, pid=agent.config.pid))
        _advance_stream(agent, task)
    else:
        _enqueue(agent, task, update)


def acknowledge(agent: Agent, message: internal.StatusUpdateAcknowledgementMessage) -> None:
    framework = agent.frameworks.get(message.framework_id.value)
    task = framework.tasks.get(message.task_id.value) if framework else None
    if task is None or next(iter(task.pending), None) != message.uuid:
        return
    _forget(agent, task, task.pending.pop(message.uuid))
    if task.executor and not task.executor.is_command:
        task.acknowledged = [*task.acknowledged, message.uuid][-MAX_ACKNOWLEDGED_KEPT:]
    _advance_stream(agent, task)


def abandon(agent: Agent, task: Task) -> None:
    """Give up on the updates of a task whose framework is gone."""
    while task.pending:
        _forget(agent, task, task.pending.popitem()[1])
    _advance_stream(agent, task)


def resume(agent: Agent, task: Task) -> None:
    """Send the task's oldest update now, and start its retries again from the shortest interval."""
    task.stop_retries()
    if task.pending and agent.registered:
        task.retry = Retry(agent.clock, partial(_forward, agent, task))


def remove_framework_if_idle(agent: Agent, framework: Framework) -> None:
    if framework.tasks or framework.executors or framework.id not in agent.frameworks:
        return
    if framework.is_stale_at_master:
        framework.is_stale_at_master = False
        agent.link.is_report_stale = True
        master_link.reconnect(agent, "the master counts tasks that have ended without an update")
    checkpoints.forget_framework(agent, framework)
    agent.completed_frameworks[framework.id] = agent.frameworks.pop(framework.id)
    if len(agent.completed_frameworks) > MAX_COMPLETED_FRAMEWORKS:
        oldest = agent.completed_frameworks.pop(next(iter(agent.completed_frameworks)))
        # Records point back at their framework, and the daemon does not count on the cycle collector.
        oldest.completed_tasks.clear()
        oldest.completed_executors.clear()


def end_drain_if_done(agent: Agent) -> None:
    """End a drain that has nothing left to wait for. The master does not say when it reactivates an agent."""
    if agent.drain is not None and not agent.operations and not any(agent.tasks()):
        checkpoints.set_drain(agent, None)


def _enqueue(agent: Agent, task: Task, update: internal.StatusUpdate) -> None:
    task.updates_made += 1
    pending = PendingUpdate(task.updates_made, update.status.state, update.SerializeToString())
    task.pending[update.uuid] = pending
    task.framework.pending_bytes += budgets.pending_size(task, pending)
    checkpoints.save_update(agent, task, pending)
    checkpoints.save_task(agent, task)
    if len(task.pending) == 1:
        resume(agent, task)
    elif task.ended and task.retry:  # The master frees the task's resources once a repeat has told it of the end.
        task.retry.repeat_in(END_REPEAT_SECONDS)


def _forget(agent: Agent, task: Task, pending: PendingUpdate) -> None:
    task.framework.pending_bytes -= budgets.pending_size(task, pending)
    checkpoints.forget_update(agent, task, pending)


def _explain(status: pb.TaskStatus, cause: KillCause) -> None:
    """Append the cause of a kill to the message. Clients parse Mesos's words, so those come first."""
    text = cause.message
    status.message = f"{status.message}; {text}" if status.message else text[:1].upper() + text[1:]
    if cause.reason is not None and not status.HasField("reason"):
        status.reason = Reason(cause.reason)
    if cause.reason == pb.TaskStatus.REASON_TASK_HEALTH_CHECK_STATUS_UPDATED:
        status.healthy = False


def _wrap(agent: Agent, task: Task, status: pb.TaskStatus) -> internal.StatusUpdate:
    update = internal.StatusUpdate(status=status, uuid=status.uuid)
    status = update.status
    update.framework_id.value = task.framework.id
    update.slave_id.value = status.agent_id.value = agent.id
    update.timestamp = status.timestamp = status.timestamp or agent.clock.time()
    if executor := task.executor:
        update.executor_id.value = status.executor_id.value = executor.run.executor_id
        container = status.container_status
        if not container.HasField("container_id"):
            container.container_id.CopyFrom(executor.container_id())
        if executor.pid:
            container.executor_pid = executor.pid
            if executor.is_command and task.state == pb.TASK_STAGING:
                status.has_skipped_states = True
        if executor.image_digest:
            container.image_digest = executor.image_digest
        if not container.network_infos:
            if networks := agent.host.network_infos(executor.run):
                container.network_infos.extend(networks)
            else:
                container.network_infos.add().ip_addresses.add(ip_address=agent.ip)
    return update


def _as_kept(status: pb.TaskStatus) -> bytes:
    """Shorten a status for listings and registrations. The framework is sent the whole one."""
    kept = pb.TaskStatus()
    kept.CopyFrom(status)
    kept.ClearField("data")
    if len(encoded := kept.SerializeToString()) <= MAX_KEPT_STATUS_BYTES:
        return encoded
    small = {field.name: value for field, value in status.ListFields() if field.name in _SMALL_FIELDS}
    return pb.TaskStatus(message=status.message[:KEPT_MESSAGE_LENGTH] or None, **small).SerializeToString()


def _apply_status(agent: Agent, task: Task, status: pb.TaskStatus) -> None:
    earlier = task.statuses[:-1] if status.state == task.state else task.statuses
    task.statuses = [*earlier, _as_kept(status)][-MAX_STATUSES_KEPT:]
    task.state = status.state
    task.transition(TaskEvent.TERMINAL_UPDATE if task.ended else TaskEvent.LIVE_UPDATE)
    if task.received_at is not None and (status.state == pb.TASK_RUNNING or status.has_skipped_states):
        agent.launch_latency.observe(agent.clock.monotonic() - task.received_at)
        task.received_at = None
    if not task.ended:
        return
    agent.counts[_METRIC_OF[task.state]] += 1
    if executor := task.executor:
        del executor.tasks[task.id]
        if executor.phase is not ExecutorPhase.TERMINATED:
            container_resources.on_task_ended(agent, executor, task)
        executor.queue.pop(task.id, None)


def _advance_stream(agent: Agent, task: Task) -> None:
    """Send the task's next update or, if it has ended and has no more, move the task to the history."""
    resume(agent, task)
    if task.pending or not task.ended:
        checkpoints.save_task(agent, task)
        return
    framework = task.framework
    task.transition(TaskEvent.STREAM_CLOSED)
    checkpoints.forget_task(agent, framework.tasks.pop(task.id))
    if task.body:
        size = sum(map(len, [task.body, *task.statuses, task.executor.info if task.executor else b""]))
        framework.completed_tasks.add(task, task.state in FAILED_TASK_STATES, size)
    remove_framework_if_idle(agent, framework)
    end_drain_if_done(agent)


def _forward(agent: Agent, task: Task) -> bool:
    message, update = internal.StatusUpdateMessage(pid=agent.config.pid), next(iter(task.pending.values())).update
    is_small = len(update) <= budgets.SMALL_UPDATE_BYTES
    if not (is_small or budgets.may_send(agent, task.framework)):
        return False
    message.update.MergeFromString(update)
    message.update.latest_state = task.state
    if is_small:
        agent.send(message)
    else:
        budgets.send(agent, task.framework, message)
    return True
