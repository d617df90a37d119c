import signal

import pytest

from offerd.agent.protocol import shutdown
from offerd.model.errors import ForbiddenError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .world import AGENT_ID, World, executor_info, framework_info, task_info


def test_first_attempt_is_at_once_and_later_ones_back_off():
    world = World()
    world.start()
    assert len(world.take(internal.RegisterSlaveMessage)) == 1
    world.advance(60)
    assert 3 <= len(world.take(internal.RegisterSlaveMessage)) <= 5
    world.advance(600)
    assert 10 <= len(world.take(internal.RegisterSlaveMessage)) <= 21


def test_master_that_is_down_is_found_soon_after_it_starts():
    world = World()
    world.start()
    world.break_link()
    world.advance(0.03)
    assert len(world.take(internal.RegisterSlaveMessage)) == 2
    for _ in range(30):
        world.break_link()
        world.advance(2)
        assert world.take(internal.RegisterSlaveMessage)


def test_later_of_two_ids_stands(world):
    world.tell(internal.SlaveRegisteredMessage(slave_id={"value": "S1"}))
    world.start()
    assert world.take(internal.ReregisterSlaveMessage)[0].slave.id.value == "S1"


def test_silent_master_is_dialled_again():
    world = World()
    world.start()
    world.accept_registration(silence=10)
    world.advance(9)
    world.tell(internal.PingSlaveMessage(connected=True), sender="slave-observer(1)@10.0.0.1:5050")
    assert world.mail[-1] == ("slave-observer(1)@10.0.0.1:5050", internal.PongSlaveMessage())
    world.advance(9)
    assert not world.take(internal.ReregisterSlaveMessage)
    world.advance(2)
    assert world.unlinked == 1
    assert world.accept_registration().slave.id.value == AGENT_ID


def test_reregistration_lists_what_is_here_and_updates_wait_for_it(world):
    world.run("command")
    world.run("custom", executor=executor_info())
    world.statuses()
    world.tell(internal.PingSlaveMessage(connected=False))
    world.end("command", status=0)
    world.advance(1)
    assert world.updates() == []
    request = world.accept_registration()
    assert {task.name: task.state for task in request.tasks} == {"command": pb.TASK_FINISHED, "custom": pb.TASK_STAGING}
    assert [(it.executor_id.value, it.framework_id.value) for it in request.executor_infos] == [("e", "F")]
    assert [it.id.value for it in request.frameworks] == ["F"]
    assert world.states() == ["FINISHED"]


def test_executor_that_exits_after_being_listed_is_still_reported(world):
    world.run(executor=executor_info())
    world.break_link()
    world.advance(1)
    world.end("e", status=256)
    assert world.take(internal.ExitedExecutorMessage) == []
    world.accept_registration()
    assert [message.status for message in world.take(internal.ExitedExecutorMessage)] == [256]


@pytest.mark.parametrize(("capabilities", "state"), [((), "LOST"), (("PARTITION_AWARE",), "DROPPED")])
def test_task_that_never_arrived_is_reconciled(world, capabilities, state):
    world.break_link()
    world.advance(1)
    missing = {"task_id": {"value": "missing"}, "state": "TASK_STAGING"}
    world.accept_registration(
        {"framework_id": {"value": "F"}, "framework": framework_info(*capabilities), "statuses": [missing]}
    )
    assert world.states() == [state]
    assert (world.agent.frameworks, world.stored()) == ({}, set())


def test_only_the_master_gives_orders(world):
    with pytest.raises(ForbiddenError, match="--master"):
        world.tell(internal.ShutdownMessage(), sender="master@10.9.9.9:5050")
    assert not world.stopped


def test_shutdown_ends_every_task_before_the_agent_stops(world):
    world.run()
    world.tell(internal.ShutdownMessage(message="gone"))
    assert (world.signals(), world.stopped) == ([signal.SIGTERM], False)
    world.end(status=signal.SIGTERM)
    assert (world.stopped, world.stored()) == (True, set())


def test_stop_ends_only_what_is_not_checkpointed(world):
    world.run("kept")
    world.run("doomed", framework=framework_info(checkpoint=False, id="G"))
    shutdown.stop(world.agent)
    world.settle()
    assert world.machine.signals == [(world.key("doomed"), signal.SIGTERM)]
    world.end("doomed", status=signal.SIGTERM)
    assert world.stopped
    assert list(world.machine.processes) == [world.key("kept")]


def test_task_that_was_sent_before_a_reregistration_and_arrives_after_it_is_dropped(world):
    world.break_link()
    world.advance(1)
    version = world.accept_registration().resource_version_uuid
    world.break_link()
    world.advance(1)
    world.accept_registration()
    late = {"framework": framework_info(), "task": task_info("late"), "resource_version_uuids": [{"uuid": version}]}
    world.tell(internal.RunTaskMessage(**late))
    assert [status.state for status in world.statuses()] == [pb.TASK_LOST]
