"""HTTP and TCP checks, made by the agent itself: no process is started for one."""

import asyncio
import os
import ssl
from collections.abc import Callable
from contextlib import closing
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
    def probe(self, endpoint: Endpoint, on_result: Callable[[int | str], object]) -> _Probe:
        task = asyncio.create_task(_connect(endpoint) if endpoint.scheme == "tcp" else _get(endpoint))
        task.add_done_callback(partial(_report, on_result))
        return _Probe(task)


def _report(on_result: Callable[[int | str], object], task: "asyncio.Task[int]") -> None:
    if not task.cancelled():
        on_result(_cause(error) if (error := task.exception()) else task.result())


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and (error.errno or 0) > 0 and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno or 0)
    return str(error)[:MAX_CAUSE_LENGTH] or type(error).__name__


async def _connect(endpoint: Endpoint) -> int:
    host = "::1" if endpoint.ipv6 else "127.0.0.1"
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, endpoint.port)
    transport.close()
    return 0


async def _get(endpoint: Endpoint) -> int:
    """As in Mesos, redirects are followed and the task's certificate is not verified. The body is not read."""
    host = "[::1]" if endpoint.ipv6 else "127.0.0.1"
    url = URL(f"{endpoint.scheme}://{host}:{endpoint.port}/{endpoint.path.removeprefix('/')}")
    budget = MAX_BYTES
    for _ in range(MAX_REQUESTS):
        response = await _head_of(url, reader := _Reader(budget))
        budget = reader.budget
        if response.status not in _REDIRECTS or not response.headers.get("location"):
            return response.status
        url = url.join(URL(response.headers["location"].encode("latin-1").decode(errors="replace")))
        if url.scheme not in ("http", "https") or not url.host:
            raise BrokenConnectionError(f"a redirect to {url}, which is not HTTP")
    raise BrokenConnectionError(f"{MAX_REQUESTS} redirects in a row")


async def _head_of(url: URL, reader: _Reader) -> ClientResponse:
    """Only the check's own timeout limits the wait."""
    tls = _unverified_tls() if url.scheme == "https" else None
    loop, protocol = asyncio.get_running_loop(), asyncio.StreamReaderProtocol(reader)
    transport, _ = await loop.create_connection(lambda: protocol, url.raw_host or "", url.port or 0, ssl=tls)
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
