"""The view that reads are given shows only what it lists."""

import dataclasses
import json

from harness import messages as m
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import Framework
from offerd.agent.views import state_json
from offerd.agent.views.restricted import restrict
from offerd.model.access.acls import parse_acls
from offerd.model.access.evaluator import Evaluator
from offerd.wire.steps import join_pieces

from .test_operations import DB, apply
from .test_pending_launches import parsed
from .world import framework_info

ANY = {"type": "ANY"}


def permits(**allowed):
    rules = {action: [{"principals": ANY, "users": users}] for action, users in allowed.items()}
    return Evaluator(parse_acls(json.dumps({"permissive": False, **rules}))).permits("reader")


def test_what_is_added_to_the_agent_is_not_in_the_view(world):
    world.run()
    world.agent.added = "secret"
    for view in (restrict(world.agent, None), restrict(world.agent, permits(view_frameworks=ANY))):
        [framework] = view.frameworks()
        assert not (hasattr(view, "added") or hasattr(view, "executors") or hasattr(framework, "pending_launches"))
        values = [getattr(it, field.name) for it in (view, framework) for field in dataclasses.fields(it)]
        assert not any(isinstance(value, Agent | Framework) for value in values)


def test_each_list_goes_by_its_own_rule(world):
    world.run("mine")
    world.run("theirs", command={"value": "work", "user": "other"})
    hidden = framework_info(id="G")
    hidden.user = "other"
    world.run("hidden", hidden)
    me = {"values": ["me"]}
    view = restrict(world.agent, permits(view_frameworks=me, view_tasks=me, view_executors=ANY, view_containers=me))
    [framework] = view.frameworks()
    assert ([task.id for task in framework.tasks], len(framework.executors)) == (["mine"], 2)
    assert [it.run.executor_id for it in view.containers()] == ["mine"]


def test_a_hidden_role_is_not_among_the_sums_of_what_is_allocated(world):
    apply(world, m.reserve(m.cpus(1, DB)))
    world.run(resources=parsed(m.cpus(1, DB)))
    view = restrict(world.agent, permits(view_frameworks=ANY, view_tasks=ANY, view_executors=ANY))
    state = json.loads(join_pieces(state_json.state(view, {})))
    assert (state["reserved_resources"], state["reserved_resources_allocated"], view.operations()) == ({}, {}, [])
