"""Large reads, reconciliations and removals. The agents join with their tasks running, as after a failover."""

import json
import statistics
import time
from collections import Counter

from load.agents import Agent, claims_of, scalar
from load.cluster import Cluster
from load.frameworks import STATES, Framework
from load.stalls import probed, timed_read
from load.workloads.core import GET_STATE, TEAMS, expect, expect_tasks
from offerd.wire.proto.internal_pb2 import RunTaskMessage

TASKS_PER_AGENT = 20
TASKS_PER_CALL = 1000
PING_SECONDS, PINGS = 2, 2
PING_FLAGS = [f"--agent_ping_timeout={PING_SECONDS}secs", f"--max_agent_ping_timeouts={PINGS}"]


def _only(kind: str, names: list[str]) -> list[dict]:
    anyone = {"type": "ANY"}
    return [{"principals": anyone, kind: {"values": names}}, {"principals": {"type": "NONE"}, kind: anyone}]


_VIEWS = {action: _only("users", ["nobody"]) for action in ("view_frameworks", "view_tasks", "view_executors")}
ACL_FLAGS = [f"--acls={json.dumps(_VIEWS | {'view_roles': _only('roles', TEAMS[:-1])})}"]


class TaskOwner(Framework):
    """Notes what the master says of its tasks."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.reported: dict[str, int] = {}

    def acknowledge(self, status) -> None:
        if status.uuid:
            super().acknowledge(status)
        else:
            self.reported[status.task_id.value] = status.state


class OfferHolder(Framework):
    """Holds on to every offer, and adds up their CPUs."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.held: dict[str, int] = {}
        self.cpus = 0

    def consider(self, offer) -> None:
        self.held[offer.id.value] = cpus = claims_of(offer.resources).get("cpus", 0)
        self.cpus += cpus

    def handle(self, kind: str, event) -> None:
        if kind == "RESCIND":
            self.cpus -= self.held.pop(event.rescind.offer_id.value)
        super().handle(kind, event)


class PopulatedAgent(Agent):
    """Says where each task runs, can fall silent, and counts what it is reported to shut down."""

    is_silent, missed, due_at, shutdowns = False, 0, 0.0, 0

    def status(self, launch, state: str, **more: object) -> dict:
        address = {"ip_addresses": [{"protocol": "IPv4", "ip_address": self.link.address.partition(":")[0]}]}
        container = {"container_id": {"value": f"container-of-{launch.task.name}"}, "network_infos": [address]}
        return super().status(launch, state, container_status=container, **more)

    def PingSlaveMessage(self, ping) -> None:
        if not self.is_silent:
            return super().PingSlaveMessage(ping)
        self.missed += 1
        if self.missed == PINGS:
            self.due_at = time.perf_counter() + PING_SECONDS
        return None

    def ShutdownFrameworkMessage(self, _) -> None:
        self.shutdowns += 1


