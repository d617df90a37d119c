"""Variants of `churn`, with other frameworks or other agents."""

from load.agents import AGENTS_PER_RACK, Agent
from load.cluster import Cluster
from load.frameworks import Framework, rack_is
from load.workloads.core import TEAMS, run_tasks

RACK_GROUPS = 5
FRAGMENTS = [range(first, first + 3) for first in range(31000, 33500, 5)]


async def one_call(cluster: Cluster, scale: float):
    """One framework that waits for each answer, so that the master never finds two calls to handle together."""
    await cluster.add_agents(int(1000 * scale))
    await cluster.add_frameworks(1, TEAMS)
    cluster.frameworks[0].pipeline = 1
    async for figure in run_tasks(cluster, int(8000 * scale)):
        yield figure


async def one_task(cluster: Cluster, scale: float):
    await cluster.add_agents(int(1000 * scale))
    await cluster.add_frameworks(20, TEAMS)
    for framework in cluster.frameworks:
        framework.per_offer = 1
    async for figure in run_tasks(cluster, int(8000 * scale)):
        yield figure


class ConstrainedFramework(Framework):
    """Takes the first rack, and a fifth of the others by a pattern on their last digit."""

    def subscription(self) -> dict:
        digit = self.random.randrange(RACK_GROUPS)
        self.digits = f"{digit}{digit + RACK_GROUPS}"
        choices = [rack_is("text_equals", value="r0"), rack_is("text_matches", regex=f"r[0-9]*[{self.digits}]")]
        groups = [{"attribute_constraints": it} for it in choices]
        return super().subscription() | {"offer_constraints": {"role_constraints": {self.role: {"groups": groups}}}}

    def consider(self, offer) -> None:
        rack = offer.attributes[0].text.value
        if rack != "r0" and rack[-1] not in self.digits:
            self.faults.append(f"{self.name} was offered rack {rack}, against its constraints")
        super().consider(offer)


async def constraints(cluster: Cluster, scale: float):
    await cluster.add_agents(max(int(2000 * scale), 2 * AGENTS_PER_RACK))
    await cluster.add_frameworks(100, [f"team{n}" for n in range(20)], kind=ConstrainedFramework)
    async for figure in run_tasks(cluster, int(10_000 * scale)):
        yield figure


class FragmentedAgent(Agent):
    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        spans = self.info.resources[-1].ranges.range
        del spans[:]
        for fragment in FRAGMENTS:
            spans.add(begin=fragment[0], end=fragment[-1])
            self.capacity[fragment.stop] = self.capacity[fragment.stop + 1] = 0


async def fragments(cluster: Cluster, scale: float):
    """Each agent has 500 spans of ports, and each task takes a port at random."""
    cluster.pool.kind = FragmentedAgent
    await cluster.add_agents(int(500 * scale))
    await cluster.add_frameworks(20, TEAMS)
    for framework in cluster.frameworks:
        framework.needs_port = True
    async for figure in run_tasks(cluster, int(4000 * scale)):
        yield figure
