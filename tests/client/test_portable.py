"""Scheduler and executor clients together, on offerd and, with `-m interop`, on the real Mesos."""

import asyncio
import sys
import time
from pathlib import Path

import pytest

import offerd
from harness.cluster import FAST_PINGS, MESOS, OFFERD, Cluster
from harness.messages import by_reservation
from offerd import Command, Request, Scheduler

from .support import first, in_loop, running, until

EXECUTOR = [sys.executable, Path(__file__).with_name("echo_executor.py")]
SMALL = {"cpus": 0.1, "mem": 64}


@pytest.fixture(scope="module", params=["offerd", pytest.param("mesos", marks=pytest.mark.interop)])
def system(request, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("portable"), {"offerd": OFFERD, "mesos": MESOS}[request.param])
    try:
        cluster.start_master(**FAST_PINGS | {"max_agent_ping_timeouts": 30})
        # The reference build has no TLS, without which Mesos makes no tokens.
        tokens = {"jwt_secret_key": str(cluster.directory / "key"), "authenticate_http_executors": True}
        (cluster.directory / "key").write_text("0123456789abcdef" * 4)
        (cluster.directory / "key").chmod(0o600)
        cluster.agent = cluster.add_agent(
            "cpus:2;cpus(web):1;mem:1024;disk:1024;ports:[31000-31009]",
            executor_reregistration_timeout="5secs",
            **(tokens if request.param == "offerd" else {}),
        )
        yield cluster
    finally:
        cluster.close()


def order(text, executor="shared", **more):
    return Command(EXECUTOR, executor=executor, data=text.encode(), **more)


@in_loop
async def test_tasks_of_one_executor_finish_fail_talk_and_are_killed(system):
    async with Scheduler(system.master.address) as scheduler:
        texts = ["stay", "echo é", "raise no good", "text not bytes"]
        job = scheduler.submit(Request(**SMALL, ports=2, count=4), lambda it: order(texts[it.index], labels={"a": "b"}))
        await first(job.updates(), lambda _: len(job.live) == 1 and not job.waiting and job.tasks[0].healthy)
        stayer, finished, failed, mistaken = job.tasks
        assert (finished.succeeded, finished.data.decode()) == (True, "é {'a': 'b'} 2")
        assert (failed.state, failed.message) == ("TASK_FAILED", "ValueError: no good")
        assert "bytes, not str" in mistaken.message
        if system.command == OFFERD:  # The reference build has its executors write to the agent's log.
            assert b"Traceback" in await scheduler.read(failed, "stderr")

        scheduler.send(stayer, b"hello")
        message = await first(scheduler.events(), lambda event: isinstance(event, offerd.Message))
        assert message == offerd.Message(system.agent.id, "shared", b"HELLO")

        scheduler.kill(stayer)
        assert (await job.wait())[0].state == "TASK_KILLED"
        scheduler.shut_down_executor(message)
        await first(scheduler.events(), lambda event: event == offerd.Failure(system.agent.id, "shared"))


@in_loop
async def test_what_happens_while_the_agent_is_away_is_told_afterwards(system, tmp_path):
    async with Scheduler(system.master.address) as scheduler:
        job = scheduler.submit(Request(**SMALL), order(f"await {tmp_path}/go", executor=True))
        await running(job)
        system.agent.kill()
        (tmp_path / "go").touch()
        await until((tmp_path / "go.seen").exists)
        await asyncio.to_thread(system.agent.start)
        told = [(it.state, it.data) async for it in job.updates()]
        assert told == [("TASK_RUNNING", b"90%"), ("TASK_FINISHED", f"{tmp_path}/go {{}} 0".encode())]
        await until(lambda: not system.agent.query("GET_EXECUTORS").get("executors"))


@in_loop
async def test_each_role_has_its_own_offers_and_requests(system):
    async with Scheduler(system.master.address, role=["batch", "web"]) as scheduler:
        async for offer in scheduler.offers("web"):
            assert (offer.role, offer.raw[0].hostname) == ("web", offer.agent.hostname)
            if offer.free.get("cpus") == 3:
                assert offer.take(cpus=1.5, prefer="reserved-only") is None
                assert offer.take(cpus=0.5, prefer="unreserved").reserved == {}
                portion = offer.take(cpus=1.25, mem="0.25G")
                assert (portion.reserved, offer.free["cpus"], offer.free["mem"]) == ({"cpus": 1}, 1.25, 768)
                job = portion.launch(order("stay", "of-web", name="launched"))
                break
        await running(job)
        await running(scheduler.submit(Request(cpus=1.75, mem=64), order("stay", "of-batch"), name="asked"))
        tasks = {task["name"]: task["resources"] for task in system.master.query("GET_TASKS")["tasks"]}
        assert by_reservation(tasks["launched"], "cpus") == {"web": 1, "*": 0.25}
        assert tasks["asked"][0]["allocation_info"] == {"role": "batch"}
        other = system.subscribe()  # The loop has ended, so the rest is free.
        await asyncio.to_thread(other.offers, mem=704)
        other.close()


