"""A framework written on the real pymesos, which needs Python 3.10. `PYMESOS_PYTHON` names one that is not on PATH."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness.waiting import TIMEOUT, becomes

pytestmark = pytest.mark.interop

FRAMEWORK = Path(__file__).with_name("pymesos_framework.py")


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    interpreter = os.environ.get("PYMESOS_PYTHON", "python3.10")
    venv = tmp_path_factory.mktemp("pymesos")
    if subprocess.run(["env", interpreter, "-m", "venv", venv], check=False).returncode:
        pytest.skip(f"{interpreter} does not run; set PYMESOS_PYTHON to a Python 3.10")
    subprocess.run([venv / "bin/pip", "install", "--quiet", "pymesos==0.3.15"], check=True)
    return venv / "bin/python"


def test_tasks_run_to_their_end(cluster, python):
    cluster.add_agent("cpus:2;mem:1024")
    command = [python, FRAMEWORK, "scheduler", cluster.master.address, "5"]
    result = subprocess.run(command, stdout=subprocess.PIPE, timeout=3 * TIMEOUT, check=True)
    assert json.loads(result.stdout) == {
        "states": {str(number): ["TASK_RUNNING", "TASK_FINISHED"] for number in range(5)},
        "squares": {str(number): number**2 for number in range(5)},
        "echo": "hello",
    }
    becomes(cluster.master.frameworks, {})
