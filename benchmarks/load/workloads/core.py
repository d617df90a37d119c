"""The set `core`, and the steps that other workloads share."""

import asyncio
import json
import statistics
import time

from load.cluster import Cluster
from load.stalls import timed_read
from offerd.wire.proto.master_pb2 import Response

GET_STATE = {"type": "GET_STATE"}
TEAMS = [f"team{n}" for n in range(5)]


async def run_tasks(cluster: Cluster, count: int, settled=lambda total: True):
    """Each task is launched, reports RUNNING and FINISHED, and has both acknowledged."""
    each = max(count // len(cluster.frameworks), 1)
    total = each * len(cluster.frameworks)
    cluster.pool.on_running = lambda agent, task: agent.finish(task)
    with cluster.meter() as spent:
        cluster.revive_all(budget=each)
        await cluster.until(lambda: cluster.pool.finished == total and settled(total))
    yield "CPU per task, us", spent.cpu / total * 1e6
    yield "wall per task, us", spent.wall / total * 1e6


async def churn(cluster: Cluster, scale: float, encoding: str = "protobuf"):
    await cluster.add_agents(int(1000 * scale))
    await cluster.add_frameworks(20, TEAMS, encoding)
    async for figure in run_tasks(cluster, int(20_000 * scale)):
        yield figure


def churn_json(cluster: Cluster, scale: float):
    return churn(cluster, scale, "json")


async def add_tenants(cluster: Cluster, count: int) -> None:
    """Many weighted roles in a tree, beside top-level roles with quota: the allocator's hard case."""
    await cluster.add_agents(2 * count)
    roles = [f"org{n % 20}/team{n}" if n % 10 else f"paid{n}" for n in range(count)]
    weights = [{"role": role, "weight": 1 + n % 3} for n, role in enumerate(roles)]
    quotas = [
        {"role": role, "guarantees": {"cpus": {"value": 8}}, "limits": {"cpus": {"value": 64}}}
        for role in roles
        if "/" not in role
    ]
    cluster.fetch("/api/v1", {"type": "UPDATE_WEIGHTS", "update_weights": {"weight_infos": weights}})
    cluster.fetch("/api/v1", {"type": "UPDATE_QUOTA", "update_quota": {"quota_configs": quotas}})
    await cluster.add_frameworks(count, roles)


async def tenants(cluster: Cluster, scale: float):
    count = int(1000 * scale)
    await add_tenants(cluster, count)
    async for figure in run_tasks(cluster, 20 * count):
        yield figure


async def declines(cluster: Cluster, scale: float):
    """Every framework refuses every agent for an hour, so that the filters pile up."""
    agents, frameworks = int(1000 * scale), 50
    await cluster.add_agents(agents)
    await cluster.add_frameworks(frameworks, [f"team{n}" for n in range(20)])
    with cluster.meter() as spent:
        cluster.revive_all(decline_seconds=3600, suppress_when_done=False)
        await cluster.until(lambda: all(it.offers >= agents for it in cluster.frameworks))
    yield "CPU per offer, us", spent.cpu / (agents * frameworks) * 1e6
    await asyncio.sleep(1)
    with cluster.meter() as spent:
        await asyncio.sleep(3)
    yield "CPU when idle after, %", spent.cpu / spent.wall * 100


async def idlers(cluster: Cluster, scale: float):
    """Idle frameworks that never suppress, and decline with the default filter, beside one with work."""
    pool = cluster.pool
    agents = int(1000 * scale)
    await cluster.add_agents(agents)
    await cluster.add_frameworks(51, [f"team{n}" for n in range(51)])
    busy, *idle = cluster.frameworks
    busy.budget = running = 2 * agents  # Less than a tenth of the cluster.
    busy.revive()
    await cluster.until(lambda: pool.started == running)
    for framework in idle:
        framework.suppress_when_done = False
        framework.revive()
    await asyncio.sleep(10)
    with cluster.meter() as spent:
        await asyncio.sleep(5)
    yield "CPU, %", spent.cpu / spent.wall * 100
    busy.budget, start = 100, time.perf_counter()
    busy.revive()
    await cluster.until(lambda: pool.started == running + 100 or time.perf_counter() > start + 20)
    yield "wait of the busy one, s (20 = starved)", time.perf_counter() - start


async def full(cluster: Cluster, scale: float):
    """A cluster full of long tasks: joining, memory, refilling a gap, reading state, failing over."""
    pool = cluster.pool
    pool.megabytes_per_cpu = [512]  # So that a full agent has nothing left to offer.
    spent = await cluster.add_agents(int(5000 * scale))
    yield "agents join, s", spent.wall
    await cluster.add_frameworks(20, TEAMS)
    for framework in cluster.frameworks:
        framework.sizes = [(2, 1024)]  # So that any framework can fill any gap.
    total = sum(agent.capacity["cpus"] for agent in pool.agents.values()) // 2000
    cluster.revive_all(budget=10**9, per_offer=100)
    await cluster.until(lambda: pool.started == total)
    yield f"memory with {total} tasks, MB", cluster.megabytes()

    await asyncio.sleep(2)
    waits = await replace_tasks(cluster, 200, pause=0.02)
    yield "task ends to next launch, median ms", statistics.median(waits) * 1e3
    yield "task ends to next launch, p99 ms", statistics.quantiles(waits, n=100)[98] * 1e3

    async for figure in read_state(cluster, total):
        yield figure

    registrations = pool.registrations()
    cluster.daemon.kill()
    start = time.perf_counter()
    await cluster.start_master()
    await cluster.join(registrations)
    yield "restart until all agents are back, s", time.perf_counter() - start
    yield "restart, CPU s", cluster.cpu_seconds()
    expect_tasks(json.loads(cluster.fetch("/master/state")), total)


async def replace_tasks(cluster: Cluster, count: int, pause: float) -> list[float]:
    pool, freed, waits = cluster.pool, {}, []
    pool.on_launch = lambda agent, _: waits.append(time.perf_counter() - freed[agent])
    chosen = pool.random.sample(list(pool.agents.values()), min(count, len(pool.agents)))
    started, finished = pool.started + len(chosen), pool.finished + len(chosen)
    for agent in chosen:
        freed[agent] = time.perf_counter()
        agent.finish(next(iter(agent.tasks.values())))
        await asyncio.sleep(pause)
    await cluster.until(lambda: (pool.started, pool.finished) == (started, finished))
    return waits


async def read_state(cluster: Cluster, total: int):
    """Three reads of each kind, with one task in a hundred replaced before each."""
    reads = {"/state": ("/master/state",), "GET_STATE protobuf": ("/api/v1", GET_STATE, "application/x-protobuf")}
    stall = 0.0
    for name, request in reads.items():
        spent = []
        for _ in range(3):
            await replace_tasks(cluster, total // 100, pause=0)
            spent.append(await timed_read(cluster, cluster.frameworks[0], *request))
        stall = max(stall, *(it.stall for it in spent))
        yield f"{name}, first, s", spent[0].wall
        yield f"{name}, later, s", statistics.mean(it.wall for it in spent[1:])
        if name == "/state":
            expect_tasks(json.loads(spent[-1].body), total)
        else:
            expect("tasks in GET_STATE", len(Response.FromString(spent[-1].body).get_state.get_tasks.tasks), total)
    yield "longest scheduler stall during reads, ms", stall * 1e3


def expect_tasks(state: dict, total: int) -> None:
    listed = sum(task["state"] == "TASK_RUNNING" for it in state["frameworks"] for task in it["tasks"])
    expect("running tasks in /state", listed, total)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"{what}: {found}, and not {wanted}")


WORKLOADS = {it.__name__: it for it in (churn, churn_json, tenants, declines, idlers, full)}
