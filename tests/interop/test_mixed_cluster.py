"""offerd's master and agent, each with the real Mesos as its counterpart."""

import pytest

from harness import messages as m
from harness.cluster import FAST_PINGS, MESOS, OFFERD, is_running
from harness.scheduler import FOREVER
from harness.waiting import becomes, stays
from offerd.cli import main

pytestmark = pytest.mark.interop

DB = m.dynamic("db")


@pytest.fixture(params=[(OFFERD, MESOS), (MESOS, OFFERD)], ids=["mesos-agent", "mesos-master"])
def agent(request, cluster):
    master_command, agent_command = request.param
    cluster.start_master(command=master_command, **FAST_PINGS)
    return cluster.add_agent(command=agent_command)


def test_task_runs_to_its_end_and_frees_its_resources(cluster, agent):
    framework = cluster.subscribe()
    framework.run(agent, "t")
    framework.message(agent, b"hello")
    assert m.decode(framework.take("MESSAGE")["data"]) == b"hello"
    framework.kill("t")
    framework.update("t", state="TASK_KILLED")
    framework.expect_offered(cpus=4)
    becomes(lambda: agent.task_states("completed_tasks"), {"t": "TASK_KILLED"})


def test_pings_keep_the_agent_registered(cluster, agent):
    stays(
        lambda: [(it["active"], "reregistered_time" in it) for it in cluster.master.agents().values()],
        [(True, False)],
        4,
    )


def test_operations_are_applied_and_acknowledged(cluster, agent):
    framework = cluster.subscribe("db")
    framework.accept(framework.offers(cpus=4), m.reserve(m.disk(64, DB), id="op"), m.create(m.volume("v1", 64, DB)))
    status = framework.operation_update("op", state="OPERATION_FINISHED")
    assert framework.acknowledge_operation(status) == 202
    becomes(lambda: m.volumes(agent.get("/state")["reserved_resources_full"].get("db", [])), {"v1": 64})
    becomes(lambda: agent.query("GET_OPERATIONS").get("operations", []), [])


def test_task_survives_a_restart_of_each_daemon(cluster, agent):
    before = cluster.subscribe(checkpoint=True, failover_timeout=FOREVER)
    pid = m.report(before.run(agent, "t"))["pid"]
    agent.restart()
    cluster.master.restart()
    becomes(cluster.master.task_states, {"t": "TASK_RUNNING"})
    assert is_running(pid)
    after = cluster.resubscribe(before)
    after.kill("t")
    after.update("t", state="TASK_KILLED")


def test_agent_proves_its_credential_to_the_real_master_and_is_drained(cluster):
    secrets = {"credentials": [{"principal": "agent", "secret": "open"}]}
    master = cluster.start_master(command=MESOS, credentials=cluster.file("all", secrets), authenticate_agents=True)
    agent = cluster.add_agent(command=OFFERD, credential=cluster.file("own", secrets["credentials"][0]))
    framework = cluster.subscribe()
    framework.run(agent, "t")
    assert master.post("DRAIN_AGENT", agent_id=m.ident(agent.id)) == 200
    assert framework.update("t", state="TASK_KILLED")["reason"] == "REASON_AGENT_DRAINING"
    becomes(lambda: master.agents()[agent.id]["drain_info"]["state"], "DRAINED")


def test_command_task_under_the_real_master(cluster):
    cluster.start_master(command=MESOS)
    agent = cluster.add_agent(command=OFFERD)
    framework = cluster.subscribe()
    task = framework.task(agent, "t") | {"command": {"value": "exit 3"}}
    del task["executor"]
    framework.launch(agent, task)
    assert framework.update("t", state="TASK_FAILED")["message"] == "Command exited with status 3"
    framework.expect_offered(cpus=4)


def test_mesos_agent_is_sent_again_a_reservation_that_it_missed(cluster):
    master = cluster.start_master()
    agent = cluster.add_agent(command=MESOS)
    agent.wait_until_it_knows_its_id()
    agent.pause()
    assert master.reserve(agent, m.cpus(3, DB)) == 202
    agent.kill()
    master.restart()
    agent.start()
    assert m.by_reservation(cluster.subscribe("db").offers(cpus=4)[0]["resources"], "cpus") == {"*": 1, "db": 3}


def test_a_mesos_agent_has_an_identity_and_is_revoked(cluster, tmp_path):
    """This build of Mesos has no TLS."""
    assert main(["init-security", str(tmp_path / "keys"), "--masters=127.0.0.1", "--agents=127.0.0.1"]) == 0
    own = tmp_path / "keys" / "masters" / "127.0.0.1"
    admin = tuple((own / "credentials").read_text().split())
    master = cluster.start_master(auth=admin, security_dir=str(own), tls_allow_plain=True)
    principal, secret = (tmp_path / "keys" / "agents" / "127.0.0.1" / "credential").read_text().split()
    agent = cluster.add_agent(command=MESOS, credential=cluster.file("own", {"principal": principal, "secret": secret}))
    cluster.subscribe(auth=admin, principal="admin").run(agent, "t")
    assert master.request("POST", "/offerd/users/revoke", b'{"name": "agent/127.0.0.1"}').status == 200
    becomes(master.agents, {})
