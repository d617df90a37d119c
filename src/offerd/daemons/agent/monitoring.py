"""What monitors read: `/containers`, `/monitor/statistics` and GET_CONTAINERS."""

import asyncio
from collections.abc import AsyncIterator

from offerd.agent import views
from offerd.agent.records import Executor
from offerd.agent.state import Agent
from offerd.daemons.common_routes import legacy_json
from offerd.model.legacy_json import Json
from offerd.net.http import Request, Response
from offerd.wire.json_out import fragment
from offerd.wire.proto import agent_pb2
from offerd.wire.proto import mesos_pb2 as pb

CONTAINERS_PER_SLICE = 32  # Statistics are read from the machine, and other work goes on between slices.

Container = agent_pb2.Response.GetContainers.Container


async def get_containers(agent: Agent, *, nested: bool) -> agent_pb2.Response.GetContainers:
    measured = _measure(agent, views.containers(agent, nested=nested))
    return agent_pb2.Response.GetContainers(containers=[container async for _, container in measured])


async def containers(agent: Agent, request: Request) -> Response:
    query = request.query
    listed = views.containers(agent, nested=query.get("show_nested") == "true")
    if "container_id" in query:
        listed = [executor for executor in listed if executor.run.container_id == query["container_id"]]
    return legacy_json(
        request,
        [
            _entry(executor, container)
            | {"container_id": executor.run.container_id, "status": fragment(container.container_status)}
            async for executor, container in _measure(agent, listed)
        ],
    )


async def statistics(agent: Agent, request: Request) -> Response:
    return legacy_json(
        request, [_entry(*pair) async for pair in _measure(agent, views.containers(agent, nested=False))]
    )


async def _measure(agent: Agent, executors: list[Executor]) -> AsyncIterator[tuple[Executor, Container]]:
    for index, executor in enumerate(executors, start=1):
        if executor.run.container_id in agent.runs:
            yield executor, views.container(agent, executor)
        if index % CONTAINERS_PER_SLICE == 0:
            await asyncio.sleep(0)


def _entry(executor: Executor, container: Container) -> Json:
    return {
        "framework_id": executor.run.framework_id,
        "executor_id": executor.run.executor_id,
        "executor_name": container.executor_name,
        "source": pb.ExecutorInfo.FromString(executor.info).source,
        "statistics": fragment(container.resource_statistics),
    }
