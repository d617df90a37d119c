"""`/api/v1`, the agent's operator API."""

import asyncio
from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from offerd.agent import operations, views
from offerd.agent.state import Agent
from offerd.daemons.agent.files_api import FilesApi
from offerd.daemons.common_routes import flag_messages, version_info
from offerd.daemons.shell import Shell
from offerd.model.errors import UnsupportedError
from offerd.net import calls, http
from offerd.wire.codec import Encoding
from offerd.wire.proto.agent_pb2 import Call, Response


class OperatorApi:
    def __init__(self, shell: Shell, agent: Agent, files: FilesApi) -> None:
        self._files = files
        self._answers: dict[str, Callable[[Call], Message]] = {
            "GET_HEALTH": lambda _: Response.GetHealth(healthy=True),
            "GET_VERSION": lambda _: Response.GetVersion(version_info=version_info()),
            "GET_FLAGS": lambda _: Response.GetFlags(flags=flag_messages(shell)),
            "GET_AGENT": lambda _: Response.GetAgent(agent_info=agent.info()),
            "GET_STATE": lambda _: views.get_state(agent),
            "GET_FRAMEWORKS": lambda _: views.get_frameworks(agent),
            "GET_EXECUTORS": lambda _: views.get_executors(agent),
            "GET_TASKS": lambda _: views.get_tasks(agent),
            "GET_CONTAINERS": lambda _: views.get_containers(agent),
            "GET_OPERATIONS": lambda _: Response.GetOperations(operations=operations.listed(agent)),
            "READ_FILE": lambda call: files.read_file(calls.payload_of(call)),
        }

    def __call__(self, request: http.Request) -> http.Answer:
        call = calls.parse_call(request, Call)
        name, encoding = calls.type_name(call), calls.accepted_encoding(request)
        if name == "LIST_FILES":
            return self._list_files(encoding, calls.payload_of(call).path)
        if name not in self._answers:
            raise UnsupportedError(f"offerd's agent does not support the call {name}")
        return _reply(encoding, name, self._answers[name](call))

    async def _list_files(self, encoding: Encoding, path: str) -> http.Response:
        return _reply(encoding, "LIST_FILES", await asyncio.to_thread(self._files.list_files, path))


def _reply(encoding: Encoding, name: str, payload: Message) -> http.Response:
    fields: dict[str, Any] = {"type": name, name.lower(): payload}
    return calls.reply(encoding, Response(**fields))
