"""What the dashboard's reads cost a master with 5,000 agents and 100,000 tasks, and how soon its pages show."""

import argparse
import asyncio
import gc
import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import uvloop

from load.agents import scalar
from load.cluster import Cluster
from load.stalls import probed

ROUNDS = 5
READS = (
    "overview history roles frameworks offers?limit=50 requests?limit=20 agents?limit=50 agents?limit=50&sort=cpus "
    "agents?search=rack:r12 agent-map?group=rack tasks?limit=50 tasks?state=active tasks?state=failed tasks?role=team1 "
    "tasks?agent={agent} tasks?match=framework3.123 tasks?search=FRAMEWORK3.12 tasks?search=work tasks?offset={last} "
    "task?id=framework3.1"
)
PAGES = {
    "": "svg",
    "roles": "table",
    "agents": "canvas",
    "frameworks": "table",
    "tasks": "table",
    "waiting": ".reasons",
}
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


async def fill(cluster: Cluster, agents: int, tasks: int) -> None:
    """Run the tasks. One more framework then holds the rest in offers, and another waits for what no agent has."""
    await cluster.add_agents(agents)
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
    """The CPU time of the master's event loop, to the nanosecond."""
    return int(Path(f"/proc/{cluster.master.pid}/schedstat").read_text().split()[0]) / 1e9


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
                print(f"page /#/{view:12} shows after {wall * 1e3:5.0f} ms, with {cpu * 1e3:4.0f} ms of its own CPU")


async def main(scale: float) -> None:
    async with Cluster(
        f"{sys.executable} -m offerd master --no-jobs --contested_offer_timeout=1hrs", seed=1
    ) as cluster:
        await fill(cluster, int(5000 * scale), int(100_000 * scale))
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
