"""`/api/v1`, the agent's operator API."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from google.protobuf.message import Message

from offerd.agent.views import responses
from offerd.agent.views.restricted import AgentView
from offerd.daemons.agent.authorizer import AgentAuthorizer
from offerd.daemons.agent.operator_api import monitoring
from offerd.daemons.agent.operator_api.containers import ContainerApi
from offerd.daemons.agent.operator_api.files import FilesApi
from offerd.daemons.agent.operator_api.process_io import OutputResponse, of_records
from offerd.daemons.common_routes import flag_messages, logging_level, metric_messages, set_logging_level, version_info
from offerd.daemons.shell import Shell
from offerd.model.errors import InvalidError, UnavailableError, UnsupportedError
from offerd.model.metrics import Sample
from offerd.net import http
from offerd.net.callers import Caller
from offerd.net.server import calls
from offerd.net.server.calls import payload_of
from offerd.runtime.host import LinuxHost
from offerd.wire import recordio
from offerd.wire.codec import Encoding
from offerd.wire.documents import MessageParts, message_pieces
from offerd.wire.proto.agent_pb2 import Call, Response

MAX_INPUT_RECORD_BYTES = 4 << 20
READ_BYTES = 64 << 10

Payload: TypeAlias = Message | MessageParts | dict[str, Any] | None  # None makes an empty response.


class AgentOperatorApi:
    def __init__(
        self,
        shell: Shell,
        containers: ContainerApi,
        host: LinuxHost,
        files: FilesApi,
        metrics: Callable[[], Iterable[Sample | None]],
        authorizer: AgentAuthorizer,
    ) -> None:
        self._authorizer, self._containers = authorizer, containers
        self._answers: dict[str, Callable[[Call], Payload | Awaitable[Payload]]] = {
            "GET_HEALTH": lambda _: Response.GetHealth(healthy=True),
            "GET_VERSION": lambda _: Response.GetVersion(version_info=version_info()),
            "GET_FLAGS": lambda _: Response.GetFlags(flags=flag_messages(shell)),
            "GET_METRICS": partial(_get_metrics, metrics),
            "GET_LOGGING_LEVEL": lambda _: Response.GetLoggingLevel(level=logging_level()),
            "SET_LOGGING_LEVEL": lambda call: set_logging_level(payload_of(call).level, payload_of(call).duration),
            "GET_RESOURCE_PROVIDERS": lambda _: Response.GetResourceProviders(),
            "READ_FILE": lambda call: files.read_file(payload_of(call)),
            "LIST_FILES": lambda call: asyncio.to_thread(files.list_files, payload_of(call).path),
            "PRUNE_IMAGES": partial(_prune_images, host),
        }
        self._responders: dict[str, Callable[[Any, http.Request], http.Answer]] = {
            "LAUNCH_CONTAINER": lambda call, _: containers.launch(call),
            "LAUNCH_NESTED_CONTAINER": lambda call, _: containers.launch_nested(call),
            "LAUNCH_NESTED_CONTAINER_SESSION": lambda call, it: containers.launch_session(call, OutputResponse(it)),
            "ATTACH_CONTAINER_OUTPUT": lambda call, it: containers.attach_output(call, OutputResponse(it)),
        }
        # Each of these is given the agent as its caller may see it.
        self._views: dict[str, Callable[[AgentView, Call], Payload | Awaitable[Payload]]] = {
            "GET_AGENT": lambda agent, _: responses.get_agent(agent),
            "GET_STATE": lambda agent, _: responses.get_state(agent),
            "GET_FRAMEWORKS": lambda agent, _: responses.get_frameworks(agent),
            "GET_EXECUTORS": lambda agent, _: responses.get_executors(agent),
            "GET_TASKS": lambda agent, _: responses.get_tasks(agent),
            "GET_OPERATIONS": lambda agent, _: Response.GetOperations(operations=agent.operations()),
            "GET_CONTAINERS": lambda agent, call: monitoring.get_containers(agent, call.get_containers),
        }
        for name in ("CONTAINER", "NESTED_CONTAINER"):
            self._answers[f"WAIT_{name}"] = lambda call: containers.wait(payload_of(call).container_id)
            self._answers[f"KILL_{name}"] = lambda call: containers.kill(payload_of(call))
            self._answers[f"REMOVE_{name}"] = lambda call: containers.remove(payload_of(call).container_id)

    def __call__(self, request: http.Request) -> http.Answer:
        if request.stream:
            if not request.caller.executor:  # Otherwise anyone could hold a request open, and a record's memory.
                self._authorizer.access.admit_call(request.caller, "ATTACH_CONTAINER_INPUT")
            stream = _read_calls(request.stream, calls.sent_encoding(of_records(request)))
            return self._attach_input(request.caller, stream)
        call = calls.parse_call(request, Call)
        name = calls.type_name(call)
        self._authorizer.admit(request.caller, name, call)
        if name in self._responders:
            return self._responders[name](payload_of(call), request)
        if name == "ATTACH_CONTAINER_INPUT":
            raise http.HttpError(415, f"Expecting 'Content-Type' to be {http.RECORDIO} for {name}")
        if name not in self._answers and name not in self._views:
            cause = ": it has no resource providers" if "RESOURCE_PROVIDER" in name else ""
            raise UnsupportedError(f"offerd's agent does not support the call {name}{cause}")
        encoding = calls.accepted_encoding(request)
        view = self._views.get(name)
        payload = view(self._authorizer.view(request.caller), call) if view else self._answers[name](call)
        if isinstance(payload, Awaitable):
            return _reply_later(encoding, name, payload)
        return _reply(encoding, name, payload)

    async def _attach_input(self, caller: Caller, stream: AsyncIterator[Call]) -> http.Response:
        first = await anext(stream, None)
        if first is None or calls.type_name(first) != "ATTACH_CONTAINER_INPUT":
            raise InvalidError("A streamed request must begin with the call ATTACH_CONTAINER_INPUT")
        self._authorizer.admit(caller, "ATTACH_CONTAINER_INPUT", first)
        await self._containers.attach_input(payload_of(first), stream)
        return http.OK


def _get_metrics(metrics: Callable[[], Iterable[Sample | None]], call: Call) -> Response.GetMetrics:
    payload_of(call)  # Mesos requires the payload. Its timeout has no use, since no metric is waited for.
    return Response.GetMetrics(metrics=metric_messages(metrics()))


async def _prune_images(host: LinuxHost, call: Call) -> None:
    try:
        await host.disk.prune_images(
            it.docker.name for it in call.prune_images.excluded_images if it.HasField("docker")
        )
    except OSError as error:
        raise UnavailableError(f"Cannot prune images: {error}") from None


def _reply(encoding: Encoding, name: str, payload: Payload) -> http.Response:
    if isinstance(payload, MessageParts):
        whole = MessageParts(Response(type=Response.Type.Value(name)).SerializeToString(), **{name.lower(): payload})
        return http.Response(200, message_pieces(Response, whole, encoding), encoding.value)
    fields: dict[str, Any] = {"type": name, name.lower(): payload}
    return http.OK if payload is None else calls.reply(encoding, Response(**fields))


async def _reply_later(encoding: Encoding, name: str, payload: Awaitable[Payload]) -> http.Response:
    return _reply(encoding, name, await payload)


async def _read_calls(stream: asyncio.StreamReader, encoding: Encoding) -> AsyncIterator[Call]:
    decoder = recordio.Decoder(MAX_INPUT_RECORD_BYTES)
    while data := await stream.read(READ_BYTES):
        for record in decoder.feed(data):
            yield encoding.parse(Call, record)
