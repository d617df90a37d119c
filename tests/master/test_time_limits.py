"""A request's time limit and a role's maximum run time bind every task, whatever its framework and its executor do."""

import pytest

from master.core import Agent, Core, Scheduler, scalar
from offerd.master import roles
from offerd.model.errors import InvalidError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.quota_pb2 import QuotaConfig, QuotaStatus
from offerd.wire.proto.scheduler_pb2 import Event
from offerd.wire.steps import finish

EXECUTOR = {"executor": {"executor_id": {"value": "e"}, "command": {"value": "executor"}}}
COMMAND = {"command": {"value": "true"}}
TIMED_OUT = pb.TaskStatus.REASON_MAX_COMPLETION_TIME_REACHED


def duration(seconds):
    return {"nanoseconds": seconds * 10**9}


def configure(core, role, **fields):
    finish(roles.update_quota(core.master, [QuotaConfig(role=role, **fields)], force=True))
    core.wait()


def launch(core, agent, scheduler, **fields):
    """Launch task `t` on the latest offer, and return the message that the agent gets."""
    core.wait()
    offer = [it for it in scheduler.events if it.type == Event.OFFERS][-1].offers.offers[0]
    task = {"name": "t", "task_id": {"value": "t"}, "agent_id": agent.id, "resources": [scalar("cpus", 1)]} | fields
    scheduler.call("ACCEPT", offer_ids=[offer.id], operations=[{"type": "LAUNCH", "launch": {"task_infos": [task]}}])
    core.wait()
    agent.runs(scheduler.info, "t")
    [message] = agent.take(internal.RunTaskMessage)
    return message


@pytest.mark.parametrize(("own", "expected"), [(None, 60), (0, 60), (30, 30), (3600, 60)])
def test_the_least_maximum_of_the_roles_above_binds_and_outlasts_the_master(own, expected):
    core = Core()
    configure(core, "eng", max_run_time=duration(60))
    configure(core, "eng/web", max_run_time=duration(90))
    configure(core, "eng", limits={"cpus": pb.Value.Scalar(value=9)})  # As Mesos's tools would, which know no maximum.
    finish(roles.remove_quota(core.master, "eng"))
    core.wait()
    core.restart()
    agent, scheduler = Agent(core).returns(), Scheduler(core, role="eng/web")
    message = launch(core, agent, scheduler, **COMMAND, max_completion_time=None if own is None else duration(own))
    assert message.task.max_completion_time.nanoseconds == expected * 10**9


def test_a_maximum_is_checked_listed_and_removed():
    core = Core()
    with pytest.raises(InvalidError, match="zero for no maximum"):
        configure(core, "a", max_run_time=duration(-1))
    with pytest.raises(InvalidError, match="default '\\*' role"):
        configure(core, "*", max_run_time=duration(1), limits={"cpus": pb.Value.Scalar(value=1)})
    configure(core, "*", max_run_time=duration(5))
    status = QuotaStatus.FromString(finish(roles.quota_status(core.master)))
    assert (list(status.infos), list(status.configs)) == ([], [QuotaConfig(role="*", max_run_time=duration(5))])
    configure(core, "*", max_run_time=duration(0))
    assert not (finish(roles.quota_status(core.master)) or core.master.allocator.max_run_times)


def test_a_task_cannot_shed_the_limit_of_its_request():
    core = Core()
    agent, scheduler = Agent(core), Scheduler(core)
    scheduler.call("SUPPRESS")
    agent.returns()
    scheduler.call("REQUEST", requests=[{"resources": [scalar("cpus", 1)], "time_limit": duration(20)}])
    message = launch(core, agent, scheduler, **COMMAND, max_completion_time=duration(999))
    assert message.task.max_completion_time.nanoseconds == 20 * 10**9


def test_an_executor_that_ignores_the_limit_and_then_the_kill_is_shut_down():
    core = Core()
    configure(core, "*", max_run_time=duration(60))
    agent, scheduler = Agent(core).returns(), Scheduler(core)
    launch(core, agent, scheduler, **EXECUTOR)
    core.wait(100)  # The executor is slow to start, which does not count.
    agent.update("t", "TASK_RUNNING")
    core.wait(59)
    assert not agent.take(internal.KillTaskMessage)
    core.wait(3)
    [kill] = agent.take(internal.KillTaskMessage)
    assert (kill.cause.reason, kill.cause.message) == (TIMED_OUT, "it ran for longer than its time limit of 1m")
    core.wait(10)
    [shutdown] = agent.take(internal.ShutdownExecutorMessage)
    assert "did not end task 't'" in shutdown.cause.message
    agent.update("t", "TASK_FAILED")
    assert [it for it in scheduler.events if it.type == Event.UPDATE][-1].update.status.reason == TIMED_OUT


@pytest.mark.parametrize(("state", "kills"), [("TASK_STARTING", 1), ("TASK_FINISHED", 0)])
def test_a_task_that_never_says_that_it_runs_is_bound_too(state, kills):
    core = Core()
    agent, scheduler = Agent(core).returns(), Scheduler(core)
    launch(core, agent, scheduler, **EXECUTOR, max_completion_time=duration(60))
    agent.update("t", state)
    core.wait(700)
    assert len(agent.take(internal.KillTaskMessage)) == kills


def test_a_new_master_counts_the_time_that_a_task_has_run():
    core = Core()
    info = Scheduler(core, failover_timeout=1000).info
    core.wait(1)
    started = {"task_id": {"value": "t"}, "state": "TASK_RUNNING", "timestamp": core.process.time()}
    fields = {"executor_id": {"value": "e"}, "statuses": [started], "max_completion_time": duration(60)}
    core.wait(40)
    core.restart()
    agent = Agent(core).runs(info, "t", **fields).returns()
    core.wait(19)
    assert not agent.take(internal.KillTaskMessage)
    core.wait(3)
    assert len(agent.take(internal.KillTaskMessage)) == 1
