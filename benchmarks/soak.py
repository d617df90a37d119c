"""A steady load on a master, its jobs framework and a real agent, in which a leak shows as growing memory.

Names and sizes never recur. Simulated agents run the many short tasks, and the real agent those with output.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import psutil
import uvloop

from load.agents import AgentPool
from load.workloads.core import expect

# isort: split
import offerd
from harness.cluster import Cluster, processes_under  # Importing `load` has put it on the path.
from offerd.client.jobs.task import sandbox_path

SIMULATED_AGENTS = 40  # One rack.
SIMULATED, REAL = {"constraints": ["rack=r0"]}, {"constraints": ["rack=real"], "cpus": 0.1, "mem": 32}
# What is kept for a time is kept for a minute, and settings are large, so that all histories fill in a quarter hour.
MASTER_FLAGS = {"jobs": True, "upload_gc_delay": "1mins"}
MASTER_FLAGS |= {"max_completed_frameworks": 8, "max_completed_tasks_per_framework": 200}
AGENT_FLAGS = {"gc_delay": "1mins", "attributes": "rack:real"}
MOST_SETTINGS_BYTES = 40_000
MASTER_READS = ["/state", "/tasks?limit=10000", "/offerd/tasks?limit=5000", "/offerd/jobs?limit=5000", "/metrics"]
STEP_TIMEOUT_SECONDS = 300
SAMPLES_PER_MINUTE = 29  # Memory swings with the load, whose steps must not keep time with the samples.
JUDGED_MINUTES = 60  # In a shorter soak, the histories are still filling during the second half.
MOST_MB_PER_HOUR, MOST_FILES_PER_HOUR = 2.0, 10  # Each new name takes a little, in tables that fill only after hours.


class Load:
    """Each public method is one step of one kind of user, and is given the number of that step."""

    def __init__(self, client: offerd.JobsClient, master: str, agent: str, folder: Path, seed: int) -> None:
        self._client, self._master, self._agent, self._folder = client, master, agent, folder
        self._random, self._began = random.Random(seed), time.monotonic()

    def steps(self) -> dict[Callable[[int], Awaitable[None]], float]:
        """With the seconds from the start of one to the start of the next."""
        return {
            self.jobs: 1,
            self.array: 6,
            self.cancelled_job: 4,
            self.real_job: 5,
            self.followed_log: 10,
            self.service: 30,
            self.schedule: 20,
            self.framework: 8,
            self.events: 15,
            self.listings: 10,
            self.aborted_reads: 6,
        }

    async def jobs(self, number: int) -> None:
        async def run(name: str) -> None:
            env = {"DATA": "x" * self._random.randrange(MOST_SETTINGS_BYTES)}
            await self._succeed(await self._client.submit(self._simulated(env=env), name=name))

        await asyncio.gather(*(run(f"job{number}-{it}") for it in range(6)))

    async def array(self, _: int) -> None:
        first = await self._client.submit(self._simulated(count=self._random.randrange(100, 400)))
        await self._succeed(await self._client.submit(self._simulated(after=[first.id])))

    async def cancelled_job(self, _: int) -> None:
        job = await self._client.submit(self._simulated(count=1000, gpus=1))  # No agent has any.
        await self._client.job(job.id)
        await self._hang_up(self._master, f"/offerd/jobs/job?name={job.id}&wait=20", 0)
        await self._client.cancel(job.id)
        again = await self._client.resubmit(job.id)
        await self._client.cancel(again.id)
        expect("a cancelled job", (await self._client.wait(again.id)).state, "cancelled")

    async def real_job(self, number: int) -> None:
        """It has an upload, one of its tasks fails twice, and it is submitted again."""
        (self._folder / "run.sh").write_text(f'echo {number}; test "$OFFERD_TASK_INDEX" != 0')
        settings = {"command": ["sh", "run.sh"], "upload": str(self._folder), "retries": 1, "backoff": 0.1}
        job = await self._client.submit(offerd.BatchJob(count=8, role=self._role(), **settings, **REAL))
        expect("tasks that succeeded", (await self._client.wait(job.id)).succeeded, 7)
        expect("output", [it.data async for it in self._client.logs(job)], [b"%d\n" % number] * 8)
        await self._client.wait((await self._client.resubmit(job.id, only_failed=True)).id)

    async def followed_log(self, _: int) -> None:
        """Readers leave in the middle of a log, while its task still runs."""
        job = await self._client.submit(offerd.BatchJob(command=["sh", "-c", "seq 700000; sleep 600"], **REAL))
        async with contextlib.aclosing(self._client.logs(job, follow=True)) as output:
            async for piece in output:
                if piece.data.endswith(b"700000\n"):
                    break
        sandbox = quote(sandbox_path(piece.attempt.framework_id, piece.attempt.task_id, None))
        paths = ["/offerd/logs?follow=true&path={}", "/offerd/archive?path={}", "/files/download?path={}/stdout"]
        await asyncio.gather(*(self._hang_up(self._agent, it.format(sandbox)) for it in paths))
        await self._client.cancel(job.id)

    async def service(self, number: int) -> None:
        name, health = f"service{number}", {"command": ["true"], "interval": 1}
        for version in range(3):
            settings = {"command": ["sleep", f"{600 + version}"], "health": health, "min_healthy": 0, "stop_delay": 0}
            await self._client.apply(offerd.Manifest({name: offerd.ServiceDefinition(count=3, **settings, **REAL)}))
            await self._client.wait_for_service(name)
        await self._client.rollback(name)
        await self._client.scale(name, 5)
        await self._client.wait_for_service(name)
        expect("instances", (await self._client.service(name)).healthy, 5)
        await self._client.remove(name)
        await self._client.wait_for_removal(name)

    async def schedule(self, number: int) -> None:
        """One schedule lasts, and another is replaced each time, with the job that follows it."""
        often = offerd.JobDefinition(command=["true"], schedule="@every 1s", **SIMULATED)
        follower = offerd.JobDefinition(command=["true"], after=[f"first{number}"], **SIMULATED)
        await self._client.apply(
            offerd.Manifest(job={"lasting": often, f"first{number}": often, f"second{number}": follower})
        )
        for name in ("second", "first") if number else ():
            await self._client.remove(f"{name}{number - 1}")

    async def framework(self, number: int) -> None:
        request = offerd.Request(count=10, cpus=0.1, mem=32, constraints=[offerd.Constraint("rack", "real")])
        async with offerd.Scheduler(self._master, name=f"framework{number}", role=f"org{number}/team") as scheduler:
            tasks = await scheduler.submit(request, offerd.Command(["true"])).wait()
        expect("tasks that succeeded", sum(it.succeeded for it in tasks), 10)

    async def events(self, _: int) -> None:
        left = self._random.randrange(1, 500)
        async with contextlib.aclosing(self._client.events()) as events:
            async for _ in events:
                if not (left := left - 1):
                    return

    async def listings(self, _: int) -> None:
        await self._client.usage(since=timedelta(hours=1), by=("role", "user", "framework"))
        await asyncio.gather(self._client.jobs(limit=100), self._client.services(), self._client.schedules())
        await asyncio.gather(self._client.tasks(limit=100), self._client.roles(), self._client.frameworks())

    async def aborted_reads(self, number: int) -> None:
        await self._hang_up(self._master, MASTER_READS[number % len(MASTER_READS)])
        await self._hang_up(self._master, self._random.choice(MASTER_READS), 0)
        await self._hang_up(self._agent, "/state")

    def _role(self) -> str:
        return f"team{int(time.monotonic() - self._began) // 30}"

    def _simulated(self, **settings: object) -> offerd.BatchJob:
        size = {"cpus": round(self._random.uniform(0.1, 2), 3), "mem": self._random.randrange(64, 2048)}
        return offerd.BatchJob(command=["true"], role=self._role(), **size, **SIMULATED, **settings)

    async def _succeed(self, job: offerd.JobRecord) -> None:
        expect("a job", (await self._client.wait(job.id)).state, "succeeded")

    async def _hang_up(self, address: str, path: str, most_bytes: int = 4096) -> None:
        """Ask for a path, read the start of its answer if `most_bytes` allows, stall for a moment, and go."""
        loop, (host, _, port) = asyncio.get_running_loop(), address.partition(":")
        with socket.socket() as reader:
            reader.setblocking(False)
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await loop.sock_connect(reader, (host, int(port)))
            await loop.sock_sendall(reader, f"GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n".encode())
            if most_bytes:
                expect(f"the answer to {path}", (await loop.sock_recv(reader, most_bytes))[:12], b"HTTP/1.1 200")
            await asyncio.sleep(self._random.choice([0, 0.01, 0.3]))


async def repeat(step: Callable[[int], Awaitable[None]], seconds: float, done: Counter[str]) -> None:
    for number in count():
        due = time.monotonic() + seconds
        async with asyncio.timeout(STEP_TIMEOUT_SECONDS):
            await step(number)
        done[step.__name__] += 1
        await asyncio.sleep(due - time.monotonic())


class Use(NamedTuple):
    megabytes: float  # The resident memory that is not shared.
    files: float

    @classmethod
    def of(cls, processes: list[psutil.Process]) -> "Use":
        """If one of the processes has ended, this raises, and the soak ends too."""
        memory = sum((info := it.memory_info()).rss - info.shared for it in processes)
        return cls(memory / 1e6, sum(it.num_fds() for it in processes))


async def watch(parts: dict[str, list[psutil.Process]], minutes: int, pool: AgentPool) -> list[str]:
    """Print each minute's medians and then their growth, and return the names of the parts that grew too much."""
    began, medians = time.monotonic(), {name: list[Use]() for name in parts}
    print(f"{'minute':>6}{'tasks':>10}", *(f"{f'{name}: MB, files':>26}" for name in parts), flush=True)
    for minute in range(minutes):
        samples = []
        for number in range(1, SAMPLES_PER_MINUTE + 1):
            await asyncio.sleep(began + 60 * (minute + number / SAMPLES_PER_MINUTE) - time.monotonic())
            samples.append({name: Use.of(processes) for name, processes in parts.items()})
        expect("faults of simulated agents", pool.faults, [])
        for name, uses in medians.items():
            uses.append(Use(*map(statistics.median, zip(*(it[name] for it in samples), strict=True))))
        cells = (f"{uses[-1].megabytes:20.1f}{uses[-1].files:6}" for uses in medians.values())
        print(f"{minute + 1:6}{pool.finished:10,}", *cells, flush=True)
    print("Growth in an hour, by the second half; and share of a core")
    growths = {name: growth_per_hour(uses[minutes // 2 - 1 :]) for name, uses in medians.items()}
    for name, growth in growths.items():
        share = sum(sum(it.cpu_times()[:2]) for it in parts[name]) / (time.monotonic() - began)
        print(f"  {name:16}{growth.megabytes:+8.1f} MB{growth.files:+8.1f} files{share:8.1%}")
    return [name for name, it in growths.items() if it.megabytes > MOST_MB_PER_HOUR or it.files > MOST_FILES_PER_HOUR]


def growth_per_hour(by_minute: list[Use]) -> Use:
    hours = [minute / 60 for minute in range(len(by_minute))]
    return Use(*(statistics.linear_regression(hours, it).slope for it in zip(*by_minute, strict=True)))


async def soak(cluster: Cluster, options: argparse.Namespace) -> list[str]:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    master, pool, done = cluster.start_master(**MASTER_FLAGS), AgentPool(options.seed, []), Counter[str]()
    agent = cluster.add_agent("cpus:16;mem:8192", hostname="127.0.0.1", **AGENT_FLAGS)
    pool.on_running = lambda agent, task: agent.finish(task)
    await pool.create(SIMULATED_AGENTS)
    await pool.connect(master.port)
    for simulated, registration in pool.registrations():
        simulated.link.out.write(registration)
    (folder := cluster.directory / "upload").mkdir()
    async with offerd.JobsClient(master.address) as client, asyncio.TaskGroup() as group:
        load = Load(client, master.address, agent.address, folder, options.seed)
        await load.real_job(0)  # After this, every process has started.
        parts = {
            "master": [psutil.Process(master.process.pid)],
            "jobs framework": psutil.Process(master.process.pid).children(),
            "agent": [psutil.Process(agent.process.pid)],
            "supervisor": [it for it in processes_under(cluster.directory) if "supervisor" in str(it.cmdline())],
        }
        users = [group.create_task(repeat(step, seconds, done)) for step, seconds in load.steps().items()]
        growing = await watch(parts, options.minutes, pool)
        for user in users:
            user.cancel()
    pool.close()
    print("Steps:", ", ".join(f"{times:,} of {name}" for name, times in done.items()))
    return growing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=JUDGED_MINUTES)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.minutes < 2:
        parser.error("--minutes must be at least 2")
    with tempfile.TemporaryDirectory(prefix="soak-") as folder, contextlib.closing(Cluster(Path(folder))) as cluster:
        try:
            growing = uvloop.run(soak(cluster, options))
        except Exception:
            for log in cluster.directory.glob("*.log"):
                print(f"The end of {log.name}:", log.read_text(errors="replace")[-3000:], sep="\n", file=sys.stderr)
            raise
    if growing and options.minutes >= JUDGED_MINUTES:
        sys.exit(f"Memory or open files keep growing in: {', '.join(growing)}")


if __name__ == "__main__":
    main()
