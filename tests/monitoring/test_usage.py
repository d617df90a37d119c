"""`offerd usage` and peak memory, on real daemons."""

import csv
import json
import subprocess
import sys
import time

import pytest

from harness import wire
from harness.cluster import OFFERD
from harness.waiting import eventually

from .conftest import GUEST, ODD_ROLE

CPUS = 0.25


class Count(wire.Stream):
    """Notes when each task began and ended: as its events arrive, or by its updates if no master saw that happen."""

    def __init__(self, master, began, ended):
        self.began, self.ends = began, ended
        super().__init__(master.port, "/api/v1", {"type": "SUBSCRIBE"})

    def observe(self, event):
        if task := event.get("task_added", {}).get("task"):
            times, name = [it["timestamp"] for it in task.get("statuses", ())], task["task_id"]["value"]
            self.began.setdefault(name, min(times, default=time.time()))
            if task["state"] == "TASK_FINISHED":
                self.ends.setdefault(name, max(times))
        elif (update := event.get("task_updated")) and update["state"] == "TASK_FINISHED":
            self.ends.setdefault(update["status"]["task_id"]["value"], time.time())


def offerd(master, *arguments, **options):
    command = [*OFFERD, arguments[0], "--master", master.address, *map(str, arguments[1:])]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True, **options).stdout


def test_usage_agrees_with_the_event_stream_across_a_restart(cluster):
    master = cluster.start_master(agent_ping_timeout="1secs")
    agent, began, ended = cluster.add_agent("cpus:2;mem:1024;disk:1024"), {}, {}
    first = Count(master, began, ended)
    job = ["run", "--master", master.address, "--count", "400", "--cpus", str(CPUS), "--mem", "64", "--name", "=1+1"]
    with subprocess.Popen([*OFFERD, *job, "--", "sleep", "0.6"], stderr=subprocess.DEVNULL) as run:
        eventually(lambda: len(ended) >= 100, 60)
        master.kill()
        agent.pause()  # Until the count goes on.
        master.start()
        second = Count(master, began, ended)
        second.take("SUBSCRIBED")
        agent.resume()
        assert run.wait(120) == 0
    counted = sum(end - began[name] for name, end in ended.items()) * CPUS / 3600
    first.close()
    second.close()

    [row] = json.loads(offerd(master, "usage", "--since", "5m", "--by", "framework", "--json"))
    assert row == {"framework": "=1+1", "hours": pytest.approx({"cpus": counted, "mem": counted / CPUS * 64}, rel=0.01)}
    [line] = csv.DictReader(offerd(master, "usage", "--by", "role,framework", "--csv").splitlines())
    assert (line["role"], line["framework"]) == ("*", "'=1+1")
    assert float(line["mem_gb_hours"]) == pytest.approx(row["hours"]["mem"] / 1024, rel=1e-3)


def test_a_reader_sees_only_the_usage_of_what_it_may_view(watched):
    def roles(auth):
        answer = wire.request(watched.master.port, "GET", "/offerd/usage?by=role", None, None, auth)
        return [it["role"] for it in answer.json()["usage"]]

    assert roles(watched.master.auth) == [ODD_ROLE]
    assert roles(GUEST) == []


@pytest.mark.parametrize("isolation", [{}, {"isolation": "posix/cpu,posix/mem"}])
def test_the_last_update_has_the_peak_memory(cluster, isolation):
    agent, framework = cluster.add_agent(**isolation), cluster.subscribe()
    task = framework.task(agent, "t", mem=512)
    del task["executor"]
    framework.launch(agent, task | {"command": {"value": f"{sys.executable} -IS -c 'b\"x\" * (100 << 20)'; true"}})
    assert 100 << 20 < int(framework.update("t", state="TASK_FINISHED")["peak_memory_bytes"]) < 150 << 20
