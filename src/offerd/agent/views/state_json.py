"""`/state`, in Mesos's shape. What it lists is fixed when it is asked, and rendered piece by piece."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from offerd.agent.master_link import CAPABILITIES
from offerd.agent.state.lifecycles import TaskPhase
from offerd.agent.state.records import Capability, Executor, Task
from offerd.agent.views.restricted import AgentView, FrameworkView
from offerd.model import legacy_json
from offerd.model.legacy_json import Json, by_reservation, full_resources_json, resources_json, task_json
from offerd.model.resources.algebra import Resources
from offerd.model.resources.decoding import from_messages
from offerd.model.services import host_of
from offerd.wire.json.pieces import json_list, json_object
from offerd.wire.json.rendering import fragment
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Pieces


class _ExecutorSnapshot(NamedTuple):
    executor: Executor
    directory: str
    resources: Resources
    tasks: dict[str, list[bytes]]  # By the key under which they are listed.


class _FrameworkSnapshot(NamedTuple):
    info: bytes
    executors: list[_ExecutorSnapshot]
    completed_executors: list[_ExecutorSnapshot]


def state(agent: AgentView, common: Json) -> Pieces:
    live = [_snapshot(agent, framework) for framework in agent.frameworks()]
    completed = [_snapshot(agent, framework) for framework in agent.completed_frameworks()]
    allocated = Resources.sum(executor.resources for framework in live for executor in framework.executors)
    head = common | _identity(agent) | _resources(agent.total, agent.visible(allocated))
    frameworks = {"frameworks": live, "completed_frameworks": completed}
    return json_object(head, **{key: json_list(map(_framework, some)) for key, some in frameworks.items()})


def _identity(agent: AgentView) -> Json:
    members = legacy_json.agent_info_json(agent.info)
    if agent.drain is not None:
        started = int(agent.drain_started_at)
        members = members | {"drain_config": fragment(agent.drain), "estimated_drain_start_time_seconds": started}
    return members | {
        "start_time": agent.started_at,
        "pid": agent.pid,
        "capabilities": [pb.AgentInfo.Capability.Type.Name(capability.type) for capability in CAPABILITIES],
        "master_hostname": host_of(agent.master),
        "resource_providers": [],
    }


def _resources(total: Resources, allocated: Resources) -> Json:
    reserved, unreserved = by_reservation(total), total.filter(lambda kind: not kind.reserved)
    return {
        "resources": resources_json(total),
        "reserved_resources": {role: resources_json(part) for role, part in reserved.items()},
        "unreserved_resources": resources_json(unreserved),
        "reserved_resources_full": {role: full_resources_json(part) for role, part in reserved.items()},
        "unreserved_resources_full": full_resources_json(unreserved),
        "reserved_resources_allocated": {role: resources_json(it) for role, it in by_reservation(allocated).items()},
        "unreserved_resources_allocated": resources_json(allocated.filter(lambda kind: not kind.reserved)),
    }


def _snapshot(agent: AgentView, framework: FrameworkView) -> _FrameworkSnapshot:
    tasks: defaultdict[Executor | None, list[Task]] = defaultdict(list)
    for task in chain(framework.completed_tasks, framework.tasks):
        tasks[task.executor and (task.executor.parent or task.executor)].append(task)
    return _FrameworkSnapshot(
        framework.info,
        [_executor_snapshot(agent, executor, tasks[executor]) for executor in framework.executors],
        [_executor_snapshot(agent, executor, tasks[executor]) for executor in framework.completed_executors],
    )


def _executor_snapshot(agent: AgentView, executor: Executor, tasks: list[Task]) -> _ExecutorSnapshot:
    listed: dict[str, list[bytes]] = {"tasks": [], "queued_tasks": [], "completed_tasks": []}
    used = [from_messages(pb.ExecutorInfo.FromString(executor.info).resources)]
    for task in tasks:
        key = "completed_tasks" if task.ended else "queued_tasks" if task.phase is TaskPhase.QUEUED else "tasks"
        listed[key].append(task.encoded())
        used += [task.resources] if task.has_resources else ()
    return _ExecutorSnapshot(executor, agent.sandbox_path(executor.run), Resources.sum(used), listed)


def _framework(snapshot: _FrameworkSnapshot) -> Pieces:
    info = pb.FrameworkInfo.FromString(snapshot.info)
    members: Json = {"id": info.id.value}
    members |= {name: getattr(info, name) for name in ("name", "user", "failover_timeout", "checkpoint", "hostname")}
    if info.HasField("principal"):
        members["principal"] = info.principal
    multi_role = any(capability.type == Capability.MULTI_ROLE for capability in info.capabilities)
    members |= {"roles": info.roles[:]} if multi_role else {"role": info.role}
    executors = {"executors": snapshot.executors, "completed_executors": snapshot.completed_executors}
    return json_object(members, **{key: json_list(map(_executor, some)) for key, some in executors.items()})


def _executor(snapshot: _ExecutorSnapshot) -> Pieces:
    info = pb.ExecutorInfo.FromString(snapshot.executor.info)
    described = legacy_json.executor_json(info)
    members = {key: described[key] for key in ("name", "role", "labels", "type") if key in described} | {
        "id": info.executor_id.value,
        "source": info.source,
        "container": snapshot.executor.run.container_id,
        "directory": snapshot.directory,
        "resources": resources_json(snapshot.resources),
    }
    return json_object(members, **{key: json_list(map(task_json, tasks)) for key, tasks in snapshot.tasks.items()})
