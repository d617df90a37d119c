"""/offerd/sandbox/*: serves a task's files through the master, since a browser may be unable to reach agents.

The master lends the viewer none of its own rights. It checks its own ACLs, and the agent then checks the viewer's
token, or the credentials that she gave for the agent. Her credentials for the master never go to an agent, which could
misuse them. /offerd/task-use and /offerd/agent-metrics pass on what an agent measures in the same way.
"""

import asyncio
import contextlib
import re
import stat
from base64 import b64encode
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.agent_client import MAX_ANSWER_BYTES, AgentClient
from offerd.daemons.master.api.handling import PRIVATE, private_json, query_by_id
from offerd.daemons.master.api.vouching import Vouching
from offerd.daemons.master.long_calls import LongCalls, outcome
from offerd.daemons.prometheus import CONTENT_TYPE
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework
from offerd.master.views.paged import tasks
from offerd.master.views.paged.losses import hostname_of
from offerd.model.errors import InvalidError, NotFoundError, OfferdError
from offerd.model.legacy_json import Json
from offerd.model.listings.query import Query
from offerd.model.parsers import MEGABYTE
from offerd.model.services import address_of
from offerd.model.tasks import TERMINAL_TASK_STATES, container_of, sandbox_of
from offerd.net.callers import Caller
from offerd.net.http import Request, Response, Takeover, chunk
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call
from offerd.wire.proto.agent_pb2 import Response as AgentResponse
from offerd.wire.proto.statistics_pb2 import ResourceStatistics
from offerd.wire.text import mend_text

MAX_READ_BYTES = 256 << 10
TEXT_BYTES = 64 << 10  # So much of a file is rendered at once.
MAX_UNSENT_BYTES = 1 << 20  # Past this, a download waits for the browser.
DRAIN_POLL_SECONDS = 0.01

_METHODS = ("GET", "POST")
_BYTES = "application/octet-stream"
# What a task wrote must never run as a page of the master's.
_INERT = PRIVATE | {"Content-Security-Policy": "default-src 'none'; sandbox"}


class _File(NamedTuple):
    client: AgentClient
    path: str  # The path on the agent.
    fields: dict[str, str]


