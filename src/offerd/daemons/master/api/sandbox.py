"""/offerd/sandbox/*: serves a task's files through the master, since a browser may be unable to reach agents.

The master lends the viewer none of its own rights. It checks its own ACLs, and the agent then checks the viewer's
token, or the credentials that she gave for the agent. Her credentials for the master never go to an agent, which could
misuse them. /offerd/agent-metrics passes an agent's /metrics on in the same way.
"""

import asyncio
import contextlib
import re
import socket
import stat
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from google.protobuf.message import DecodeError
from yarl import URL

from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.dashboard import PRIVATE, query_by_id
from offerd.daemons.master.api.vouching import Vouching
from offerd.daemons.master.long_calls import LongCalls, outcome
from offerd.daemons.prometheus import CONTENT_TYPE
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.master.views.paged import tasks
from offerd.model.errors import InvalidError, NotFoundError, OfferdError
from offerd.model.legacy_json import Json
from offerd.model.listings.query import Query
from offerd.model.services import address_of
from offerd.model.tasks import TERMINAL_TASK_STATES, sandbox_of
from offerd.net.callers import Caller
from offerd.net.client import CONNECT_SECONDS, BrokenConnectionError, ClientConnection, ClientResponse
from offerd.net.http import HttpError, Request, Response, Takeover, chunk
from offerd.net.tls import Tls
from offerd.wire import ids
from offerd.wire.codec import JSON, mend_text
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call
from offerd.wire.proto.agent_pb2 import Response as AgentResponse

MAX_READ_BYTES = 256 << 10
MAX_UNSENT_BYTES = 1 << 20  # Past this, a download waits for the browser.
DRAIN_POLL_SECONDS = 0.01


_METHODS = ("GET", "POST")
_BYTES = "application/octet-stream"
# What a task wrote must never run as a page of the master's.
_INERT = PRIVATE | {"Content-Security-Policy": "default-src 'none'; sandbox"}

TIMEOUT_SECONDS = 30
MAX_ANSWER_BYTES = 32 << 20
MAX_REASON_BYTES = 500
BAD_GATEWAY = 502

_PROTOBUF = {"Content-Type": "application/x-protobuf", "Accept": "application/x-protobuf"}


class _File(NamedTuple):
    client: "AgentClient"
    path: str  # The path on the agent.
    fields: dict[str, str]


