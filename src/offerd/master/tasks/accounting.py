"""Adds, updates and removes the master's records of tasks and executors.

A task's resources are free as soon as its agent says that it has ended. The task stays listed until the framework
acknowledges that update, and then becomes one of the framework's completed tasks. An unreachable task is listed both by
its framework and under its agent's ID.
"""

from collections.abc import Container

from offerd.allocator import Allocation
from offerd.master.registry.tables import TaskKey
from offerd.master.state.master import Master
from offerd.master.state.records import Capability, Executor, Framework, Task, TaskListing, TaskState
from offerd.master.tasks.size_limits import MAX_STATUS_BYTES, MAX_STATUSES, kept_status
from offerd.master.tasks.statuses import Reason, Status, send_status, status_subject
from offerd.model.identifiers import UUID_BYTES
from offerd.model.tasks import FAILED_TASK_STATES, TERMINAL_TASK_STATES
from offerd.wire.framing import field_head, heads
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.master_pb2 import Event

_PROBE_REASONS = (pb.TaskStatus.REASON_TASK_CHECK_STATUS_UPDATED, pb.TaskStatus.REASON_TASK_HEALTH_CHECK_STATUS_UPDATED)
_COUNTED_ENDS = TERMINAL_TASK_STATES | {pb.TASK_UNREACHABLE}
_status_head = heads(pb.Task.STATUSES_FIELD_NUMBER)
_UUID_HEAD = field_head(pb.Task.STATUS_UPDATE_UUID_FIELD_NUMBER, UUID_BYTES)
_STATES = {it: views.Task(state=it).SerializeToString() for it in pb.TaskState.values()}
_UPDATE_HEADS = {
    it: views.Task(status_update_state=it).SerializeToString() + _UUID_HEAD for it in pb.TaskState.values()
}


def add_task(master: Master, task: Task) -> None:
    framework = task.framework
    task.agent.tasks[framework.id, task.id] = task
    if framework.tasks.setdefault(task.id, task) is not task:
        framework.shadowed_tasks[task] = None
    framework.task_counts[task.state] += 1
    if task.allocation and task.allocation.owner is task:
        task.meter = master.usage.start(framework, task.allocation)
    if master.subscribers.streams:
        master.subscribers.publish("TASK_ADDED", task=task.listing.encoded)


def record_status(master: Master, task: Task, status: Status, latest_state: "TaskState | None" = None) -> None:
    """Record a status, as the framework got it. Its UUID, if it has one, must be valid.

    Changed fields are appended to the task's encoded listing without parsing it, since protobuf takes a field's last
    value.
    """
    listing, state, sent = task.listing, status.state, status.encoded
    encoded = listing.encoded
    if latest_state is None:
        latest_state = state
    if task.state not in TERMINAL_TASK_STATES:
        counts = task.framework.task_counts
        counts[task.state] -= 1
        counts[latest_state] += 1
        task.state = latest_state
        if latest_state in TERMINAL_TASK_STATES:
            release_task(master, task)
        if latest_state in _COUNTED_ENDS:
            _count_end(master, latest_state, status)
    if task.accepted_at is not None and (state == pb.TASK_RUNNING or status.has_skipped_states):
        now = master.clock.monotonic()
        master.metrics.launch_latency.observe(now - task.accepted_at)
        task.accepted_at = None
        if task.timer:
            task.running_since = now
    update = b""
    if uuid := status.uuid:
        task.update_state, task.update_uuid = state, uuid if state in TERMINAL_TASK_STATES else b""
        update = _UPDATE_HEADS[state] + uuid
    if task.status_count is None:
        statuses = views.ShownTask.FromString(encoded).statuses
        task.status_count, task.listed_state = len(statuses), statuses[-1].state if statuses else None
    is_repeat, task.listed_state = task.listed_state == state, state
    if master.subscribers.streams and (not is_repeat or status.reason in _PROBE_REASONS):
        head = Event.TaskUpdated(state=task.state).SerializePartialToString()
        master.subscribers.publish("TASK_UPDATED", head, framework_id=task.framework.id, status=sent)
    if is_repeat or task.status_count >= MAX_STATUSES:
        encoded = _without_status(encoded, -1 if is_repeat else 0)
    else:
        task.status_count += 1
    if status.has_data or len(sent) > MAX_STATUS_BYTES:
        sent = kept_status(views.TaskStatus.FromString(sent))
    if master.earlier_listings:
        for earlier in master.earlier_listings.values():
            earlier.setdefault(task, listing)
    encoded = b"".join((encoded, _STATES[task.state], _status_head(len(sent)), sent, update))
    task.listing = TaskListing(encoded, listing.user)


def _without_status(encoded: bytes, place: int) -> bytes:
    record = views.Task.FromString(encoded)
    del record.statuses[place]
    return record.SerializeToString()


def _count_end(master: Master, state: TaskState, status: Status) -> None:
    master.metrics.task_ends[state, status.source, status.reason if status.state == state else None] += 1


