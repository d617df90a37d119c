"""The tasks of unreachable agents. Each is listed by its framework and by its agent's ID, or by neither."""

from offerd.master.records import Task
from offerd.master.state import Master
from offerd.model.states import TERMINAL_TASK_STATES


def list_unreachable(master: Master, task: Task) -> None:
    """One too many puts out its framework's oldest."""
    listed = task.framework.unreachable_tasks
    if namesake := listed.get(task.id):
        _forget(master, namesake)
    listed[task.id] = task
    master.unreachable_tasks.setdefault(task.agent.id, {})[task] = None
    if len(listed) > master.settings.max_unreachable_tasks_per_framework:
        _forget(master, next(iter(listed.values())))


def complete_unreachable(master: Master, task: Task) -> None:
    """Once its end has been declared."""
    _forget(master, task)
    task.framework.completed_tasks.append(task.listing)


def forget_unreachable(master: Master, agent_id: bytes) -> None:
    """The agent is back, with its own word on what it runs, or is itself forgotten."""
    for task in list(master.unreachable_tasks.get(agent_id, ())):
        _forget(master, task)


def _forget(master: Master, task: Task) -> None:
    neighbours = master.unreachable_tasks[task.agent.id]
    del neighbours[task], task.framework.unreachable_tasks[task.id]
    if not neighbours:
        del master.unreachable_tasks[task.agent.id]
    if task.state not in TERMINAL_TASK_STATES:
        task.framework.task_counts[task.state] -= 1
