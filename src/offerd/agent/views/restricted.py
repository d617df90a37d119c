"""The agent as far as one principal may see it.

The functions that answer reads are given an `AgentView`, and never the agent. A view has only the fields that are
listed here, so what is added to the agent or to a framework's record stays hidden until it is listed, with its rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from offerd.agent.host import Run
from offerd.agent.protocol import operations
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import ApiContainer, Executor, Framework, Task
from offerd.model.access.evaluator import Permits
from offerd.model.access.role_visibility import sees_resources, visible_info, visible_resources
from offerd.model.resources.algebra import Resources
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.statistics_pb2 import ResourceStatistics


@dataclass(frozen=True, slots=True)
class FrameworkView:
    id: str
    info: bytes
    executors: list[Executor]
    completed_executors: list[Executor]
    tasks: list[Task]
    completed_tasks: list[Task]


@dataclass(frozen=True, slots=True)
class AgentView:
    """The lists are functions, so that a read pays only for those that it shows."""

    pid: str
    master: str
    started_at: float
    drain: pb.DrainConfig | None
    drain_started_at: float
    info: pb.AgentInfo
    total: Resources
    shows_commands: bool
    visible: Callable[[Resources], Resources]
    frameworks: Callable[[], list[FrameworkView]]
    completed_frameworks: Callable[[], list[FrameworkView]]
    operations: Callable[[], list[pb.Operation]]
    containers: Callable[[], list[Executor | ApiContainer]]
    # These take records that the lists above have given.
    is_live: Callable[[Executor | ApiContainer], bool]
    executor_of: Callable[[Executor | ApiContainer], Executor | None]
    sandbox_path: Callable[[Run], str]
    network_infos: Callable[[Run], Sequence[pb.NetworkInfo]]
    statistics: Callable[[Run], ResourceStatistics]


def restrict(agent: Agent, permits: Permits | None, shows_commands: bool = True) -> AgentView:
    """The agent as these permits allow it to be seen. Without permits nothing is restricted, and the view has all."""

    def visible(resources: Resources) -> Resources:
        return visible_resources(permits, resources) if permits else resources

    return AgentView(
        pid=agent.config.pid,
        master=agent.config.master,
        started_at=agent.started_at,
        drain=agent.drain,
        drain_started_at=agent.drain_started_at,
        info=visible_info(permits, agent.info()) if permits else agent.info(),
        total=visible(agent.total),
        shows_commands=shows_commands,
        visible=visible,
        frameworks=lambda: _frameworks(agent.frameworks, permits),
        completed_frameworks=lambda: _frameworks(agent.completed_frameworks, permits),
        operations=lambda: [it for it in operations.listed(agent) if not permits or sees_resources(permits, it.info)],
        containers=lambda: _containers(agent, permits),
        is_live=agent.is_live,
        executor_of=lambda record: _executor_of(agent, record),
        sandbox_path=agent.host.sandbox_path,
        network_infos=agent.host.network_infos,
        statistics=agent.host.statistics,
    )


def user_of(executor: Executor) -> str:
    """The user that was asked for, whether or not the agent switches to it."""
    if executor.user is not None:
        return executor.user
    return pb.ExecutorInfo.FromString(executor.info).command.user or _user_of_framework(executor.framework)


def owner_of(framework: Framework) -> str:
    return pb.FrameworkInfo.FromString(framework.info).principal


def _user_of_framework(framework: Framework) -> str:
    return pb.FrameworkInfo.FromString(framework.info).user


def _frameworks(frameworks: dict[str, Framework], permits: Permits | None) -> list[FrameworkView]:
    return [
        _framework(framework, permits)
        for framework in frameworks.values()
        if not permits or permits.allow("view_frameworks", _user_of_framework(framework), owner_of(framework))
    ]


def _framework(framework: Framework, permits: Permits | None) -> FrameworkView:
    user, owner = _user_of_framework(framework), owner_of(framework)
    rules = permits if permits and not permits.allow_all("view_executors", "view_tasks") else None

    def sees_task(task: Task) -> bool:
        return not rules or rules.allow("view_tasks", pb.Task.FromString(task.body).user or user, owner)

    def sees_executor(executor: Executor) -> bool:
        return not rules or rules.allow("view_executors", user_of(executor), owner)

    return FrameworkView(
        id=framework.id,
        info=framework.info,
        executors=list(filter(sees_executor, framework.executors.values())),
        completed_executors=list(filter(sees_executor, framework.completed_executors)),
        tasks=list(filter(sees_task, framework.tasks.values())),
        completed_tasks=list(filter(sees_task, framework.completed_tasks)),
    )


def _containers(agent: Agent, permits: Permits | None) -> list[Executor | ApiContainer]:
    def is_visible(record: Executor | ApiContainer) -> bool:
        if not permits:
            return True
        if executor := _executor_of(agent, record):
            return permits.allow("view_containers", user_of(executor), owner_of(executor.framework))
        return not record.run.agent_id and permits.allow("view_standalone_containers")

    every: list[Executor | ApiContainer] = [*agent.executors.values(), *agent.containers.values()]
    return list(filter(is_visible, every))


def _executor_of(agent: Agent, record: Executor | ApiContainer) -> Executor | None:
    return agent.executors.get(record.run.container_id) or agent.executors.get(record.run.parent)
