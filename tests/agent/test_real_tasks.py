"""Checks, task groups and crashes, with real processes."""

import http.server
import json
import os
import random
import signal
import socket
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import pytest

from harness import messages as m
from harness.cluster import is_running
from harness.waiting import becomes, eventually, stays

from .tasks import WAIT_FOR_GO, command_task, output, sandbox

OFTEN = {"delay_seconds": 0, "interval_seconds": 0.05}


@pytest.fixture
def site():
    """A web server in the place of a task's own. `/` leads to `/state`, whose status the test sets."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(self.server.status if self.path == "/state" else 302)
            self.send_header("Location", "/state")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status = 200
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_http_health_check_kills_a_task_that_turns_sick(cluster, site):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    checks = {
        "health_check": {"type": "HTTP", "http": {"port": site.server_port}, **OFTEN},
        "check": {"type": "TCP", "tcp": {"port": site.server_port}, **OFTEN},
    }
    framework.launch(agent, command_task(agent, "t", "sleep 100") | checks)
    framework.update("t", healthy=True, check_status={"type": "TCP", "tcp": {"succeeded": True}})
    site.status = 503
    framework.update("t", state="TASK_KILLED", healthy=False)


def test_command_check_runs_in_the_sandbox(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    check = {"type": "COMMAND", "command": {"command": {"value": "test -e ready"}}, **OFTEN}
    framework.launch(agent, command_task(agent, "t", "sleep 100") | {"check": check})
    framework.update("t", check_status={"type": "COMMAND", "command": {"exit_code": 1}})
    (sandbox(agent, framework, "t") / "ready").touch()
    framework.update("t", check_status={"type": "COMMAND", "command": {"exit_code": 0}})


def test_group_survives_a_restart_and_falls_with_one_of_its_tasks(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe(checkpoint=True, **({"user": "nobody"} if os.geteuid() == 0 else {}))
    names = {"executor_id": m.ident("pod"), "framework_id": m.ident(framework.id)}
    executor = {"type": "DEFAULT", "resources": [m.cpus(0.1), m.mem(32), m.disk(32)], **names}
    tasks = [command_task(agent, "main", f"echo up; {WAIT_FOR_GO}; exit 2"), command_task(agent, "side", "sleep 100")]
    framework.accept(
        framework.offers(cpus=4), m.operation("LAUNCH_GROUP", executor=executor, task_group={"tasks": tasks})
    )
    side = framework.update("side", state="TASK_RUNNING")["container_status"]
    becomes(lambda: output(agent, framework, "pod", "tasks/main/stdout"), "up\n")
    agent.restart()
    [listed] = agent.get("/state")["frameworks"][0]["executors"]
    assert (listed["container"], len(listed["tasks"])) == (side["container_id"]["parent"]["value"], 2)
    (sandbox(agent, framework, "pod") / "tasks/main/go").touch()
    assert framework.update("main", state="TASK_FAILED")["message"] == "Command exited with status 2"
    framework.update("side", state="TASK_KILLED")
    assert not is_running(side["executor_pid"])
    framework.expect_offered(cpus=4, disk=4096)


def test_kill_during_a_fetch_that_hangs(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(20)
        uris = [{"value": f"http://127.0.0.1:{silent.getsockname()[1]}/file"}]
        framework.launch(agent, command_task(agent, "t", "true", uris=uris))
        with silent.accept()[0] as fetcher:
            framework.kill("t")
            framework.update("t", state="TASK_KILLED")
            fetcher.settimeout(20)
            while fetcher.recv(4096):  # Until the fetcher's end closes.
                pass
    stays(lambda: framework.states("t"), ["TASK_STARTING", "TASK_KILLED"], 0.2)
    framework.expect_offered(cpus=4)


def ends_of(framework):
    ends = defaultdict(set)
    for status in (update["status"] for update in framework.seen("UPDATE")):
        is_masters_echo = status.get("reason") == "REASON_AGENT_REREGISTERED"
        if status["state"] not in ("TASK_STARTING", "TASK_RUNNING") and not is_masters_echo:
            ends[int(status["task_id"]["value"])].add((status["state"], status["message"]))
    return ends


def test_agent_that_is_killed_again_and_again(cluster, tmp_path):
    """`OFFERD_TEST_KILLS=100` makes this the long run, with 20 tasks for each kill."""
    kills, dice = int(os.environ.get("OFFERD_TEST_KILLS", "5")), random.Random(1)
    agent = cluster.add_agent("cpus:1;mem:4096")
    agent.wait_until_it_knows_its_id()
    framework = cluster.subscribe(checkpoint=True, capabilities=["PARTITION_AWARE"])
    (witness := tmp_path / "witness").mkdir()
    launched = 0

    def feed(up_to):
        nonlocal launched
        for offer in framework.held():
            if numbers := range(launched, min(up_to, launched + int(m.amount(offer["resources"], "cpus") * 10))):
                script = "sleep 0.0{0}; echo {0} >> {1}; exit {0}"
                tasks = [command_task(agent, str(n), script.format(n % 7, witness / str(n))) for n in numbers]
                framework.accept([offer], m.launch(*tasks))
                launched = numbers.stop
        return launched == up_to

    for kill in range(1, kills + 1):
        deadline = time.monotonic() + dice.uniform(0, 0.25)
        while time.monotonic() < deadline:
            feed(20 * kill)
            time.sleep(0.002)
        agent.restart()
    eventually(lambda: feed(20 * kills), 120)
    becomes(lambda: len(ends_of(framework)), launched)
    assert [ends for ends in ends_of(framework).values() if len(ends) > 1] == []
    for number, [(state, message)] in ends_of(framework).items():
        if (path := witness / str(number)).exists():
            assert (path.read_text(), message) == (f"{number % 7}\n", f"Command exited with status {number % 7}")
        else:
            assert state == "TASK_DROPPED", message
    assert len(list(witness.iterdir())) > launched / 3, "too few tasks ran for this to show anything"
    print(Counter(end for [end] in ends_of(framework).values() if not end[1].startswith("Command exited")))
    becomes(lambda: agent.get("/state")["frameworks"], [])
    _, used, others, _ = json.loads(Path(agent.flags["work_dir"], "supervisor/cgroups.v2").read_bytes())
    roots = [Path(root) for root in (*used.values(), *others)]
    assert [group for root in roots for group in root.glob("*/")] == []
    agent.signal(signal.SIGTERM)
    becomes(lambda: [root for root in roots if root.exists()], [])
    assert str(agent.flags["work_dir"]) not in Path("/proc/self/mountinfo").read_text()
    assert [it for it in psutil.process_iter(["cmdline"]) if str(witness) in " ".join(it.info["cmdline"] or ())] == []