class SandboxApi:
    def __init__(self, master: Master, shell: Shell, access: MasterAccess, vouching: Vouching) -> None:
        self._master, self._shell, self._access, self._vouching = master, shell, access, vouching
        self._calls = LongCalls(master.backlog)

    def add_routes(self) -> None:
        verbs = ("browse", _browse), ("read", _read), ("text", self._text), ("download", self._download)
        for name, serve in verbs:
            self._shell.router.add(f"/offerd/sandbox/{name}", partial(self._answer, serve), _METHODS)
        self._shell.router.add("/offerd/task-use", self._use, _METHODS)
        self._shell.router.add("/offerd/agent-metrics", self._metrics, ("GET",))

    def _client(self, request: Request, agent: Agent) -> AgentClient:
        token = self._vouching.token_for(request.caller, agent)
        return AgentClient(address_of(agent.pid), self._shell.tls, _login(request.caller, request.form, token))

    async def _metrics(self, request: Request) -> Response:
        async with self._client(request, self._vouching.agent_at(request)).open("/metrics") as response:
            return Response(200, await response.read(MAX_ANSWER_BYTES), CONTENT_TYPE, _INERT)

    async def _use(self, request: Request) -> Response:
        """What a task asked for, and what it uses or, once it has ended, the most memory that it used."""
        _, task = await self._find(request)
        asked = {
            name: sum(it.scalar.value for it in task.resources if it.name == name) for name in ("cpus", "mem", "disk")
        }
        use: Json = {"asked": asked, "ended": task.state in TERMINAL_TASK_STATES}
        if use["ended"]:
            use["peak_memory"] = max((it.peak_memory_bytes / MEGABYTE for it in task.statuses), default=0) or None
        elif container := container_of(task):
            call = Call(type=Call.GET_CONTAINERS, get_containers=Call.GetContainers(show_nested=True))
            answer = await self._client(request, self._agent(task.agent_id.value)).call(call)
            for it in answer.get_containers.containers:
                if it.container_id.value == container.value:
                    is_shared = task.HasField("executor_id") and not container.HasField("parent")
                    use |= _measured(it.resource_statistics) | {"is_shared": is_shared}
        return _json(use)

    async def _find(self, request: Request) -> tuple[Framework, pb.Task]:
        search = tasks.find(self._access.view(self._master, request.caller), query_by_id(request.query))
        framework, listing = await outcome(self._calls.submit(object(), search))
        return framework, mend_text(pb.Task.FromString(listing.encoded))

    def _agent(self, agent_id: str) -> Agent:
        if agent := self._master.agents.get(ids.encode(agent_id)):
            return agent
        name = hostname_of(self._master, ids.encode(agent_id)) or agent_id
        raise NotFoundError(f"The task was on the agent {name}, which is not in the cluster now.")

    async def _answer(
        self, serve: Callable[[_File], Awaitable[Response | Takeover]], request: Request
    ) -> Response | Takeover:
        try:
            framework, task = await self._find(request)
            self._require_access(request.caller, framework, task)
        except NotFoundError:
            if (forgotten := self._forgotten(request)) is None:
                raise
            task = forgotten
        client = self._client(request, self._agent(task.agent_id.value))
        latest = task.state not in TERMINAL_TASK_STATES or not await client.is_offerd()
        path = f"{sandbox_of(task, latest)}/{request.query.get('path', '')}".rstrip("/")
        # Check the whole path, since a part of it comes from status updates, which the executor writes.
        if ".." in path.split("/") or "\0" in path:
            raise InvalidError("'path' must stay inside the task's sandbox")
        return await serve(_File(client, path, request.query))

    def _require_access(self, caller: Caller, framework: Framework, task: pb.Task) -> None:
        if permits := self._access.permits(caller):
            agent = self._master.agents.get(task.agent_id.SerializeToString())
            executor = agent.executor(framework.id, ids.encode(task.executor_id.value)) if agent else None
            users = [task.user, *([(executor.spec.user or b"").decode(errors="replace")] if executor else [])]
            info = framework.info
            permits.require("access_sandboxes", [user or info.user for user in users], info.principal)

    def _forgotten(self, request: Request) -> pb.Task | None:
        """The task that the query describes with its `agent`. The jobs framework keeps far more tasks than the master.

        The master cannot tell whose it was. So the viewer must be free to read any sandbox, or get a token, by which
        the agent applies the master's ACLs.
        """
        task_id, framework_id, agent_id = (request.query.get(it) for it in ("id", "framework", "agent"))
        if not (task_id and framework_id and agent_id):
            return None
        permits = self._access.permits(request.caller)
        if permits and not all(map(permits.allow_all, ("access_sandboxes", "view_frameworks", "view_tasks"))):
            token = self._vouching.own_token(request.caller, self._agent(agent_id))
            if not token or request.form.get("agent_principal"):
                return None
        task = pb.Task()
        task.task_id.value, task.framework_id.value, task.agent_id.value = task_id, framework_id, agent_id
        return task

    async def _text(self, file: _File) -> Response:
        """Render the part of a file that starts at `offset`, or ends at `before`, or else its last part."""
        from offerd.master.views import terminal  # It imports rich, which would slow the master's start.

        offset, before, data = _byte_count(file, "offset"), _byte_count(file, "before"), b""
        if offset is None:
            end = (await _read_once(file, 0, 0)).size if before is None else before
            start = max(0, end - TEXT_BYTES)
        else:
            start, end = offset, offset + TEXT_BYTES
        while True:  # Mesos's agent gives less than it is asked for.
            found = await _read_once(file, start + len(data), end - start - len(data))
            data += found.data
            if not found.data or start + len(data) >= min(end, found.size):
                break
        steps = terminal.render(data[:TEXT_BYTES], start, found.size, may_skip=offset is None)
        return _json(await outcome(self._calls.submit(object(), steps)))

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
    """List one page of a folder, or of the names in it that `search` finds, ordered by name."""
    query, call = Query.of(file.fields), Call(type=Call.LIST_FILES, list_files=Call.ListFiles(path=file.path))
    infos = (await file.client.call(call)).list_files.file_infos
    found = [it for it in infos if query.finds(mend_text(it).path.rpartition("/")[2])] if query.search else infos
    return _json({"total": len(found), "files": [_entry(mend_text(info)) for info in query.cut(found)]})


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
    length = _byte_count(file, "length")
    found = await _read_once(file, _byte_count(file, "offset") or 0, MAX_READ_BYTES if length is None else length)
    headers = _INERT | {"Offerd-File-Size": str(found.size), "Content-Disposition": "attachment"}
    return Response(200, found.data, _BYTES, headers)


async def _read_once(file: _File, offset: int, length: int) -> AgentResponse.ReadFile:
    wanted = Call.ReadFile(path=file.path, offset=offset, length=min(length, MAX_READ_BYTES))
    return (await file.client.call(Call(type=Call.READ_FILE, read_file=wanted))).read_file


def _byte_count(file: _File, name: str) -> int | None:
    if (text := file.fields.get(name)) and not re.fullmatch(r"[0-9]{1,18}", text):
        raise InvalidError(f"'{name}' must be a number of bytes, and not {text!r}")
    return int(text) if text else None


def _measured(it: ResourceStatistics) -> Json:
    return {
        "time": it.timestamp,
        "cpu_seconds": it.cpus_user_time_secs + it.cpus_system_time_secs,
        "throttled_seconds": it.cpus_throttled_time_secs,
        "mem": it.mem_rss_bytes / MEGABYTE,
        "disk": it.disk_used_bytes / MEGABYTE if it.HasField("disk_used_bytes") else None,
    }


def _json(value: object) -> Response:
    return private_json(value, _INERT)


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
