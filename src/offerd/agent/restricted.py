"""The agent as far as the ACLs let one principal see it."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from offerd.agent.records import Executor, Framework, Task
from offerd.agent.state import Agent
from offerd.model.acls import Permits
from offerd.model.role_sight import sees_resources, visible_info, visible_resources
from offerd.wire.proto import mesos_pb2 as pb

_VIEWS = (
    "view_frameworks",
    "view_executors",
    "view_tasks",
    "view_containers",
    "view_standalone_containers",
    "view_roles",
)

T = TypeVar("T")


class _Visible(dict[str, T]):
    """Containers are measured in slices, and one that has ended meanwhile must no longer count as there."""

    def __init__(self, every: dict[str, T], is_visible: Callable[[T], bool]) -> None:
        super().__init__((key, it) for key, it in every.items() if is_visible(it))
        self._every = every

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) and key in self._every


def restrict(agent: Agent, permits: Permits) -> Agent:
    """A copy, only to read from."""
    if permits.allow_all(*_VIEWS):
        return agent
    seen = copy.copy(agent)
    seen.frameworks = _frameworks(agent.frameworks, permits)
    seen.completed_frameworks = _frameworks(agent.completed_frameworks, permits)
    seen.runs = _Visible(agent.runs, lambda it: permits.allow("view_containers", user_of(it)))
    seen.containers = _Visible(
        agent.containers,
        lambda it: it.run.parent in seen.runs if it.run.agent_id else permits.allow("view_standalone_containers"),
    )
    seen.total = visible_resources(permits, agent.total)
    seen.config = replace(agent.config, info=visible_info(permits, agent.config.info))
    seen.operations = {
        key: it
        for key, it in agent.operations.items()
        if sees_resources(permits, pb.Operation.FromString(it.body).info)
    }
    return seen


def user_of(executor: Executor) -> str:
    """The user that was asked for, whether or not the agent switches to it."""
    if executor.user is not None:
        return executor.user
    return pb.ExecutorInfo.FromString(executor.info).command.user or _user_of_framework(executor.framework)


def _user_of_framework(framework: Framework) -> str:
    return pb.FrameworkInfo.FromString(framework.info).user


def _frameworks(frameworks: dict[str, Framework], permits: Permits) -> dict[str, Framework]:
    visible = (it for it in frameworks.values() if permits.allow("view_frameworks", _user_of_framework(it)))
    return {framework.id: _framework(framework, permits) for framework in visible}


def _framework(framework: Framework, permits: Permits) -> Framework:
    if permits.allow_all("view_executors", "view_tasks"):
        return framework
    user = _user_of_framework(framework)

    def sees_task(task: Task) -> bool:
        return permits.allow("view_tasks", pb.Task.FromString(task.body).user or user)

    def sees_executor(executor: Executor) -> bool:
        return permits.allow("view_executors", user_of(executor))

    return replace(
        framework,
        executors={key: it for key, it in framework.executors.items() if sees_executor(it)},
        completed_executors=deque(filter(sees_executor, framework.completed_executors)),
        tasks={key: it for key, it in framework.tasks.items() if sees_task(it)},
        completed_tasks=deque(filter(sees_task, framework.completed_tasks)),
    )
