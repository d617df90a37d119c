"""What the listings say of agents that are lost, gone or removed, also under a later master."""

import json

import pytest

from master.core import Agent, Core, Scheduler
from offerd.master.agents import losses, removal
from offerd.master.views.paged import agents, tasks
from offerd.master.views.restricted import RestrictedMaster
from offerd.model.access.acls import parse_acls
from offerd.model.access.evaluator import Evaluator
from offerd.model.errors import NotFoundError
from offerd.model.listings.query import Query
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.steps import join_pieces

DAY = 86400
EVER = 10**9


def listed(master, **query):
    return json.loads(join_pieces(agents.agents(master, Query(**query))))["agents"]


def summary(master, **query):
    rows = listed(master, **query)
    return [(it["hostname"], it["state"], it["loss"] and [task["id"] for task in it["loss"]["tasks"]]) for it in rows]


@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_loss_outlasts_restarts_and_being_marked_gone(checkpoint):
    core = Core()
    agent = Agent(core).runs(Scheduler(core, checkpoint=checkpoint).info, "t").returns()
    lost_at = core.process.time()
    agent.leaves()
    assert summary(core.master) == [("a", "disconnected", ["t"])]
    core.restart()
    assert summary(core.master) == [("a", "recovering", ["t"])]
    core.wait(core.settings.agent_reregister_timeout + 1)
    assert summary(core.master) == [("a", "unreachable", ["t"])]
    removal.mark_gone(core.master, "a")
    core.wait()
    core.restart()
    [row] = listed(core.master, state="gone")
    assert (row["loss"]["time"], row["loss"]["task_count"]) == (pytest.approx(lost_at), 1)


def test_an_agent_that_returns_has_no_loss():
    core = Core()
    agent = Agent(core).returns()
    agent.leaves()
    agent.returns()
    assert summary(core.master) == [("a", "active", None)]


def test_the_tasks_of_an_agent_that_never_reported_to_this_master_are_not_known():
    core = Core()
    Agent(core).runs(Scheduler(core).info, "t").returns()
    core.restart()
    core.wait(core.settings.agent_reregister_timeout + 1)
    [row] = listed(core.master)
    assert (row["hostname"], row["state"], row["loss"]["task_count"]) == ("a", "unreachable", None)


def test_agents_that_have_left_are_listed_on_request_until_they_are_forgotten():
    core = Core(registry_max_agent_age=3 * DAY)
    info = Scheduler(core).info
    Agent(core, "gone").returns()
    removal.mark_gone(core.master, "gone")
    for agent in (Agent(core, "busy").runs(info, "t"), Agent(core, "idle")):
        agent.returns().tell(internal.UnregisterSlaveMessage(slave_id=agent.id))
    core.wait()
    assert listed(core.master) == []
    with pytest.raises(NotFoundError):
        join_pieces(agents.agent(core.master, Query.of({"id": "gone"})))
    both = [("busy", "removed", ["t"]), ("gone", "gone", [])]
    assert summary(core.master, left_within=DAY) == both
    assert json.loads(join_pieces(tasks.tasks(core.master, Query())))["tasks"][0]["hostname"] == "busy"
    core.wait(2 * DAY)
    assert (summary(core.master, left_within=DAY), summary(core.master, left_within=EVER)) == ([], both)
    core.wait(2 * DAY)
    assert not core.master.registry.losses


def test_only_some_tasks_of_the_latest_losses_are_named(monkeypatch):
    monkeypatch.setattr(losses, "MAX_TASKS", 1)
    monkeypatch.setattr(losses, "MAX_WITH_TASKS", 1)
    core = Core(agent_reregister_timeout=DAY)
    info = Scheduler(core).info
    for name in ("n2", "n10"):
        Agent(core, name).runs(info, f"{name}.0").runs(info, f"{name}.1").returns().leaves()
    core.wait(core.settings.registry_gc_interval)
    assert summary(core.master) == [("n2", "disconnected", []), ("n10", "disconnected", ["n10.0"])]
    assert [it["loss"]["task_count"] for it in listed(core.master)] == [2, 2]


def test_hidden_tasks_are_counted_and_not_named():
    core = Core()
    own, hidden = Scheduler(core, user="alice"), Scheduler(core, user="bob")
    Agent(core).runs(own.info, "mine").runs(own.info, "other", user="bob").runs(hidden.info, "his").returns().leaves()
    only_alice = [{"principals": {"type": "ANY"}, "users": {"values": ["alice"]}}]
    rules = {"permissive": False, "view_frameworks": only_alice, "view_tasks": only_alice}
    seen = RestrictedMaster(core.master, Evaluator(parse_acls(json.dumps(rules))).permits("alice"))
    assert summary(seen, user="alice") == [("a", "disconnected", ["mine"])]
    assert listed(seen)[0]["loss"]["task_count"] == 3
    assert listed(seen, user="bob") == []
