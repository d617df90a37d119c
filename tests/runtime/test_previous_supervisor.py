"""After an upgrade, the supervisor of the release runs beside the present one until its tasks have ended."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.cluster import is_running
from harness.waiting import becomes, eventually
from upgrade.release import command_task
from upgrade.test_running_cluster import WAIT, output, release, stop  # noqa: F401

from .test_adoption import kernel_tells_statuses


@pytest.mark.parametrize("is_killed", [False, True], ids=["alive", "killed"])
def test_old_task_is_checked_and_ends_and_nothing_old_is_left(cluster, release, tmp_path, is_killed):  # noqa: F811
    agent, framework = cluster.add_agent(command=release), cluster.subscribe(checkpoint=True)
    check = {"type": "COMMAND", "command": {"value": f"touch {tmp_path}/checked"}}
    task = command_task(agent, "old", f"echo before; {WAIT.format(tmp_path, 'old')}; echo after; exit 4")
    framework.launch(agent, task | {"health_check": check | {"delay_seconds": 0, "interval_seconds": 0.1}})
    eventually((tmp_path / "old.pid").exists)
    previous = psutil.Process(int((tmp_path / "old.pid").read_text())).parent()
    directory = Path(agent.flags["work_dir"], "supervisor")
    roots = json.loads((directory / "cgroups").read_bytes())[1].values()
    eventually((tmp_path / "checked").exists)
    framework.call("SUPPRESS")
    stop(agent)
    agent.start()
    fleeting = cluster.subscribe()  # Its tasks would be stopped if the agent hung up on their supervisor.
    fleeting.launch(agent, command_task(agent, "new", WAIT.format(tmp_path, "new")))
    fleeting.update("new", state="TASK_RUNNING")
    if is_killed:
        previous.kill()
        eventually((directory / "previous/log").exists)
    for _ in range(2):
        (tmp_path / "checked").unlink()
        eventually((tmp_path / "checked").exists)

    (tmp_path / "old.go").touch()
    if kernel_tells_statuses() or not is_killed:
        assert framework.update("old", state="TASK_FAILED")["message"] == "Command exited with status 4"
    becomes(lambda: is_running(previous.pid) or any(map(os.path.exists, roots)), False)
    assert output(agent, framework, "old") == "before\nafter\n"
    becomes(lambda: {it.name for it in directory.iterdir()}, {"cgroups.v2", "journal.v2", "log", "pipes", "socket.v2"})
    (tmp_path / "new.go").touch()
    fleeting.update("new", state="TASK_FINISHED")


def test_fetch_that_the_release_had_queued_runs_after_an_upgrade(tmp_path):
    """The release's supervisor holds this command line, and its agent has written this request."""
    for name in ("sandbox", "scratch"):
        (tmp_path / name).mkdir()
    (source := tmp_path / "input").write_text("content")
    fetch = {"cache_dir": str(tmp_path / "cache"), "cache_bytes": 0, "stall_timeout": 60, "frameworks_home": ""}
    uri = {"value": str(source), "executable": False, "extract": True, "cache": False, "output_file": ""}
    request = {"key": "k", "sandbox": [str(tmp_path / "sandbox")], "volumes": [], "user": None, "engine": None}
    (tmp_path / "scratch/order.json").write_text(json.dumps(request | {"fetch": fetch, "uris": [uri]}))
    command = [sys.executable, "-P", "-Xutf8", "-m", "offerd.runtime.prelude", tmp_path / "scratch"]
    assert subprocess.run(command).returncode == 0
    assert (tmp_path / "sandbox/input").read_text() == "content"
    source.unlink()
    assert subprocess.run(command).returncode == 1
    assert (tmp_path / "scratch/error").read_text().startswith("cannot fetch")
