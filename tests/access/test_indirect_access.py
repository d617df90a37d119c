"""What one call or endpoint refuses, no other gives."""

import contextlib
import json
import socket

import pytest

from harness import wire
from harness.cluster import Cluster
from harness.messages import cpus, disk, encode, ident, mem, operation, report, window
from harness.waiting import eventually
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.loader import load_flags

from .people import ADMIN, ALICE, MALLORY, NONE, only

SECRET = {"type": "VALUE", "value": {"data": encode(b"hunter2")}}


def barred(kind, *names):
    return [{"principals": only("alice"), kind: NONE} if not names else {"principals": NONE, kind: only(*names)}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    acls = {
        "mark_agents_gone": barred("agents"),
        "drain_agents": [{"principals": only("mallory"), "agents": NONE}],
        "get_maintenance_schedules": barred("machines"),
        "get_maintenance_statuses": barred("machines"),
        "get_quotas": barred("roles"),
        "view_roles": barred("roles", "covert"),
        "run_tasks": barred("users", "x"),
    }
    on_agent = {"kill_standalone_containers": barred("users"), "attach_containers_output": barred("users", "root")}
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("doors"))) as cluster:
        cluster.start_secure_master(ADMIN, ALICE, MALLORY, acls=acls)
        everyone = cluster.file("all", "\n".join(map(" ".join, (ADMIN, ALICE))))
        cluster.agent = cluster.add_agent(http_credentials=everyone, acls=on_agent)
        yield cluster


@pytest.fixture
def framework(cluster):
    framework = cluster.subscribe("web", auth=ALICE)
    yield framework
    framework.call("TEARDOWN")


def test_a_drain_does_not_mark_gone_for_those_who_may_not(cluster):
    alice, nowhere = cluster.master.as_user(ALICE), ident("no-such-agent")
    assert alice.post("DRAIN_AGENT", agent_id=nowhere, mark_gone=True) == 403
    assert alice.post("DRAIN_AGENT", agent_id=nowhere) == 400


def test_only_those_who_may_drain_cancel_a_drain(cluster):
    mallory, nowhere = cluster.master.as_user(MALLORY), ident("no-such-agent")
    assert mallory.post("REACTIVATE_AGENT", agent_id=nowhere, cancel_drain=True) == 403
    assert mallory.post("DRAIN_AGENT", agent_id=nowhere, force=True) == 403
    assert mallory.post("REACTIVATE_AGENT", agent_id=nowhere) == 400


def test_the_registry_keeps_the_maintenance_schedule_to_those_who_may_see_it(cluster):
    cluster.master.schedule_maintenance(window(cluster.agent))
    assert {"schedules", "machines"} <= cluster.master.get("/registrar(1)/registry").keys()
    assert not {"schedules", "machines"} & cluster.master.as_user(ALICE).get("/registrar(1)/registry").keys()
    cluster.master.schedule_maintenance()


def test_a_hidden_quota_is_nowhere(cluster):
    cluster.master.set_quota("capped", limits={"cpus": 0, "mem": 7777})
    with contextlib.closing(cluster.subscribe("capped", auth=ALICE)):
        for path, sign in (("/roles", "7777"), ("/metrics/snapshot", "7777"), ("/offerd/why?name=capped", "limited")):
            assert sign in cluster.master.request("GET", path).body.decode(), path
            assert sign not in cluster.master.as_user(ALICE).request("GET", path).body.decode(), path


def test_an_executor_without_a_program_is_still_asked_for_its_user(cluster, framework):
    """An image would give it one."""
    executor = {"type": "CUSTOM", "executor_id": ident("e"), "framework_id": ident(framework.id)}
    executor |= {"command": {"shell": False, "user": "x"}, "resources": [cpus(0.1), mem(32), disk(1)]}
    task = {"name": "t", "task_id": ident("t"), "agent_id": ident(cluster.agent.id), "resources": [cpus(1), mem(32)]}
    group = {"tasks": [task | {"command": {"value": "true", "user": "alice"}}]}
    launch = operation("LAUNCH_GROUP", executor=executor, task_group=group)
    framework.accept(framework.offers(cluster.agent, cpus=2), launch)
    assert framework.update("t")["reason"] == "REASON_TASK_GROUP_UNAUTHORIZED"


