"""Drains that a framework holds up: who that is, forcing them and cancelling them."""

import json

import pytest

from master.core import Agent, Core, Scheduler, scalar
from offerd.master.agents import draining
from offerd.master.views.paged import agents
from offerd.model.errors import InvalidError
from offerd.model.listings.query import Query
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call

WEEK = 7 * 86400


@pytest.fixture
def core():
    return Core()


@pytest.fixture
def absent(core):
    scheduler = Scheduler(core, name="etl", failover_timeout=WEEK)
    scheduler.leaves()
    return scheduler


@pytest.fixture
def agent(core, absent):
    return Agent(core, offerd_version="1").runs(absent.info, "t").runs(absent.info, "u").returns()


def drain(agent, **options):
    draining.drain_agent(agent.core.master, Call.DrainAgent(agent_id=agent.id, **options))
    agent.core.wait()


def reactivate(agent, **options):
    draining.reactivate_agent(agent.core.master, pb.AgentID(**agent.id), **options)
    agent.core.wait()


def listed(core):
    return json.loads(b"".join(filter(None, agents.agents(core.master, Query()))))["agents"][0]


def test_listing_names_the_framework_for_which_a_drain_waits(core, absent, agent):
    assert listed(core)["waiting_for"] == []
    drain(agent)
    agent.update("t", "TASK_KILLED")
    assert listed(core)["waiting_for"] == [
        {
            "framework_id": absent.info.id.value,
            "framework_name": "etl",
            "state": "disconnected",
            "expires": pytest.approx(core.process.time() + WEEK, abs=1),
            "notice_ends": None,
            "running": 1,
            "unacknowledged": 1,
        }
    ]


@pytest.mark.parametrize("fails_over", [False, True])
def test_forced_drain_waits_for_tasks_to_end_and_acknowledges_nothing(core, agent, fails_over):
    drain(agent, force=True)
    agent.update("t", "TASK_KILLED")
    if fails_over:
        core.restart()
        agent.returns(draining=True)
    core.wait()
    assert listed(core)["state"] == "draining"
    agent.update("u", "TASK_KILLED")
    core.wait()
    assert listed(core)["state"] == "drained"
    assert not agent.take(internal.StatusUpdateAcknowledgementMessage)
    reactivate(agent)
    assert len(agent.take(internal.CancelDrainMessage)) == 1


def test_force_finishes_a_drain_that_is_stuck(core, agent):
    drain(agent)
    for task_id in "tu":
        agent.update(task_id, "TASK_KILLED")
    core.wait(1000)
    assert listed(core)["state"] == "draining"
    drain(agent, force=True, mark_gone=True)
    assert agent.key in core.master.registry.gone


def test_forced_drain_shuts_down_an_executor_that_ignores_its_kill(core, absent):
    key, grace = {"value": "e"}, {"grace_period": {"nanoseconds": 60 * 10**9}}
    executor = {"executor_id": key, "framework_id": absent.info.id, "resources": [scalar("cpus", 1)]}
    agent = Agent(core, executor_infos=[executor]).runs(absent.info, "t", executor_id=key, kill_policy=grace).returns()
    drain(agent, force=True)
    core.wait(60)
    assert not agent.take(internal.ShutdownExecutorMessage)
    core.wait(draining.EXECUTOR_TIMEOUT_SECONDS)
    assert [it.executor_id.value for it in agent.take(internal.ShutdownExecutorMessage)] == ["e"]
    agent.update("t", "TASK_KILLED")
    core.wait()
    assert listed(core)["state"] == "drained"


def test_cancellation_reaches_an_agent_that_was_away_during_it_and_a_failover(core, agent):
    drain(agent)
    with pytest.raises(InvalidError, match="--cancel"):
        reactivate(agent)
    agent.leaves()
    reactivate(agent, cancel_drain=True)
    core.restart()
    agent.returns(draining=True)
    assert len(agent.take(internal.CancelDrainMessage)) == 1
    assert listed(core)["state"] == "active"


def test_drain_is_not_cancelled_on_an_agent_that_would_go_on_with_it(core, absent):
    agent = Agent(core).runs(absent.info, "t").returns()
    drain(agent)
    with pytest.raises(InvalidError, match="is of Mesos"):
        reactivate(agent, cancel_drain=True)
    assert listed(core)["state"] == "draining"
