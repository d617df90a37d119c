"""What the dashboard's reads cost with 5,000 agents, 100,000 tasks and 100,000 jobs, and how soon its pages show."""

import argparse
import asyncio
import gc
import getpass
import json
import re
import statistics
import sys
from pathlib import Path

import uvloop
from yarl import URL

from load.agents import scalar
from load.cluster import Cluster
from load.stalls import probed
from offerd.client.connection.http import JSON, Http

# isort: split
from harness.browser import CHROMIUM, chromium  # Importing `load` has put it on the path.

ROUNDS, SUBMITTERS = 5, 50
READS = (
    "overview history roles frameworks offers?limit=50 requests?limit=20 agents?limit=50 agents?limit=50&sort=cpus "
    "agents?search=rack:r12 agent-map?group=rack tasks?limit=50 tasks?state=active tasks?state=failed tasks?role=team1 "
    "tasks?agent={agent} tasks?match=framework3.123 tasks?search=FRAMEWORK3.12 tasks?search=work tasks?offset={last} "
    "task?id=framework3.1 jobs?limit=50&sort=failures jobs?limit=50&search=train-9 jobs?after=1 "
    "jobs/attempts?job=1&state=failed jobs/services jobs/schedules usage?by=day,role "
    "offer-holders roles?sort=use agents?user=nobody&limit=50"
)
VIEWS = (
    "overview jobs jobs?search=train-9 job?id=1 job?id=2 services service?id=service0 schedules schedule?id=nightly0 "
    "tasks tasks?search=work waiting agents agents?group=rack agent?id={agent} frameworks framework?id={framework} "
    "offers roles usage"
)
# A view is open once each of its parts has its answer, and each of its charts is drawn.
OPEN = "main:has(h1):not(:has([aria-busy], figure:not([hidden]) canvas:not([width])))"
# Simulated agents have no sandboxes, so these views are kept from asking for them.
VIEWS_WITH_LOGS = "task?id=framework3.1 attempt?job=1&index=0&id={attempt}"
TIME_OF = """async (sign) => {
    while (!document.querySelector(sign)) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);  // By then it has been painted.
    return performance.now();
}"""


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


def time_views(port: int, known: dict[str, object]) -> None:
    """Each view gets a new tab with an empty cache. The clock is the page's, which starts with its first request."""
    print(f"{'':32} {'open, ms':>10} {'CPU, ms':>10}")
    with chromium() as browser:
        for views, sign in ((VIEWS, OPEN), (VIEWS_WITH_LOGS, ".facts")):
            for view in views.format(**known).split():
                with browser.new_page() as page:
                    if views is VIEWS_WITH_LOGS:
                        page.route(re.compile("/offerd/(sandbox/|task-use)"), lambda it: it.abort())
                    meters = page.context.new_cdp_session(page)
                    meters.send("Performance.enable", {"timeDomain": "threadTicks"})
                    page.goto(f"http://127.0.0.1:{port}/#/{view.removeprefix('overview')}", wait_until="commit")
                    wall = page.evaluate(TIME_OF, sign)
                    metrics = {it["name"]: it["value"] for it in meters.send("Performance.getMetrics")["metrics"]}
                    if problems := page.locator("main > :first-child .problem").all_inner_texts():
                        raise RuntimeError(f"{view} shows an error: {problems[0]}")
                    print(f"#/{view[:30]:30} {wall:10.0f} {metrics['TaskDuration'] * 1e3:10.0f}", flush=True)


def subjects_of(cluster: Cluster) -> dict[str, object]:
    """What the reads and views are about."""
    (task,) = json.loads(cluster.fetch("/offerd/tasks?limit=1"))["tasks"]
    (attempt,) = json.loads(cluster.fetch("/offerd/jobs/attempts?job=1&index=0"))["items"]
    owners = {"agent": task["agent_id"], "framework": task["framework_id"]}
    return owners | {"attempt": attempt["task_id"], "last": cluster.pool.started - 100}


async def main(scale: float) -> None:
    async with Cluster(f"{sys.executable} -m offerd master --contested_offer_timeout=1hrs", seed=1) as cluster:
        await cluster.add_agents(int(5000 * scale))
        await submit_work(cluster, int(100_000 * scale))
        await fill(cluster, int(100_000 * scale))
        seen = json.loads(cluster.fetch("/offerd/overview"))
        print(*(f"{name}: {seen[name]}" for name in ("agents", "tasks", "offers", "requests")), sep=", ")
        print(f"{'':32} {'first, ms':>10} {'CPU, ms':>10} {'stall, ms':>10} {'KB':>10}")
        known = subjects_of(cluster)
        for path in READS.format(**known).split():
            await time_read(cluster, path)
        if CHROMIUM:
            await asyncio.to_thread(time_views, cluster.port, known)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    sys.setswitchinterval(0.001)  # The thread that measures stalls must not wait long for this one.
    gc.disable()
    uvloop.run(main(parser.parse_args().scale))
