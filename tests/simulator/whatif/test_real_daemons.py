"""One scenario, played in the simulator and on a real master and agents, gives the same shares and the same waits."""

import asyncio
import contextlib
import time
from collections import Counter
from pathlib import Path

from pytest import approx

from offerd import Command, Request, Scheduler
from offerd.simulator.whatif.scenario.reader import ScenarioOptions, read_scenario
from simulator.whatif.scenarios import toml, work

SECONDS = 6
POLICY = {"allocation_interval": "100ms"}
SHORT = {"uniform": [0.3, 0.7]}


def both(cluster, simulate, agents, cpus, *workloads, **top):
    """Return two results, each with every role's mean cpus, its started tasks, and the code of why it still waits."""
    groups = [{"count": agents, "resources": f"cpus:{cpus};mem:1024"}]
    result = simulate(toml(groups, *workloads, until=SECONDS, policy=POLICY, **top))
    simulated = {
        "cpus": {role: it["held"]["cpus"] for role, it in result["roles"].items()},
        "started": {role: it["started"] for role, it in result["roles"].items()},
        "why": {it["role"]: it["code"] for it in result["never_started"]},
    }
    scenario = read_scenario(ScenarioOptions(file=Path("s.toml")))
    cluster.start_master(**POLICY)
    for _ in range(agents):
        cluster.add_agent(groups[0]["resources"])
    for role, quota in scenario.policies[0].quotas.items():
        assert cluster.master.set_quota(role, limits={name: it / 1000 for name, it in quota.limits.items()}) == 200
    return simulated, asyncio.run(play(cluster.master.address, scenario.workloads))


async def play(master, workloads):
    async with contextlib.AsyncExitStack() as stack:
        schedulers = [await stack.enter_async_context(Scheduler(master, it.name, role=it.role)) for it in workloads]
        coming = [(job, it) for workload, it in zip(workloads, schedulers, strict=True) for job in workload.jobs]
        coming.sort(key=lambda it: -it[0].arrival)
        jobs, cpu_seconds, start, now = [], Counter(), time.monotonic(), 0.0
        while now < SECONDS:
            while coming and coming[-1][0].arrival <= now:
                jobs.append(submit(*coming.pop()))
            await asyncio.sleep(0.02)
            step = -now + (now := time.monotonic() - start)
            for job in jobs:
                cpu_seconds[job.role] += step * len(job.live) * job.request.cpus
        why = {}
        for scheduler in (it for it in schedulers if any(job.waiting for job in it.jobs.values())):
            [subject] = (await scheduler.operator.why(scheduler.framework_id))["subjects"]
            why[scheduler.role] = subject["reasons"][0]["code"]
        return {
            "cpus": {role: seconds / now for role, seconds in cpu_seconds.items()},
            "started": {role: sum(job.launched for job in jobs if job.role == role) for role in cpu_seconds},
            "why": why,
        }


def submit(job, scheduler):
    def command(slot):
        return Command(["sleep", f"{min(job.durations[slot.index % len(job.durations)], 600):.3f}"])

    request = Request(cpus=dict(job.shape.amounts)["cpus"] / 1000, mem=32, count=job.tasks, gang=bool(job.shape.gang))
    return scheduler.submit(request, command)


def test_large_tasks_beside_small_ones(cluster, simulate):
    small, large = work("small", tasks=500, duration=SHORT), work("large", tasks=500, cpus=4, duration=SHORT, start=0.2)
    for result in both(cluster, simulate, 4, 4, small, large):
        used = sum(result["cpus"].values())
        assert result["cpus"]["large"] / used == approx(0.5, abs=0.15), result
        assert used > 16 / 2, result


def test_a_gang_behind_a_service(cluster, simulate):
    service, gang = work("web", duration="forever"), work("gang", tasks=2, cpus=4, gang=True, start=1)
    small = work("small", jobs=4, every=0.5, tasks=6, duration=0.2, start=2)
    simulated, real = both(cluster, simulate, 2, 4, service, gang, small)
    assert simulated["started"] == real["started"] == {"web": 1, "gang": 0, "small": 24}
    assert list(simulated["why"]) == list(real["why"]) == ["gang"]


def test_a_role_at_its_limit(cluster, simulate):
    running, queued = work("capped", cpus=2, duration="forever"), work("capped", jobs=4, cpus=4, start=0.5)
    other = work("other", tasks=99, duration="forever", start=1)
    simulated, real = both(cluster, simulate, 4, 4, running, queued, other, roles={"capped": {"limit": "cpus:5"}})
    assert simulated["started"] == real["started"] == {"capped": 1, "other": 14}
    assert simulated["why"] == real["why"] == {"capped": "limit", "other": "in_use"}
