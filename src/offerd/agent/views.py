"""The agent's state as the v1 operator API gives it."""

from collections.abc import Iterator

from offerd.agent.environment import NANOSECONDS
from offerd.agent.records import Executor, Framework, Task
from offerd.agent.state import Agent
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Response


def all_frameworks(agent: Agent) -> Iterator[Framework]:
    yield from agent.frameworks.values()
    yield from agent.completed_frameworks.values()


def is_queued(task: Task) -> bool:
    return task.executor is not None and task.id in task.executor.queue


def get_frameworks(agent: Agent) -> Response.GetFrameworks:
    listing = Response.GetFrameworks()
    for framework in all_frameworks(agent):
        entries = listing.frameworks if framework.id in agent.frameworks else listing.completed_frameworks
        entries.add().framework_info.MergeFromString(framework.info)
    return listing


def get_executors(agent: Agent) -> Response.GetExecutors:
    listing = Response.GetExecutors()
    for framework in all_frameworks(agent):
        for executor in framework.executors.values():
            listing.executors.add().executor_info.MergeFromString(executor.info)
        for executor in framework.completed_executors:
            listing.completed_executors.add().executor_info.MergeFromString(executor.info)
    return listing


def get_tasks(agent: Agent) -> Response.GetTasks:
    listing = Response.GetTasks()
    for task in agent.tasks():
        if task.body:
            live = listing.queued_tasks if is_queued(task) else listing.launched_tasks
            (listing.terminated_tasks if task.ended else live).append(task.message())
    for framework in all_frameworks(agent):
        listing.completed_tasks.extend(task.message() for task in framework.completed_tasks)
    return listing


def get_state(agent: Agent) -> Response.GetState:
    return Response.GetState(
        get_tasks=get_tasks(agent), get_executors=get_executors(agent), get_frameworks=get_frameworks(agent)
    )


def get_agent(agent: Agent) -> Response.GetAgent:
    started = pb.TimeInfo(nanoseconds=int(agent.drain_started_at * NANOSECONDS)) if agent.drain is not None else None
    return Response.GetAgent(agent_info=agent.info(), drain_config=agent.drain, estimated_drain_start_time=started)


def sandbox_paths(agent: Agent) -> dict[str, str]:
    """The real path of each listed executor's sandbox, by itself and by its virtual path."""
    paths = {}
    for framework in all_frameworks(agent):
        for executor in (*framework.completed_executors, *framework.executors.values()):
            real = agent.host.sandbox_path(executor.run)
            paths[real] = paths[f"/frameworks/{framework.id}/executors/{executor.run.executor_id}/runs/latest"] = real
    return paths


def containers(agent: Agent, *, nested: bool) -> list[Executor]:
    return [executor for executor in agent.runs.values() if nested or not executor.parent]


def container(agent: Agent, executor: Executor) -> Response.GetContainers.Container:
    """Statistics are read from the machine, so take many containers in slices. One that has ended has none."""
    run, container_id = executor.run, executor.container_id()
    return Response.GetContainers.Container(
        framework_id=pb.FrameworkID(value=run.framework_id),
        executor_id=pb.ExecutorID(value=run.executor_id),
        executor_name=pb.ExecutorInfo.FromString(executor.info).name,
        container_id=container_id,
        container_status=pb.ContainerStatus(container_id=container_id, executor_pid=executor.pid or None),
        resource_statistics=agent.host.statistics(run) if run.container_id in agent.runs else None,
    )
