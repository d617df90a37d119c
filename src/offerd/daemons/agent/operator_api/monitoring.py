"""What monitors read: `/containers`, `/monitor/statistics` and GET_CONTAINERS."""

import asyncio
from collections.abc import AsyncIterator

from offerd.agent.state.records import ApiContainer, Executor
from offerd.agent.views import responses
from offerd.agent.views.restricted import AgentView
from offerd.daemons.common_routes import legacy_json
from offerd.model.legacy_json import Json
from offerd.net.http import Request, Response
from offerd.wire.json.rendering import fragment
from offerd.wire.proto import agent_pb2

CONTAINERS_PER_SLICE = 32  # Statistics are read from the machine, and other work goes on between slices.

Measured = agent_pb2.Response.GetContainers.Container
Record = Executor | ApiContainer


async def get_containers(agent: AgentView, call: agent_pb2.Call.GetContainers) -> agent_pb2.Response.GetContainers:
    measured = _measure(agent, responses.containers(agent, nested=call.show_nested, standalone=call.show_standalone))
    return agent_pb2.Response.GetContainers(containers=[container async for _, container in measured])


async def containers(agent: AgentView, request: Request) -> Response:
    query = request.query
    nested, standalone = (query.get(f"show_{kind}") == "true" for kind in ("nested", "standalone"))
    listed = responses.containers(agent, nested=nested, standalone=standalone)
    if "container_id" in query:
        listed = [record for record in listed if record.name == query["container_id"]]
    return legacy_json(
        request,
        [
            _entry(agent, record, container)
            | {"container_id": record.name, "status": fragment(container.container_status)}
            async for record, container in _measure(agent, listed)
        ],
    )


async def statistics(agent: AgentView, request: Request) -> Response:
    return legacy_json(request, [_entry(agent, *pair) async for pair in _measure(agent, responses.containers(agent))])


async def _measure(agent: AgentView, records: list[Record]) -> AsyncIterator[tuple[Record, Measured]]:
    for index, record in enumerate(records, start=1):
        if agent.is_live(record):
            yield record, responses.container(agent, record)
        if index % CONTAINERS_PER_SLICE == 0:
            await asyncio.sleep(0)


def _entry(agent: AgentView, record: Record, container: Measured) -> Json:
    entry: Json = {}
    if info := responses.executor_info(agent, record):
        entry = {"framework_id": record.run.framework_id, "executor_id": record.run.executor_id}
        entry |= {"executor_name": info.name, "source": info.source}
    return entry | {"statistics": fragment(container.resource_statistics)}
