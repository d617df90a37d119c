"""The real pymesos finds the leader, and the next one."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from harness.waiting import TIMEOUT, becomes, eventually
from interop.installs import environment

pytestmark = pytest.mark.interop


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_scheduler_carries_on_with_its_tasks(elected, tmp_path, number):
    python = environment("3.10", "pymesos==0.3.15", "kazoo") / "python"
    first, second = elected.add_master(zk_session_timeout="3secs"), elected.add_master()
    elected.add_agent("cpus:1;mem:1024")
    command = [python, Path(__file__).with_name("pymesos_survivor.py"), elected.url, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as scheduler:
        try:
            becomes(first.task_states, {"first": "TASK_RUNNING"})
            eventually((tmp_path / "started").exists)
            first.signal(number)
            elected.expect_leader(second)
            becomes(second.task_states, {"first": "TASK_RUNNING"})
            (tmp_path / "go").touch()
            output, _ = scheduler.communicate(timeout=3 * TIMEOUT)
        finally:
            scheduler.kill()
    assert json.loads(output) == {"first": "TASK_FINISHED", "second": "TASK_FINISHED"}
