"""Standalone and nested containers, launched through the agent's API."""

import json
import os
import signal
from pathlib import Path

import psutil

from harness import messages as m
from harness.cluster import is_running
from harness.waiting import becomes
from offerd.wire import recordio

from .tasks import WAIT_FOR_GO, command_task, latest, output, sandbox
from .test_sessions import Session


def launch(agent, container_id, script, kind="LAUNCH_CONTAINER", **fields):
    return agent.post(kind, container_id=container_id, **({"command": {"value": script}} | fields))


def status(agent, container_id):
    return agent.query("WAIT_CONTAINER", container_id=container_id)["exit_status"]


def pids(agent):
    listed = agent.query("GET_CONTAINERS", show_nested=True, show_standalone=True).get("containers", [])
    return {it["container_id"]["value"]: it["container_status"].get("executor_pid") for it in listed}


def attach(agent, container_id):
    call = {"type": "ATTACH_CONTAINER_OUTPUT", "attach_container_output": {"container_id": container_id}}
    records = map(json.loads, recordio.Decoder().feed(agent.request("POST", "/api/v1", call).body))
    return [(it["data"]["type"], m.decode(it["data"]["data"])) for it in records]


def test_standalone_container_outlasts_the_agent_until_it_is_removed(cluster):
    agent, solo, inner = cluster.add_agent(), m.ident("solo"), {"value": "tasks", "parent": m.ident("solo")}
    agent.wait_until_it_knows_its_id()
    home = Path(agent.flags["work_dir"], "containers", "solo")
    script = f"echo $MESOS_SANDBOX; {WAIT_FOR_GO}; rm go; echo bye >&2; exit 3"
    assert [launch(agent, solo, script, resources=[m.cpus(0.5), m.mem(64)]) for _ in range(2)] == [200, 202]
    assert launch(agent, inner, "sleep 100") == 200
    assert Session(agent, inner, "pwd").read() == f"{home}/containers/tasks\n".encode()
    assert (agent.query("GET_CONTAINERS"), agent.post("REMOVE_CONTAINER", container_id=solo)) == ({}, 409)
    before = pids(agent)

    agent.restart()
    assert pids(agent) == before
    assert agent.get("/containers?show_standalone=true")[0]["statistics"]["mem_limit_bytes"] == 64 << 20
    agent.process.terminate()
    agent.process.wait()
    (home / "go").touch()
    becomes(lambda: is_running(before["tasks"]), False)
    agent.start()
    assert attach(agent, solo) == [("STDOUT", f"{home}\n".encode()), ("STDERR", b"bye\n")]
    agent.restart()
    assert (status(agent, solo), pids(agent)) == (3 << 8, {})

    assert launch(agent, solo, "cat stderr.previous") == 200
    assert attach(agent, solo) == [("STDOUT", b"bye\n")]
    assert (agent.post("REMOVE_CONTAINER", container_id=solo), home.exists()) == (200, False)
    assert agent.post("WAIT_CONTAINER", container_id=solo) == 404

    launch(agent, solo, "sleep 100")
    last = pids(agent)["solo"]
    agent.signal(signal.SIGUSR1)
    assert (agent.process.wait(20), is_running(last)) == (0, False)
    assert "Traceback" not in agent.log.read_text()


