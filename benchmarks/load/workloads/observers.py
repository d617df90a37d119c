"""Workloads with clients that watch the master: subscribers to its events, and a collector of its metrics."""

import asyncio
import json
import statistics
from collections import Counter

from load.cluster import Cluster
from load.frameworks import ResponseReader, post
from load.stalls import timed_read
from load.workloads.core import TEAMS, add_tenants, expect, run_tasks
from offerd.wire.proto.master_pb2 import Call, Event


class Subscriber:
    """Counts the operator API's events by type."""

    def __init__(self, encoding: str, faults: list[str]) -> None:
        self.encoding, self.faults, self.seen, self.answered = encoding, faults, Counter(), 0

    async def subscribe(self, cluster: Cluster) -> None:
        loop = asyncio.get_running_loop()
        self.stream, _ = await loop.create_connection(lambda: ResponseReader(self), "127.0.0.1", cluster.port)
        call = b'{"type": "SUBSCRIBE"}' if self.encoding == "json" else Call(type="SUBSCRIBE").SerializeToString()
        self.stream.write(post(b"/api/v1", self.encoding, b"", call))
        await cluster.until(lambda: self.seen["SUBSCRIBED"])

    def receive(self, record: bytes) -> None:
        is_json = self.encoding == "json"
        self.seen[json.loads(record)["type"] if is_json else Event.Type.Name(Event.FromString(record).type)] += 1

    def send_waiting(self) -> None:
        self.faults.append("a stream of events has ended")


async def subscribers(cluster: Cluster, scale: float):
    """Churn, watched by five subscribers in protobuf and five in JSON."""

    def all_are_told(total: int) -> bool:
        return all((it.seen["TASK_ADDED"], it.seen["TASK_UPDATED"]) == (total, 2 * total) for it in watching)

    await cluster.add_agents(int(1000 * scale))
    await cluster.add_frameworks(20, TEAMS)
    watching = [Subscriber(encoding, cluster.faults) for encoding in ("protobuf", "json") * 5]
    for subscriber in watching:
        await subscriber.subscribe(cluster)
    async for figure in run_tasks(cluster, int(5000 * scale), all_are_told):
        yield figure
    for subscriber in watching:
        subscriber.stream.abort()


async def metrics(cluster: Cluster, scale: float):
    """The roles of `tenants`, each with a framework and two running tasks."""
    count = int(1000 * scale)
    await add_tenants(cluster, count)
    cluster.revive_all(budget=2)
    await cluster.until(lambda: cluster.pool.started == 2 * count)
    await cluster.until(lambda: all(it.suppressed and it.answered == it.called for it in cluster.frameworks))
    reads = [await timed_read(cluster, cluster.frameworks[0], "/metrics/snapshot") for _ in range(3)]
    values = json.loads(reads[-1].body)
    running = [value for name, value in values.items() if name.endswith("/tasks/active/task_running")]
    expect("running tasks by framework", Counter(running), {2: count})
    expect("master/tasks_running", values["master/tasks_running"], 2 * count)
    yield "CPU per read, ms", statistics.mean(it.cpu for it in reads) * 1e3
    yield "wall per read, ms", statistics.mean(it.wall for it in reads) * 1e3
    yield "longest scheduler stall, ms", max(it.stall for it in reads) * 1e3
