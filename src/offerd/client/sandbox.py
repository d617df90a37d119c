"""Reading the files in tasks' sandboxes, through their agents."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import msgspec
from yarl import URL

from offerd.client.connection.http import Http
from offerd.client.connection.login import Login
from offerd.client.jobs.task import Task
from offerd.model.errors import InvalidError
from offerd.wire.proto.agent_pb2 import Call, Response

CHUNK_BYTES = 1 << 20


class Chunk(NamedTuple):
    data: bytes
    file_size: int


class Sandboxes:
    """Use it inside `async with`. A file that is not there raises `NotFoundError`."""

    def __init__(self, login: Login | None = None) -> None:
        """Agents that ask for credentials need the `login` of a `Scheduler` or an `Operator`."""
        self._login = login
        self._new_urls: dict[str, str] = {}  # By agent ID.

    async def __aenter__(self) -> Self:
        self._http = Http("agent", self._login)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    def follow(self, agent_id: str, url: str) -> None:
        """The agent has restarted, and may have another port than when its tasks were launched."""
        self._new_urls[agent_id] = url

    def url_of(self, task: Task) -> str:
        return self._new_urls.get(task.agent.id, task.agent.url)

    async def read_chunk(self, task: Task, name: str, offset: int) -> Chunk:
        """Some of the file from `offset` on: the agent decides how much."""
        return await read_file(self._http, self.url_of(task), f"{task.sandbox}/{name}", offset)

    async def log_sizes(self, agent_url: str, sandboxes: Sequence[str]) -> list[tuple[int, int] | None]:
        """Of stdout and stderr in each of up to 1,000 sandboxes, where the agent can tell. Mesos's has no such call."""
        url, body = URL(agent_url) / "offerd/log-sizes", msgspec.json.encode(sandboxes)
        answer = await self._http.fetch(url, body, {"Content-Type": "application/json"})
        try:
            return msgspec.json.decode(answer, type=list[tuple[int, int] | None])
        except msgspec.DecodeError as error:
            raise InvalidError(f"The agent at {url.authority} gave no sizes of logs: {error}") from None

    async def read(self, task: Task, name: str = "stdout") -> bytes:
        """The whole file as it is now."""
        data, size = await self.read_chunk(task, name, 0)
        content = bytearray(data)
        while data and len(content) < size:
            data, _ = await self.read_chunk(task, name, len(content))
            content += data
        return bytes(content)


async def read_file(http: Http, agent_url: str, path: str, offset: int) -> Chunk:
    call = Call(type=Call.READ_FILE, read_file=Call.ReadFile(path=path, offset=offset, length=CHUNK_BYTES))
    answer = Response.FromString(await http.fetch(_api(agent_url), call.SerializeToString())).read_file
    return Chunk(answer.data, answer.size)


@lru_cache(maxsize=4096)
def _api(agent_url: str) -> URL:
    return URL(agent_url) / "api/v1"
