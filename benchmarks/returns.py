"""The longest turn of the master's event loop while all agents join at once, and while they return after its crash."""

import argparse
import gc
import mmap
import shlex
import sys
import tempfile
import time

import uvloop

from load.agents import CAPABILITIES, Agent, request, scalar
from load.cluster import Cluster
from load.limits.rig import TIMED_MASTER
from load.stalls import probed
from load.workloads.core import TEAMS
from load.workloads.large import OfferHolder
from offerd.wire.framing import field
from offerd.wire.proto.internal_pb2 import ReregisterSlaveMessage
from offerd.wire.proto.mesos_pb2 import Task

MAX_TURN_SECONDS = 0.1
FRAMEWORKS = 20


def report(agent: Agent, number: int, tasks: int) -> bytes:
    """The agent's re-registration. Its tasks are copies of one, since a message for each would take minutes."""
    role, framework_id = TEAMS[number % FRAMEWORKS % len(TEAMS)], {"value": f"earlier-{number % FRAMEWORKS}"}
    allocated, task_id = {"allocation_info": {"role": role}}, {"value": f"task.{number}.####"}
    task = Task(
        name=task_id["value"],
        task_id=task_id,
        framework_id=framework_id,
        agent_id=agent.info.id,
        state="TASK_RUNNING",
        resources=[scalar("cpus", 0.5) | allocated, scalar("mem", 512) | allocated],
        statuses=[{"task_id": task_id, "state": "TASK_RUNNING", "agent_id": agent.info.id, "timestamp": time.time()}],
    )
    framework = {"id": framework_id, "user": "nobody", "name": "earlier", "role": role, "failover_timeout": 3600}
    message = ReregisterSlaveMessage(
        slave=agent.info, version="1.11.0", agent_capabilities=CAPABILITIES, frameworks=[framework]
    )
    listed = field(message.TASKS_FIELD_NUMBER, task.SerializeToString())
    copies = (listed.replace(b".####", b".%04d" % copy) for copy in range(tasks))
    return request(agent.pid, message.DESCRIPTOR.full_name, b"".join([message.SerializeToString(), *copies]))


async def measure(cluster: Cluster, longest: memoryview, name: str, registrations: list, watch: float) -> float:
    """A scheduler takes all offers meanwhile, and asks something every 5 ms."""
    await cluster.add_frameworks(1, ["holder"], kind=OfferHolder)
    (holder := cluster.frameworks[-1]).revive()
    longest[0], cluster.pool.connected = 0.0, 0
    for agent, _ in registrations:
        agent.connected = False
    async with probed(cluster, holder) as spent:
        await cluster.join(registrations)
    end = time.monotonic() + watch
    await cluster.until(lambda: time.monotonic() > end)
    print(
        f"{name}: {spent.wall:.1f} s, {spent.cpu:.1f} s of CPU, {cluster.megabytes():.0f} MB, "
        f"longest turn {longest[0] * 1e3:.0f} ms, longest wait of a scheduler {spent.stall * 1e3:.0f} ms",
        flush=True,
    )
    return longest[0]


async def run(options: argparse.Namespace, timer: str, longest: memoryview) -> float:
    async with Cluster(shlex.join([sys.executable, str(TIMED_MASTER), timer, "master"]), options.seed) as cluster:
        await cluster.pool.create(options.agents)
        joining = await measure(cluster, longest, "join", cluster.pool.registrations(), watch=1)
        cluster.daemon.kill()
        reports = [(it, report(it, number, options.tasks)) for number, it in enumerate(cluster.pool.agents.values())]
        await cluster.start_master()
        return max(joining, await measure(cluster, longest, "return", reports, options.watch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=50_000)
    parser.add_argument("--tasks", type=int, default=16, help="on each agent that returns (default: 16)")
    parser.add_argument("--watch", type=float, default=150, help="seconds to watch for a garbage collection afterwards")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    gc.disable()  # A collection here would be charged to the scheduler's wait.
    with tempfile.NamedTemporaryFile() as timer:
        timer.truncate(8)
        longest = uvloop.run(run(options, timer.name, memoryview(mmap.mmap(timer.fileno(), 0)).cast("d")))
    if longest > MAX_TURN_SECONDS:
        sys.exit(f"A turn took {longest * 1e3:.0f} ms of CPU, and the most is {MAX_TURN_SECONDS * 1e3:.0f}.")


if __name__ == "__main__":
    main()