class SandboxApi:
    def __init__(self, master: Master, shell: Shell, access: MasterAccess, vouching: Vouching) -> None:
        self._master, self._shell, self._access, self._vouching = master, shell, access, vouching
        self._calls = LongCalls(master.backlog)

    def add_routes(self) -> None:
        for name, serve in (("browse", _browse), ("read", _read), ("download", self._download)):
            self._shell.router.add(f"/offerd/sandbox/{name}", partial(self._answer, serve), _METHODS)
        self._shell.router.add("/offerd/agent-metrics", self._metrics, ("GET",))

    def _client(self, request: Request, agent: Agent) -> "AgentClient":
        token = self._vouching.token_for(request.caller, agent)
        return AgentClient(address_of(agent.pid), self._shell.tls, _login(request.caller, request.form, token))

    async def _metrics(self, request: Request) -> Response:
        async with self._client(request, self._vouching.agent_at(request)).open("/metrics") as response:
            return Response(200, await response.read(MAX_ANSWER_BYTES), CONTENT_TYPE, _INERT)

    async def _answer(
        self, serve: Callable[[_File], Awaitable[Response | Takeover]], request: Request
    ) -> Response | Takeover:
        master, fields = self._master, request.query
        search = tasks.find(self._access.view(master, request.caller), query_by_id(fields))
        framework, listing = await outcome(self._calls.submit(object(), search))
        task = mend_text(pb.Task.FromString(listing.encoded))
        agent = master.agents.get(task.agent_id.SerializeToString())
        if permits := self._access.permits(request.caller):
            executor = agent.executor(framework.id, ids.encode(task.executor_id.value)) if agent else None
            users = [task.user, *([(executor.spec.user or b"").decode(errors="replace")] if executor else [])]
            info = framework.info
            permits.require("access_sandboxes", [user or info.user for user in users], info.principal)
        if agent is None:
            raise NotFoundError(f"The task was on the agent {task.agent_id.value}, which is not in the cluster now.")
        client = self._client(request, agent)
        latest = task.state not in TERMINAL_TASK_STATES or not await client.is_offerd()
        path = f"{sandbox_of(task, latest)}/{fields.get('path', '')}".rstrip("/")
        # Check the whole path, since a part of it comes from status updates, which the executor writes.
        if ".." in path.split("/") or "\0" in path:
            raise InvalidError("'path' must stay inside the task's sandbox")
        return await serve(_File(client, path, fields))

    async def _download(self, file: _File) -> Takeover:
        pieces = _pieces(file)
        first = await anext(pieces)  # Read before the head is sent, so that a refusal keeps its status code.
        disposition = f"attachment; filename*=UTF-8''{quote(file.path.rpartition('/')[2], safe='')}"
        head = Response(200, iter(()), _BYTES, _INERT | {"Content-Disposition": disposition})

        async def copy(transport: asyncio.Transport) -> None:
            # After an error the last chunk is missing, which tells the browser that the download failed.
            with contextlib.closing(transport), contextlib.suppress(OfferdError):
                transport.write(head.head("Transfer-Encoding: chunked", "Connection: close") + first)
                async with contextlib.aclosing(pieces):
                    async for piece in pieces:
                        await self._send(transport, piece)

        return Takeover(lambda transport: asyncio.create_task(copy(transport)).cancel)

    async def _send(self, transport: asyncio.Transport, data: bytes) -> None:
        if not transport.is_closing():
            transport.write(data)
        deadline = self._shell.loop.time() + self._shell.flags.request_timeout
        await asyncio.sleep(0)
        while transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            if self._shell.loop.time() > deadline:
                transport.abort()
            await asyncio.sleep(DRAIN_POLL_SECONDS)


async def _pieces(file: _File) -> AsyncGenerator[bytes, None]:
    async with file.client.open("/files/download", path=file.path) as response:
        async for data in response.chunks():
            yield chunk(data)
    yield chunk(b"")


async def _browse(file: _File) -> Response:
    """List one page of a folder, ordered by name."""
    query, call = Query.of(file.fields), Call(type=Call.LIST_FILES, list_files=Call.ListFiles(path=file.path))
    infos = (await file.client.call(call)).list_files.file_infos
    listing = {"total": len(infos), "files": [_entry(mend_text(info)) for info in query.cut(infos)]}
    return Response(200, msgspec.json.encode(listing), JSON.value, _INERT)


def _entry(info: pb.FileInfo) -> Json:
    return {
        "name": info.path.rpartition("/")[2],
        "mode": stat.filemode(info.mode & 0xFFFF),
        "size": info.size,
        "owner": info.uid,
        "modified": info.mtime.nanoseconds / 1e9,
    }


async def _read(file: _File) -> Response:
    """Read from `offset` on, as much as the agent gives at once. The header `Offerd-File-Size` has the file's size."""
    length = file.fields.get("length", str(MAX_READ_BYTES))
    if not re.fullmatch(r"[0-9]{1,18}", length):
        raise InvalidError(f"'length' must be a number of bytes, and not {length!r}")
    wanted = Call.ReadFile(path=file.path, offset=Query.of(file.fields).offset, length=min(int(length), MAX_READ_BYTES))
    found = (await file.client.call(Call(type=Call.READ_FILE, read_file=wanted))).read_file
    headers = _INERT | {"Offerd-File-Size": str(found.size), "Content-Disposition": "attachment"}
    return Response(200, found.data, _BYTES, headers)