def test_nested_containers_have_their_parents_user_and_end_with_it(cluster, tmp_path):
    agent = cluster.add_agent()
    framework = cluster.subscribe(checkpoint=True, **({"user": "nobody"} if os.geteuid() == 0 else {}))
    framework.launch(agent, command_task(agent, "a", "sleep 100"), command_task(agent, "b", "sleep 100"))
    parents = [framework.update(name, state="TASK_RUNNING")["container_status"]["container_id"] for name in "ab"]
    in_a, in_b = ({"value": "same", "parent": parent} for parent in parents)
    assert launch(agent, in_a, "echo a; exec sleep 100", "LAUNCH_NESTED_CONTAINER") == 200
    assert launch(agent, in_b, "touch own; sleep 100", "LAUNCH_NESTED_CONTAINER") == 200
    becomes(lambda: output(agent, framework, "a", "containers/same/stdout"), "a\n")

    assert Session(agent, in_a, "echo own > /dev/stdout").read() == b"own\n"

    agent.restart()
    assert agent.post("KILL_NESTED_CONTAINER", container_id=in_b, signal=signal.SIGTERM) == 200
    assert agent.query("WAIT_NESTED_CONTAINER", container_id=in_b) == {"exit_status": signal.SIGTERM}
    home = sandbox(agent, framework, "b")
    (home / "containers").rename(home / "moved")
    (tmp_path / "same").mkdir()
    (home / "containers").symlink_to(tmp_path)
    assert agent.post("REMOVE_NESTED_CONTAINER", container_id=in_b) == 409
    assert launch(agent, in_b, "true") == 400
    assert list((tmp_path / "same").iterdir()) == [], "a link that the task has made is not followed"
    (home / "containers").unlink()
    (home / "moved").rename(home / "containers")
    assert agent.post("REMOVE_NESTED_CONTAINER", container_id=in_b) == 200
    assert list((home / "containers").iterdir()) == []

    nested = psutil.Process(pids(agent)["same"])
    assert nested.uids().real == home.stat().st_uid
    framework.kill("a")
    framework.update("a", state="TASK_KILLED")
    becomes(lambda: list(pids(agent)), [parents[1]["value"]])
    assert not is_running(nested.pid)


def test_bad_launches_are_refused_and_leave_nothing(cluster):
    agent, name = cluster.add_agent(), m.ident("c")
    assert [launch(agent, m.ident(it), "true") for it in ("..", "a/b", "")] == [400] * 3
    assert [agent.post("REMOVE_CONTAINER", container_id=m.ident(it)) for it in ("..", "absent")] == [400, 200]
    assert launch(agent, name, "true", "LAUNCH_NESTED_CONTAINER") == 400
    assert launch(agent, {"value": "c", "parent": m.ident("absent")}, "true") == 404
    for fields in (
        {"resources": [m.cpus(1) | {"reservations": [{"type": "STATIC", "role": "web"}]}]},
        {"resources": [m.cpus(-1)]},
        {"limits": {"mem": {"value": -1}}},
        {"container": {"type": "MESOS", "tty_info": {}}},
        {"command": {"value": "true", "user": "no-such-user"}},
        {"command": {"value": "no-such-program", "shell": False}},
        {"command": {"value": "true", "uris": [{"value": "/no/such/file"}]}},
    ):
        assert launch(agent, name, "true", **fields) == 400, fields
    assert (pids(agent), "Traceback" in agent.log.read_text()) == ({}, False)
    assert list(agent.metrics("containerizer/fetcher/task_fetches_failed").values()) == [1]


def test_metrics_count_fetches_and_removals(cluster, tmp_path):
    agent, framework = cluster.add_agent(gc_delay="1secs"), cluster.subscribe()
    (tmp_path / "file").write_text("shared")
    framework.launch(agent, command_task(agent, "t", "true", uris=[{"value": str(tmp_path / "file"), "cache": True}]))
    expected = {
        "containerizer/fetcher/task_fetches_succeeded": 1,
        "containerizer/fetcher/task_fetches_failed": 0,
        "containerizer/fetcher/cache_size_used_bytes": 6,
        "containerizer/fetcher/cache_size_total_bytes": 2 << 30,
        **{f"gc/path_removals_{name}": int(name == "succeeded") for name in ("succeeded", "failed", "pending")},
    }
    becomes(lambda: agent.metrics(*expected), expected)


def test_sizes_of_logs_come_in_one_answer(cluster):
    agent, framework = cluster.add_agent(), cluster.subscribe()
    scripts = {"plain": "echo out; echo error >&2", "linked": "ln -sf /etc/passwd stdout"}
    framework.launch(agent, *(command_task(agent, *it) for it in scripts.items()))
    for name in scripts:
        framework.update(name, state="TASK_FINISHED")
    paths = [latest(framework, name) for name in (*scripts, "absent", "..")]
    assert agent.request("POST", "/offerd/log-sizes", paths).json() == [[4, 6], None, None, None]
    assert agent.request("POST", "/offerd/log-sizes", paths * 251).status == 400