async def populate(cluster: Cluster, agents: int, users: list[str]) -> list[TaskOwner]:
    """Add agents with running tasks, a framework for each user, and last an `OfferHolder` with no tasks."""
    pool = cluster.pool
    owners = [TaskOwner(n, TEAMS[n % len(TEAMS)], "protobuf", cluster.seed, cluster.faults) for n in range(len(users))]
    infos = {}
    for owner, user in zip(owners, users, strict=True):
        owner.user = user
        infos[owner] = owner.subscription()["framework_info"] | {"id": {"value": f"earlier-{owner.name}"}}
    pool.kind = PopulatedAgent
    await pool.create(agents)
    for number, agent in enumerate(pool.agents.values()):
        agent.info.id.value = agent_id = f"earlier-S{number}"
        for owner in pool.random.choices(owners, k=TASKS_PER_AGENT):
            cpus, mem = owner.random.choice(owner.sizes)
            allocated = {"allocation_info": {"role": owner.role}}
            task = owner.new_task(agent_id, [scalar("cpus", cpus / 5) | allocated, scalar("mem", mem // 2) | allocated])
            agent.add_task(RunTaskMessage(framework=infos[owner], task=task))
    await cluster.join(pool.registrations())
    cluster.frameworks += owners
    for owner in owners:
        await owner.subscribe(cluster.port, known_as=infos[owner]["id"]["value"])
    await cluster.add_frameworks(1, ["holder"], kind=OfferHolder)
    await cluster.settle()  # Otherwise the next measurement would include telling agents of those frameworks.
    return owners


def figures(name: str, spent):
    yield f"{name}, CPU s", spent.cpu
    yield f"{name}, wall s", spent.wall
    yield f"{name}, longest scheduler stall, ms", spent.stall * 1e3


async def read_three_times(cluster: Cluster, name: str, check, *request: object):
    """Before each read, a task ends on one agent in five. That is one task in a hundred."""
    pool, reads = cluster.pool, []
    for _ in range(3):
        chosen = pool.random.sample(list(pool.agents.values()), len(pool.agents) // 5)
        finished = pool.finished + len(chosen)
        for agent in chosen:
            agent.finish(next(iter(agent.tasks.values())))
        await cluster.until(lambda finished=finished: pool.finished == finished)
        reads.append(await timed_read(cluster, cluster.frameworks[-1], *request))
    first, *later = reads
    check(json.loads(reads[-1].body))
    yield f"{name}, first, CPU s", first.cpu
    yield f"{name}, first, wall s", first.wall
    yield f"{name}, later, CPU s", statistics.mean(it.cpu for it in later)
    yield f"{name}, later, wall s", statistics.mean(it.wall for it in later)
    yield f"{name}, longest scheduler stall, ms", max(it.stall for it in reads) * 1e3


def running(cluster: Cluster, user: str = "nobody") -> int:
    return sum(
        it.launch.framework.user == user for agent in cluster.pool.agents.values() for it in agent.tasks.values()
    )


def expect_reported(owners: list[TaskOwner], state: str, count: int) -> None:
    states = Counter(STATES[it] for owner in owners for it in owner.reported.values())
    expect("tasks that frameworks were told of", states, {state: count})


async def large(cluster: Cluster, scale: float):
    """One framework with 100,000 tasks: it is read in JSON, reconciled both ways, and torn down."""
    [owner] = await populate(cluster, int(5000 * scale), ["nobody"])
    holder, agents = cluster.frameworks[-1], cluster.pool.agents.values()

    def check(answer: dict) -> None:
        expect("tasks in GET_STATE", len(answer["get_state"]["get_tasks"]["tasks"]), running(cluster))

    async for figure in read_three_times(cluster, "GET_STATE JSON", check, "/api/v1", GET_STATE):
        yield figure

    total = running(cluster)
    named = [{"task_id": {"value": name}, "agent_id": it.info.id} for it in agents for name in it.tasks]
    by_name = [named[at : at + TASKS_PER_CALL] for at in range(0, total, TASKS_PER_CALL)]
    for name, calls in {"reconcile all": [[]], "reconcile by name": by_name}.items():
        owner.reported.clear()
        async with probed(cluster, holder) as spent:
            for tasks in calls:
                owner.call("reconcile", tasks=tasks)
                await cluster.until(lambda: owner.answered >= owner.called - 1)
            await cluster.until(lambda: len(owner.reported) == total)
        expect_reported([owner], "TASK_RUNNING", total)
        for figure in figures(name, spent):
            yield figure

    capacity, used = sum(it.capacity["cpus"] for it in agents), sum(it.used["cpus"] for it in agents)
    holder.revive()
    await cluster.until(lambda: holder.cpus == capacity - used)
    async with probed(cluster, holder) as spent:
        owner.post(owner.calls, {"framework_id": {"value": owner.id}, "type": "TEARDOWN"})
        await cluster.until(lambda: holder.cpus == capacity)
        await cluster.until(lambda: all(agent.shutdowns for agent in agents))
    expect("tasks left", json.loads(cluster.fetch("/metrics/snapshot"))["master/tasks_running"], 0)
    for figure in figures("teardown", spent):
        yield figure


async def acls(cluster: Cluster, scale: float):
    """`/state` for a reader who may not see one user in four, or one role in five."""
    await populate(cluster, int(4000 * scale), ["nobody", "nobody", "nobody", "hidden"] * 5)
    async for figure in read_three_times(
        cluster, "/state", lambda it: expect_tasks(it, running(cluster)), "/master/state"
    ):
        yield figure


async def losses(cluster: Cluster, scale: float):
    """Half of 2,000 agents fall silent. The meter starts when each has missed its last ping."""
    count = int(1000 * scale)
    owners = await populate(cluster, 2 * count, ["nobody"] * 20)
    lost = cluster.pool.random.sample(list(cluster.pool.agents.values()), count)
    for agent in lost:
        agent.is_silent = True
    await cluster.until(lambda: all(agent.due_at for agent in lost))
    async with probed(cluster, cluster.frameworks[-1]) as spent:
        await cluster.until(lambda: all(it.failures >= count for it in owners))
        late = time.perf_counter() - max(agent.due_at for agent in lost)
    expect("agents lost", {it.failures for it in owners}, {count})
    expect_reported(owners, "TASK_UNREACHABLE", count * TASKS_PER_AGENT)
    yield "CPU per agent, us", spent.cpu / count * 1e6
    yield "last timeout until all are told, s", late
    yield "longest scheduler stall, ms", spent.stall * 1e3
