"""The master as a client of an agent's HTTP API, on behalf of a viewer."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Mapping
from functools import partial

import msgspec
from google.protobuf.message import DecodeError

from offerd.model.phrases import LEAVES_SANDBOX
from offerd.net.client import CONNECT_SECONDS, BrokenConnectionError, ClientConnection, ClientResponse
from offerd.net.http import HttpError
from offerd.net.tls import Tls
from offerd.wire.proto.agent_pb2 import Call
from offerd.wire.proto.agent_pb2 import Response as AgentResponse

TIMEOUT_SECONDS = 30
MAX_ANSWER_BYTES = 32 << 20
MAX_REASON_BYTES = 500
BAD_GATEWAY = 502

_PROTOBUF = {"Content-Type": "application/x-protobuf", "Accept": "application/x-protobuf"}


class AgentClient:
    """Asks an agent, on one connection for each request, and only at `address`: a redirect counts as a refusal."""

    def __init__(self, address: str, tls: Tls | None, headers: Mapping[str, str], kind: str = "agent") -> None:
        """`kind` is for errors, since masters also copy uploads from each other with this."""
        self._address, self._tls, self._headers, self._kind = address, tls, headers, kind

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
        from yarl import URL  # Imported here, so that a master starts faster.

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
            peer = f"the {self._kind} at {self._address}"
            raise HttpError(BAD_GATEWAY, f"The master cannot read from {peer}: {error}") from None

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
    if reason.endswith(LEAVES_SANDBOX):  # The agent's own words begin with a very long path.
        return HttpError(status, "This is a link to a place outside the sandbox, so the agent does not follow it.")
    return HttpError(status if status in (400, 403) else BAD_GATEWAY, f"The agent refuses: {reason or status}")
