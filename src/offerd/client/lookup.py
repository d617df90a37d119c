"""Finding any framework's task by what an operator types."""

from collections.abc import Sequence
from dataclasses import dataclass

from offerd.client.operator import Operator
from offerd.model.errors import ConflictError, NotFoundError
from offerd.model.states import TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call

MAX_SHOWN = 5


@dataclass(frozen=True)
class FoundTask:
    id: str
    state: str
    ended: bool
    agent_url: str
    sandbox: str  # The path under which its agent serves its files.
    container_id: pb.ContainerID | None  # Its updates name it, so None before the first.


async def find_task(operator: Operator, text: str, framework_id: str = "") -> FoundTask:
    """By its ID, else the start of its ID, else its name. Of the tasks that have had one ID, the last counts."""
    listed = (await operator.call(Call(type=Call.GET_TASKS))).get_tasks
    tasks = [*listed.completed_tasks, *listed.unreachable_tasks, *listed.tasks]
    task = _choose([it for it in tasks if framework_id in ("", it.framework_id.value)], text)
    task_id, agent_id = task.task_id.value, task.agent_id.value
    if not (url := await operator.agent_url(agent_id)):
        raise NotFoundError(f"Task {task_id!r} was on the agent {agent_id}, which is not in the cluster now.")
    named = (it.container_status for it in reversed(task.statuses) if it.container_status.HasField("container_id"))
    container_id = next((it.container_id for it in named), None)
    ended = task.state in TERMINAL_TASK_STATES
    return FoundTask(task_id, TASK_STATE_NAMES[task.state], ended, url, _sandbox(task, container_id), container_id)


def _choose(tasks: Sequence[pb.Task], text: str) -> pb.Task:
    matches = [it for it in tasks if it.task_id.value == text]
    if matches:  # Several frameworks may have used the ID, and one that has ended is seldom meant.
        matches = [it for it in matches if it.state not in TERMINAL_TASK_STATES] or matches
    matches = matches or [it for it in tasks if it.task_id.value.startswith(text)]
    matches = matches or [it for it in tasks if it.name == text]
    distinct = {(it.framework_id.value, it.task_id.value): it for it in matches}
    if not distinct:
        raise NotFoundError(f"The master knows no task whose ID starts with {text!r}, or that has this name.")
    if len(distinct) == 1:
        return distinct.popitem()[1]
    is_one_id = len({task_id for _, task_id in distinct}) == 1
    choices = [framework if is_one_id else repr(task_id) for framework, task_id in reversed(distinct)]
    shown = ", ".join(choices[:MAX_SHOWN]) + ", ..." * (len(choices) > MAX_SHOWN)
    remedy = "Choose a --framework" if is_one_id else "Give more of the ID"
    raise ConflictError(f"{text!r} matches {len(distinct)} tasks. {remedy}: {shown}")


def _sandbox(task: pb.Task, container_id: pb.ContainerID | None) -> str:
    runs = f"/frameworks/{task.framework_id.value}/executors/{task.executor_id.value or task.task_id.value}/runs"
    if container_id is None:
        return f"{runs}/latest"
    if container_id.HasField("parent"):
        return f"{runs}/{container_id.parent.value}/containers/{container_id.value}"
    return f"{runs}/{container_id.value}"
