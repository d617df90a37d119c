"""What the dashboard's reads cost with 5,000 agents, 100,000 tasks and 100,000 jobs, and how soon its pages show."""

import argparse
import asyncio
import gc
import getpass
import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import uvloop
from yarl import URL

from load.agents import scalar
from load.cluster import Cluster
from load.stalls import probed
from offerd.client.connection.http import JSON, Http

ROUNDS, SUBMITTERS = 5, 50
READS = (
    "overview history roles frameworks offers?limit=50 requests?limit=20 agents?limit=50 agents?limit=50&sort=cpus "
    "agents?search=rack:r12 agent-map?group=rack tasks?limit=50 tasks?state=active tasks?state=failed tasks?role=team1 "
    "tasks?agent={agent} tasks?match=framework3.123 tasks?search=FRAMEWORK3.12 tasks?search=work tasks?offset={last} "
    "task?id=framework3.1 jobs?limit=50&sort=failures jobs?limit=50&search=train-9 jobs?after=1 "
    "jobs/attempts?job=1&state=failed jobs/services jobs/schedules usage?by=day,role "
    "offer-holders roles?sort=use agents?user=nobody&limit=50"
)
PAGES = {
    "": ".chart canvas[width]",
    "roles": "table",
    "agents": "canvas",
    "frameworks": "table",
    "tasks": "table",
    "offers": "table",
    "jobs": "table",
    "job?id=1": "table[aria-label=Attempts]",
    "services": "table",
    "service?id=service0": ".progress",
    "schedules": "table",
    "schedule?id=nightly0": ".next-runs",
    "usage": ".chart canvas[width]",
    "waiting": ".reasons",
}
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


async def submit_work(cluster: Cluster, jobs: int) -> None:
    """Run one array. The other jobs and the services ask for what no agent has, so they leave the agents free."""
    url, numbers = URL(f"http://127.0.0.1:{cluster.port}/offerd/jobs"), iter(range(jobs))
    too_large = {"command": ["true"], "cpus": 1000}
    async with Http("master") as http:

        async def post(path: str, **call: object) -> None:
            await http.fetch_when_ready(url / path, json.dumps(call | {"account": getpass.getuser()}).encode(), JSON)

        async def keep_submitting() -> None:
            for number in numbers:
                await post("submit", name=f"train-{number}", settings=too_large)

        before, cluster.pool.on_running = cluster.pool.on_running, lambda agent, task: agent.finish(task)
        await post("submit", settings={"command": ["true"], "count": jobs // 10})
        while not json.loads(await http.fetch((url / "job").with_query(name=1, wait=5), None, JSON))["ended"]:
            pass
        cluster.pool.on_running, cluster.pool.started = before, 0
        await asyncio.gather(*(keep_submitting() for _ in range(SUBMITTERS)))
        services = {f"service{n}": too_large for n in range(jobs // 500)}
        schedules = {f"nightly{n}": too_large | {"schedule": "0 2 1 1 *"} for n in range(jobs // 200)}
        await post("apply", manifest={"service": services, "job": schedules})


async def fill(cluster: Cluster, tasks: int) -> None:
    """Run the tasks. One more framework then holds the rest in offers, and another waits for what no agent has."""
    await cluster.add_frameworks(22, [f"team{n}" for n in range(5)])
    *workers, holder, requester = cluster.frameworks
    for worker in workers:
        worker.sizes, worker.budget, worker.per_offer = [(1, 512)], tasks // len(workers), 20
        worker.revive()
    await cluster.until(lambda: cluster.pool.started == tasks // len(workers) * len(workers))
    holder.consider = lambda offer: None
    holder.revive()
    requester.call("request", requests=[{"name": f"r{n}", "resources": [scalar("cpus", 40 + n)]} for n in range(20)])
    await asyncio.sleep(3)


def processor_seconds(cluster: Cluster) -> float:
    """The CPU time of the event loops of the master and its jobs framework, to the nanosecond."""
    processes = (cluster.master, *cluster.master.children())
    return sum(int(Path(f"/proc/{it.pid}/schedstat").read_text().split()[0]) for it in processes) / 1e9


async def time_read(cluster: Cluster, path: str) -> None:
    costs, stalls = [], []
    for _ in range(ROUNDS):
        before = processor_seconds(cluster)
        body = await asyncio.to_thread(cluster.fetch, f"/offerd/{path}")
        costs.append(processor_seconds(cluster) - before)
        async with probed(cluster, cluster.frameworks[0]) as spent:
            await asyncio.to_thread(cluster.fetch, f"/offerd/{path}")
        stalls.append(spent.stall)
    figures = (costs[0], statistics.median(costs), min(stalls))
    print(f"{path[:32]:32}", *(f"{it * 1e3:10.1f}" for it in figures), f"{len(body) / 1e3:10.1f}", flush=True)


def time_pages(port: int, chromium: str) -> None:
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=QUIET.split()) as it,
    ):
        for view, sign in PAGES.items():
            with it.new_page() as page:
                meters, start = page.context.new_cdp_session(page), time.perf_counter()
                meters.send("Performance.enable", {"timeDomain": "threadTicks"})
                page.goto(f"http://127.0.0.1:{port}/#/{view}")
                page.wait_for_selector(sign)
                wall, metrics = time.perf_counter() - start, meters.send("Performance.getMetrics")["metrics"]
                (cpu,) = (metric["value"] for metric in metrics if metric["name"] == "TaskDuration")
                print(f"page /#/{view:22} shows after {wall * 1e3:5.0f} ms, with {cpu * 1e3:4.0f} ms of its own CPU")


async def main(scale: float) -> None:
    async with Cluster(f"{sys.executable} -m offerd master --contested_offer_timeout=1hrs", seed=1) as cluster:
        await cluster.add_agents(int(5000 * scale))
        await submit_work(cluster, int(100_000 * scale))
        await fill(cluster, int(100_000 * scale))
        seen = json.loads(cluster.fetch("/offerd/overview"))
        print(*(f"{name}: {seen[name]}" for name in ("agents", "tasks", "offers", "requests")), sep=", ")
        print(f"{'':32} {'first, ms':>10} {'CPU, ms':>10} {'stall, ms':>10} {'KB':>10}")
        known = {"agent": next(iter(cluster.pool.agents.values())).info.id.value, "last": cluster.pool.started - 100}
        for path in READS.format(**known).split():
            await time_read(cluster, path)
        if chromium := shutil.which("chromium"):
            await asyncio.to_thread(time_pages, cluster.port, chromium)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    sys.setswitchinterval(0.001)  # The thread that measures stalls must not wait long for this one.
    gc.disable()
    uvloop.run(main(parser.parse_args().scale))
