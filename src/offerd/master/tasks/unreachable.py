"""The tasks of unreachable agents. Each is listed by its framework and by its agent's ID, or by neither."""

from collections.abc import Container

from offerd.master.registry.tables import TaskKey
from offerd.master.state.master import Master
from offerd.master.state.records import Capability, Task, TaskState
from offerd.master.tasks.accounting import declare_state, list_completed
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb


def list_unreachable(master: Master, task: Task) -> None:
    """List a task as unreachable. Beyond the limit, its framework's oldest unreachable task is forgotten."""
    listed = task.framework.unreachable_tasks
    if namesake := listed.get(task.id):
        _forget(master, namesake)
    listed[task.id] = task
    master.agents.unreachable_tasks.setdefault(task.agent.id, {})[task] = None
    if len(listed) > master.settings.max_unreachable_tasks_per_framework:
        _forget(master, next(iter(listed.values())))


def complete_unreachable(master: Master, task: Task) -> None:
    """Move an unreachable task, whose end has been recorded, to its framework's history."""
    _forget(master, task)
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
        _forget(master, task)
        if is_missing and task.state in TERMINAL_TASK_STATES:
            list_completed(task)


def _forget(master: Master, task: Task) -> None:
    neighbours = master.agents.unreachable_tasks[task.agent.id]
    del neighbours[task], task.framework.unreachable_tasks[task.id]
    if not neighbours:
        del master.agents.unreachable_tasks[task.agent.id]
    if task.state not in TERMINAL_TASK_STATES:
        task.framework.task_counts[task.state] -= 1
