from signal import SIGKILL

import pytest

from offerd.agent.state import budgets
from offerd.model.errors import ForbiddenError, InvalidError, UnavailableError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .world import executor_info


def subscribed(world):
    world.run(executor=executor_info())
    stream = world.call("SUBSCRIBE")
    assert stream.take() == ["SUBSCRIBED", "LAUNCH"]
    return stream


def test_update_is_acknowledged_only_once_stored(world):
    stream = subscribed(world)
    world.commits_at_once = False
    world.report("TASK_RUNNING")
    assert (stream.take(), world.updates()) == ([], [])
    world.store.commit()
    assert (stream.take(), len(world.updates())) == (["ACKNOWLEDGED"], 1)


def test_repeats_and_whatever_follows_the_end_are_acknowledged_and_dropped(world):
    stream = subscribed(world)
    running = world.report("TASK_RUNNING")
    assert world.states() == ["RUNNING"]
    world.call("UPDATE", status=running)
    world.report("TASK_FAILED")
    world.report("TASK_FINISHED")
    assert world.states() == ["FAILED"]
    world.report("TASK_FINISHED")
    assert (world.states(), stream.take()) == ([], ["ACKNOWLEDGED"] * 5)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"uuid": b"short"}, "UUID"),
        ({"source": "SOURCE_AGENT"}, "source"),
        ({"executor_id": {"value": "other"}}, "does not match"),
    ],
)
def test_bad_update_changes_nothing(world, fields, cause):
    subscribed(world)
    with pytest.raises(InvalidError, match=cause):
        world.report("TASK_FINISHED", **fields)
    assert world.updates() == []


def test_calls_need_a_subscription(world):
    world.run(executor=executor_info())
    with pytest.raises(ForbiddenError):
        world.report("TASK_RUNNING")


def test_flood_of_updates_is_refused_but_for_the_last(world, monkeypatch):
    monkeypatch.setattr(budgets, "MAX_PENDING_UPDATES", 3)
    subscribed(world)
    for _ in range(3):
        world.report("TASK_RUNNING")
    with pytest.raises(UnavailableError):
        world.report("TASK_RUNNING")
    world.report("TASK_FINISHED")
    assert world.states() == ["RUNNING"] * 3 + ["FINISHED"]


def test_group_is_delivered_as_one(world):
    world.run_group("a", "b")
    stream = world.call("SUBSCRIBE")
    assert [task.name for task in stream.events[-1].launch_group.task_group.tasks] == ["a", "b"]
    assert stream.take() == ["SUBSCRIBED", "LAUNCH_GROUP"]


def test_kill_before_delivery_ends_the_whole_group_and_the_idle_executor(world):
    world.run_group("a", "b")
    world.kill("b")
    assert [status.reason for status in world.statuses()] == [pb.TaskStatus.REASON_TASK_KILLED_DURING_LAUNCH] * 2
    assert world.call("SUBSCRIBE").take() == ["SHUTDOWN"]


def test_exit_fails_its_tasks_with_the_end_of_stderr_and_frees_the_id(world):
    stream = subscribed(world)
    world.end("e", status=127 << 8)
    world.advance(1)
    [update] = world.updates()
    assert "exited with status 127" in update.status.message
    assert update.status.message.endswith("last words")
    assert stream.closed
    assert [message.status for message in world.take(internal.ExitedExecutorMessage)] == [127 << 8]
    world.run("next", executor=executor_info(), launch_executor=True)
    assert len(world.machine.launches) == 2


def test_last_update_wins_against_the_exit(world):
    subscribed(world)
    world.end("e")
    world.report("TASK_FINISHED")
    world.advance(1)
    assert world.states() == ["FINISHED"]


def test_executor_that_ignores_shutdown_is_killed_and_takes_no_new_task(world):
    stream = subscribed(world)
    world.tell(internal.ShutdownExecutorMessage(framework_id={"value": "F"}, executor_id={"value": "e"}))
    assert stream.take() == ["SHUTDOWN"]
    world.run("late", executor=executor_info())
    assert world.states() == ["LOST"]
    world.advance(5)
    assert world.signals() == [SIGKILL]


def test_task_for_an_executor_that_has_gone_is_dropped(world):
    world.run(executor=executor_info(), launch_executor=False)
    assert (world.states(), world.machine.launches) == (["LOST"], [])


def test_messages_go_straight_to_a_v0_scheduler(world):
    subscribed(world)
    world.tell(internal.UpdateFrameworkMessage(framework_id={"value": "F"}, pid="scheduler@10.0.0.3:1"))
    world.call("MESSAGE", data=b"hello")
    assert (world.mail[-1][0], world.mail[-1][1].data) == ("scheduler@10.0.0.3:1", b"hello")
