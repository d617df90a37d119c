"""Churn in which nothing recurs, so that a leak or a cache with no bound shows in the master's memory."""

import asyncio
import gc
import json
import statistics
import time
from itertools import count

from load.cluster import Cluster
from load.frameworks import Framework
from load.groups import GroupAgent, Grouper
from load.observers import Subscriber
from load.volumes import Keeper, VolumeAgent
from load.workloads import GET_STATE, expect

SAMPLES = 10
KINDS = [Framework, Framework, Framework, Grouper, Keeper]
TASKS = {Framework: 1000, Grouper: 1000, Keeper: 100}


class Allrounder(GroupAgent, VolumeAgent):
    pass


async def soak(cluster: Cluster, scale: float, minutes: float):
    fleet, agents = cluster.fleet, int(1000 * scale)
    fleet.kind, fleet.on_running = Allrounder, lambda agent, task: agent.finish(task)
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
    yield "tasks run", fleet.finished
    yield "growth in the second half, MB an hour", statistics.linear_regression(*zip(*late, strict=True)).slope * 60


async def _round(cluster: Cluster, number: int, scale: float) -> None:
    """New frameworks in new roles run tasks of new sizes, are watched and read, and leave."""
    fleet, subscriber = cluster.fleet, Subscriber(("json", "protobuf")[number % 2], cluster.faults)
    await subscriber.subscribe(cluster)
    for at, kind in enumerate(KINDS, number * len(KINDS)):
        encoding = "json" if kind is Framework and at % 2 else "protobuf"
        framework = kind(at, f"org{number}/team{at}", encoding, cluster.seed, cluster.faults)
        framework.sizes = [
            (round(fleet.random.uniform(0.1, 2), 3), fleet.random.randrange(64, 2048)) for _ in range(50)
        ]
        framework.budget = max(int(TASKS[kind] * scale), 1)
        cluster.frameworks.append(framework)
        await framework.subscribe(cluster.port)
    await cluster.until(lambda: all(it.id for it in cluster.frameworks))
    finished = fleet.finished + sum(it.budget for it in cluster.frameworks)
    cluster.release()
    await cluster.until(lambda: fleet.finished == finished and cluster.frameworks[-1].undone == framework.launched)
    await cluster.until(lambda: all(agent.is_clean() for agent in fleet.agents.values()))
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
    fleet = cluster.fleet
    for number, name in zip(numbers, fleet.random.sample(list(fleet.agents), len(numbers)), strict=True):
        old = fleet.agents.pop(name)
        old.send("UnregisterSlaveMessage", slave_id=old.info.id)
        fleet.connected -= 1
        earlier = old.link.out
        await fleet.dial(old.link, cluster.port)
        earlier.write_eof()
        fleet.agents[f"slave({number})"] = new = Allrounder(fleet, number, old.link)
        new.link.out.write(new.greeting())
    await cluster.until(lambda: fleet.connected == len(fleet.agents))
