"""The operator client, where the commands do not reach. Under `interop` it also runs on the real Mesos."""

import asyncio
import contextlib
import time

import pytest

import offerd
from harness.cluster import MESOS, OFFERD, Cluster
from harness.waiting import TIMEOUT
from offerd.client import cluster_events as events
from offerd.model.listings.records import LIVE_STATES
from offerd.model.tasks import TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.wire.proto.master_pb2 import Call

ADMIN, GUEST = ("admin", "first"), ("guest", "second")
ACLS = {"teardown_frameworks": [{"principals": {"values": ["guest"]}, "framework_principals": {"type": "NONE"}}]}


@pytest.fixture(
    scope="module", params=[OFFERD, pytest.param(MESOS, marks=pytest.mark.interop)], ids=["offerd", "mesos"]
)
def shared(request, tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("shared"), request.param)) as cluster:
        cluster.start_secure_master(ADMIN, GUEST, acls=ACLS, authenticate_agents=False, authenticate_frameworks=False)
        cluster.agent = cluster.add_agent(attributes="rack:r1")
        yield cluster


@pytest.fixture
def operate(shared, monkeypatch):
    def run(work, user=ADMIN):
        async def connected():
            async with asyncio.timeout(3 * TIMEOUT), offerd.Operator() as operator:
                return await work(operator)

        for name, value in zip(("MASTER", "PRINCIPAL", "SECRET"), (shared.master.address, *user), strict=True):
            monkeypatch.setenv(f"OFFERD_{name}", value)
        return asyncio.run(connected())

    return run


def test_live_states_are_the_models():
    assert set(LIVE_STATES) == {name for state, name in TASK_STATE_NAMES.items() if state not in TERMINAL_TASK_STATES}


def test_raw_calls_and_agent_totals(operate):
    async def work(operator):
        assert (await operator.call(Call(type=Call.GET_HEALTH))).get_health.healthy
        assert await operator.call_json("GET_HEALTH") == {"healthy": True}
        assert [offer.agent.attributes["rack"] for offer in await operator.agent_totals()] == ["r1"]
        with pytest.raises(offerd.NotFoundError):
            await operator.agent("nobody")

    operate(work)


def test_weights_and_quota(operate):
    async def work(operator):
        await operator.set_weights({"web": 3})
        await operator.set_quotas({"web": offerd.Quota({"cpus": 1}, {"cpus": 2.5, "gpus": 0})})
        assert await operator.weights() == {"web": 3}
        assert await operator.quotas() == {"web": offerd.Quota({"cpus": 1}, {"cpus": 2.5, "gpus": 0})}
        with pytest.raises(offerd.InvalidError, match="answered 400"):
            await operator.set_quotas({"web": offerd.Quota({"cpus": 3}, {"cpus": 2})})
        await operator.set_quotas({"web": offerd.Quota()})

    operate(work)


def test_reservations_carry_the_principal_and_any_may_undo_them(operate, shared):
    async def reserve(operator):
        await operator.reserve(shared.agent.id, "db", "disk:1G")

    async def work(operator):
        await reserve(operator)
        await operator.reserve(shared.agent.id, "db", "ports:[31000-31001]")
        await operator.create_volume(shared.agent.id, "db", "v", 64)
        assert {it.principal: it.resources for it in await operator.reservations()} == {
            "admin": {"disk": 1024, "ports": "[31000-31001]"},
            "guest": {"disk": 1024},
        }
        await operator.destroy_volume(shared.agent.id, "db", "v")
        await operator.unreserve(shared.agent.id, "db", "disk:2G;ports:[31000-31001]")
        assert await operator.reservations() == []

    operate(reserve, GUEST)
    operate(work)


def test_maintenance(operate):
    async def work(operator):
        one, two, start = offerd.Machine("one"), offerd.Machine("two", "192.0.2.2"), int(time.time())
        await operator.set_maintenance([offerd.Maintenance(one, start, 60), offerd.Maintenance(two, start, None)])
        await operator.start_maintenance([two])
        listed = [(it.machine, round(it.start), it.seconds, it.down) for it in await operator.maintenance()]
        assert listed == [(one, start, 60, False), (two, start, None, True)]
        await operator.stop_maintenance([two])
        await operator.set_maintenance([])
        assert await operator.maintenance() == []

    operate(work)


def test_who_may_not_tear_down_may_not_kill(operate, shared):
    async def refused(operator):
        with pytest.raises(offerd.ForbiddenError):
            await operator.teardown(framework.id)
        with pytest.raises(offerd.ForbiddenError if await operator.is_offerd() else offerd.UnsupportedError):
            await operator.kill(framework.id, "t")

    framework = shared.subscribe(auth=ADMIN)
    framework.run(shared.agent, "t")
    operate(refused, GUEST)
    with pytest.raises(offerd.ForbiddenError, match=r"401.*Check config.toml"):
        operate(lambda operator: operator.tasks(), ("admin", "wrong"))
    assert [task.id for task in operate(lambda operator: operator.tasks(state="running"))] == ["t"]
    operate(lambda operator: operator.teardown(framework.id))


def test_events_go_on_after_the_master_restarts(operate, shared):
    async def work(operator):
        async def take(kind):
            return await anext(event async for event in stream if isinstance(event, kind))

        async with contextlib.aclosing(operator.events()) as stream:
            assert [agent.id for agent in (await anext(stream)).agents] == [shared.agent.id]
            framework = shared.subscribe(name="watched", auth=ADMIN)
            framework.run(shared.agent, "w")
            assert (await take(events.FrameworkAdded)).framework.name == "watched"
            task = (await take(events.TaskAdded)).task
            assert (task.id, task.framework_name, task.hostname) == ("w", "watched", shared.agent.hostname)
            assert (await take(events.TaskUpdated)).status.state == "TASK_RUNNING"
            await operator.teardown(framework.id)
            assert (await take(events.FrameworkRemoved)).framework_id == framework.id
            await asyncio.to_thread(shared.master.restart)
            await take(events.Subscribed)

    operate(work)
