"""How long the master stalls with 10,000 roles. Mesos ignores requests, so this has no peer."""

import asyncio
import json

from load.agents import scalar
from load.cluster import Cluster
from load.frameworks import Framework
from load.stalls import probed

TEAMS, ROLES_PER_REQUESTER, ENDED_TASKS = 20, 1000, 100
READS = ("/master/roles", "/metrics/snapshot", "/master/state", "/offerd/why?name=team0")


class ManyRoles(Framework):
    """Has many roles. It fills a plain offer with tasks of 2 cpus, and launches one task on an answer."""

    def __init__(self, number: int, roles: list[str], cluster: Cluster) -> None:
        super().__init__(number, roles[0], "protobuf", cluster.seed, cluster.faults)
        self.roles, self.sizes, self.needs_port, self.per_offer = roles, [(2, 512)], False, 100

    def subscription(self) -> dict:
        info = super().subscription()["framework_info"] | {"roles": self.roles}
        return {"framework_info": info, "suppressed_roles": self.roles}

    def ask_in_every_role(self) -> None:
        """Small tasks, whole machines and gangs."""
        self.call("request", requests=[self._request(number, role) for number, role in enumerate(self.roles)])

    def _request(self, number: int, role: str) -> dict:
        cpus, terms = self.random.choice([1, 2, 4, 16]), {"count": 1000}
        if not number % 7:
            cpus, terms = 8, {"count": 4, "together": True}
        return {"name": role, "role": role, "resources": [scalar("cpus", cpus), scalar("mem", 512)], **terms}

    def operations(self, offer) -> list[dict]:
        if not offer.request_name:
            return super().operations(offer)
        task = self.new_task(offer.agent_id.value, list(offer.resources))
        return [{"type": "LAUNCH", "launch": {"task_infos": [task]}}]


async def roles(cluster: Cluster, scale: float, in_tree: bool = False):
    """One framework fills 500 agents from all roles. Then every role waits with a request, while tasks end."""
    names = [f"team{n % TEAMS}/role{n}" if in_tree else f"team{n}" for n in range(int(10_000 * scale))]
    await cluster.add_agents(int(500 * scale))
    await cluster.add_frameworks(1, ["prober"])
    [prober], pool = cluster.frameworks, cluster.pool
    cpus = sum(agent.capacity["cpus"] for agent in pool.agents.values()) // 1000
    filler = ManyRoles(1, names, cluster)
    parts = [names[at : at + ROLES_PER_REQUESTER] for at in range(0, len(names), ROLES_PER_REQUESTER)]
    requesters = [ManyRoles(number, part, cluster) for number, part in enumerate(parts, 2)]

    async def subscribe() -> None:
        for framework in (filler, *requesters):
            cluster.frameworks.append(framework)
            await framework.subscribe(cluster.port)
        await cluster.until(lambda: all(framework.id for framework in cluster.frameworks))

    async def fill() -> None:
        filler.budget = cpus // 2
        filler.revive()
        await cluster.until(lambda: pool.started == cpus // 2)
        filler.call("suppress")

    async def ask() -> None:
        for framework in requesters:
            framework.ask_in_every_role()
        await cluster.until(lambda: all(it.answered == it.called for it in requesters))

    async def end_tasks() -> None:
        started = pool.started
        for agent in pool.random.choices(list(pool.agents.values()), k=ENDED_TASKS):
            if running := [task for task in agent.tasks.values() if task.claims]:
                agent.finish(running[0])
            await asyncio.sleep(0.02)
        await cluster.until(lambda: pool.started > started)

    async def set_policy() -> None:
        weights = [{"role": role, "weight": 1 + n % 3} for n, role in enumerate(names)]
        quota = {"guarantees": {"cpus": {"value": cpus // TEAMS // 2}}, "limits": {"cpus": {"value": cpus // 10}}}
        quotas = {"force": True, "quota_configs": [{"role": f"team{n}", **quota} for n in range(TEAMS // 2)]}
        for call in ({"update_weights": {"weight_infos": weights}}, {"update_quota": quotas}):
            await asyncio.to_thread(cluster.fetch, "/api/v1", {"type": next(iter(call)).upper(), **call})

    async def read() -> None:
        for path in READS:
            json.loads(await asyncio.to_thread(cluster.fetch, path))

    async def tear_down() -> None:
        for framework in (*requesters, filler):
            framework.consider = lambda offer: None
            framework.budget = 0
            call = {"type": "TEARDOWN", "teardown": {"framework_id": {"value": framework.id}}}
            await asyncio.to_thread(cluster.fetch, "/api/v1", call)

    phases = {
        "subscribe": subscribe,
        "fill": fill,
        "request": ask,
        "tasks end": end_tasks,
        "weights and quota": set_policy,
        "tasks end under quota": end_tasks,
        "reads": read,
        "teardown": tear_down,
    }
    for name, phase in phases.items():
        async with probed(cluster, prober) as spent:
            await phase()
            await cluster.settle()
        yield f"{name}, CPU s", spent.cpu
        yield f"{name}, longest scheduler stall, ms", spent.stall * 1e3


def roles_in_tree(cluster: Cluster, scale: float):
    return roles(cluster, scale, in_tree=True)
