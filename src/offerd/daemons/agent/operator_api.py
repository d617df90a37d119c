"""`/api/v1`, the agent's operator API."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from google.protobuf.message import Message

from offerd.agent import operations, views
from offerd.agent.state import Agent
from offerd.daemons.agent import monitoring
from offerd.daemons.agent.container_api import ContainerApi
from offerd.daemons.agent.files_api import FilesApi
from offerd.daemons.common_routes import flag_messages, logging_level, metric_messages, set_logging_level, version_info
from offerd.daemons.shell import Shell
from offerd.model.errors import InvalidError, UnsupportedError
from offerd.net import calls, http
from offerd.net.calls import payload_of
from offerd.runtime.host import LinuxHost
from offerd.wire import recordio
from offerd.wire.codec import Encoding
from offerd.wire.documents import Parts, message_pieces
from offerd.wire.proto.agent_pb2 import Call, Response

MAX_INPUT_RECORD_BYTES = 4 << 20
READ_BYTES = 64 << 10

Payload: TypeAlias = Message | Parts | dict[str, Any] | None  # None makes an empty response.

_LACKING = {
    **dict.fromkeys(
        (f"{verb}_RESOURCE_PROVIDER_CONFIG" for verb in ("ADD", "UPDATE", "REMOVE")), "it has no resource providers"
    ),
    "MARK_RESOURCE_PROVIDER_GONE": "it has no resource providers",
    **dict.fromkeys(
        ("LAUNCH_CONTAINER", "LAUNCH_NESTED_CONTAINER"), "use a task group, or LAUNCH_NESTED_CONTAINER_SESSION"
    ),
    "ATTACH_CONTAINER_OUTPUT": "read stdout and stderr with READ_FILE",
}


class OperatorApi:
    def __init__(
        self,
        shell: Shell,
        agent: Agent,
        host: LinuxHost,
        files: FilesApi,
        metrics: Callable[[], Iterable[tuple[str, float]]],
    ) -> None:
        containers = self._containers = ContainerApi(agent)
        self._answers: dict[str, Callable[[Call], Payload | Awaitable[Payload]]] = {
            "GET_HEALTH": lambda _: Response.GetHealth(healthy=True),
            "GET_VERSION": lambda _: Response.GetVersion(version_info=version_info()),
            "GET_FLAGS": lambda _: Response.GetFlags(flags=flag_messages(shell)),
            "GET_METRICS": partial(_get_metrics, metrics),
            "GET_LOGGING_LEVEL": lambda _: Response.GetLoggingLevel(level=logging_level()),
            "SET_LOGGING_LEVEL": lambda call: set_logging_level(payload_of(call).level, payload_of(call).duration),
            "GET_AGENT": lambda _: views.get_agent(agent),
            "GET_STATE": lambda _: views.get_state(agent),
            "GET_FRAMEWORKS": lambda _: views.get_frameworks(agent),
            "GET_EXECUTORS": lambda _: views.get_executors(agent),
            "GET_TASKS": lambda _: views.get_tasks(agent),
            "GET_OPERATIONS": lambda _: Response.GetOperations(operations=operations.listed(agent)),
            "GET_RESOURCE_PROVIDERS": lambda _: Response.GetResourceProviders(),
            "GET_CONTAINERS": lambda call: monitoring.get_containers(agent, nested=call.get_containers.show_nested),
            "READ_FILE": lambda call: files.read_file(payload_of(call)),
            "LIST_FILES": lambda call: asyncio.to_thread(files.list_files, payload_of(call).path),
            "PRUNE_IMAGES": lambda call: host.prune_images(it.docker.name for it in call.prune_images.excluded_images),
        }
        for name in ("CONTAINER", "NESTED_CONTAINER"):
            self._answers[f"WAIT_{name}"] = lambda call: containers.wait(payload_of(call).container_id)
            self._answers[f"KILL_{name}"] = lambda call: containers.kill(payload_of(call))
            self._answers[f"REMOVE_{name}"] = lambda call: containers.remove(payload_of(call).container_id)

    def __call__(self, request: http.Request) -> http.Answer:
        if request.stream:
            return self._attach_input(_read_calls(request.stream, calls.sent_encoding(_of_messages(request))))
        call = calls.parse_call(request, Call)
        name = calls.type_name(call)
        if name == "LAUNCH_NESTED_CONTAINER_SESSION":
            return self._containers.launch_session(payload_of(call), *_stream_head(request))
        if name == "ATTACH_CONTAINER_INPUT":
            raise http.HttpError(415, f"Expecting 'Content-Type' to be {http.RECORDIO} for {name}")
        if name not in self._answers:
            remedy = f": {_LACKING[name]}" if name in _LACKING else ""
            raise UnsupportedError(f"offerd's agent does not support the call {name}{remedy}")
        encoding = calls.accepted_encoding(request)
        payload = self._answers[name](call)
        return (
            _reply_later(encoding, name, payload) if isinstance(payload, Awaitable) else _reply(encoding, name, payload)
        )

    async def _attach_input(self, stream: AsyncIterator[Call]) -> http.Response:
        first = await anext(stream, None)
        if first is None or calls.type_name(first) != "ATTACH_CONTAINER_INPUT":
            raise InvalidError("A streamed request must begin with the call ATTACH_CONTAINER_INPUT")
        await self._containers.attach_input(payload_of(first), stream)
        return http.OK


def _get_metrics(metrics: Callable[[], Iterable[tuple[str, float]]], call: Call) -> Response.GetMetrics:
    payload_of(call)  # Mesos insists on it. Its timeout has no use, since no metric is waited for.
    return Response.GetMetrics(metrics=metric_messages(metrics()))


def _reply(encoding: Encoding, name: str, payload: Payload) -> http.Response:
    if isinstance(payload, Parts):
        whole = Parts(Response(type=Response.Type.Value(name)).SerializeToString(), **{name.lower(): payload})
        return http.Response(200, message_pieces(Response, whole, encoding), encoding.value)
    fields: dict[str, Any] = {"type": name, name.lower(): payload}
    return http.OK if payload is None else calls.reply(encoding, Response(**fields))


async def _reply_later(encoding: Encoding, name: str, payload: Awaitable[Payload]) -> http.Response:
    return _reply(encoding, name, await payload)


def _of_messages(request: http.Request) -> http.Request:
    """Where a body is RecordIO, `Message-Content-Type` and `Message-Accept` speak of its records."""
    prefix = b"message-"
    headers = {name.removeprefix(prefix): value for name, value in request.headers.items() if name.startswith(prefix)}
    return dataclasses.replace(request, headers=headers)


def _stream_head(request: http.Request) -> tuple[Encoding, http.Response]:
    if request.headers.get(b"accept") != http.RECORDIO.encode():  # Clients from before 1.2 name the records' type.
        encoding = calls.accepted_encoding(request)
        return encoding, http.Response(headers={"Content-Type": encoding.value})
    encoding = calls.accepted_encoding(_of_messages(request))
    return encoding, http.Response(headers={"Content-Type": http.RECORDIO, "Message-Content-Type": encoding.value})


async def _read_calls(stream: asyncio.StreamReader, encoding: Encoding) -> AsyncIterator[Call]:
    decoder = recordio.Decoder(MAX_INPUT_RECORD_BYTES)
    while data := await stream.read(READ_BYTES):
        for record in decoder.feed(data):
            yield encoding.parse(Call, record)
