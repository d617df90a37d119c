"""The cases run through a real master, at sizes that are already read, carried out and rendered in slices."""

import subprocess
import sys
from pathlib import Path

LIMITS = Path(__file__).resolve().parents[2] / "benchmarks" / "limits.py"
CASES = ["v0_pipelining", "operator_reserves"]


def test_cases_run_to_their_end():
    run = subprocess.run([sys.executable, LIMITS, *CASES, "--scale=0.25", "--no-tenth"], capture_output=True, text=True)
    assert run.stdout.splitlines()[-1].startswith("The longest turn"), run.stderr
    assert {line.split()[0] for line in run.stdout.splitlines()[1:-1]} == set(CASES)
