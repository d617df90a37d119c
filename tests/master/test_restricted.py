"""A reader whom the ACLs restrict gets only what has been listed or filtered for such readers."""

import json
from operator import attrgetter

import pytest

from master.core import Agent, Core, Scheduler
from offerd.master.agents import draining, maintenance
from offerd.master.registry.transfer import export_registry
from offerd.master.views import legacy
from offerd.master.views.metrics import metrics
from offerd.master.views.paged import agents, frameworks, overview, roles, tasks, waiting
from offerd.master.views.restricted import RestrictedMaster
from offerd.model.access.acls import parse_acls
from offerd.model.access.evaluator import Evaluator
from offerd.model.listings.query import Query
from offerd.wire.proto.master_pb2 import Call
from offerd.wire.steps import finish, join_pieces

ONLY_ALICE = [{"principals": {"type": "ANY"}, "users": {"values": ["alice"]}}]
RULES = {"permissive": False, "view_frameworks": ONLY_ALICE, "view_tasks": ONLY_ALICE}
LISTS = (
    agents.agents,
    frameworks.frameworks,
    frameworks.offers,
    frameworks.offer_holders,
    waiting.requests,
    roles.roles,
    tasks.tasks,
)


def restricted(core):
    return RestrictedMaster(core.master, Evaluator(parse_acls(json.dumps(RULES))).permits("alice"))


@pytest.mark.parametrize("part", ["", "registry.", "allocator."])
def test_new_attribute_is_hidden(part):
    core = Core()
    (attrgetter(part[:-1])(core.master) if part else core.master).novelty = "secret"
    with pytest.raises(AttributeError):
        attrgetter(f"{part}novelty")(restricted(core))


def test_every_read_works_and_names_no_hidden_framework():
    core = Core(max_completed_frameworks=1)
    for _ in range(2):
        Scheduler(core, name="secret").call("TEARDOWN")
    own, hidden = Scheduler(core, user="alice", name="own"), Scheduler(core, name="secret", id={"value": "secret"})
    agent = Agent(core).runs(own.info, "mine").runs(hidden.info, "secret").returns()
    Agent(core, "b").returns()
    draining.drain_agent(core.master, Call.DrainAgent(agent_id=agent.id))
    core.wait()
    seen = restricted(core)
    pages = {read.__name__: json.loads(join_pieces(read(seen, Query()))) for read in LISTS}
    others = (join_pieces(overview.overview(seen, {})), join_pieces(legacy.state(seen, {})), list(metrics(seen)))
    shown = repr((pages, others, export_registry(seen.registry), finish(maintenance.maintenance_status(seen))))
    assert "mine" in shown
    assert "secret" not in shown
    assert [it["framework_name"] for it in pages["agents"]["agents"][0]["waiting_for"]] == ["own", None]
    assert pages["frameworks"]["dropped"] == 0
