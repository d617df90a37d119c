"""Reading the files in tasks' sandboxes, through their agents."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

import msgspec
from yarl import URL

from offerd.client.connection.agents import AgentHttp
from offerd.client.connection.http import Http
from offerd.client.connection.login import Login
from offerd.client.connection.master import MasterConnection
from offerd.model.errors import InvalidError, NotFoundError, OfferdError, UnavailableError
from offerd.model.uploads import FOLDER

if TYPE_CHECKING:  # `offerd exec` reads files too, and needs nothing of what a scheduler's task imports.
    from offerd.client.jobs.task import Task

CHUNK_BYTES = 1 << 20
GATHER_SECONDS = 0.05
MAX_BATCH = 250

Sizes: TypeAlias = tuple[int, int] | None  # The bytes of stdout and of stderr, or None if they are unknown.


class Chunk(NamedTuple):
    data: bytes
    file_size: int


class Sandboxes:
    """A reader of sandboxes. Use it inside `async with`. A missing file raises `NotFoundError`."""

    def __init__(self, login: MasterConnection | Login | None = None) -> None:
        """Agents that ask for credentials need a `login`: that of a `Scheduler`, or an open `Operator` for its own."""
        self._http = AgentHttp(login)
        self._new_urls: dict[str, str] = {}  # By agent ID.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    def set_agent_url(self, agent_id: str, url: str) -> None:
        """Use this URL for the agent's tasks. After a restart, an agent may have another port than at their launch."""
        self._new_urls[agent_id] = url

    def url_of(self, task: "Task") -> str:
        return self._new_urls.get(task.agent.id, task.agent.url)

    async def read_chunk(self, task: "Task", name: str, offset: int) -> Chunk:
        """Some of the file from `offset` on: the agent decides how much."""
        return await read_file(self._http, self.url_of(task), f"{task.sandbox}/{name}", offset)

    async def log_sizes(self, agent_url: str, sandboxes: Sequence[str]) -> list[Sizes]:
        """The sizes of stdout and stderr in each of up to 1,000 sandboxes. Mesos's agent has no such call."""
        url, body = URL(agent_url) / "offerd/log-sizes", msgspec.json.encode(sandboxes)
        answer = await self._http.fetch(url, body, {"Content-Type": "application/json"})
        try:
            return msgspec.json.decode(answer, type=list[Sizes])
        except msgspec.DecodeError as error:
            raise InvalidError(f"The agent at {url.authority} gave no sizes of logs: {error}") from None

    async def read(self, task: "Task", name: str = "stdout") -> bytes:
        """The whole file as it is now. One that is not in the sandbox is looked for in the task's upload."""
        try:
            return await self._read(task, name)
        except NotFoundError:
            with suppress(NotFoundError):
                return await self._read(task, f"{FOLDER}/{name}")
            raise

    async def _read(self, task: "Task", name: str) -> bytes:
        data, size = await self.read_chunk(task, name, 0)
        content = bytearray(data)
        while data and len(content) < size:
            data, _ = await self.read_chunk(task, name, len(content))
            content += data
        return bytes(content)


async def read_file(http: Http, agent_url: str, path: str, offset: int) -> Chunk:
    from offerd.wire.proto.agent_pb2 import (  # Every scheduler imports this module, and many read nothing.
        Call,
        Response,
    )

    call = Call(type=Call.READ_FILE, read_file=Call.ReadFile(path=path, offset=offset, length=CHUNK_BYTES))
    answer = Response.FromString(await http.fetch(_api(agent_url), call.SerializeToString())).read_file
    return Chunk(answer.data, answer.size)


@lru_cache(maxsize=4096)
def _api(agent_url: str) -> URL:
    return URL(agent_url) / "api/v1"


def final_log_sizes(task: "Task") -> Sizes:
    """The last update of a brief task has them."""
    sizes = status.log_bytes[:] if task.ended and (status := task.raw) else []
    return (sizes[0], sizes[1]) if len(sizes) == 2 else None


class LogSizes:
    """Gathers questions about the sizes of tasks' logs, so that each agent gets one request for many tasks."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._gathering: dict[str, tuple[list[str], asyncio.Task[list[Sizes]]]] = {}  # By the agent's URL.
        self._next_ask = 0.0
        self._unable: set[str] = set()  # The URLs of agents that refuse the call.

    async def of(self, task: "Task") -> Sizes:
        """The sizes of the task's logs at some moment after this call."""
        url = self._sandboxes.url_of(task)
        if url in self._unable:
            return None
        if url not in self._gathering or len(self._gathering[url][0]) == MAX_BATCH:
            paths: list[str] = []
            self._gathering[url] = paths, asyncio.create_task(self._ask(url, paths))
        paths, answer = self._gathering[url]
        place = len(paths)
        paths.append(task.sandbox)
        return (await answer)[place]

    async def _ask(self, url: str, paths: list[str]) -> list[Sizes]:
        try:
            now = asyncio.get_running_loop().time()
            self._next_ask = self._next_ask if self._next_ask > now else max(now, self._next_ask + GATHER_SECONDS)
            await asyncio.sleep(self._next_ask - now)
        finally:
            if url in self._gathering and self._gathering[url][0] is paths:
                del self._gathering[url]
        try:
            return await self._sandboxes.log_sizes(url, paths)
        except OfferdError as error:
            if not isinstance(error, UnavailableError):
                self._unable.add(url)
            return [None] * len(paths)
