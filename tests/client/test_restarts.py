"""A master that restarts at the worst moment loses no task and no outcome, and leaves none running."""

import asyncio

from harness.cluster import is_running
from offerd import Command, OperationResult, Request, Scheduler

from .support import first, in_loop, running, until


@in_loop
async def test_a_launch_that_the_master_never_read_runs_once(cluster, tmp_path):
    cluster.add_agent()
    placed = asyncio.Event()

    def command(slot):
        if not placed.is_set():
            cluster.master.pause()
            placed.set()
        return Command(["sh", "-c", f"echo {slot.index} >> {tmp_path}/ran"])

    async with Scheduler(cluster.master.address) as scheduler:
        job = scheduler.submit(Request(count=3), command)
        await placed.wait()
        await asyncio.to_thread(cluster.master.restart)
        assert all(task.succeeded for task in await job.wait())
    assert sorted((tmp_path / "ran").read_text().split()) == ["0", "1", "2"]


@in_loop
async def test_a_reservation_that_the_master_never_read_has_an_outcome(cluster, monkeypatch):
    monkeypatch.setattr("offerd.client.scheduler.scheduler.RECONCILE_SECONDS", 0.1)
    cluster.add_agent()
    async with Scheduler(cluster.master.address, role="db") as scheduler:
        async for offer in scheduler.offers():
            cluster.master.pause()
            offer.take(cpus=1).reserve()
            break
        await asyncio.to_thread(cluster.master.restart)
        result = await first(scheduler.events(), lambda event: isinstance(event, OperationResult))
    assert (result.operation, result.state) == ("RESERVE", "OPERATION_UNKNOWN")


async def start_task(scheduler):
    [task] = await running(scheduler.submit(Request(), Command(["sh", "-c", "echo $$; exec sleep 600"])))
    while not (pid := await scheduler.read(task)):
        await asyncio.sleep(0.02)
    return int(pid)


@in_loop
async def test_leaving_waits_for_a_master_that_restarts(cluster):
    cluster.add_agent()
    async with Scheduler(cluster.master.address) as scheduler:
        pid = await start_task(scheduler)
        cluster.master.kill()
        starting = asyncio.create_task(asyncio.to_thread(cluster.master.start))
    await starting
    await until(lambda: not is_running(pid))


@in_loop
async def test_leaving_without_a_master_says_what_may_run_on(cluster, caplog, monkeypatch):
    monkeypatch.setattr("offerd.client.scheduler.scheduler.LONG_LEAVE_SECONDS", 0.1)
    cluster.add_agent()
    async with Scheduler(cluster.master.address) as scheduler:
        await start_task(scheduler)
        cluster.master.kill()
    assert f"offerd teardown {scheduler.framework_id}" in caplog.text
