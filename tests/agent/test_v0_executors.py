import pytest

from offerd.model.errors import ForbiddenError, InvalidError
from offerd.wire.proto import internal_pb2 as internal

from .world import AGENT_ID, executor_info

DRIVER = "executor(1)@10.0.0.2:4000"
NAMES = {"framework_id": {"value": "F"}, "executor_id": {"value": "e"}}


def heard(world, pid=DRIVER):
    names = [type(message).__name__.removesuffix("Message") for to, message in world.mail if to == pid]
    world.mail = [item for item in world.mail if item[0] != pid]
    return names


def update(state, uuid):
    return {**NAMES, "status": {"task_id": {"value": "t"}, "state": state}, "timestamp": 1, "uuid": uuid * 16}


def registered(world):
    world.run(executor=executor_info())
    for _ in range(2):
        world.tell(internal.RegisterExecutorMessage(**NAMES), DRIVER)
    assert heard(world) == ["ExecutorRegistered", "RunTask"]


def test_life_of_an_executor(world):
    registered(world)
    world.tell(internal.StatusUpdateMessage(update=update("TASK_RUNNING", b"a")), DRIVER)
    assert world.states() == ["RUNNING"]
    message = {**NAMES, "slave_id": {"value": AGENT_ID}, "data": b"hello"}
    world.tell(internal.FrameworkToExecutorMessage(**message), "scheduler@10.0.0.3:1")
    world.tell(internal.ExecutorToFrameworkMessage(**message), DRIVER)
    world.kill()
    world.tell(internal.ShutdownExecutorMessage(**NAMES))
    assert heard(world) == ["StatusUpdateAcknowledgement", "FrameworkToExecutor", "KillTask", "ShutdownExecutor"]
    assert [message.data for message in world.take(internal.ExecutorToFrameworkMessage)] == [b"hello"]


def test_restarted_agent_calls_its_executor_back(world):
    registered(world)
    world.start()
    assert heard(world) == ["ReconnectExecutor"]
    world.tell(internal.ReregisterExecutorMessage(**NAMES, updates=[update("TASK_FINISHED", b"b")]), DRIVER)
    assert heard(world) == ["ExecutorReregistered", "StatusUpdateAcknowledgement"]
    world.accept_registration()
    assert world.states() == ["FINISHED"]


def test_second_driver_is_sent_away(world):
    registered(world)
    other = "executor(1)@10.0.0.2:4001"
    with pytest.raises(InvalidError, match="registered already"):
        world.tell(internal.RegisterExecutorMessage(**NAMES), other)
    with pytest.raises(ForbiddenError):
        world.tell(internal.StatusUpdateMessage(update=update("TASK_FAILED", b"c")), other)
    assert (heard(world, other), world.states()) == (["ShutdownExecutor"], [])
