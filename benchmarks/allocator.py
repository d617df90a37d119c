"""The allocator alone, on virtual time: how soon a request is answered, and how long one slice holds the master.

Times are CPU times, so a busy machine changes them little. This fails if a slice takes over 50 ms.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Iterator
from random import Random

from offerd.allocator import Allocator, AllocatorSettings, Framework, Offer, Quota
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.text_forms import parse_attributes, parse_resources
from offerd.simulator.clock import Process, Timeline
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb

LONGEST_SLICE_MS = 50
HOSTNAME = {"pseudoattribute_type": "HOSTNAME"}


class SlicedProcess(Process):
    """Time is virtual, but passes with the CPU time of a slice, so that slices end as they do in a master."""

    step_began = 0.0

    def monotonic(self) -> float:
        return self.timeline.now + (time.process_time() - self.step_began if self.step_began else 0.0)


class Cluster:
    """Agents of 16 cpus, and frameworks that launch every slot that they are offered."""

    def __init__(self, agents: int, seed: int) -> None:
        self.timeline, self.random = Timeline(), Random(seed)
        self.clock = SlicedProcess(self.timeline)
        self.allocator = Allocator(AllocatorSettings(), self.clock, self, self.random.random)
        self.slices: list[float] = []
        self.tasks = 0
        total = parse_resources("cpus:16;mem:65536")
        for number in range(agents):
            info = pb.AgentInfo(hostname=f"host{number}", attributes=parse_attributes(f"rack:r{number // 40}"))
            self.allocator.add_agent(ids.encode(str(number)), info, total)
        self.run(0)

    def subscribe(self, role: str) -> Framework:
        framework = self.allocator.add_framework(ids.encode(role))
        info = pb.FrameworkInfo(name=role, user="", roles=[role], capabilities=[{"type": "MULTI_ROLE"}])
        self.allocator.update_framework(framework, self.allocator.read_subscription(info, [role]))
        self.allocator.activate_framework(framework)
        return framework

    def ask(self, framework: Framework, cpus: float, copies: int = 1, **fields: object) -> None:
        slot = to_messages(parse_resources(f"cpus:{cpus};mem:{cpus * 1024}"))
        self.allocator.request(framework, [pb.Request(resources=slot, **fields)] * copies)

    def run(self, seconds: float) -> None:
        until, more = self.timeline.now + seconds, True
        while more:
            self.clock.step_began = time.process_time()
            more = self.timeline.step(until)
            self.slices.append(spent := time.process_time() - self.clock.step_began)
            self.clock.step_began = 0.0
            self.timeline.now += spent
            until += spent if not seconds else 0.0

    def offered(self, framework: Framework, offers: list[Offer]) -> None:
        seconds = self.random.expovariate(1 / 3600)
        for offer in offers:
            self.timeline.after(0, self.launch, offer, offer.request.is_gang and seconds)

    def launch(self, offer: Offer, seconds: float) -> None:
        slot, acceptance = offer.request.slot.resources, self.allocator.accept([offer])
        for _ in range(offer.slots):
            task = acceptance.take(slot, None)
            self.timeline.after(seconds or self.random.expovariate(1 / 3600), self.allocator.release, task)
        acceptance.finish(0)
        self.tasks += offer.slots

    def rescinded(self, offer: Offer) -> None:
        pass


def answers(scale: float, seed: int) -> Iterator[tuple[str, float]]:
    """One request at a time among 10,000 agents, of which half are partly used."""
    cluster = Cluster(agents := int(10_000 * scale), seed)
    for cpus in (1, 3, 5, 7, 11):
        cluster.ask(cluster.subscribe(f"load{cpus}"), cpus, count=agents // 4, distinct=HOSTNAME)
        cluster.run(0)
    asker, gang = cluster.subscribe("ask"), min(500, agents // 8)
    pattern = {"selector": {"attribute_name": "rack"}, "predicate": {"text_matches": {"regex": "r.*49"}}}
    cases = {
        "one slot": {},
        "by pattern": {"constraints": [pattern]},
        "20 slots over racks": {"count": 20, "spread": {"attribute_name": "rack"}},
        "gang of 20 in one rack": {"count": 20, "together": True, "same": {"attribute_name": "rack"}},
        f"gang of {gang}": {"count": gang, "together": True, "distinct": HOSTNAME},
    }
    cluster.slices.clear()
    for name, fields in cases.items():
        times = []
        for _ in range(7):
            began, before = time.process_time(), cluster.tasks
            cluster.ask(asker, 2, **fields)
            cluster.run(0)
            times.append(time.process_time() - began)
            if cluster.tasks - before != fields.get("count", 1):
                raise RuntimeError(f"{name}: the request was not answered in full")
        yield f"{name}, answer and launch, median ms", 1e3 * statistics.median(times)
    yield "longest slice, ms", 1e3 * max(cluster.slices)


def waiting(
    scale: float, seed: int, in_tree: bool = False, roles: int = 1000, seconds: int = 300
) -> Iterator[tuple[str, float]]:
    """1,000 roles all wait for a full cluster of 2,000 agents, with small tasks, whole machines and gangs."""
    cluster, roles = Cluster(agents := int(2000 * scale), seed), int(roles * scale)
    cluster.ask(cluster.subscribe("first"), 2, count=10**6)
    cluster.run(0)
    if in_tree:
        part = agents * 16_000 // 20
        quotas = {f"team{it}": Quota({"cpus": part // 2}, {"cpus": 2 * part}) for it in range(10)}
        cluster.allocator.set_quotas(quotas)
    for number in range(roles):
        framework = cluster.subscribe(f"team{number % 20}/role{number}" if in_tree else f"role{number}")
        if number % 7:
            cluster.ask(framework, cluster.random.choice([1, 2, 4, 16]), count=1000)
        else:
            cluster.ask(framework, 8, copies=4, count=4, together=True)
    cluster.slices.clear()
    before = cluster.tasks
    cluster.run(seconds)
    yield "tasks started", cluster.tasks - before
    yield "CPU, % of a core", 100 * sum(cluster.slices) / seconds
    yield "longest slice, ms", 1e3 * max(cluster.slices)


def waiting_in_tree(scale: float, seed: int) -> Iterator[tuple[str, float]]:
    """The same, with the roles in 20 teams, half of which have a guarantee and a limit."""
    return waiting(scale, seed, in_tree=True)


def many_roles(scale: float, seed: int) -> Iterator[tuple[str, float]]:
    """Like `waiting`, with 10,000 roles."""
    return waiting(scale, seed, roles=10_000, seconds=60)


def many_roles_in_tree(scale: float, seed: int) -> Iterator[tuple[str, float]]:
    return waiting(scale, seed, in_tree=True, roles=10_000, seconds=60)


def main() -> None:
    cases = {it.__name__: it for it in (answers, waiting, waiting_in_tree, many_roles, many_roles_in_tree)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)} (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies agents and roles")
    parser.add_argument("--seed", type=int, default=1)
    options, is_slow = parser.parse_args(), False
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"no case is called {min(unknown)}; choose from {', '.join(cases)}")
    gc.disable()  # The master keeps collections out of its slices too.
    for name in options.cases or cases:
        for figure, value in cases[name](options.scale, options.seed):
            print(f"{f'{name}: {figure}':70}{value:10.2f}", flush=True)
            is_slow |= figure.startswith("longest slice") and value > LONGEST_SLICE_MS
    sys.exit(is_slow)


if __name__ == "__main__":
    main()
