"""A message that crosses a registration on the wire must not leave the master with a wrong view of the agent."""

import signal

from offerd.wire.proto import internal_pb2 as internal

from .world import AGENT_ID


def registrations(world):
    world.advance(1)
    return world.take(internal.ReregisterSlaveMessage)


def test_launch_that_comes_while_it_registers_is_not_started(world):
    world.break_link()
    world.advance(1)
    world.run()
    assert not world.accept_registration().tasks
    assert world.machine.launches == []


def test_answer_to_an_outdated_registration_is_put_right(world):
    world.run()
    world.tell(internal.SlaveReregisteredMessage(slave_id={"value": AGENT_ID}))
    assert [task.task_id.value for task in registrations(world)[0].tasks] == ["t"]


def test_second_id_is_refused_by_registering_the_first(world):
    world.run()
    world.tell(internal.SlaveRegisteredMessage(slave_id={"value": "S1"}))
    assert registrations(world)[0].slave.id.value == AGENT_ID


def test_master_hears_when_a_task_that_sends_no_updates_has_ended(world):
    world.run()
    world.tell(internal.ShutdownFrameworkMessage(framework_id={"value": "F"}))
    world.break_link()
    world.advance(1)
    assert len(world.accept_registration().tasks) == 1
    world.end(status=signal.SIGTERM)
    assert not registrations(world)[0].tasks
