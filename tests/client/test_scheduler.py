"""The library against real daemons. Tasks bring an executor, so `--mesos` runs these on the real Mesos too."""

import asyncio
import json
import uuid

import pytest
from aiohttp import web

from harness.messages import by_reservation, ident
from offerd.client import Command, Constraint, Prefer, Request, Sandboxes, Scheduler
from offerd.client.scheduler import subscription
from offerd.model.errors import NotFoundError, OfferdError, UnavailableError
from offerd.wire.proto import mesos_pb2 as pb

from .support import in_loop, running, until

FINISH = ["TASK_RUNNING", "TASK_FINISHED"]


def scripted(cluster, **script):
    """See harness/executor.py."""
    executor = pb.ExecutorInfo(
        executor_id=pb.ExecutorID(value=uuid.uuid4().hex), command=pb.CommandInfo(value=cluster.executor_command)
    )
    return Command(["unused"], extra=pb.TaskInfo(executor=executor, data=json.dumps(script).encode()))


@in_loop
async def test_more_tasks_than_fit_run_in_waves_and_leave_files(cluster):
    cluster.add_agent("cpus:2;mem:1024")
    async with Scheduler(cluster.master.address, "waves") as scheduler, Sandboxes() as sandboxes:
        job = scheduler.submit(Request(count=5), scripted(cluster, states=FINISH, write={"result": "é" * 100_000}))
        tasks = await job.wait()
        assert [(task.index, task.exit_code) for task in tasks] == [(index, 0) for index in range(5)]
        assert await sandboxes.read(tasks[4], "result") == "é".encode() * 100_000
        with pytest.raises(NotFoundError):
            await sandboxes.read(tasks[0], "absent")
    await until(lambda: not cluster.master.frameworks())


@in_loop
async def test_an_idle_scheduler_is_offered_nothing_and_a_later_job_runs(cluster):
    cluster.add_agent()
    async with Scheduler(cluster.master.address, "idle") as scheduler:
        await scheduler.submit(Request(), scripted(cluster, states=FINISH)).wait()
        other = cluster.subscribe()
        other.decline(await asyncio.to_thread(other.offers, cpus=4))
        [task] = await scheduler.submit(Request(cpus=4), scripted(cluster, states=FINISH)).wait()
        assert task.succeeded


@in_loop
async def test_a_gang_waits_until_all_of_it_fits(cluster):
    for rack in ("r1", "r2"):
        cluster.add_agent(attributes=f"rack:{rack}")
    async with Scheduler(cluster.master.address, "gang") as scheduler:
        request = Request(count=2, ports=1, gang=True, one_per="hostname", constraints=[Constraint("rack", "r1")])
        job = scheduler.submit(request, scripted(cluster))
        await asyncio.sleep(0.5)
        assert job.waiting == 2
        await asyncio.to_thread(cluster.add_agent, attributes="rack:r1")
        tasks = await running(job, 2)
        assert {task.slot.agent.hostname for task in tasks} == {"agent1.localhost", "agent3.localhost"}
        scheduler.kill(job)
        assert [task.state for task in await job.wait()] == ["TASK_KILLED"] * 2


@in_loop
async def test_a_numeric_attribute_is_matched_by_its_value(cluster):
    for level in (1, 2):
        cluster.add_agent(attributes=f"level:{level}")
    async with Scheduler(cluster.master.address, "level") as scheduler:
        job = scheduler.submit(Request(constraints=[Constraint("level", "2")]), scripted(cluster))
        assert (await running(job))[0].slot.agent.hostname == "agent2.localhost"


@pytest.mark.parametrize(
    ("prefer", "cpus"),
    [(Prefer.RESERVED, {"web": 2}), (Prefer.UNRESERVED, {"*": 1, "web": 1}), (Prefer.RESERVED_ONLY, {"web": 2})],
)
@in_loop
async def test_strategies(cluster, prefer, cpus):
    cluster.add_agent("cpus:1;cpus(web):2;mem:512;mem(web):512")
    async with Scheduler(cluster.master.address, "prefer", role="web") as scheduler:
        await running(scheduler.submit(Request(cpus=2, prefer=prefer), scripted(cluster)))
        assert by_reservation(cluster.master.query("GET_TASKS")["tasks"][0]["resources"], "cpus") == cpus


@in_loop
async def test_a_job_carries_on_over_a_restart_of_the_master(cluster, tmp_path):
    cluster.start_master(agent_ping_timeout="1secs", max_agent_ping_timeouts=3)
    cluster.add_agent("cpus:1;mem:1024")
    async with Scheduler(cluster.master.address, "survivor") as scheduler:
        job = scheduler.submit(Request(count=2), scripted(cluster, finish_on=str(tmp_path / "done")))
        await running(job)
        framework_id = scheduler.framework_id
        await asyncio.to_thread(cluster.master.restart)
        (tmp_path / "done").touch()
        assert [task.state for task in await job.wait()] == ["TASK_FINISHED"] * 2
        assert list(cluster.master.frameworks()) == [framework_id]


@in_loop
async def test_a_silent_master_is_noticed(cluster, monkeypatch):
    monkeypatch.setattr(subscription, "MISSED_HEARTBEATS", 0.05)
    cluster.add_agent()
    async with Scheduler(cluster.master.address, "watchful") as scheduler:
        cluster.master.pause()
        await until(lambda: not scheduler.connected)
        monkeypatch.undo()
        job = scheduler.submit(Request(), scripted(cluster, states=FINISH))
        cluster.master.resume()
        assert (await job.wait())[0].succeeded


@in_loop
async def test_a_teardown_by_the_operator_is_an_error_for_the_job(cluster):
    async with Scheduler(cluster.master.address, "doomed") as scheduler:
        job = scheduler.submit(Request(), scripted(cluster))
        assert cluster.master.post("TEARDOWN", framework_id=ident(scheduler.framework_id)) == 200
        with pytest.raises(OfferdError, match="doomed"):
            await job.wait()


@in_loop
async def test_a_standby_redirects_to_the_leader(cluster):
    cluster.add_agent()

    async def redirect(request):
        return web.Response(status=307, headers={"Location": f"//{cluster.master.address}{request.path}"})

    standby = web.ServerRunner(web.Server(redirect))
    await standby.setup()
    await web.TCPSite(standby, "127.0.0.1", 0).start()
    async with Scheduler(f"127.0.0.1:{standby.addresses[0][1]}", "redirected") as scheduler:
        await standby.cleanup()
        assert (await scheduler.submit(Request(), scripted(cluster, states=FINISH)).wait())[0].succeeded


@in_loop
async def test_a_master_that_is_not_there(cluster):
    cluster.master.kill()
    with pytest.raises(UnavailableError, match=f"{cluster.master.address}: connection refused"):
        async with Scheduler(cluster.master.address, "early"):
            pass
