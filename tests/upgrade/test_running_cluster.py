"""The present code takes over a running cluster of the release: registry, agent, supervisor, volumes and tasks."""

import contextlib
import signal

import psutil
import pytest

from ha.conftest import path, zookeeper  # noqa: F401
from ha.zookeeper import ElectedCluster
from harness.cluster import OFFERD, is_running
from harness.messages import volumes
from harness.waiting import TIMEOUT, becomes, eventually
from tls.site import FIRST, SECOND, Site

from . import release as released
from .release import REGISTRY, VOLUME, command_task, fill_registry, reserve_with_volume, run, what_is_kept

WAIT = "echo $$ >{0}/{1}.new; mv {0}/{1}.new {0}/{1}.pid; until [ -e {0}/{1}.go ]; do sleep 0.05; done"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return released.install(tmp_path_factory.mktemp("release")) or pytest.skip("the history lacks the release")


def stop(*daemons):
    for daemon in daemons:
        daemon.process.send_signal(signal.SIGTERM)
        assert daemon.process.wait(TIMEOUT) == 0
        daemon.command = OFFERD


def output(agent, framework, task):
    where = f"/frameworks/{framework.id}/executors/{task}/runs/latest/stdout"
    return agent.request("GET", f"/files/download?path={where}").body.decode()


def test_tasks_volumes_and_a_registry_in_sqlite(cluster, release, tmp_path):
    master = cluster.start_master(command=release)
    fill_registry(cluster, release)
    agent = cluster.add_agent(command=release)
    framework, pids = reserve_with_volume(cluster, agent), {}
    for name, script, resources in [
        ("writer", "echo old row >data/table; echo before; {}; echo after", [VOLUME]),
        ("unheard", "{}; exit 3", []),
        ("failing", "{}; exit 4", []),
        ("killed", "{}", []),
    ]:
        framework.launch(agent, command_task(agent, name, script.format(WAIT.format(tmp_path, name)), *resources))
        framework.update(name, state="TASK_RUNNING")
        eventually((tmp_path / f"{name}.pid").exists)
        pids[name] = int((tmp_path / f"{name}.pid").read_text())
    framework.run(agent, "custom")
    supervisor = psutil.Process(pids["writer"]).parent()
    assert release[1].removeprefix("PYTHONPATH=") in " ".join(supervisor.cmdline())
    backup = tmp_path / "old.backup"
    assert run(release, "registry", "--from", master.flags["work_dir"], "--to", backup).returncode == 0
    registry, kept, agent_id = master.get(REGISTRY), what_is_kept(master, agent), agent.id

    stop(master, agent)
    (tmp_path / "unheard.go").touch()
    eventually(lambda: not is_running(pids["unheard"]))
    master.start()
    agent.start()
    framework = cluster.resubscribe(framework)
    assert (agent.id, what_is_kept(master, agent)) == (agent_id, kept)
    assert master.get(REGISTRY) | {"master": None} == registry | {"master": None}
    assert "status 3" in framework.update("unheard", state="TASK_FAILED")["message"]
    becomes(master.task_states, dict.fromkeys(["writer", "failing", "killed", "custom"], "TASK_RUNNING"))

    # A new task runs beside the old ones, and its output is kept in full.
    framework.launch(agent, command_task(agent, "new", "echo one; echo two >/dev/stdout; echo three"))
    framework.update("new", state="TASK_FINISHED")
    assert output(agent, framework, "new") == "one\ntwo\nthree\n"

    for name in ("writer", "failing"):
        (tmp_path / f"{name}.go").touch()
    for name in ("killed", "custom"):
        framework.kill(name)
        framework.update(name, state="TASK_KILLED")
    framework.update("writer", state="TASK_FINISHED")
    assert "status 4" in framework.update("failing", state="TASK_FAILED")["message"]
    assert output(agent, framework, "writer") == "before\nafter\n"
    assert not any(map(is_running, pids.values()))
    eventually(lambda: volumes(framework.offered(agent)))
    framework.launch(agent, command_task(agent, "reader", "cat data/table", VOLUME))
    framework.update("reader", state="TASK_FINISHED")
    assert output(agent, framework, "reader") == "old row\n"

    # The release's backup is restored, and the release refuses what the present code has written.
    assert master.set_weights({"later": 2}) == 200
    stop(master)
    assert "Upgrade offerd" in run(release, "master", "--port=0", f"--work_dir={master.flags['work_dir']}").stderr
    assert (
        run(OFFERD, "registry", "--from", backup, "--to", master.flags["work_dir"], "--replace", "-y").returncode == 0
    )
    master.start()
    assert master.get(REGISTRY) | {"master": None} == registry | {"master": None}
    stop(agent)


def test_masters_on_zookeeper_are_replaced_one_at_a_time(release, zookeeper, path, tmp_path):  # noqa: F811
    with contextlib.closing(ElectedCluster(tmp_path, zookeeper, path)) as cluster:
        cluster.command = release
        first, second = cluster.add_master(), cluster.add_master()
        fill_registry(cluster, release)
        agent = cluster.add_agent()
        framework = reserve_with_volume(cluster, agent)
        framework.run(agent, "survivor")
        kept = what_is_kept(first, agent)

        stop(second)
        second.start()
        eventually(lambda: second.redirects_to(first))
        assert first.set_weights({"meanwhile": 2}) == 200
        registry = first.get(REGISTRY)
        stop(first)
        cluster.expect_leader(second)
        first.start()
        eventually(lambda: first.redirects_to(second))

        assert second.get(REGISTRY) | {"master": None} == registry | {"master": None}
        becomes(second.task_states, {"survivor": "TASK_RUNNING"})  # Its agent is still the release's.
        assert what_is_kept(second, agent) == kept
        framework = cluster.resubscribe(framework)
        framework.kill("survivor")
        framework.update("survivor", state="TASK_KILLED")
        assert "Upgrade offerd" in run(release, "registry", "--from", cluster.url, "--to", tmp_path / "x.backup").stderr


def test_a_secured_cluster_changes_over_to_identities(release, tmp_path):
    with Site(tmp_path, release) as site:

        def restart_master():
            port = site.master.address.rpartition(":")[2]
            site.master.stop()
            site.start_master(f"--port={port}")

        def check():
            site.expect_agents(2)
            for ip in (FIRST, SECOND):
                assert site.run("run", f"--constraint=hostname={ip}", "--", "echo", "hello") == "hello\n"

        site.start()
        check()
        site.command = OFFERD
        restart_master()
        check()
        site.run("init-security", site.keys, "--upgrade")
        restart_master()
        for agent, ip in ((site.first, FIRST), (site.second, SECOND)):
            agent.stop()
            site.agent(ip, site.keys / "agents" / ip)
        eventually(lambda: site.run("user", "list").count("agent/") == 2)
        check()
