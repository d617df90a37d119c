"""Raw calls to the leading master. This imports no protobuf until a message is given to it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec
from yarl import URL

from offerd.client.connection.http import JSON, PROTOBUF, Http, UnreachableError
from offerd.client.connection.leader import Leader
from offerd.client.connection.login import Login
from offerd.model.errors import InvalidError, UnsupportedError
from offerd.wire.sizes import MAX_BODY_BYTES

if TYPE_CHECKING:
    from offerd.wire.proto.master_pb2 import Call, Response

T = TypeVar("T")

VERSION_SECONDS = 10
ITEMS_PER_CALL = 500  # This many roles or machines fit in a call, however long their names.


class MasterConnection:
    """The part of `Operator` that sends any call or GET to the leading master. Use it inside `async with`."""

    def __init__(self, master: str | None = None, login: Login | None = None) -> None:
        """`master` and `login` default to those that the command line would use."""
        self.leader = Leader(master, login)
        self.login = self.leader.login
        self.http = Http("master", self.login)
        # Each master's version of offerd, which is empty for Mesos. They differ during a migration or an upgrade.
        self._versions: dict[URL, str] = {}

    async def __aenter__(self) -> Self:
        await self.leader.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()
        await self.leader.__aexit__()

    async def call(self, call: "Call") -> "Response":
        """Any call of the v1 operator API, in protobuf."""
        from offerd.wire.proto.master_pb2 import Response

        return Response.FromString(await self._post(await self._api(), call.SerializeToString(), PROTOBUF))

    async def call_json(self, name: str, /, **fields: object) -> dict[str, Any]:
        """Any call of the v1 operator API, in JSON. `fields` and the result are the parts named after the call."""
        url, part = await self._api(), name.lower()
        body = await self._post(url, msgspec.json.encode({"type": name} | ({part: fields} if fields else {})), JSON)
        return dict(decode_answer(url, body or b"{}", dict[str, Any]).get(part, {}))

    async def _call_in_batches(self, name: str, field: str, items: Iterable[object]) -> None:
        listed = list(items)
        for start in range(0, len(listed), ITEMS_PER_CALL):
            await self.call_json(name, **{field: listed[start : start + ITEMS_PER_CALL]})

    async def get(self, path: str, **query: str) -> dict[str, Any]:
        """The JSON of an endpoint such as `/master/state`."""
        return await self.get_as(dict[str, Any], path, query)

    async def get_as(self, kind: type[T], path: str, query: Mapping[str, str | int]) -> T:
        url = (await self.leader.url()).with_path(path).with_query(query)
        return decode_answer(url, await self.http.fetch(url, None, {}), kind)

    async def is_offerd(self) -> bool:
        """Whether the master is offerd, not Mesos."""
        return bool(await self.ask_any(self._version_at))

    async def ask_any(self, read: Callable[[URL], Awaitable[T]]) -> T:
        """Read from the master. If it does not answer, the others in config.toml are tried."""
        for _ in range(self.leader.spare_masters):
            try:
                return await read(url := await self.leader.url())
            except UnreachableError:
                self.leader.pass_over(url)
        return await read(await self.leader.url())

    async def ask_leader(self, ask: Callable[[URL], Awaitable[T]]) -> T:
        """Ask once, and give up at an election. If the master does not answer, the next call goes to another."""

        async def ask_or_pass_over(url: URL) -> T:
            try:
                return await ask(url)
            except UnreachableError:
                self.leader.pass_over(url)
                raise

        return await self.leader.run_while_leading(ask_or_pass_over)

    async def _version_at(self, url: URL) -> str:
        """Even a busy master answers this at once, so the timeout is short."""
        if url not in self._versions:
            try:
                async with asyncio.timeout(VERSION_SECONDS):
                    version = await self.get("/version")
            except TimeoutError:
                raise UnreachableError.of("master", url, "it does not answer") from None
            if version.get("offerd_daemon") == "agent":
                raise InvalidError(f"{url.authority} is an agent. Give the master's address, whose usual port is 5050.")
            self._versions[url] = str(version.get("offerd_version", ""))
        return self._versions[url]

    async def _api(self) -> URL:
        await self.is_offerd()  # Refuses an agent, which would run its own call of the same number.
        return await self.leader.url() / "api/v1"

    async def _post(self, url: URL, body: bytes, headers: Mapping[str, str]) -> bytes:
        if len(body) > MAX_BODY_BYTES and await self.is_offerd():
            raise InvalidError(
                f"The call has {len(body):,} bytes, over the master's limit of {MAX_BODY_BYTES:,}. "
                "Nothing was changed. Make the change in several smaller ones."
            )
        return await self.http.fetch(url, body, headers)

    async def require_offerd(self, limitation: str, *, is_in_0_1: bool = False) -> None:
        """Refuse Mesos, and offerd 0.1 unless the feature `is_in_0_1`. `limitation` says what they cannot do."""
        version = await self.ask_any(self._version_at)
        if not version or (version.startswith("0.1.") and not is_in_0_1):
            system = f"offerd {version}, which until you upgrade it" if version else "Apache Mesos, which"
            raise UnsupportedError(f"The master at {(await self.leader.url()).authority} is {system} {limitation}")


def decode_answer(url: URL, body: bytes, kind: type[T]) -> T:
    try:
        # Mesos passes on names that are not UTF-8.
        return msgspec.json.decode(body.decode(errors="replace"), type=kind)
    except msgspec.ValidationError as error:
        raise InvalidError(
            f"Cannot read {url.path} of {url.authority}, which may be another version: {error}"
        ) from None
    except msgspec.DecodeError:
        raise InvalidError(f"{url.authority} is not a master: {url.path} did not answer in JSON.") from None
