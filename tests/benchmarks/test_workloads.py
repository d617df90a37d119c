"""Each workload checks what the master did, so one that runs to its end on a tiny cluster still works."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

VERSUS = Path(__file__).resolve().parents[2] / "benchmarks" / "versus.py"


@pytest.mark.parametrize(
    "workloads",
    [
        "churn_json churn_v0 one_call one_task groups volumes constraints fragments",
        "subscribers metrics large acls losses full soak",
    ],
    ids=["churn", "others"],
)
def test_workloads_run_to_their_end(workloads):
    command = [sys.executable, VERSUS, *workloads.split(), "--scale=0.01", "--minutes=0", "--json", "--peers"]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"VERSUS_PATIENCE": "120"})
    assert run.returncode == 0, run.stderr
    assert {json.loads(line)["workload"] for line in run.stdout.splitlines()} == set(workloads.split())
