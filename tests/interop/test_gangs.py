"""The examples for PyTorch and MPI, with the real packages, on two agents."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from harness.waiting import eventually
from offerd.testing import Cluster

from . import installs

pytestmark = pytest.mark.interop
EXAMPLES = Path(__file__).parents[2] / "examples"
PATIENCE = 300


@pytest.fixture
def command(tmp_path):
    """Runs `offerd` from a wheel, and returns its output."""
    program = installs.from_wheel(tmp_path / "venv") / "offerd"

    def run(cluster, line, folder="."):
        environment = os.environ | {"OFFERD_MASTER": cluster.address}
        result = subprocess.run(
            [program, *line.split()], cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def cluster_with(*requirements):
    variables = {"PATH": f"{installs.environment('3.11', *requirements)}:{os.defpath}"}
    return Cluster(agents=2, resources="cpus:2;mem:2G", agent_flags={"executor_environment_variables": variables})


def test_training_loses_a_member_and_goes_on_from_its_checkpoint(command, tmp_path):
    checkpoint = tmp_path / "model.pt"
    with cluster_with("torch==2.13.0", "numpy") as cluster:
        options = "--name fit --gang --torch --count 2 --one-per hostname --mem 1G --retries 1 --upload ."
        command(cluster, f"submit {options} -- python3 train.py {checkpoint} --pause 0.1", EXAMPLES / "torch")
        eventually(checkpoint.exists, PATIENCE)
        tasks = json.loads(command(cluster, "ps --json"))
        assert len({task["agent_id"] for task in tasks}) == 2
        command(cluster, f"kill {tasks[0]['id']} --yes")
        command(cluster, "wait fit")
        log = command(cluster, "logs fit")
    starts = re.findall(r"Rank (\d) of 2 starts after epoch ([1-9]\d*)", log)
    assert sorted(rank for rank, _ in starts) == ["0", "1"]
    assert starts[0][1] == starts[1][1]
    assert "y = 3.00 x + 1.00" in log


def test_an_mpi_program(command):
    with cluster_with("mpi4py", "mpich") as cluster:
        line = "run --gang --count 4 --ports 1 --mem 512 --upload . -- python3 launch.py python3 pi.py"
        assert "4 ranks: pi = 3.14159265" in command(cluster, line, EXAMPLES / "mpi")
