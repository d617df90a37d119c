"""What a task costs a framework that is written with the library, on a real master with simulated agents.

Each framework runs in a process of its own, at the given size and at a tenth of it.
"""

import argparse
import asyncio
import multiprocessing
import shlex
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

import offerd
from load.cluster import Cluster

MASTER = shlex.join([sys.executable, "-m", "offerd", "master", "--quiet", "--no-jobs"])
COMMAND = offerd.Command(["true"])


async def one_job(scheduler: offerd.Scheduler, count: int) -> list[offerd.Job]:
    return [scheduler.submit(offerd.Request(count=count), COMMAND)]


async def a_job_each(scheduler: offerd.Scheduler, count: int) -> list[offerd.Job]:
    return [scheduler.submit(offerd.Request(), COMMAND) for _ in range(count)]


async def a_size_each(scheduler: offerd.Scheduler, count: int) -> list[offerd.Job]:
    """No two jobs can share a request."""
    return [scheduler.submit(offerd.Request(mem=128 + number / 1000), COMMAND) for number in range(count)]


async def plain_offers(scheduler: offerd.Scheduler, count: int) -> list[offerd.Job]:
    """`prefer` makes the library take plain offers, as it does from Mesos."""
    return [scheduler.submit(offerd.Request(count=count, prefer="unreserved"), COMMAND)]


async def own_loop(scheduler: offerd.Scheduler, count: int) -> list[offerd.Job]:
    jobs = []
    async for offer in scheduler.offers():
        while len(jobs) < count and (portion := offer.take(cpus=1, mem=128)):
            jobs.append(portion.launch(COMMAND))
        if len(jobs) == count:
            break
    return jobs


STYLES = {style.__name__: style for style in (one_job, a_job_each, a_size_each, plain_offers, own_loop)}


def run_framework(master: str, style: str, count: int) -> str:
    async def run() -> str:
        async with offerd.Scheduler(master, style) as scheduler:
            cpu, wall = time.process_time(), time.perf_counter()
            finished = 0
            for job in (jobs := await STYLES[style](scheduler, count)):
                finished += sum(task.succeeded for task in await job.wait())
            cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
            megabytes = psutil.Process().memory_info().rss / 1e6
        if finished != count:
            raise RuntimeError(f"{finished} of {count} tasks finished, in {len(jobs)} jobs")
        return f"{cpu / count * 1e6:6.0f} µs of CPU a task {wall:7.1f} s {megabytes:6.0f} MB"

    return asyncio.run(run())


async def measure(styles: list[str], tasks: int, agents: int) -> None:
    async with Cluster(MASTER, seed=1) as cluster:
        await cluster.add_agents(agents)
        cluster.pool.on_running = lambda agent, task: agent.finish(task)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for style in styles:
                for count in (tasks // 10, tasks):
                    run = pool.submit(run_framework, f"127.0.0.1:{cluster.port}", style, count)
                    print(f"{style:13} {count:8,} tasks {await asyncio.wrap_future(run)}", flush=True)
                    await cluster.until(lambda: True)  # Raises if an agent has seen a fault.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("styles", nargs="*", metavar="STYLE", help=f"some of {', '.join(STYLES)} (default: all)")
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--agents", type=int, default=200)
    options = parser.parse_args()
    if unknown := set(options.styles) - set(STYLES):
        parser.error(f"there is no style {min(unknown)!r}")
    asyncio.run(measure(options.styles or list(STYLES), options.tasks, options.agents))
