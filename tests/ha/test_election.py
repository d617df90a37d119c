"""Masters on a real ZooKeeper."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from kazoo.exceptions import NoAuthError

from harness import wire
from harness.cluster import OFFERD
from harness.messages import ident
from harness.waiting import TIMEOUT, becomes, eventually

OURS = "log_replicas/offerd"
SHORT = {"zk_session_timeout": "3secs"}


def offerd(*arguments):
    return subprocess.run([*OFFERD, *arguments], capture_output=True, text=True, timeout=3 * TIMEOUT)


def test_a_standby_redirects_and_takes_over_with_everything(elected):
    first, second = elected.add_master(), elected.add_master()
    assert [info["pid"] for info in elected.candidates().values()] == [f"master@{it.address}" for it in (first, second)]
    assert next(iter(elected.candidates().values()))["address"] == {
        "hostname": "localhost",
        "ip": wire.HOST,
        "port": first.port,
    }
    for method, path, target in [
        ("POST", "/api/v1/scheduler", "/api/v1/scheduler"),
        ("POST", "/api/v1", "/api/v1"),
        ("GET", "/master/tasks?task_id=a%20b", "/master/tasks?task_id=a%20b"),
        ("GET", "/redirect", ""),
        ("HEAD", "/master/redirect", ""),
    ]:
        response = second.request(method, path)
        assert (response.status, response.headers["Location"]) == (307, f"//localhost:{first.port}{target}")
    assert second.get("/version") == first.get("/version")
    assert [it.metrics("master/elected")["master/elected"] for it in (first, second)] == [1, 0]

    agent = elected.add_agent()
    framework = elected.subscribe(checkpoint=True, failover_timeout=600)
    framework.run(agent, "survivor")
    assert first.set_weights({"web": 3}) == 200
    gone = elected.add_agent()
    gone.wait_until_it_knows_its_id()
    gone.pause()
    assert first.post("MARK_AGENT_GONE", agent_id=ident(gone.id)) == 200
    gone.kill()
    first.signal(signal.SIGTERM)
    assert first.process.wait(TIMEOUT) == 0
    elected.expect_leader(second)
    becomes(second.task_states, {"survivor": "TASK_RUNNING"})
    gone.spawn()
    eventually(lambda: "marked gone" in gone.log.read_text())
    assert list(second.agents()) == [agent.id]
    assert second.query("GET_WEIGHTS")["weight_infos"] == [{"role": "web", "weight": 3}]
    elected.resubscribe(framework).offers(agent)


def test_a_leader_that_wakes_from_a_pause_says_nothing_and_stands_again(elected):
    first, second = elected.add_master(**SHORT), elected.add_master()
    agent = elected.add_agent()
    framework = elected.subscribe(checkpoint=True, failover_timeout=600)
    framework.run(agent, "survivor")
    # Each of these would make it speak when it wakes: a timer that is due, a read and a write.
    framework.decline(framework.offers(agent), refuse=2.5)
    first.pause()
    calls = [{"type": "GET_TASKS"}, wire.call_body("MARK_AGENT_GONE", {"agent_id": ident(agent.id)})]
    waiting = [wire.send(first.port, "POST", "/api/v1", call, None, None) for call in calls]
    elected.expect_leader(second)
    becomes(second.task_states, {"survivor": "TASK_RUNNING"})
    heard = len(framework.events)

    first.resume()
    for connection in waiting:
        with contextlib.closing(connection), contextlib.suppress(*wire.BROKEN):
            assert connection.getresponse().status in (307, 503)
    eventually(lambda: framework.ended)
    assert framework.events[heard:] == []
    eventually(lambda: first.redirects_to(second))
    eventually(lambda: "freed a term's memory" in first.log.read_text())

    second.signal(signal.SIGTERM)
    elected.expect_leader(first)
    becomes(first.task_states, {"survivor": "TASK_RUNNING"})
    assert elected.subscribe().id != framework.id
    assert "level=error" not in first.log.read_text()


def test_a_leader_without_zookeeper_acknowledges_nothing_and_leads_again(elected, relay):
    master = elected.add_master(zk=elected.url_at(relay.port), **SHORT)
    term = master.query("GET_MASTER")["master_info"]["id"]
    relay.cut()  # As when one server of an ensemble restarts.
    assert master.set_weights({"kept": 2}) == 200
    assert master.query("GET_MASTER")["master_info"]["id"] == term

    relay.up.clear()
    with pytest.raises(wire.BROKEN):
        master.set_weights({"lost": 2})
    for path in ("/api/v1", "/api/v1/scheduler", "/redirect"):
        assert master.request("POST", path).status == 503
    relay.cut()
    elected.expect_leader(master)
    assert master.query("GET_MASTER")["master_info"]["id"] != term
    assert master.query("GET_WEIGHTS")["weight_infos"] == [{"role": "kept", "weight": 2}]


def test_nobody_leads_while_a_deposed_leader_may_still_speak(elected):
    first, second = elected.add_master(**SHORT), elected.add_master()
    first.pause()
    elected.zookeeper.delete(f"{elected.path}/{next(iter(elected.candidates()))}")
    renewed = elected.zookeeper.exists(f"{elected.path}/{OURS}/lease").last_modified
    elected.expect_leader(second)
    assert time.time() - renewed >= 0.8 * 3


def test_a_standby_does_not_wait_for_the_session_of_a_leader_whose_lease_is_over(elected, relay):
    first = SimpleNamespace(port=relay.port)
    info = {"id": "first", "ip": 0, "port": first.port, "hostname": "localhost", "pid": f"m@{wire.HOST}:{first.port}"}
    node = elected.zookeeper.create(
        f"{elected.path}/json.info_", json.dumps(info).encode(), ephemeral=True, sequence=True, makepath=True
    )
    lease = elected.zookeeper.create(f"{elected.path}/{OURS}/lease", makepath=True)
    (second := elected.new_master()).start()
    eventually(lambda: second.redirects_to(first))  # The test stands in for a leader, and its session lasts.
    renewed = elected.zookeeper.set(lease, json.dumps({"seconds": 0.5, "node": node}).encode()).last_modified
    elected.expect_leader(second)
    assert time.time() - renewed >= 0.5
    assert not elected.zookeeper.exists(node)


def test_a_job_outlives_its_leader(elected, tmp_path):
    first, second = elected.add_master(**SHORT), elected.add_master()
    elected.add_agent()
    script = 'touch "$0/started"; until [ -e "$0/go" ]; do sleep 0.05; done; echo finished'
    command = [*OFFERD, "run", f"--master={elected.url}", "--", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            eventually((tmp_path / "started").exists)
            first.pause()  # Its connections stay open, so only ZooKeeper tells the client.
            elected.expect_leader(second)
            (tmp_path / "go").touch()
            assert (run.communicate(timeout=TIMEOUT)[0], run.returncode) == ("finished\n", 0)
        finally:
            run.kill()


def test_credentials_protect_the_nodes_and_are_never_shown(elected):
    secret = elected.url_at(elected.zookeeper.port, "ops:hunter2@")
    elected.zookeeper.ensure_path(f"{elected.path}/{OURS}/registry")  # From before there were any.
    master = elected.add_master(zk=secret, logging_level="DEBUG")
    agent = elected.add_agent(master=secret, logging_level="DEBUG")
    assert master.set_weights({"web": 3}) == 200
    [node] = elected.candidates()
    for attempt, name in [("delete", node), ("create", "json.info_"), ("get", f"{OURS}/registry/0"), ("get", OURS)]:
        with pytest.raises(NoAuthError):
            getattr(elected.zookeeper, attempt)(f"{elected.path}/{name}")

    stranger = elected.new_master(zk=elected.url_at(elected.zookeeper.port, "ops:hunter3@"))
    stranger.spawn()
    malformed = offerd("master", "--work_dir=/nonexistent", "--zk=zk://ops:hunter2@127.0.0.1:1")
    assert stranger.process.wait(TIMEOUT) == 1
    assert "denies access" in stranger.log.read_text()
    assert "needs a plain path" in malformed.stderr
    assert master.get("/flags")["flags"]["zk"] == elected.url
    shown = [it.get("/state") for it in (master, agent)] + [it.query("GET_FLAGS") for it in (master, agent)]
    assert "hunter" not in str([shown, malformed.stderr, [it.log.read_text() for it in (master, agent, stranger)]])


def test_a_registry_moves_between_sqlite_zookeeper_and_a_backup(elected, tmp_path):
    registry, backup = "/registrar(1)/registry", tmp_path / "night.backup"
    master = elected.add_master()
    assert (master.set_weights({"a": 2}), master.set_quota("a", limits={"cpus": 3})) == (200, 200)
    before = master.get(registry)

    assert offerd("registry", "--from", elected.url, "--to", backup).stdout == "Copied quotas: 1, weights: 1\n"
    assert "Stop them all" in offerd("registry", "--from", backup, "--to", elected.url, "--replace", "-y").stderr
    assert offerd("import", "--from", elected.url, "--zk", f"{elected.url}-imported").returncode == 0
    work_dir = master.flags["work_dir"]
    master.signal(signal.SIGTERM)
    master.process.wait(TIMEOUT)
    assert "--replace" in offerd("registry", "--from", backup, "--to", elected.url).stderr
    assert offerd("registry", "--from", backup, "--to", work_dir).returncode == 0

    master.flags["zk"] += "-moved"
    master.spawn()
    assert master.process.wait(TIMEOUT) == 1
    assert "Move it with 'offerd registry" in master.log.read_text()
    assert offerd("registry", "--from", work_dir, "--to", master.flags["zk"]).returncode == 0
    for suffix in ("-moved", "-imported"):
        master.flags["zk"] = elected.url + suffix
        master.restart()
        elected.expect_leader(master)
        assert master.get(registry) == before


def test_kazoo_is_not_loaded_without_zookeeper():
    modules = "offerd.daemons.master.main, offerd.daemons.agent.main, offerd.client, offerd.cli.setup.registry"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('kazoo' in sys.modules)"], check=True)
