"""A task's life in the master's books.

Its resources are free as soon as the agent says that it has ended. It stays listed until the framework acknowledges
that, and is then one of the framework's completed tasks.
"""

from offerd.master import events
from offerd.master.records import Executor, Framework, Listing, Task, TaskState
from offerd.master.state import Master
from offerd.master.statuses import Reason, about, master_status
from offerd.model.states import TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

MAX_STATUSES = 32  # In one task's history. Only a task that swings between two states reaches it.

_PROBE_REASONS = (pb.TaskStatus.REASON_TASK_CHECK_STATUS_UPDATED, pb.TaskStatus.REASON_TASK_HEALTH_CHECK_STATUS_UPDATED)


def add_task(master: Master, task: Task) -> None:
    task.agent.tasks[task.framework.id, task.id] = task
    if task.framework.tasks.setdefault(task.id, task) is not task:
        task.framework.shadowed_tasks[task] = None
    task.framework.task_counts[task.state] += 1
    master.stale_agents.add(task.agent)
    if master.watchers.streams:
        master.watchers.task_added(task)


def record_status(master: Master, task: Task, status: views.TaskStatus, latest_state: TaskState) -> None:
    """This empties the status's `data`, which may be large, so forward the status first."""
    record = views.Task.FromString(task.listing.encoded)
    if task.state not in TERMINAL_TASK_STATES:
        task.framework.task_counts[task.state] -= 1
        record.state = task.state = latest_state
        if latest_state in TERMINAL_TASK_STATES:
            release_task(master, task)
        _count(master, task.framework, latest_state, status)
    if task.accepted_at is not None and status.state == pb.TASK_RUNNING:
        master.launch_latency.observe(master.clock.monotonic() - task.accepted_at)
        task.accepted_at = None
    if uuid := status.uuid:
        record.status_update_state = task.update_state = status.state
        record.status_update_uuid = task.update_uuid = uuid
    history = record.statuses
    is_repeat = bool(history) and views.TaskStatus.FromString(history[-1]).state == status.state
    if master.watchers.streams and (not is_repeat or status.reason in _PROBE_REASONS):
        master.watchers.task_updated(task, status.SerializeToString())
    if is_repeat:
        del history[-1]
    elif len(history) >= MAX_STATUSES:
        del history[0]
    status.ClearField("data")
    history.append(status.SerializeToString())
    for earlier in master.earlier_listings.values():
        earlier.setdefault(task, task.listing)
    task.listing = Listing(record.SerializeToString())


def _count(master: Master, framework: Framework, state: TaskState, status: views.TaskStatus) -> None:
    framework.task_counts[state] += 1
    if state in TERMINAL_TASK_STATES or state == pb.TASK_UNREACHABLE:
        has_reason = status.HasField("reason") and status.state == state
        master.task_ends[state, status.source, status.reason if has_reason else None] += 1


def release_task(master: Master, task: Task) -> None:
    if task.holding:
        master.allocator.release(task.holding)
        task.holding = None
        master.stale_agents.add(task.agent)


def remove_task(master: Master, task: Task) -> None:
    release_task(master, task)
    del task.agent.tasks[task.framework.id, task.id]
    if task.framework.tasks.get(task.id) is task:
        del task.framework.tasks[task.id]
    else:
        del task.framework.shadowed_tasks[task]
    if task.agent.drain and not task.agent.tasks:
        master.on_agent_emptied(task.agent)


def unlist_unreachable(master: Master, agent_id: bytes) -> list[Task]:
    """Take an agent's tasks off their frameworks' lists of unreachable ones, and return those that were on them."""
    listed = [
        it for it in master.unreachable_tasks.pop(agent_id, ()) if it.framework.unreachable_tasks.get(it.id) is it
    ]
    for task in listed:
        del task.framework.unreachable_tasks[task.id]
    return listed


def complete_task(master: Master, task: Task) -> None:
    remove_task(master, task)
    task.framework.completed_tasks.append(task.listing)


def declare(
    master: Master, task: Task, state: TaskState, reason: Reason, message: str, since: pb.TimeInfo | None = None
) -> None:
    """Record a state that the master has decided on, and tell the framework."""
    subject = about(task.id, task.agent.id, task.executor_id, since)
    status = _tell(task.framework, master_status(master, task.framework, state, reason, message, subject))
    record_status(master, task, status, status.state)


def refuse_task(
    master: Master, framework: Framework, state: TaskState, reason: Reason, message: str, task: views.TaskInfo
) -> None:
    """Tell the framework of a task that was never launched."""
    subject = about(task.task_id, task.agent_id)
    status = _tell(framework, master_status(master, framework, state, reason, message, subject))
    _count(master, framework, status.state, status)


def _tell(framework: Framework, status: bytes) -> views.TaskStatus:
    framework.send(events.update(status))
    return views.TaskStatus.FromString(status)


def add_executor(master: Master, executor: Executor) -> None:
    executor.agent.executors.setdefault(executor.framework.id, {})[executor.spec.id] = executor
    executor.framework.executors[executor] = None
    master.stale_agents.add(executor.agent)


def remove_executor(master: Master, executor: Executor) -> None:
    master.allocator.release(executor.holding)
    executor.holding.owner = None
    siblings = executor.agent.executors[executor.framework.id]
    del siblings[executor.spec.id], executor.framework.executors[executor]
    if not siblings:
        del executor.agent.executors[executor.framework.id]
    master.stale_agents.add(executor.agent)