def release_task(master: Master, task: Task) -> None:
    if task.allocation:
        if not (task.series and _pass_on(task, task.allocation, task.series)):
            master.allocator.release(task.allocation)
        task.allocation = None
        if task.meter:
            master.usage.stop(task.meter)
            task.meter = None
        if task.timer:
            task.timer.cancel()
            task.timer = None
        if task.kill and task.agent.connected:  # On a disconnected agent, the task may still be running.
            master.registry.kills.discard(task.agent.id, (task.framework.id, task.id))
        if task.agent.drain and (task.agent.drain.config.force or task in task.agent.notices):
            master.check_drain_soon(task.agent)


def _pass_on(task: Task, allocation: Allocation, series: list[Task]) -> bool:
    """Take a task out of its series. Returns whether others remain, which then keep the allocation."""
    series.remove(task)
    task.series = None
    if series and allocation.owner is task:
        allocation.owner, series[0].meter, task.meter = series[0], task.meter, None
    return bool(series)


def remove_task(master: Master, task: Task) -> None:
    agent, framework = task.agent, task.framework
    if task.allocation:
        release_task(master, task)
    del agent.tasks[framework.id, task.id]
    if task in framework.shadowed_tasks:
        del framework.shadowed_tasks[task]
    else:
        del framework.tasks[task.id]
    if agent.drain and not agent.tasks:
        master.check_drain_soon(agent)


def complete_task(master: Master, task: Task) -> None:
    remove_task(master, task)
    list_completed(task)


def list_completed(task: Task) -> None:
    """Add the task to its framework's history. A kill that nobody asked for counts there as a failure."""
    framework = task.framework
    was_killed_unasked = task.state == pb.TASK_KILLED and not (task.kill or framework.removed)
    failed = task.state in FAILED_TASK_STATES or was_killed_unasked
    framework.completed_tasks.add(task.listing, failed, len(task.listing.encoded))


def declare_state(
    master: Master, task: Task, state: TaskState, reason: Reason, message: str, since: pb.TimeInfo | None = None
) -> None:
    """Record a task state that the master itself has decided on, and tell the framework."""
    subject = status_subject(task.id, task.agent.id, task.executor_id, since)
    record_status(master, task, send_status(master, task.framework, state, reason, message, subject))


def refuse_task(
    master: Master, framework: Framework, state: TaskState, reason: Reason, message: str, task: views.TaskInfo
) -> None:
    """Tell the framework of a task that was never launched."""
    subject = status_subject(task.task_id, task.agent_id)
    status = send_status(master, framework, state, reason, message, subject)
    framework.task_counts[status.state] += 1
    _count_end(master, status.state, status)


def add_executor(master: Master, executor: Executor) -> None:
    executor.agent.executors.setdefault(executor.framework.id, {})[executor.spec.id] = executor
    executor.framework.executors[executor] = None
    executor.meter = master.usage.start(executor.framework, executor.allocation)


def remove_executor(master: Master, executor: Executor) -> None:
    master.allocator.release(executor.allocation)
    master.usage.stop(executor.meter)
    siblings = executor.agent.executors[executor.framework.id]
    del siblings[executor.spec.id], executor.framework.executors[executor]
    if not siblings:
        del executor.agent.executors[executor.framework.id]


def list_unreachable(master: Master, task: Task) -> None:
    """List a task as unreachable. Beyond the limit, its framework's oldest unreachable task is forgotten."""
    listed = task.framework.unreachable_tasks
    if same_id := listed.get(task.id):
        _unlist(master, same_id)
    listed[task.id] = task
    master.agents.unreachable_tasks.setdefault(task.agent.id, {})[task] = None
    if len(listed) > master.settings.max_unreachable_tasks_per_framework:
        _unlist(master, next(iter(listed.values())))


def complete_unreachable(master: Master, task: Task) -> None:
    """Move an unreachable task, whose end has been recorded, to its framework's history."""
    _unlist(master, task)
    list_completed(task)


def forget_unreachable(
    master: Master, agent_id: bytes, state: TaskState, message: str, reported: Container[TaskKey] = ()
) -> None:
    """Stop listing the unreachable tasks of an agent that has returned or is forgotten.

    Tasks that are not among the `reported` ones get `state` as their last update.
    """
    for task in list(master.agents.unreachable_tasks.get(agent_id, ())):
        framework = task.framework
        # Without PARTITION_AWARE it was told TASK_LOST. If it reused the ID, the update would seem the new task's.
        is_waiting = Capability.PARTITION_AWARE in framework.capabilities and task.id not in framework.tasks
        is_missing = (framework.id, task.id) not in reported
        if is_missing and is_waiting:
            declare_state(master, task, state, pb.TaskStatus.REASON_RECONCILIATION, message)
        _unlist(master, task)
        if is_missing and task.state in TERMINAL_TASK_STATES:
            list_completed(task)


def _unlist(master: Master, task: Task) -> None:
    neighbours = master.agents.unreachable_tasks[task.agent.id]
    del neighbours[task], task.framework.unreachable_tasks[task.id]
    if not neighbours:
        del master.agents.unreachable_tasks[task.agent.id]
    if task.state not in TERMINAL_TASK_STATES:
        task.framework.task_counts[task.state] -= 1