def test_a_container_without_an_executor_has_no_second_way_in(cluster):
    agent, alice, box = cluster.agent, cluster.agent.as_user(ALICE), ident("box")
    launch = {"container_id": box, "command": {"value": "exec sleep 300"}, "resources": [cpus(0.1), mem(32)]}
    assert agent.post("LAUNCH_CONTAINER", **launch) == 200
    for call in ("KILL_CONTAINER", "KILL_NESTED_CONTAINER", "ATTACH_CONTAINER_OUTPUT"):
        assert alice.post(call, container_id=box) == 403, call
    assert agent.post("KILL_CONTAINER", container_id=box) == 200


def test_a_frameworks_secrets_reach_its_executor_and_no_reader(cluster, framework):
    environment = {"variables": [{"name": "CASE_PASSWORD", "type": "SECRET", "secret": SECRET}]}
    executor = framework.executor()
    executor["command"]["environment"] = environment
    checked = framework.task(cluster.agent, "checked", executor=executor)
    checked["health_check"] = {"type": "COMMAND", "command": {"value": "true", "environment": environment}}
    image = {"name": "never pulled", "credential": {"principal": "me", "secret": "hunter2"}, "config": SECRET}
    pulled = framework.task(cluster.agent, "pulled", executor=executor)
    pulled["container"] = {"type": "MESOS", "mesos": {"image": {"type": "DOCKER", "docker": image}}}
    events = cluster.watch()
    framework.launch(cluster.agent, checked, pulled)
    status = framework.update("checked", state="TASK_RUNNING")
    assert report(status)["environment"]["CASE_PASSWORD"] == "hunter2"
    framework.update("pulled", state="TASK_RUNNING")
    for daemon in (cluster.master, cluster.agent):
        shown = json.dumps([daemon.get("/state"), daemon.query("GET_STATE")]) + daemon.log.read_text()
        shown += json.dumps([it for it in events.events if it["type"] == "TASK_ADDED"])
        assert "CASE_PASSWORD" in shown
        assert "hunter2" not in shown
        assert SECRET["value"]["data"] not in shown


@pytest.mark.parametrize("name", ["docker_config", "executor_environment_variables", "default_container_info"])
def test_a_flag_that_may_hold_secrets_is_never_quoted(name):
    def load(text):
        return load_flags(AgentFlags, ["--work_dir=unused", "--master=127.0.0.1:1", f"--{name}={text}"], {})

    assert load('{"type": "MESOS", "a": "hunter2"}').as_strings()[name] == "(hidden)"
    with pytest.raises(FlagError, match=name) as refusal:
        load('{"a": "hunter2"')
    assert "hunter2" not in str(refusal.value)


def test_a_stranger_cannot_make_the_master_keep_a_large_message(cluster, nobody):
    with socket.create_server((wire.HOST, 0)) as port:
        pid, name = f"stranger@{wire.HOST}:{port.getsockname()[1]}", "mesos.internal.AuthenticateMessage"
        assert nobody.tell(cluster.master, name, pid, bytes(10_000)) == 413


def test_a_streamed_call_is_refused_before_it_is_read(tmp_path, nobody):
    with contextlib.closing(Cluster(tmp_path)) as cluster, nobody.connect(cluster.add_agent().port) as link:
        headers = "Content-Type: application/recordio\r\nMessage-Content-Type: application/json\r\n"
        link.sendall(f"POST /api/v1 HTTP/1.1\r\n{headers}Transfer-Encoding: chunked\r\n\r\n".encode())
        assert link.recv(4096).split()[1] == b"403"


def test_a_returning_agents_event_names_no_hidden_role(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        master = cluster.start_secure_master(ADMIN, ALICE, acls={"view_roles": barred("roles", "covert")})
        agent, framework = cluster.add_agent(), cluster.subscribe("covert", auth=ADMIN, checkpoint=True)
        framework.run(agent, "task")
        agent.pause()
        master.restart()
        events = cluster.watch().events
        agent.resume()
        [added] = eventually(lambda: [it for it in events if it["type"] == "AGENT_ADDED"])
        assert "covert" not in json.dumps(added)
