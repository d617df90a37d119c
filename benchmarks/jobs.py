"""What the jobs framework costs, on a real master with simulated agents, and how fast real tasks start under it."""

import argparse
import asyncio
import contextlib
import getpass
import json
import re
import resource
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import psutil
from yarl import URL

from load.cluster import Cluster

# isort: split
from harness.cluster import OFFERD, DaemonProcess, claim_ports  # Importing `load` has put it on the path.
from offerd import testing
from offerd.client.connection.http import JSON, Http
from offerd.model.errors import UnavailableError

ZOOKEEPER = Path(__file__).resolve().parents[1] / "scripts" / "zookeeper"
AGENTS, CALLERS, TASKS_PER_JOB, REPEATS = 50, 50, 10_000, 5
TOO_LARGE = {"cpus": 1000}  # No agent has as many, so such a job stays in the queue.


def show(what: str, figure: str) -> None:
    print(f"{what:52}{figure}", flush=True)


def command_seconds(master: str, line: str) -> float:
    name, *rest = shlex.split(line)
    began = time.perf_counter()
    subprocess.run([*OFFERD, name, f"--master={master}", *rest], check=True, capture_output=True)
    return time.perf_counter() - began


class Bench:
    def __init__(self, cluster: Cluster, http: Http) -> None:
        self._cluster, self._http = cluster, http
        self._url = URL(f"http://127.0.0.1:{cluster.port}/offerd/jobs")

    async def run(self, attempts: int, queued: int) -> None:
        await self._cluster.add_agents(AGENTS)
        self._cluster.pool.on_running = lambda agent, task: agent.finish(task)
        await self._make_history(attempts)
        await self._fill_queue(queued)
        for line in ("submit --count 1000000 --cpus 1000 -- true", "jobs", "jobs 1", "usage --since 7d --by role,user"):
            await self._time_command(line)
        self._show_memory("Memory")
        self._framework().kill()
        began = time.perf_counter()
        await self._wait(await self._submit({}))
        cpu = sum(self._framework().cpu_times()[:2])
        show("From a kill to the end of a new job", f"{time.perf_counter() - began:.2f} s, with {cpu:.2f} s of CPU")
        self._show_memory("Memory after the restart")

    async def _time_command(self, line: str) -> None:
        def cpu_seconds() -> float:
            return self._cluster.cpu_seconds() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

        before = cpu_seconds()
        times = [await asyncio.to_thread(command_seconds, self._url.authority, line) for _ in range(REPEATS)]
        cpu = (cpu_seconds() - before) / REPEATS
        show(f"offerd {line}", f"{statistics.median(times):.2f} s, with {cpu:.2f} s of CPU in all")

    async def _make_history(self, attempts: int) -> None:
        await self._wait(await self._submit({}))
        with self._meter(f"{attempts:,} tasks", attempts):
            for first in range(0, attempts, TASKS_PER_JOB):
                await self._wait(await self._submit({"count": min(TASKS_PER_JOB, attempts - first)}))

    async def _fill_queue(self, queued: int) -> None:
        numbers = iter(range(queued))

        async def keep_submitting() -> None:
            for number in numbers:
                await self._submit(TOO_LARGE | {"command": ["python3", "train.py", f"--seed={number}"]})

        with self._meter(f"{queued:,} submissions by {CALLERS} callers", queued):
            await asyncio.gather(*(keep_submitting() for _ in range(CALLERS)))

    async def _submit(self, settings: dict[str, object]) -> str:
        """As the library does, this repeats a call that the framework died with, under the same token."""
        call = {"account": getpass.getuser(), "settings": {"command": ["true"]} | settings}
        body = json.dumps(call | {"token": f"{time.monotonic_ns():032x}"}).encode()
        try:
            return json.loads(await self._http.fetch_when_ready(self._url / "submit", body, JSON))["id"]
        except UnavailableError:
            return json.loads(await self._http.fetch_when_ready(self._url / "submit", body, JSON))["id"]

    async def _wait(self, job_id: str) -> None:
        url = (self._url / "job").with_query(name=job_id, wait=5)
        while not (job := json.loads(await self._http.fetch(url, None, JSON)))["ended"]:
            await self._cluster.until(lambda: True)  # Raises if an agent has seen a fault.
        if job["succeeded"] != job["count"]:
            raise RuntimeError(f"a job did not succeed: {job}")

    def _framework(self) -> psutil.Process:
        [process] = self._cluster.master.children()
        return process

    @contextlib.contextmanager
    def _meter(self, what: str, count: int) -> Iterator[None]:
        def now() -> list[float]:
            return [time.perf_counter(), *(sum(it.cpu_times()[:2]) for it in (self._framework(), self._cluster.master))]

        before = now()
        yield
        wall, own, masters = ((after - it) / count for it, after in zip(before, now(), strict=True))
        show(what, f"{1 / wall:,.0f} a second; CPU for each {own * 1e6:.0f} µs, and {masters * 1e6:.0f} in the master")

    def _show_memory(self, what: str) -> None:
        status = Path(f"/proc/{self._framework().pid}/status").read_text()
        peak, now = (int(it) * 1024 / 1e6 for it in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))
        show(what, f"{now:.0f} MB, and {peak:.0f} MB at most")


@contextlib.asynccontextmanager
async def master_flags(with_zookeeper: bool) -> AsyncIterator[list[str]]:
    if not with_zookeeper:
        yield []
        return
    claim, ports = claim_ports()
    with claim, tempfile.TemporaryDirectory() as folder:
        port = next(ports)
        (server := DaemonProcess([str(ZOOKEEPER), folder, "127.0.0.1", str(port)], Path(folder, "log"))).spawn()
        try:
            yield [f"--zk=zk://127.0.0.1:{port}/mesos"]
        finally:
            server.kill()


async def simulated(options: argparse.Namespace) -> None:
    async with (
        master_flags(options.zk) as flags,
        Cluster(shlex.join([*OFFERD, "master"]), seed=1, flags=flags) as cluster,
        Http("master") as http,
    ):
        await Bench(cluster, http).run(options.attempts, options.queued)


def real_tasks(count: int) -> None:
    """Alternate between the two ways, on one real agent."""
    with testing.Cluster() as cluster:
        task, rates = f"--count {count} --cpus 0.1 --mem 32 -- true", {"run": [], "submit": []}
        for job_id in range(1, 4):
            rates["run"].append(count / command_seconds(cluster.address, f"run {task}"))
            seconds = sum(command_seconds(cluster.address, it) for it in (f"submit {task}", f"wait {job_id}"))
            rates["submit"].append(count / seconds)
    for name, measured in rates.items():
        show(f"{count:,} real tasks under offerd {name}", f"{statistics.median(measured):,.0f} a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--attempts", type=int, default=1_000_000, help="tasks to run for the history; 0 skips this part"
    )
    parser.add_argument("--queued", type=int, default=100_000, help="jobs to leave in the queue")
    parser.add_argument("--zk", action="store_true", help="store them in a ZooKeeper, which this starts")
    parser.add_argument("--launches", type=int, default=2000, help="real tasks in each round; 0 skips this part")
    options = parser.parse_args()
    if options.attempts:
        asyncio.run(simulated(options))
    if options.launches:
        real_tasks(options.launches)
