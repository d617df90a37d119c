import os
import subprocess
import sys

import pytest

from offerd.simulator.faults import run
from offerd.simulator.faults.run import run_seed


def simulate(*arguments, **environment):
    command = [sys.executable, "-m", "offerd.simulator", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_the_guarantees_hold_through_faults(first):
    for seed in range(first, first + 20):
        failure = run_seed(seed).failure
        assert not failure, f"{failure}\nFor the trace: python -m offerd.simulator --trace {seed}"


@pytest.mark.parametrize("seed", [171, 367, 4042, 4286, 6142, 7094, 31404, 107916, 109413])
def test_seeds_that_have_found_faults(seed):
    assert not run_seed(seed).failure


def test_only_a_long_run_may_take_many_steps(monkeypatch):
    monkeypatch.setattr(run, "MAX_STEPS", 2000)
    outcome = run_seed(1, fault_seconds=400)
    assert (outcome.failure, outcome.steps > run.MAX_STEPS) == ("", True)
    monkeypatch.setattr(run, "MAX_STEPS", 20)
    assert run_seed(1).failure == "the run does not come to an end"


def test_a_seed_gives_the_same_run_in_any_process():
    outcome = run_seed(7, fault_seconds=60, traced=True)
    assert any("DIES" in line for line in outcome.trace)
    for hash_seed in "12":
        printed = simulate("--trace", "7", "--storm", "60", PYTHONHASHSEED=hash_seed).stdout
        assert printed.splitlines() == [*outcome.trace, "Seed 7: passed"]


def test_a_long_run_is_one_command():
    finished = simulate("--seeds", "3", "--first", "100", "--jobs", "2")
    assert finished.returncode == 0
    assert finished.stdout.startswith("3 of 3 seeds passed")
