"""HTTP and TCP checks, made by the agent itself: no process is started for one."""

import asyncio
import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from offerd.agent.probing import Endpoint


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
    # Most agents never need the library, and importing it would hold the event loop.
    aiohttp = await asyncio.to_thread(importlib.import_module, "aiohttp")
    host = "[::1]" if endpoint.ipv6 else "127.0.0.1"
    url = f"{endpoint.scheme}://{host}:{endpoint.port}/{endpoint.path.removeprefix('/')}"
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session, session.get(url, ssl=False) as answer:
        return int(answer.status)
