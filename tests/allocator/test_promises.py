"""The promises of docs/reference/scheduling.md, on seeded random clusters and loads. A failure names its seed."""

import math
from collections import Counter

import pytest

from allocator.rig import request, res
from allocator.test_properties import random_leaves, random_quotas, roles_above
from offerd.model.roles import is_within, parent_of
from offerd.wire.steps import finish

RUN = 600  # The usual seconds of a task.
SEEDS = range(6)
RARE_QUOTA_SEEDS = [1009, 1013, 1095, 1129, 1383, 1467]  # In these, holds meet quota in rare ways.


class Load:
    """A framework that always has another job waiting, or `jobs` in all. A job is one task, or a gang."""

    def __init__(self, rig, role, cpus, gang=0, jobs=math.inf, **terms):
        self.rig, self.role, self.cpus, self.gang, self.jobs, self.terms = rig, role, cpus, gang, jobs, terms
        self.seconds = RUN * rig.random.choice([0.5, 1, 2])
        self.is_regular = rig.random.random() < 0.3
        self.runs = []  # Each job's start and end.
        self.scheduler = rig.subscribe(role, suppressed=True, then=self.offered)
        self.ask()

    def ask(self):
        """Each gang is a request of its own, so enough of them are kept open to use a large share."""
        gangs = max(2, 32 // (self.cpus * (self.gang or 1)))
        count = self.gang or min(self.jobs, 10_000)
        wish = request(f"cpus:{self.cpus}", count=count or 1, together=bool(self.gang), **self.terms)
        self.scheduler.request(*[wish] * min(self.jobs, gangs if self.gang else 1))

    def offered(self, scheduler, offer):
        offers = list(offer.request.offers) if self.gang else [offer]
        tasks = []
        for it in offers:
            task = res(f"cpus:{self.cpus}").map_kinds(lambda kind, it=it: kind.as_revocable if it.lent else kind)
            tasks += scheduler.launch(*[task] * it.slots, offers=[it])
        for job in [tasks] if self.gang else [[task] for task in tasks]:
            seconds = self.seconds * (1 if self.is_regular else self.rig.random.expovariate(1))
            seconds = min(seconds, self.terms.get("seconds", math.inf))
            self.runs.append((self.rig.timeline.now, self.rig.timeline.now + seconds))
            self.rig.clock.call_later(seconds, self.rig.end, *job)
            self.jobs -= 1
        if self.gang:
            self.ask()

    def used(self, start, end):
        return self.cpus * (self.gang or 1) * sum(max(min(end, b) - max(start, a), 0) for a, b in self.runs)


def add_machines(rig):
    sizes = [rig.random.choice([4, 4, 8]) for _ in range(rig.random.randint(3, 8))]
    for cpus in sizes:
        rig.agent(f"cpus:{cpus}")
    return sizes


def any_size(rig, sizes):
    """Small tasks, half or whole machines, or a gang that may need every agent."""
    gang = rig.random.randint(2, len(sizes))
    return rig.random.choice(
        [{"cpus": 1}, {"cpus": 2}, {"cpus": 4}, {"cpus": 4, "gang": gang}, {"cpus": 1, "gang": gang}]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_size_does_not_change_a_share(new_rig, seed):
    rig = new_rig(seed=seed)
    sizes = add_machines(rig)
    leaves = rig.random.choice([["a", "b"], ["a", "b", "c"], ["a/x", "a/y", "b"]])
    weights = {role: rig.random.randint(1, 3) for role in roles_above(leaves)}
    rig.allocator.set_weights(weights)
    loads = [Load(rig, leaves[0], 1), *(Load(rig, role, **any_size(rig, sizes)) for role in leaves[1:])]
    start = rig.timeline.now
    rig.advance(120 * RUN)

    def used(role):
        return sum(it.used(start, rig.timeline.now) for it in loads if role is None or is_within(it.role, role))

    for role, weight in weights.items():
        siblings = sum(weights[other] for other in weights if parent_of(other) == parent_of(role))
        assert used(role) / used(parent_of(role)) == pytest.approx(weight / siblings, rel=0.1), role


@pytest.mark.parametrize("seed", [*SEEDS, *RARE_QUOTA_SEEDS])
def test_jobs_start_and_holds_keep_to_limits_and_waste_nothing(new_rig, seed):
    rig = new_rig(seed=seed)
    random, sizes = rig.random, add_machines(rig)
    leaves = random_leaves(random, depth=2)
    quotas = random_quotas(random, roles_above(leaves), sum(sizes)) if seed % 2 else {}
    finish(rig.allocator.check_quotas_in_steps(quotas, force=False))
    rig.allocator.set_quotas(quotas)
    loads = [Load(rig, role, 1) for role in random.sample(leaves, 2)]
    for role in random.choices(leaves, k=4):
        terms = random.choice(
            [{}, {"seconds": 2 * RUN}, {"seconds": 100 * RUN}, {"priority": 1}, {"preemptible": True}]
        )
        loads.append(Load(rig, role, jobs=2, **any_size(rig, sizes), **terms))
    for _ in range(200):
        rig.advance(RUN / 2)
        rig.end(*rig.preempted)
        check_holds_keep_to_limits(rig, quotas)
        check_nothing_that_fits_waits(rig, loads)
        if not any(map(could_run, loads[2:])):
            break
    assert all(task.lent for task in rig.preempted)
    assert not [(it.role, it.cpus, it.gang, it.terms) for it in loads[2:] if could_run(it)]


def could_run(load):
    """Whether the load has a job left that the cluster and quota would allow, if nothing else ran."""
    wish = request(f"cpus:{load.cpus}", count=load.gang or 1, together=True)
    return load.jobs > 0 and load.rig.allocator.why_never(load.scheduler.framework, wish) is None


def check_holds_keep_to_limits(rig, quotas):
    """A role's tasks and held slots are within its limit, apart from the tasks that the holds wait for."""
    cpus, held = Counter(), [(hold, hold.agents[agent]) for agent in rig.agents for hold in agent.holds]
    blockers = {task for _, part in held for task in part.blockers}
    for hold, part in held:
        cpus[hold.request.client.role.name] += hold.request.slot.quantities["cpus"] * part.slots
    for task in {task for agent in rig.agents for task in agent.allocations if not task.lent} - blockers:
        # A task that was let in because it will end first is not in the way either.
        cpus[task.role] += task.resources.quantities["cpus"] * all(task.started < hold.since for hold, _ in held)
    for role, quota in quotas.items():
        assert sum(it for name, it in cpus.items() if is_within(name, role)) <= quota.limits.get("cpus", math.inf)


def check_nothing_that_fits_waits(rig, loads):
    """The allocator's own tests say what a request may have. This finds agents that it failed to look at again."""
    rig.advance(2)
    stages = rig.allocator._stages
    for wish in [it for load in loads for it in load.scheduler.framework.requests if it.missing]:
        pools = {agent: agent.free for agent in rig.agents if not agent.holds}
        slots = sum(stages.feasibility.slots_in(wish, agent, pool)[0] for agent, pool in pools.items())
        is_quota_held = any(
            hold.scope for it in loads for other in it.scheduler.framework.requests for hold in other.holds
        )
        assert slots < wish.at_once or not stages.cut.has_quota_for(wish) or is_quota_held
