"""What one framework can make the agent keep or do is bounded, and its neighbour does not notice."""

import contextlib
from functools import partial

import pytest

from offerd.agent.executors import checks
from offerd.agent.state import budgets
from offerd.agent.state.records import MAX_HISTORY_BYTES
from offerd.model.errors import UnavailableError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .world import executor_info, framework_info

MB = 1 << 20
LARGE = {"labels": {"labels": [{"key": "k", "value": "x" * MB}]}}


def subscribed(world, framework="F", **fields):
    world.run(framework=framework_info(id=framework), executor=executor_info(), **fields)
    return world.call("SUBSCRIBE", framework=framework)


def taken_of(count, call):
    taken = 0
    for _ in range(count):
        with contextlib.suppress(UnavailableError):
            call()
            taken += 1
    return taken


def stored_bytes(world):
    return sum(len(row) for table in world.disk.values() for row in table.values())


@pytest.mark.parametrize("restarts", [False, True])
def test_unacknowledged_updates_are_bounded_in_bytes(world, restarts):
    subscribed(world)
    subscribed(world, "G")
    world.report("TASK_RUNNING", framework="G")
    world.statuses()
    assert taken_of(100, lambda: world.report("TASK_RUNNING", data=bytes(MB))) == 63
    if restarts:
        world.start()
        world.call("SUBSCRIBE")
        world.call("SUBSCRIBE", framework="G")
        world.accept_registration()
    with pytest.raises(UnavailableError, match="has yet to acknowledge 63 MB of updates"):
        world.report("TASK_FINISHED", data=bytes(MB))
    world.report("TASK_FINISHED")
    world.report("TASK_FINISHED", framework="G", data=bytes(10 * MB))
    assert sorted(world.states()) == ["FINISHED"] * 2 + ["RUNNING"] * 63
    assert [it.pending_bytes for it in world.agent.frameworks.values()] == [0, 0]


def test_many_frameworks_together_leave_room_for_one_more(world, monkeypatch):
    monkeypatch.setattr(budgets, "MAX_PENDING_BYTES_OF_ALL", 10 * MB)
    taken = []
    for name in "FG":
        subscribed(world, name)
        taken.append(taken_of(20, partial(world.report, "TASK_RUNNING", framework=name, data=bytes(MB))))
    assert taken == [9, 3]


def test_a_subscription_is_no_way_round_the_bound(world, monkeypatch):
    monkeypatch.setattr(budgets, "MAX_PENDING_UPDATES", 3)
    subscribed(world)
    statuses = [{"task_id": {"value": "t"}, "state": "TASK_RUNNING", "uuid": bytes([n] * 16)} for n in range(9)]
    stream = world.call("SUBSCRIBE", unacknowledged_updates=[{"status": it} for it in statuses])
    assert (stream.take(), world.states()) == (["SUBSCRIBED", *["ACKNOWLEDGED"] * 3], ["RUNNING"] * 3)


def test_a_framework_that_acknowledges_nothing_cannot_pile_up_ended_tasks(world):
    for number in range(100):
        world.run(str(number), **LARGE)
        if world.agent.executors:
            world.end(str(number))
    refusal = world.updates()[-1].status
    assert (refusal.task_id.value, refusal.state) == ("99", pb.TASK_LOST)
    assert refusal.message.startswith("The framework has yet to acknowledge 64 MB")
    assert (len(list(world.agent.tasks())), stored_bytes(world) // MB) == (64, 64)
    world.run("neighbour", framework_info(id="G"))
    assert world.states() == ["STARTING", "RUNNING"]


def test_small_updates_of_a_large_task_cannot_keep_the_disk_busy(world):
    subscribed(world, **LARGE)
    assert taken_of(200, lambda: world.report("TASK_RUNNING")) == 128
    world.advance(1)
    assert taken_of(200, lambda: world.report("TASK_RUNNING")) == 32


def test_the_framework_gets_a_large_status_whole_and_a_registration_has_it_cut(world):
    subscribed(world)
    world.report("TASK_RUNNING", message="y" * MB, healthy=True, **LARGE)
    assert world.statuses()[0].ByteSize() > 2 * MB
    world.break_link()
    world.advance(1)
    [kept] = world.accept_registration().tasks[0].statuses
    assert (kept.state, kept.healthy, kept.message, kept.ByteSize() < 2000) == (pb.TASK_RUNNING, True, "y" * 1000, True)


@pytest.mark.parametrize("waits_for", ["the master", "a commit"])
def test_a_flood_of_messages_does_not_fill_the_link(world, waits_for):
    subscribed(world)
    subscribed(world, "G")
    if waits_for == "a commit":
        world.commits_at_once = False
        world.report("TASK_RUNNING")
    world.is_link_stalled = True
    assert taken_of(200, lambda: world.call("MESSAGE", data=bytes(MB))) == 8
    world.call("MESSAGE", framework="G", data=bytes(MB))
    world.store.commit()
    assert len(world.take(internal.ExecutorToFrameworkMessage)) == 9
    world.call("MESSAGE", data=bytes(MB))


def test_large_updates_leave_as_the_link_takes_them(world):
    subscribed(world)
    names = [f"t{number}" for number in range(20)]
    world.is_link_stalled = True
    for name in names:
        world.run(name, executor=executor_info())
        world.report("TASK_FINISHED", name, data=bytes(MB))
    batches = []
    for _ in range(3):
        batches.append([update.status.task_id.value for update in world.updates()])
        world.advance(0.3)
    assert batches == [names[:8], names[8:16], names[16:]]


def test_messages_for_an_executor_that_does_not_read_are_dropped(world):
    stream = subscribed(world)
    stream.take()
    names = {"slave_id": {"value": "S0"}, "framework_id": {"value": "F"}, "executor_id": {"value": "e"}}
    for stream.backlog in (budgets.MAX_UNREAD_BYTES + 1, 0):
        world.tell(internal.FrameworkToExecutorMessage(**names, data=b"hello"))
    assert stream.take() == ["MESSAGE"]


def test_the_history_is_bounded_in_bytes(world):
    command = {"value": "x", "environment": {"variables": [{"name": "A", "value": "a"}]}}
    for number in range(20):
        world.run(str(number), command=command, **LARGE)
        world.end(str(number))
        world.statuses()
    framework = world.agent.completed_frameworks["F"]
    assert 0 < sum(len(task.body) + len(task.executor.info) for task in framework.completed_tasks) <= MAX_HISTORY_BYTES
    assert 0 < sum(len(it.info) for it in framework.completed_executors) <= MAX_HISTORY_BYTES
    assert not any(it.variables for it in framework.completed_executors)


def test_one_frameworks_checks_take_turns_and_delay_no_others(world):
    eager = {"type": "TCP", "delay_seconds": 0, "interval_seconds": 0, "timeout_seconds": 1e-9}
    for number in range(100):
        world.run(str(number), check=eager | {"tcp": {"port": 1}})
    world.run("neighbour", framework_info(id="G"), check=eager | {"tcp": {"port": 2}, "interval_seconds": 0.1})
    world.advance(1.95)
    ports = [endpoint.port for endpoint, _ in world.machine.probes]
    assert (ports.count(1), ports.count(2)) == (pytest.approx(1.95 * checks.MAX_PROBES_PER_SECOND, abs=2), 20)
