from signal import SIGKILL, SIGTERM

from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .world import duration, executor_info, framework_info

DRAINING = pb.TaskStatus.REASON_AGENT_DRAINING


def test_drain_caps_grace_periods_refuses_tasks_and_ends_by_itself(world):
    world.run("slow", kill_policy={"grace_period": duration(100)})
    world.run("quick", kill_policy={"grace_period": duration(1)})
    world.statuses()
    world.tell(internal.DrainSlaveMessage(config={"max_grace_period": duration(10)}))
    assert world.signals() == [SIGTERM, SIGTERM]
    world.run("late")
    assert [(status.state, status.reason) for status in world.statuses()] == [(pb.TASK_LOST, DRAINING)]
    for name, wait in (("quick", 1), ("slow", 9)):
        world.advance(wait)
        assert world.machine.signals.pop() == (world.key(name), SIGKILL)
        world.end(name, status=SIGKILL)
    assert [(status.state, status.reason) for status in world.statuses()] == [(pb.TASK_KILLED, DRAINING)] * 2
    world.run("reactivated")
    assert world.states() == ["STARTING", "RUNNING"]


def test_drain_outlasts_a_restart(world):
    world.run(executor=executor_info(), framework=framework_info("PARTITION_AWARE"))
    world.call("SUBSCRIBE")
    world.report("TASK_RUNNING")
    world.statuses()
    world.tell(internal.DrainSlaveMessage(config={"mark_gone": True}))
    world.start()
    assert world.call("SUBSCRIBE").take() == ["SUBSCRIBED", "KILL"]
    world.accept_registration()
    world.report("TASK_KILLED")
    assert (world.states(), world.agent.drain) == (["GONE_BY_OPERATOR"], None)