@in_loop
async def test_a_volume_is_made_found_again_and_destroyed(system):
    labels = {"owner": "test"}
    async with Scheduler(system.master.address, role="db") as scheduler:
        async for offer in scheduler.offers():
            if portion := offer.take(cpus=0.5, disk=10):  # An earlier test may still be giving some back.
                portion.reserve(labels).create_volume("v", "data")
                break
        results = [await first(scheduler.events(), lambda it: isinstance(it, offerd.OperationResult)) for _ in "12"]
        assert sorted((it.operation, it.succeeded) for it in results) == [("CREATE", True), ("RESERVE", True)]
        await until(lambda: not system.agent.query("GET_OPERATIONS").get("operations"))
    async with Scheduler(system.master.address, role="db") as scheduler:
        async for offer in scheduler.offers():
            if offer.volumes == {"v": 10}:
                assert offer.take(cpus=0.5, labels={"owner": "other"}) is None
                offer.take(cpus=0.5, labels=labels, volume="v").destroy_volume().unreserve()
                break
    await until(lambda: "db" not in system.agent.get("/state")["reserved_resources_full"])


@in_loop
async def test_a_later_scheduler_takes_over_tasks_by_their_names(system, tmp_path):
    def scheduler():
        return Scheduler(system.master.address, id_file=tmp_path / "state" / "id")

    async with scheduler() as earlier:
        service = earlier.submit(Request(**SMALL, ports=1, count=3), order("stay", labels={"k": "v"}), name="web")
        before = sorted(await running(service, 3), key=lambda task: task.index)
        async for offer in earlier.offers():
            if portion := offer.take(**SMALL):
                single = portion.launch(order(f"await {tmp_path}/go"), name="single")
                break
        await running(single)
    (tmp_path / "go").touch()
    await until((tmp_path / "go.seen").exists)

    async with scheduler() as later:
        assert later.framework_id == earlier.framework_id
        single = later.jobs["single"]
        service = later.submit(Request(**SMALL, ports=1, count=2), order("stay"), name="web", keep_alive=True)
        assert [(it.id, it.slot, it.labels, it.sandbox) for it in service.tasks] == [
            (it.id, it.slot, {"k": "v"}, it.sandbox) for it in before[:2]
        ]
        assert (await single.wait())[0].data.startswith(bytes(tmp_path))
        await until(lambda: set(system.master.task_states()) == {task.id for task in before[:2]})
        later.kill(service.tasks[1])
        assert (
            await first(service.updates(), lambda task: task.running and task.id not in map(_id, before))
        ).index == 1
        await later.tear_down()
    assert not (tmp_path / "state" / "id").exists()

    (tmp_path / "state" / "id").write_text(f"\ufeff{later.framework_id}\r\n\r\n")
    async with scheduler() as fresh:
        assert (tmp_path / "state" / "id").read_text().strip() == fresh.framework_id != later.framework_id
        await fresh.tear_down()


@in_loop
async def test_tasks_of_an_agent_that_returns_late_are_taken_over_too(system, tmp_path, monkeypatch):
    monkeypatch.setattr("offerd.client.scheduler.scheduler.RECONCILE_SECONDS", 0.1)
    monkeypatch.setattr("offerd.client.scheduler.scheduler.LONGEST_SEARCH_PAUSE_SECONDS", 0.1)
    async with Scheduler(system.master.address, id_file=tmp_path / "id") as earlier:
        before = await running(earlier.submit(Request(**SMALL, count=2), order("stay"), name="web"), 2)
    system.agent.kill()
    await asyncio.to_thread(system.master.restart)
    async with Scheduler(system.master.address, id_file=tmp_path / "id", keep_tasks=False) as later:
        job = later.submit(Request(cpus=100), order("stay"), name="web")  # Only an old task can fill its place.
        assert not job.live
        await asyncio.to_thread(system.agent.start)
        [task] = await running(job)
        assert (task.index, task.id in map(_id, before), job.waiting) == (0, True, 0)
        await until(lambda: system.master.task_states().keys() & map(_id, before) == {task.id})


def _id(task):
    return task.id


@in_loop
async def test_maintenance_is_announced_and_answered(system):
    start = int(time.time()) + 3600
    window = {"start": {"nanoseconds": start * 10**9}, "duration": {"nanoseconds": 60 * 10**9}}
    schedule = {"windows": [{"machine_ids": [system.agent.machine], "unavailability": window}]}
    async with Scheduler(system.master.address) as scheduler:
        await running(scheduler.submit(Request(**SMALL), order("stay")))
        assert system.master.post("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule) == 200
        notice = await first(scheduler.events(), lambda event: isinstance(event, offerd.InverseOffer))
        assert (notice.downtime.start.timestamp(), notice.downtime.duration.seconds) == (start, 60)
        assert (await first(scheduler.offers(), bool)).downtime == notice.downtime
        notice.accept()
        await until(lambda: "'ACCEPT'" in str(system.master.query("GET_MAINTENANCE_STATUS")))
    assert system.master.post("UPDATE_MAINTENANCE_SCHEDULE", schedule={}) == 200
