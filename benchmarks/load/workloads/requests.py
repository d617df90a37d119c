"""How soon requests are answered on a large cluster. Mesos ignores requests, so this has no peer."""

import asyncio
import statistics
import time

from load.agents import AGENTS_PER_RACK, scalar
from load.cluster import Cluster
from load.frameworks import Framework, rack_is

SLOT = [scalar("cpus", 2), scalar("mem", 512)]


class RequestFramework(Framework):
    """Stays suppressed, and asks for one thing at a time."""

    async def ask(self, expected: int, **fields: object) -> float:
        """Milliseconds until the last offer of the answer has been read."""
        self.answer, self.expected, self.done = [], expected, asyncio.get_running_loop().create_future()
        start = time.perf_counter()
        self.call("request", requests=[{"resources": SLOT, **fields}])
        end = await asyncio.wait_for(self.done, 60)
        self.call("decline", offer_ids=[{"value": offer.id.value} for offer in self.answer])
        return (end - start) * 1e3

    def consider(self, offer) -> None:
        self.answer.append(offer)
        if len(self.answer) == self.expected:
            self.done.set_result(time.perf_counter())


async def requests(cluster: Cluster, scale: float):
    agents = int(10_000 * scale)
    await cluster.add_agents(agents)
    await cluster.add_frameworks(1, ["ask"], kind=RequestFramework)
    [requester], draw = cluster.frameworks, cluster.pool.random
    racks, gang = max(agents // AGENTS_PER_RACK, 1), min(500, agents)
    one_to_a_host = {"together": True, "distinct": {"pseudoattribute_type": "HOSTNAME"}}
    cases = {
        "by attribute": (200, 1, lambda: {"constraints": rack_is("text_equals", value=f"r{draw.randrange(racks)}")}),
        "by pattern": (50, 1, lambda: {"constraints": rack_is("text_matches", regex=f"r0*{draw.randrange(racks)}")}),
        f"gang of {gang}": (20, gang, lambda: {"count": gang, **one_to_a_host}),
    }
    for name, (rounds, offers, fields) in cases.items():
        waits = []
        for _ in range(rounds):
            waits.append(await requester.ask(offers, **fields()))
            if len({offer.hostname for offer in requester.answer}) != offers:
                raise RuntimeError(f"{name}: the answer is not on {offers} hosts")
            await cluster.until(lambda: requester.answered == requester.called)
        yield f"{name}, median ms", statistics.median(waits)
        yield f"{name}, worst ms", max(waits)
