"""Time limits, priorities, preemption and spreading, through a real master and agents."""

import pytest

from offerd import Command, Constraint, InvalidError, Request, Scheduler

from .support import first, in_loop, running, until

SLEEP = Command(["sleep", "600"])
TRUE = Command(["true"])


@in_loop
async def test_limits_kill_and_a_refused_job_harms_no_other(cluster):
    cluster.add_agent()
    async with Scheduler(cluster.master.address, role="eng/web") as scheduler:
        await scheduler.operator.update_quota("eng", max_run_time=0.5)
        requests = Request(time_limit="1h"), Request(time_limit=0.1), Request()
        refused, *others = (scheduler.submit(it, SLEEP) for it in requests)
        with pytest.raises(InvalidError, match="maximum run time of role 'eng'"):
            await refused.wait()
        for job, limit in zip(others, ("0.1s", "0.5s"), strict=True):
            [task] = await job.wait()
            assert (task.state, task.reason) == ("TASK_FAILED", "REASON_MAX_COMPLETION_TIME_REACHED")
            assert task.message.endswith(limit)


@in_loop
async def test_priority_orders_and_spread_spreads(cluster):
    for _ in range(2):
        cluster.add_agent("cpus:4;mem:1024")
    async with Scheduler(cluster.master.address) as scheduler:
        spread = scheduler.submit(Request(count=2, spread="hostname"), SLEEP)
        assert len({task.agent.hostname for task in await running(spread, 2)}) == 2
        on_one = {"cpus": 4, "constraints": [Constraint("hostname", spread.tasks[0].agent.hostname)]}
        jobs = {scheduler.submit(Request(**on_one, priority=it), TRUE).id: it for it in (0, -1, 7)}
        await until(lambda: cluster.master.get("/offerd/requests")["total"] == 3)
        scheduler.kill(spread)
        order = []
        async for task in scheduler.events():
            order += [jobs[task.id.partition(".")[0]]] if task.succeeded else []
            if len(order) == 3:
                break
        assert order == [7, 0, -1]


@pytest.mark.parametrize("gang", [False, True])
@in_loop
async def test_preempted_work_starts_again_without_a_retry(cluster, gang):
    cluster.add_agent("cpus:2;mem:1024")
    assert cluster.master.set_quota("prod", guarantees={"cpus": 2}) == 200
    address = cluster.master.address
    async with Scheduler(address, role="batch") as batch, Scheduler(address, role="prod") as prod:
        job = batch.submit(Request(count=2, gang=gang, preemptible=True), SLEEP)
        before = await running(job, 2)
        assert (await prod.submit(Request(), TRUE).wait())[0].succeeded
        assert (await first(job.updates(), lambda it: it.was_preempted)).is_retried
        await until(lambda: sum(it.running and it not in before for it in list(job.live.values())) == 1 + gang)
        assert (job.launched, job.waiting) == (3 + gang, 0)
