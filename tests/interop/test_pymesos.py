"""A framework written on the real pymesos, which needs Python 3.10."""

import json
import subprocess
from pathlib import Path

import pytest

from harness.waiting import TIMEOUT, becomes

from .installs import environment

pytestmark = pytest.mark.interop

FRAMEWORK = Path(__file__).with_name("pymesos_framework.py")


def test_tasks_run_to_their_end(cluster):
    python = environment("3.10", "pymesos==0.3.15") / "python"
    cluster.add_agent("cpus:2;mem:1024")
    command = [python, FRAMEWORK, "scheduler", cluster.master.address, "5"]
    result = subprocess.run(command, stdout=subprocess.PIPE, timeout=3 * TIMEOUT, check=True)
    assert json.loads(result.stdout) == {
        "states": {str(number): ["TASK_RUNNING", "TASK_FINISHED"] for number in range(5)},
        "squares": {str(number): number**2 for number in range(5)},
        "echo": "hello",
    }
    becomes(cluster.master.frameworks, {})