def _login(caller: Caller, form: dict[str, str], token: str | None) -> dict[str, str]:
    """The headers that authenticate the viewer to the agent.

    An agent on this machine trusts the master's user unless it sees wrong credentials, so a viewer who gave none is
    sent with empty ones.
    """
    principal, secret = form.get("agent_principal", ""), form.get("agent_secret", "")
    if token and not principal:
        return {"Authorization": f"Bearer {token}"}
    if caller.is_trusted and not (caller.principal or principal):
        return {}
    return {"Authorization": "Basic " + b64encode(f"{principal}:{secret}".encode()).decode()}


class AgentClient:
    """Asks an agent, on one connection for each request, and only at `address`: a redirect counts as a refusal."""

    def __init__(self, address: str, tls: Tls | None, headers: Mapping[str, str]) -> None:
        self._address, self._tls, self._headers = address, tls, headers

    async def is_offerd(self) -> bool:
        async with self.open("/version") as response:
            with contextlib.suppress(msgspec.DecodeError):
                return "offerd_version" in msgspec.json.decode(await response.read(MAX_ANSWER_BYTES), type=dict)
        return False

    async def call(self, call: Call) -> AgentResponse:
        async with self.open("/api/v1", call.SerializeToString()) as response:
            try:
                return AgentResponse.FromString(await response.read(MAX_ANSWER_BYTES))
            except DecodeError:
                raise BrokenConnectionError("its answer is too large, or is not that of an agent") from None

    @contextlib.asynccontextmanager
    async def open(self, path: str, call: bytes | None = None, /, **query: str) -> AsyncIterator[ClientResponse]:
        """Send a request. Any status but 200 raises an `HttpError` that is fit to pass on to the viewer."""
        url, headers = URL(f"http://{self._address}{path}").with_query(query), {**self._headers, **_PROTOBUF}
        try:
            with contextlib.closing(await self._connect()) as connection, contextlib.ExitStack() as cleanup:
                response = connection.send(url, call, headers if call else self._headers, TIMEOUT_SECONDS)
                cleanup.callback(response.release)
                await response.read_head()
                if response.status != 200:
                    raise _refusal(response.status, await response.read(MAX_REASON_BYTES))
                yield response
        except BrokenConnectionError as error:
            raise HttpError(BAD_GATEWAY, f"The master cannot read from the agent at {self._address}: {error}") from None

    async def _connect(self) -> ClientConnection:
        """Connect as the master's libprocess links do, so that the same certificates are accepted."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        opened: asyncio.Future[asyncio.StreamWriter] = loop.create_future()
        protocol = asyncio.StreamReaderProtocol(reader, lambda _, writer: opened.set_result(writer))
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if self._tls:
                    await self._tls.connect(protocol, self._address, partial(_dial, self._address))
                else:
                    await loop.create_connection(lambda: protocol, sock=await _dial(self._address))
                return ClientConnection(reader, await opened)
        except ConnectionRefusedError:
            raise BrokenConnectionError("it is not running, or its port is closed to the master") from None
        except OSError as error:
            raise BrokenConnectionError(error.strerror or str(error) or "it does not answer") from None


async def _dial(address: str) -> socket.socket:
    ip, _, port = address.rpartition(":")
    with contextlib.ExitStack() as on_failure:
        link = on_failure.enter_context(socket.socket())
        link.setblocking(False)
        await asyncio.get_running_loop().sock_connect(link, (ip, int(port)))
        on_failure.pop_all()
    return link


def _refusal(status: int, body: bytes) -> HttpError:
    reason = body.decode(errors="replace").strip()
    if status == 401:  # A 401 would make the browser ask for the master's credentials again.
        remedy = "Give a principal and a secret from its --http_credentials."
        return HttpError(403, f"The agent wants credentials of its own. {remedy}", Offerd_Agent_Login="needed")
    if status == 404:
        return HttpError(404, "The agent has no such file. It may not be written yet, or have been cleaned up.")
    return HttpError(status if status in (400, 403) else BAD_GATEWAY, f"The agent refuses: {reason or status}")
