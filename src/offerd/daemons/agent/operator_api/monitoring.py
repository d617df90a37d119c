"""What monitors read: `/containers`, `/monitor/statistics` and GET_CONTAINERS."""

import asyncio
from collections.abc import AsyncIterator

from offerd.agent.state.records import ApiContainer, Executor
from offerd.agent.views.restricted import AgentView
from offerd.daemons.common_routes import legacy_json
from offerd.model.legacy_json import Json
from offerd.net.http import Request, Response
from offerd.wire.json.rendering import fragment
from offerd.wire.proto import agent_pb2
from offerd.wire.proto import mesos_pb2 as pb

CONTAINERS_PER_SLICE = 32  # Statistics are read from the machine, and other work goes on between slices.

Record = Executor | ApiContainer


async def get_containers(agent: AgentView, call: agent_pb2.Call.GetContainers) -> agent_pb2.Response.GetContainers:
    response = agent_pb2.Response.GetContainers()
    async for record in _live(agent, nested=call.show_nested, standalone=call.show_standalone):
        status, used = _status(agent, record), agent.statistics(record.run)
        entry = response.containers.add(
            container_id=status.container_id, container_status=status, resource_statistics=used
        )
        if executor := agent.executor_of(record):
            entry.framework_id.value, entry.executor_id.value = record.run.framework_id, record.run.executor_id
            entry.executor_name = pb.ExecutorInfo.FromString(executor.info).name
    return response


async def containers(agent: AgentView, request: Request) -> Response:
    query = request.query
    nested, standalone = (query.get(f"show_{kind}") == "true" for kind in ("nested", "standalone"))
    entries = [
        _entry(agent, record) | {"container_id": record.name, "status": fragment(_status(agent, record))}
        async for record in _live(agent, nested=nested, standalone=standalone)
        if record.name == query.get("container_id", record.name)
    ]
    return legacy_json(request, entries)


async def statistics(agent: AgentView, request: Request) -> Response:
    return legacy_json(request, [_entry(agent, record) async for record in _live(agent)])


async def _live(agent: AgentView, *, nested: bool = False, standalone: bool = False) -> AsyncIterator[Record]:
    listed = [it for it in agent.containers() if (nested or not it.run.parent) and (standalone or it.run.agent_id)]
    for index, record in enumerate(listed, start=1):
        if agent.is_live(record):  # It may have ended during a pause.
            yield record
        if index % CONTAINERS_PER_SLICE == 0:
            await asyncio.sleep(0)


def _status(agent: AgentView, record: Record) -> pb.ContainerStatus:
    networks = agent.network_infos(record.run)
    return pb.ContainerStatus(
        container_id=record.container_id(), executor_pid=record.pid or None, network_infos=networks
    )


def _entry(agent: AgentView, record: Record) -> Json:
    entry: Json = {}
    if executor := agent.executor_of(record):
        info = pb.ExecutorInfo.FromString(executor.info)
        entry = {"framework_id": record.run.framework_id, "executor_id": record.run.executor_id}
        entry |= {"executor_name": info.name, "source": info.source}
    return entry | {"statistics": fragment(agent.statistics(record.run))}
