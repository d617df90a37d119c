"""Every call of the library is within the daemons' limits, or is refused at once."""

import asyncio
import sys

import pytest
from aiohttp import web

import offerd
from offerd import Command, Constraint, Request, Scheduler
from offerd.client.connection import http
from offerd.client.connection.call_limits import bodies_of
from offerd.net.limits import MAX_TASK_CALL_BYTES
from offerd.wire import codec, recordio
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

from .support import in_loop, running, serving, until

TINY = {"cpus": 0.01, "mem": 32}
LARGE = Command(["true"], data=bytes(3 << 20))
MANY_FIELDS = Command(["true"], {f"V{number}": "" for number in range(20_000)})
ADDRESS = {"agent_id": pb.AgentID(value="a"), "executor_id": pb.ExecutorID(value="e")}
REPORTER = """
import asyncio, pathlib, sys, offerd

async def run(task):
    while not pathlib.Path(sys.argv[1]).exists():
        await asyncio.sleep(0.02)
    for number in range(18):
        task.report(str(number), data=bytes(1 << 20))
    pathlib.Path(sys.argv[1] + ".seen").touch()

asyncio.run(offerd.Executor(run).serve())
"""


def parts_of(**fields):
    bodies = bodies_of(Call(framework_id={"value": "f"}, **fields))
    assert max(map(len, bodies)) <= MAX_TASK_CALL_BYTES
    return [codec.parse(Call, body) for body in bodies]


def test_long_lists_are_split_in_order():
    ids = [{"value": str(number)} for number in range(160_000)]
    parts = parts_of(type=Call.DECLINE, decline={"offer_ids": ids, "filters": {"refuse_seconds": 9}})
    assert [{"value": it.value} for part in parts for it in part.decline.offer_ids] == ids
    assert {part.decline.filters.refuse_seconds for part in parts} == {9}
    parts = parts_of(type=Call.RECONCILE, reconcile={"tasks": [{"task_id": it} for it in ids]})
    assert [{"value": it.task_id.value} for part in parts for it in part.reconcile.tasks] == ids


def test_an_accept_keeps_the_offer_until_its_last_part():
    operations = [{"type": "RESERVE", "id": {"value": str(number)}} for number in range(25_000)]
    offer_ids = [{"value": "a"}, {"value": "b"}]
    accept = {"offer_ids": offer_ids, "operations": operations, "filters": {"refuse_seconds": 9}}
    parts = [part.accept for part in parts_of(type=Call.ACCEPT, accept=accept)]
    assert [(len(it.offer_ids), len(it.operations), it.keep_rest) for it in parts] == [
        (2, 10_000, True),
        (1, 10_000, True),
        (1, 5_000, False),
    ]
    assert parts[-1].filters.refuse_seconds == 9


@pytest.mark.parametrize(
    ("command", "prefer"), [(LARGE, "reserved"), (MANY_FIELDS, "unreserved")], ids=["bytes", "fields"]
)
@in_loop
async def test_a_gang_that_is_too_large_for_one_call_starts_whole(cluster, caplog, command, prefer):
    cluster.add_agent()
    async with Scheduler(cluster.master.address) as scheduler:
        job = scheduler.submit(Request(**TINY, count=6, gang=True, prefer=prefer), command)
        assert [task.state for task in await job.wait()] == ["TASK_FINISHED"] * 6
        assert (await scheduler.submit(Request(cpus=4), Command(["true"])).wait())[0].succeeded
    assert caplog.records == []


@in_loop
async def test_what_can_never_fit_is_refused_and_the_scheduler_goes_on(cluster):
    cluster.add_agent("cpus:4;mem:4096;ports:[10000-32000]")
    with pytest.raises(offerd.InvalidError, match="over the limit"):
        Command(["true"], data=bytes(17 << 20))
    with pytest.raises(offerd.InvalidError, match="at most 10,000 constraints"):
        Request(constraints=[Constraint("a", "b")] * 10_001)
    async with Scheduler(cluster.master.address) as scheduler:
        with pytest.raises(offerd.InvalidError, match="over the limit"):
            scheduler.send_raw(Call(type=Call.MESSAGE, message=Call.Message(**ADDRESS, data=bytes(17 << 20))))
        with pytest.raises(offerd.InvalidError, match="over 300,000 fields"):
            await scheduler.submit(Request(), Command(["true", *[""] * 300_000])).wait()
        with pytest.raises(offerd.InvalidError, match="Linux allows"):
            await scheduler.submit(Request(**TINY, ports=220, count=100, gang=True), Command(["true"])).wait()
        with pytest.raises(offerd.InvalidError, match="Nothing was changed"):
            await scheduler.operator.set_quotas({f"r{it}": offerd.Quota(limits={"cpus": 1}) for it in range(40_000)})
        assert (await scheduler.submit(Request(), Command(["true"])).wait())[0].succeeded


@in_loop
async def test_requests_with_many_constraints_take_turns(cluster, caplog):
    cluster.add_agent()
    async with Scheduler(cluster.master.address) as scheduler:
        lists = [[Constraint("rack", f"{job}-{it}", equal=False) for it in range(4000)] for job in range(3)]
        jobs = [scheduler.submit(Request(constraints=it), Command(["true"])) for it in lists]
        assert [(await job.wait())[0].succeeded for job in jobs] == [True] * 3
    assert caplog.records == []


@in_loop
async def test_an_executor_tells_a_returning_agent_more_than_one_call_holds(cluster, tmp_path):
    agent = cluster.add_agent()
    async with Scheduler(cluster.master.address) as scheduler:
        job = scheduler.submit(
            Request(mem=512), Command([sys.executable, "-c", REPORTER, tmp_path / "go"], executor=True)
        )
        await running(job)
        agent.kill()
        (tmp_path / "go").touch()
        await until((tmp_path / "go.seen").exists)
        await asyncio.to_thread(agent.start)
        seen = [(task.state, task.message) async for task in job.updates()]
    assert seen == [*(("TASK_RUNNING", str(number)) for number in range(18)), ("TASK_FINISHED", "")]


@in_loop
async def test_a_call_is_repeated_for_as_long_as_the_master_is_busy(monkeypatch, caplog):
    monkeypatch.setattr(http, "ELECTION_SECONDS", 1)
    statuses, taken, over = [503] * 11, [], asyncio.Event()

    async def answer(request):
        if request.path == "/version":
            return web.json_response({})
        if (kind := Call.FromString(await request.read()).type) == Call.MESSAGE and statuses:
            return web.Response(status=statuses.pop(), text="busy")
        taken.append(kind)
        if kind != Call.SUBSCRIBE:
            return web.Response(status=202)
        await (stream := web.StreamResponse()).prepare(request)
        subscribed = Event(type=Event.SUBSCRIBED, subscribed={"framework_id": {"value": "f"}})
        await stream.write(recordio.encode(subscribed.SerializeToString()))
        await over.wait()
        return stream

    async with serving(answer) as address:
        async with Scheduler(address, keep_tasks=True) as scheduler:
            scheduler.send_raw(Call(type=Call.MESSAGE, message=Call.Message(**ADDRESS, data=b"")))
        over.set()
    assert taken == [Call.SUBSCRIBE, Call.MESSAGE]
    assert "503: busy" in caplog.text
