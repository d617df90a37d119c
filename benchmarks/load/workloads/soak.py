"""Churn in which nothing recurs, so that a leak or a cache with no bound shows in the master's memory."""

import asyncio
import gc
import json
import statistics
import time
from itertools import count

from load.cluster import Cluster
from load.frameworks import Framework
from load.workloads.core import GET_STATE, expect
from load.workloads.groups import GroupAgent, GroupFramework
from load.workloads.observers import Subscriber
from load.workloads.volumes import VolumeAgent, VolumeFramework

SAMPLES = 10
KINDS = [Framework, Framework, Framework, GroupFramework, VolumeFramework]
TASKS = {Framework: 1000, GroupFramework: 1000, VolumeFramework: 100}


class GroupAndVolumeAgent(GroupAgent, VolumeAgent):
    pass


async def soak(cluster: Cluster, scale: float, minutes: float):
    pool, agents = cluster.pool, int(1000 * scale)
    pool.kind, pool.on_running = GroupAndVolumeAgent, lambda agent, task: agent.finish(task)
    await cluster.add_agents(agents)
    start, samples, agent_numbers = time.monotonic(), [], count(agents)
    for number in count():
        await _round(cluster, number, scale)
        await _replace_agents(cluster, [next(agent_numbers) for _ in range(max(agents // 50, 1))])
        gc.collect()
        elapsed = (time.monotonic() - start) / 60
        samples.append((elapsed, cluster.megabytes()))
        if elapsed >= minutes and number:
            break
    for at, megabytes in samples[:: -max(len(samples) // SAMPLES, 1)][::-1]:
        yield f"memory after {at:.2f} min, MB", megabytes
    late = samples[len(samples) // 2 - 1 :]
    yield "tasks run", pool.finished
    yield "growth in the second half, MB an hour", statistics.linear_regression(*zip(*late, strict=True)).slope * 60


async def _round(cluster: Cluster, number: int, scale: float) -> None:
    """New frameworks in new roles run tasks of new sizes, are watched and read, and leave."""
    pool, subscriber = cluster.pool, Subscriber(("json", "protobuf")[number % 2], cluster.faults)
    await subscriber.subscribe(cluster)
    for at, kind in enumerate(KINDS, number * len(KINDS)):
        encoding = "json" if kind is Framework and at % 2 else "protobuf"
        framework = kind(at, f"org{number}/team{at}", encoding, cluster.seed, cluster.faults)
        framework.sizes = [(round(pool.random.uniform(0.1, 2), 3), pool.random.randrange(64, 2048)) for _ in range(50)]
        framework.budget = max(int(TASKS[kind] * scale), 1)
        cluster.frameworks.append(framework)
        await framework.subscribe(cluster.port)
    await cluster.until(lambda: all(it.id for it in cluster.frameworks))
    finished = pool.finished + sum(it.budget for it in cluster.frameworks)
    cluster.revive_all()
    await cluster.until(lambda: pool.finished == finished and cluster.frameworks[-1].undone == framework.launched)
    await cluster.until(lambda: all(agent.is_clean() for agent in pool.agents.values()))
    for request in (("/master/state",), ("/api/v1", GET_STATE), ("/master/roles",)):
        await asyncio.to_thread(cluster.fetch, *request)
    for framework in cluster.frameworks:
        framework.close()
        cluster.fetch("/api/v1", {"type": "TEARDOWN", "teardown": {"framework_id": {"value": framework.id}}})
    await cluster.until(lambda: subscriber.seen["FRAMEWORK_REMOVED"] == len(KINDS))
    cluster.frameworks.clear()
    subscriber.stream.abort()
    expect("CPUs in use", json.loads(cluster.fetch("/metrics/snapshot"))["master/cpus_used"], 0)


async def _replace_agents(cluster: Cluster, numbers: list[int]) -> None:
    pool = cluster.pool
    for number, name in zip(numbers, pool.random.sample(list(pool.agents), len(numbers)), strict=True):
        old = pool.agents.pop(name)
        old.send("UnregisterSlaveMessage", slave_id=old.info.id)
        pool.connected -= 1
        earlier = old.link.out
        await pool.dial(old.link, cluster.port)
        earlier.write_eof()
        pool.agents[f"slave({number})"] = new = GroupAndVolumeAgent(pool, number, old.link)
        new.link.out.write(new.registration())
    await cluster.until(lambda: pool.connected == len(pool.agents))
