"""HTTP and TCP checks, made by the agent itself: no process is started for one."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from typing import NamedTuple

from yarl import URL

from offerd.agent.probing import Endpoint
from offerd.net.outbound import BrokenError, Connection, Response

MAX_REQUESTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "*/*", "User-Agent": "offerd", "Connection": "close"}


class _Probe(NamedTuple):
    task: "asyncio.Task[int | None]"

    def cancel(self) -> None:
        self.task.cancel()


class NetworkProber:
    def probe(self, endpoint: Endpoint, on_result: Callable[[int | None], object]) -> _Probe:
        task = asyncio.create_task(_connect(endpoint) if endpoint.scheme == "tcp" else _get(endpoint))
        task.add_done_callback(partial(_report, on_result))
        return _Probe(task)


def _report(on_result: Callable[[int | None], object], task: "asyncio.Task[int | None]") -> None:
    if not task.cancelled():
        on_result(None if task.exception() else task.result())


async def _connect(endpoint: Endpoint) -> int | None:
    host = "::1" if endpoint.ipv6 else "127.0.0.1"
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, endpoint.port)
    transport.close()
    return 0


async def _get(endpoint: Endpoint) -> int | None:
    """As in Mesos, redirects are followed and the task's certificate is not verified. The body is not read."""
    host = "[::1]" if endpoint.ipv6 else "127.0.0.1"
    url = URL(f"{endpoint.scheme}://{host}:{endpoint.port}/{endpoint.path.removeprefix('/')}")
    for _ in range(MAX_REQUESTS):
        response = await _head_of(url)
        if response.status not in _REDIRECTS or not response.headers.get("location"):
            return response.status
        url = url.join(URL(response.headers["location"].encode("latin-1").decode(errors="replace")))
        if url.scheme not in ("http", "https") or not url.host:
            break
    return None


async def _head_of(url: URL) -> Response:
    """Only the check's own timeout limits the wait."""
    tls = _unverified_tls() if url.scheme == "https" else None
    with closing(Connection(*await asyncio.open_connection(url.raw_host, url.port, ssl=tls))) as connection:
        response = connection.send(url, None, _HEADERS, None)
        response.be_lenient()
        try:
            await response.read_head()
        except BrokenError:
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
