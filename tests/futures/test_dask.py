"""`OfferdCluster`, with the real Dask."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import distributed
import pytest
from distributed import Client
from distributed.comm import connect

from harness.cluster import is_running
from harness.waiting import TIMEOUT, becomes, eventually
from offerd import InvalidError, UnavailableError
from offerd.dask import OfferdCluster

CLIENT = """
import os, sys, time, distributed, offerd.dask
client = distributed.Client(offerd.dask.OfferdCluster(sys.argv[1], n_workers=1))
print(client.submit(os.getpid).result(), flush=True)
client.submit(time.sleep, 600).result()
"""


def live_tasks(cluster):
    return [it for framework in cluster.master.get("/frameworks")["frameworks"] for it in framework["tasks"]]


def test_workers_on_two_agents_are_scaled_replaced_and_closed_to_strangers(cluster, caplog):
    for number in range(2):
        cluster.add_agent("cpus:2;mem:1024;ports:[31400-31499]" if number else "cpus:2;mem:1024;ports:[31500-31599]")
    with OfferdCluster(cluster.master.address, cpus=2, mem="512M") as dask, Client(dask) as client:
        dask.scale(3)
        client.wait_for_workers(2, TIMEOUT)
        eventually(lambda: "Waiting for 1 of 3 Dask workers" in caplog.text)
        dask.scale(2)
        workers = client.scheduler_info()["workers"]
        assert {(it["nthreads"], it["memory_limit"]) for it in workers.values()} == {(2, 512 << 20)}
        assert len({it["slave_id"] for it in live_tasks(cluster)}) == 2
        assert len(set(client.run(hash, "alike").values())) == 1
        assert "PRIVATE KEY" not in str(cluster.master.get("/state")) + str(client.run(lambda: dict(os.environ)))

        async def call_as_stranger(address):
            stranger = distributed.Security.temporary().get_connection_args("client")
            stranger["ssl_context"].verify_mode = 0
            for arguments, scheme in ((stranger, "tls"), ({}, "tcp")):
                with pytest.raises(OSError):
                    await connect(address.replace("tls", scheme), timeout=0.2, **arguments)

        for address in (dask.scheduler_address, next(iter(workers))):
            asyncio.run(call_as_stranger(address))
        assert dask.dashboard_link.startswith("http://127.0.0.1:")

        pid = (result := client.submit(os.getpid)).result(TIMEOUT)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: "was lost, and will be replaced" in caplog.text)
        client.wait_for_workers(2, TIMEOUT)
        assert result.result(TIMEOUT) != pid

        scattered = client.scatter(list(range(8)))  # These cannot be computed again.
        pids = client.run(os.getpid).values()
        dask.scale(1)
        becomes(lambda: len(live_tasks(cluster)), 1)
        assert client.gather(scattered) == list(range(8))
    assert not (cluster.master.get("/frameworks")["frameworks"] or any(map(is_running, pids)))


def test_a_cluster_adapts_in_asyncio(shared, master):
    async def run():
        async with OfferdCluster(master, asynchronous=True) as dask, Client(dask, asynchronous=True) as client:
            dask.adapt(maximum=1, interval="50ms")
            assert await client.submit(abs, -1) == 1
            while live_tasks(shared):
                await asyncio.sleep(0.05)

    asyncio.run(asyncio.wait_for(run(), 2 * TIMEOUT))


def test_workers_go_with_their_client(master):
    with subprocess.Popen([sys.executable, "-c", CLIENT, master], stdout=subprocess.PIPE) as client:
        try:
            pid = int(client.stdout.readline())
        finally:
            client.kill()
    becomes(lambda: is_running(pid), False)


def test_what_cannot_work_says_why(master, tmp_path):
    (tmp_path / "distributed.py").write_text("import not_installed")
    with (
        OfferdCluster(master, n_workers=3, uris=[str(tmp_path / "distributed.py")]) as dask,
        pytest.raises(RuntimeError, match=r"not_installed.*requirements="),
    ):
        dask.wait_for_workers(1, TIMEOUT)
    with pytest.raises(InvalidError, match="not a size"):
        OfferdCluster(master, mem="much")
    with pytest.raises(TypeError, match="no argument 'cores'"):
        OfferdCluster(master, cores=2)
    with socket.socket() as unused, pytest.raises(UnavailableError):
        unused.bind(("127.0.0.1", 0))
        OfferdCluster(f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize("extra", ["dask", "joblib"])
def test_a_missing_extra_is_named(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"offerd.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'offerd\[{extra}\]'"):
        __import__(f"offerd.{extra}")
