"""What the ACLs let a principal do and see."""

import contextlib
import json

import pytest

from harness import wire
from harness.cluster import Cluster
from harness.messages import cpus, dynamic, ident, mem, operation, outcome, reserve
from harness.waiting import eventually
from offerd.model.access.acls import parse_acls
from offerd.model.access.evaluator import Evaluator
from offerd.model.errors import InvalidError
from offerd.wire.errors import WireError

from .people import ADMIN, ALICE, ANY, NONE, only


@pytest.mark.parametrize(
    ("principals", "roles", "permissive", "principal", "role", "expected"),
    [
        (only("a"), only("x"), False, "a", "x", True),
        (only("a"), only("x"), False, "a", "y", False),
        (only("a"), only("x"), False, None, "x", False),
        (only("a"), NONE, True, "a", "x", False),
        (only("a"), NONE, True, "b", "x", True),
        (only("a"), NONE, True, None, "x", True),
        (NONE, only("x"), True, None, "x", False),
        (NONE, only("x"), True, "a", "y", True),
        (ANY, ANY, False, None, None, True),
        (ANY, only("x"), False, "a", None, False),
        (ANY, only("x/%"), False, "a", "x/y/z", True),
        (ANY, only("x/%"), False, "a", "x", False),
        (ANY, only("x/%"), False, "a", "xy/z", False),
    ],
)
def test_one_rule(principals, roles, permissive, principal, role, expected):
    rules = {"permissive": permissive, "view_roles": [{"principals": principals, "roles": roles}]}
    permits = Evaluator(parse_acls(json.dumps(rules))).permits(principal)
    assert permits.allow("view_roles", role) is expected
    assert expected or not permits.allow_all("view_roles")


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ({"run_task": []}, "did you mean 'run_tasks'"),
        ({"run_tasks": [{"principals": {"value": ["a"]}, "users": NONE}]}, "did you mean 'values'"),
        ({"run_tasks": [{"principals": {"type": "none"}, "users": ANY}]}, "one of SOME, ANY, NONE"),
        ({"run_tasks": [{"principals": ANY}]}, "users"),
        ({"view_flags": [{"principals": ANY, "flags": only("ip")}]}, "ANY or NONE"),
        ({"get_endpoints": [{"principals": NONE, "paths": only("/state")}]}, "no say over /state"),
    ],
)
def test_a_rule_that_would_not_hold_is_refused(rules, complaint):
    with pytest.raises((InvalidError, WireError), match=complaint):
        parse_acls(json.dumps(rules))


def confine(kind, *allowed):
    return [{"principals": only("alice"), kind: only(*allowed)}, {"principals": only("alice"), kind: NONE}]


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    """All that Alice may not see has `covert` in its name."""
    views = ("view_frameworks", "view_tasks", "view_executors", "view_containers", "access_sandboxes")
    acls = {name: confine("users", "alice") for name in views}
    acls |= {name: confine("roles", "web") for name in ("view_roles", "get_quotas", "reserve_resources")}
    acls |= {"view_flags": [{"principals": only("alice"), "flags": NONE}]}
    barred = [{"principals": only("alice"), "users": NONE}]
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("tenants"))) as cluster:
        cluster.start_secure_master(ADMIN, ALICE, acls=acls | {"run_tasks": [{"principals": NONE, "users": only("x")}]})
        cluster.agent = cluster.add_agent(
            "cpus:8;mem:4096;cpus(covert-role):1",
            switch_user=False,
            http_credentials=cluster.file("all", "\n".join(map(" ".join, (ADMIN, ALICE)))),
            acls=acls | {"kill_nested_containers": barred, "run_tasks": [{"principals": NONE, "users": only("y")}]},
        )
        cluster.events = wire.Stream(cluster.master.port, "/api/v1", {"type": "SUBSCRIBE"}, ALICE)
        eventually(lambda: cluster.events.events)
        cluster.master.set_weights({"covert-role": 2, "web": 3})
        cluster.master.set_quota("covert-role", limits={"cpus": 9})
        cluster.master.set_quota("web", limits={"cpus": 9})
        cluster.hidden = cluster.subscribe("covert-role", auth=ADMIN, user="covert-user", name="covert-framework")
        run(cluster, cluster.hidden, "covert-task")
        cluster.hidden.call("SUPPRESS")
        cluster.hidden.decline(cluster.hidden.offers())
        cluster.own = cluster.subscribe("web", auth=ALICE, user="alice", name="shop")
        run(cluster, cluster.own, "covert-helper", user="covert-user")
        run(cluster, cluster.own, "checkout")
        yield cluster
        cluster.events.close()


def command_task(cluster, name, **command):
    task = {"name": name, "task_id": ident(name), "agent_id": ident(cluster.agent.id)}
    return task | {"resources": [cpus(1), mem(64)], "command": {"value": "exec sleep 300", **command}}


