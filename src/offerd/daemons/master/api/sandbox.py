"""/offerd/sandbox/*: serves a task's files through the master, since a browser may be unable to reach agents.

The master lends the viewer none of its own rights. It checks its own ACLs, and the agent then checks the credentials
that the viewer gave for the agent. The viewer's credentials for the master never go to an agent, which could misuse
them.
"""

import asyncio
import contextlib
import re
import stat
from base64 import b64encode
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.agent_client import AgentClient
from offerd.daemons.master.api.listings import PRIVATE, one
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.master.views.paged import tasks
from offerd.model.errors import InvalidError, NotFoundError, OfferdError
from offerd.model.legacy_json import Json
from offerd.model.listings.query import Query
from offerd.model.services import address_of
from offerd.model.tasks import TERMINAL_TASK_STATES, sandbox_of
from offerd.net.callers import Caller
from offerd.net.http import Request, Response, Takeover, chunk
from offerd.net.server.bodies import slices
from offerd.wire import ids
from offerd.wire.codec import JSON, mend_text
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call
from offerd.wire.steps import Steps

MAX_READ_BYTES = 256 << 10
MAX_UNSENT_BYTES = 1 << 20  # Past this, a download waits for the browser.
DRAIN_POLL_SECONDS = 0.01

T = TypeVar("T")

_METHODS = ("GET", "POST")
_BYTES = "application/octet-stream"
# What a task wrote must never run as a page of the master's.
_INERT = PRIVATE | {"Content-Security-Policy": "default-src 'none'; sandbox"}


class _File(NamedTuple):
    link: AgentClient
    path: str  # The path on the agent.
    fields: dict[str, str]


class SandboxApi:
    def __init__(self, master: Master, shell: Shell, access: MasterAccess) -> None:
        self._master, self._shell, self._access = master, shell, access

    def add_routes(self) -> None:
        for name, serve in (("browse", _browse), ("read", _read), ("download", self._download)):
            self._shell.router.add(f"/offerd/sandbox/{name}", partial(self._answer, serve), _METHODS)

    async def _answer(
        self, serve: Callable[[_File], Awaitable[Response | Takeover]], request: Request
    ) -> Response | Takeover:
        master, fields = self._master, request.query
        framework, listing = await _finish(tasks.find(self._access.view(master, request.caller), one(fields)))
        task = mend_text(pb.Task.FromString(listing.encoded))
        agent = master.agents.get(task.agent_id.SerializeToString())
        if permits := self._access.permits(request.caller):
            executor = agent.executor(framework.id, ids.encode(task.executor_id.value)) if agent else None
            users = [task.user, *([(executor.spec.user or b"").decode(errors="replace")] if executor else [])]
            permits.require("access_sandboxes", [user or framework.info.user for user in users])
        if agent is None:
            raise NotFoundError(f"The task was on the agent {task.agent_id.value}, which is not in the cluster now.")
        link = AgentClient(address_of(agent.pid), self._shell.tls, _login(request.caller, request.form))
        latest = task.state not in TERMINAL_TASK_STATES or not await link.is_offerd()
        path = f"{sandbox_of(task, latest)}/{fields.get('path', '')}".rstrip("/")
        # Check the whole path, since a part of it comes from status updates, which the executor writes.
        if ".." in path.split("/") or "\0" in path:
            raise InvalidError("'path' must stay inside the task's sandbox")
        return await serve(_File(link, path, fields))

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
    async with file.link.open("/files/download", path=file.path) as response:
        async for data in response.chunks():
            yield chunk(data)
    yield chunk(b"")


async def _browse(file: _File) -> Response:
    """List one page of a folder, ordered by name."""
    query, call = Query.of(file.fields), Call(type=Call.LIST_FILES, list_files=Call.ListFiles(path=file.path))
    infos = (await file.link.call(call)).list_files.file_infos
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
    found = (await file.link.call(Call(type=Call.READ_FILE, read_file=wanted))).read_file
    headers = _INERT | {"Offerd-File-Size": str(found.size), "Content-Disposition": "attachment"}
    return Response(200, found.data, _BYTES, headers)


def _login(caller: Caller, form: dict[str, str]) -> dict[str, str]:
    """The headers that authenticate the viewer to the agent.

    An agent on this machine trusts the master's user unless it sees wrong credentials, so a viewer who gave none is
    sent with empty ones.
    """
    principal, secret = form.get("agent_principal", ""), form.get("agent_secret", "")
    if caller.is_trusted and not (caller.principal or principal):
        return {}
    return {"Authorization": "Basic " + b64encode(f"{principal}:{secret}".encode()).decode()}


async def _finish(steps: Steps[T]) -> T:
    results: list[T] = []

    def run() -> Steps[None]:
        results.append((yield from steps))

    for _ in slices(run()):
        await asyncio.sleep(0)
    return results[0]
