"""The agent's state as the v1 operator API gives it."""

from collections.abc import Iterable, Iterator

from offerd.agent.durations import NANOSECONDS
from offerd.agent.records import Container, Executor, Framework, Task
from offerd.agent.state import Agent
from offerd.model.secrecy import shown_executors
from offerd.wire.documents import Parts
from offerd.wire.framing import field
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Response


def all_frameworks(agent: Agent) -> Iterator[Framework]:
    yield from agent.frameworks.values()
    yield from agent.completed_frameworks.values()


def is_queued(task: Task) -> bool:
    return task.executor is not None and task.id in task.executor.queue


def get_frameworks(agent: Agent) -> Parts:
    return Parts(
        frameworks=_entries(agent.frameworks.values()),
        completed_frameworks=_entries(agent.completed_frameworks.values()),
    )


def get_executors(agent: Agent) -> Parts:
    return Parts(
        executors=_entries(it for framework in agent.frameworks.values() for it in framework.executors.values()),
        completed_executors=_entries(it for framework in all_frameworks(agent) for it in framework.completed_executors),
    )


def _entries(records: Iterable[Framework | Executor]) -> list[bytes]:
    """Either kind of entry is its info, as field 1."""
    return [field(1, shown_executors[it.info] if isinstance(it, Executor) else it.info) for it in records]


def get_tasks(agent: Agent) -> Parts:
    live: dict[str, list[bytes]] = {f"{name}_tasks": [] for name in ("pending", "queued", "launched", "terminated")}
    for task in agent.tasks():
        if task.body:
            name = "terminated" if task.ended else "queued" if is_queued(task) else "launched"
            live[f"{name}_tasks"].append(task.message().SerializeToString())
    # These no longer change, so they can be encoded as the answer is sent.
    completed = [task for framework in all_frameworks(agent) for task in framework.completed_tasks]
    return Parts(**live, completed_tasks=(task.message().SerializeToString() for task in completed))


def get_state(agent: Agent) -> Parts:
    return Parts(get_tasks=get_tasks(agent), get_executors=get_executors(agent), get_frameworks=get_frameworks(agent))


def get_agent(agent: Agent) -> Response.GetAgent:
    started = pb.TimeInfo(nanoseconds=int(agent.drain_started_at * NANOSECONDS)) if agent.drain is not None else None
    return Response.GetAgent(agent_info=agent.info(), drain_config=agent.drain, estimated_drain_start_time=started)


def sandbox_paths(agent: Agent) -> dict[str, str]:
    """The real path of each listed executor's sandbox, by each path that names it."""
    paths = {}
    for framework in all_frameworks(agent):
        for executor in (*framework.completed_executors, *framework.executors.values()):
            real = agent.host.sandbox_path(executor.run)
            virtual = f"/frameworks/{framework.id}/executors/{executor.run.executor_id}/runs/latest"
            paths[real] = paths[f"{real.rpartition('/')[0]}/latest"] = paths[virtual] = real
    return paths


def containers(agent: Agent, *, nested: bool = False, standalone: bool = False) -> list[Executor | Container]:
    every = (agent.runs | agent.containers).values()
    return [it for it in every if (nested or not it.run.parent) and (standalone or it.run.agent_id)]


def executor_info(agent: Agent, record: Executor | Container) -> pb.ExecutorInfo | None:
    executor = agent.runs.get(record.run.container_id) or agent.runs.get(record.run.parent)
    return pb.ExecutorInfo.FromString(executor.info) if executor else None


def is_live(agent: Agent, record: Executor | Container) -> bool:
    return record.run.container_id in agent.runs or record.run.container_id in agent.containers


def container(agent: Agent, record: Executor | Container) -> Response.GetContainers.Container:
    """Of a live one. Statistics are read from the machine, so take many containers in slices."""
    container_id = record.container_id()
    entry = Response.GetContainers.Container(
        container_id=container_id,
        container_status=pb.ContainerStatus(container_id=container_id, executor_pid=record.pid or None),
        resource_statistics=agent.host.statistics(record.run),
    )
    if info := executor_info(agent, record):
        entry.framework_id.value, entry.executor_id.value = record.run.framework_id, record.run.executor_id
        entry.executor_name = info.name
    return entry
