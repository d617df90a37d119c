"""CRAM-MD5, for v0 schedulers and agents."""

import pytest

from harness.cluster import MESOS
from harness.waiting import becomes, eventually, stays

ALICE, BOB = ("alice", "rabbit hole"), ("bob", "can-we-fix-it")


def start(cluster, **flags):
    credentials = [{"principal": principal, "secret": secret} for principal, secret in (ALICE, BOB)]
    return cluster.start_master(credentials=cluster.file("credentials", {"credentials": credentials}), **flags)


def credential(cluster, principal, secret):
    return cluster.file(f"{principal}.json", {"principal": principal, "secret": secret})


@pytest.mark.parametrize("flag", ["authenticate_frameworks", "authenticate"])
def test_a_framework_needs_a_right_credential(cluster, new_driver, flag):
    master = start(cluster, **{flag: True})
    driver = new_driver()
    for principal, secret in [("alice", "wrong"), ("alice", BOB[1]), ("nobody", ALICE[1])]:
        assert not driver.authenticate(principal, secret)
        driver.ask_to_subscribe()
        assert driver.error() == f"Framework at {driver.pid} is not authenticated"
    assert driver.authenticate(*ALICE)
    driver.subscribe()
    assert master.frameworks()[driver.id]["framework_info"]["principal"] == "alice"
    shown = master.log.read_text() + str(master.get("/state")) + str(master.query("GET_FLAGS"))
    assert ALICE[1] not in shown
    assert BOB[1] not in shown


def test_a_framework_has_only_the_principal_that_it_proved(cluster, new_driver):
    start(cluster, authenticate_frameworks=True)
    owner, other = new_driver(), new_driver(principal="alice")
    assert owner.authenticate(*ALICE)
    assert other.authenticate(*BOB)
    other.ask_to_subscribe()
    assert "does not match authenticated principal 'bob'" in other.error()
    owner.subscribe()
    other.id, other.info = owner.id, owner.info
    other.ask_to_subscribe(force=True)
    assert "principal" in other.error()
    assert owner.seen("FrameworkErrorMessage") == []


def test_proof_ends_with_the_link(cluster, new_driver):
    start(cluster, authenticate_frameworks=True)
    driver = new_driver(failover_timeout=3600)
    assert driver.authenticate(*ALICE)
    driver.subscribe().drop_inbound()
    assert driver.error() == "Framework disconnected"
    driver.ask_to_subscribe(force=True)
    assert "is not authenticated" in driver.error()


def test_an_answer_is_good_for_one_challenge(cluster, new_driver):
    start(cluster)
    driver = new_driver()
    first = driver.ask_for_challenge()
    driver.answer_challenge(driver.ask_for_challenge() | {"data": first["data"]}, *ALICE)
    assert driver.take("VERDICT") == {"passed": False}


def test_a_late_answer_fails(cluster, new_driver, only_offerd):
    master = start(cluster, authentication_v0_timeout="1secs")
    driver = new_driver()
    step = driver.ask_for_challenge()
    eventually(lambda: "no answer within" in master.log.read_text())
    driver.answer_challenge(step, *ALICE)
    driver.take("AuthenticationErrorMessage")


def test_a_master_without_credentials_says_so(new_driver, only_offerd):
    driver = new_driver()
    driver.send("AuthenticateMessage", pid=driver.pid)
    assert "without --credentials" in driver.take("AuthenticationErrorMessage")["error"]


@pytest.mark.parametrize(
    ("master_command", "agent_command"),
    [
        pytest.param(None, None, id="alike"),
        pytest.param(MESOS, None, id="mesos_master", marks=pytest.mark.interop),
        pytest.param(None, MESOS, id="mesos_agents", marks=pytest.mark.interop),
    ],
)
def test_an_agent_needs_a_right_credential(cluster, master_command, agent_command):
    master = start(cluster, command=master_command, authenticate_slaves=True)
    quick = {"command": agent_command, "authentication_backoff_factor": "10ms"}
    anonymous, wrong = (
        cluster.new_agent(**quick),
        cluster.new_agent(credential=credential(cluster, "bob", "wrong"), **quick),
    )
    anonymous.spawn()
    wrong.spawn()
    agent = cluster.add_agent(credential=credential(cluster, *ALICE), **quick)
    becomes(wrong.process.poll, 1)
    eventually(lambda: "is not authenticated" in master.log.read_text())
    stays(lambda: list(master.agents()), [agent.id])
    agent.restart()
    assert ALICE[1] not in agent.log.read_text() + str(agent.get("/state"))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"authenticate_agents": True}, "--authenticate_agents would admit nobody without --credentials"),
        ({"authenticate_frameworks": True}, "--authenticate_frameworks would admit nobody without --credentials"),
        ({"credentials": "/no/such/file"}, "Cannot read --credentials=/no/such/file"),
    ],
)
def test_flags_that_cannot_work_stop_the_start(cluster, only_offerd, flags, complaint):
    with pytest.raises(AssertionError, match="exited with 1"):
        cluster.start_master(**flags)
    assert complaint in cluster.master.log.read_text()
