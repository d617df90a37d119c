"""Mesos's default executor, as a behaviour of the agent.

Each task of a group is a command task in a container nested in the executor's. When one fails or is killed, the rest
of its group is killed; one that finishes leaves them running. The executor ends with its last task.
"""

from collections.abc import Sequence

from offerd.agent import container_resources
from offerd.agent.executors import command_executor, runs
from offerd.agent.executors.environment import user_for
from offerd.agent.host import ProcessReport
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import ExecutorEvent, ExecutorPhase
from offerd.agent.state.records import Executor, ExecutorKind, KillCause, Task, Termination
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire.proto import mesos_pb2 as pb


def add_child(agent: Agent, parent: Executor, task: pb.TaskInfo, group: str) -> Executor:
    child = Executor(
        run=parent.run._replace(container_id=agent.new_container_id(), parent=parent.run.container_id),
        framework=parent.framework,
        info=command_executor.executor_info(task).SerializeToString(),
        user=user_for(agent, task.command, parent),
        kind=ExecutorKind.COMMAND,
        phase=ExecutorPhase.RUNNING,
        shutdown_grace=parent.shutdown_grace,
        parent=parent,
        group=group,
        shares_limits=task.container.linux_info.share_cgroups and not task.limits,
    )
    return agent.add_executor(child)


def open_sandboxes(agent: Agent, parent: Executor, tasks: Sequence[Task]) -> None:
    """Open the nested container of each task. Raises `HostError`."""
    checkpoints.save_executor(agent, parent)
    for task in tasks:
        if child := task.executor:
            agent.host.open_sandbox(child.run, child.user)
            agent.host.name_task(child.run, task.id)
            container_resources.apply(agent, child)


def on_process(agent: Agent, child: Executor, report: ProcessReport) -> None:
    [task], parent = child.tasks.values(), child.parent
    command_executor.on_process(agent, child, report)
    if report.running or parent is None:
        return
    if not parent.children:
        runs.finish(agent, parent, Termination(pb.TASK_FINISHED), 0)
    elif task.state != pb.TASK_FINISHED:
        cause = KillCause(f"task '{task.id}' of its group ended as {TASK_STATE_NAMES[task.state]}")
        for sibling in parent.children.values():
            if sibling.group == child.group and not sibling.termination:
                command_executor.stop(agent, sibling, sibling.kill_grace, cause)


def shut_down(agent: Agent, parent: Executor) -> None:
    parent.transition(ExecutorEvent.STOP_ORDERED)
    checkpoints.save_executor(agent, parent)
    for child in parent.children.values():
        command_executor.stop(agent, child, min(child.kill_grace, parent.shutdown_grace))
