"""How long a scheduler waits for the master while that does something large."""

import asyncio
import http.client
import socket
import threading
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

from load.cluster import Cluster
from load.frameworks import Framework

PAUSE_SECONDS = 0.005


@asynccontextmanager
async def probed(cluster: Cluster, prober: Framework):
    """Like `Cluster.meter`, and also measures `stall`. A thread sends the calls, since this program's loop is busy."""
    stop = threading.Event()
    with cluster.meter() as spent:
        probing = asyncio.get_running_loop().run_in_executor(None, _longest_wait, cluster, prober, stop)
        try:
            yield spent
        finally:
            stop.set()
    spent.stall = await probing


async def timed_read(cluster: Cluster, prober: Framework, *request: object) -> SimpleNamespace:
    async with probed(cluster, prober) as spent:
        spent.body = await asyncio.to_thread(cluster.fetch, *request)
    return spent


def _longest_wait(cluster: Cluster, prober: Framework, stop: threading.Event) -> float:
    call, longest = prober.encode({"framework_id": {"value": prober.id}, "type": "REQUEST", "request": {}}), 0.0
    peer = socket.create_connection(("127.0.0.1", cluster.port))
    with cluster.security.client.wrap_socket(peer, server_hostname="127.0.0.1") if cluster.security else peer as peer:
        while True:
            asked = time.perf_counter()
            peer.sendall(call)
            with http.client.HTTPResponse(peer) as reply:
                reply.begin()
                if reply.status != http.HTTPStatus.ACCEPTED:
                    raise RuntimeError(f"a call got {reply.status}: {reply.read()[:200]!r}")
            longest = max(longest, time.perf_counter() - asked)
            if stop.wait(PAUSE_SECONDS):
                return longest
