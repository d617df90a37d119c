"""HTTP and TCP checks, made by the agent itself: no process is started for one."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import NamedTuple

from yarl import URL

from offerd.agent.probing import Endpoint
from offerd.net.client import BrokenConnectionError, ClientConnection, ClientResponse

MAX_REQUESTS = 10
MAX_BYTES = 1 << 16  # For all response headers of one probe, so that a task cannot keep the agent busy parsing.
READ_BYTES = 1 << 12
MAX_CAUSE_LENGTH = 200
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "*/*", "User-Agent": "offerd", "Connection": "close"}

_Opener = Callable[[int], socket.socket]


class _Reader(asyncio.StreamReader):
    def __init__(self, budget: int) -> None:
        super().__init__()
        self.budget = budget

    async def read(self, n: int = -1) -> bytes:
        if self.budget <= 0:
            raise BrokenConnectionError(f"its headers are longer than {MAX_BYTES >> 10} KB")
        data = await super().read(READ_BYTES)
        self.budget -= len(data)
        return data


class _Probe(NamedTuple):
    task: "asyncio.Task[int]"

    def cancel(self) -> None:
        self.task.cancel()


class NetworkProber:
    def __init__(self, open_socket: Callable[[str, int], socket.socket] | None = None) -> None:
        """`open_socket` makes a socket of an address family in a container's network, which may not be the agent's."""
        self._open_socket = open_socket

    def probe(self, endpoint: Endpoint, on_result: Callable[[int | str], object]) -> _Probe:
        opener = partial(self._open_socket, endpoint.container_id) if self._open_socket else socket.socket
        task = asyncio.create_task((_connect if endpoint.scheme == "tcp" else _get)(endpoint, opener))
        task.add_done_callback(partial(_report, on_result))
        return _Probe(task)


def _report(on_result: Callable[[int | str], object], task: "asyncio.Task[int]") -> None:
    if not task.cancelled():
        on_result(_cause(error) if (error := task.exception()) else task.result())


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and (error.errno or 0) > 0 and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno or 0)
    return str(error)[:MAX_CAUSE_LENGTH] or type(error).__name__


async def _connect(endpoint: Endpoint, opener: _Opener) -> int:
    (await _dial("::1" if endpoint.ipv6 else "127.0.0.1", endpoint.port, opener)).close()
    return 0


async def _dial(host: str, port: int, opener: _Opener) -> socket.socket:
    """The name in a redirect is resolved by the agent, and each of its addresses is tried."""
    loop, failure = asyncio.get_running_loop(), OSError(f"{host} has no address")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = list(await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    for family, *_, address in found:
        with ExitStack() as on_failure:
            try:
                (connection := on_failure.enter_context(opener(family))).setblocking(False)
                await loop.sock_connect(connection, address)
            except OSError as error:
                failure = error
            else:
                on_failure.pop_all()
                return connection
    raise failure


async def _get(endpoint: Endpoint, opener: _Opener) -> int:
    """As in Mesos, redirects are followed and the task's certificate is not verified. The body is not read."""
    host = "[::1]" if endpoint.ipv6 else "127.0.0.1"
    url = URL(f"{endpoint.scheme}://{host}:{endpoint.port}/{endpoint.path.removeprefix('/')}")
    budget = MAX_BYTES
    for _ in range(MAX_REQUESTS):
        response = await _head_of(url, reader := _Reader(budget), opener)
        budget = reader.budget
        if response.status not in _REDIRECTS or not response.headers.get("location"):
            return response.status
        url = url.join(URL(response.headers["location"].encode("latin-1").decode(errors="replace")))
        if url.scheme not in ("http", "https") or not url.host:
            raise BrokenConnectionError(f"a redirect to {url}, which is not HTTP")
    raise BrokenConnectionError(f"{MAX_REQUESTS} redirects in a row")


async def _head_of(url: URL, reader: _Reader, opener: _Opener) -> ClientResponse:
    """Only the check's own timeout limits the wait."""
    tls = _unverified_tls() if url.scheme == "https" else None
    loop, protocol = asyncio.get_running_loop(), asyncio.StreamReaderProtocol(reader)
    dialed, name = await _dial(url.raw_host or "", url.port or 0, opener), url.raw_host if tls else None
    transport, _ = await loop.create_connection(lambda: protocol, sock=dialed, ssl=tls, server_hostname=name)
    with closing(ClientConnection(reader, asyncio.StreamWriter(transport, protocol, reader, loop))) as connection:
        response = connection.send(url, None, _HEADERS, None)
        response.be_lenient()
        try:
            await response.read_head()
        except BrokenConnectionError:
            if not response.status:  # Otherwise the fault is in the body.
                raise
        finally:
            response.release()
    return response


@cache
def _unverified_tls() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