def run(cluster, framework, name, **command):
    framework.launch(cluster.agent, command_task(cluster, name, **command))
    framework.update(name, state="TASK_RUNNING")


def test_a_principal_sees_only_its_own(tenants):
    paths = {
        tenants.master: "/state /state-summary /frameworks /slaves /tasks /roles /weights /quota /metrics/snapshot "
        "/registrar(1)/registry GET_STATE GET_TASKS GET_FRAMEWORKS GET_AGENTS GET_ROLES GET_WEIGHTS GET_QUOTA "
        "GET_METRICS",
        tenants.agent: "/state /containers /monitor/statistics /files/debug GET_STATE GET_TASKS GET_EXECUTORS "
        "GET_FRAMEWORKS GET_CONTAINERS GET_AGENT",
    }
    for daemon, reads in paths.items():
        for read in reads.split():
            seen = {}
            for user in (ADMIN, ALICE):
                client, fields = daemon.as_user(user), {"timeout": {"nanoseconds": 1}} if "METRICS" in read else {}
                seen[user] = json.dumps(client.get(read) if "/" in read else client.query(read, **fields))
            assert "covert" in seen[ADMIN], read
            assert "covert" not in seen[ALICE], read
            assert tenants.hidden.id not in seen[ALICE], read
            for own in ("checkout", "shop", '"web"'):
                assert (own in seen[ALICE]) == (own in seen[ADMIN]), (read, own)
        assert "flags" not in daemon.as_user(ALICE).get("/state")


def test_events_are_filtered(tenants):
    events = tenants.events.events
    eventually(lambda: "TASK_RUNNING" in json.dumps(events))
    assert "covert" not in json.dumps(events)
    assert {"FRAMEWORK_ADDED", "TASK_ADDED", "TASK_UPDATED"} <= {event["type"] for event in events}
    with contextlib.closing(wire.Stream(tenants.master.port, "/api/v1", {"type": "SUBSCRIBE"}, ALICE)) as later:
        first = json.dumps(eventually(lambda: later.events)[0])
    assert "checkout" in first
    assert "covert" not in first


def test_why_names_nothing_hidden(tenants):
    alice = tenants.master.as_user(ALICE)
    for name in ("covert-framework", "covert-role", tenants.hidden.id):
        assert alice.request("GET", f"/offerd/why?name={name}").status == 404
    with contextlib.closing(tenants.subscribe("web", auth=ADMIN, user="covert-user", name="covert-neighbour")):
        assert "covert" in json.dumps(tenants.master.get("/offerd/why", name="web"))
        assert "covert" not in json.dumps([alice.get("/offerd/why", name=name) for name in ("web", "shop")])


def test_a_sandbox_and_a_container_go_by_their_user(tenants):
    agent, alice = tenants.agent, tenants.agent.as_user(ALICE)
    for task, expected in (("checkout", 200), ("covert-helper", 403)):
        path = f"/frameworks/{tenants.own.id}/executors/{task}/runs/latest"
        assert alice.request("GET", f"/files/browse?path={path}").status == expected
        assert alice.post("READ_FILE", path=f"{path}/stdout", offset=0) == expected
    [own] = alice.get("/containers")
    assert alice.post("KILL_CONTAINER", container_id=ident(own["container_id"])) == 403
    assert len(agent.get("/containers")) == 3


def test_master_and_agent_each_refuse_a_user(tenants):
    own, agent = tenants.own, tenants.agent
    for user, source in (("x", "SOURCE_MASTER"), ("y", "SOURCE_AGENT")):
        own.launch(agent, command_task(tenants, user, user=user))
        assert outcome(own.update(user)) == ("TASK_ERROR", source, "REASON_TASK_UNAUTHORIZED")
    executor = {"type": "CUSTOM", "framework_id": ident(own.id), "resources": [cpus(0.1), mem(32)]}
    executor |= {"executor_id": ident("e"), "command": {"value": "true", "user": "x"}}
    group = {"tasks": [command_task(tenants, "member", user="alice")]}
    executor["resources"].append({"name": "disk", "type": "SCALAR", "scalar": {"value": 1}})
    own.accept(own.offers(agent, cpus=2), operation("LAUNCH_GROUP", executor=executor, task_group=group))
    assert own.update("member")["reason"] == "REASON_TASK_GROUP_UNAUTHORIZED"


def test_a_framework_reserves_only_what_it_may(tenants):
    tenants.own.call("SUPPRESS")
    tenants.own.decline(tenants.own.held())
    with contextlib.closing(tenants.subscribe("db", auth=ALICE, user="alice")) as framework:
        asked = reserve(cpus(1, dynamic("db", principal="alice")), id="r")
        framework.accept(framework.offers(tenants.agent, cpus=1), asked)
        assert "reserve_resources" in framework.operation_update("r", state="OPERATION_ERROR")["message"]
    tenants.own.call("REVIVE")
