"""`offerd run` prints what a task writes after it has changed its own log."""

import subprocess

import pytest

from harness.cluster import OFFERD
from harness.waiting import TIMEOUT


@pytest.mark.parametrize("count", [1, 2])
def test_run_follows_a_log_that_is_truncated_and_removed(tmp_path, count):
    steps = [("", "the first line"), (": > stdout", "shorter"), ("rm stdout", "longer than all that came before")]
    wait = f"until [ -e {tmp_path}/{{}} ]; do sleep 0.02; done"
    script = "; ".join(f"{step or ':'}; echo {line}; {wait.format(at)}" for at, (step, line) in enumerate(steps))
    command = ["timeout", str(TIMEOUT), *OFFERD, "run", "--local", f"--count={count}", "--cpus=0.1", "--mem=32"]
    with subprocess.Popen([*command, "--", "sh", "-c", script], stdout=subprocess.PIPE, text=True) as run:
        for at, (_, line) in enumerate(steps):
            assert [run.stdout.readline() for _ in range(count)] == [f"{line}\n"] * count
            (tmp_path / str(at)).touch()
        assert (run.stdout.read(), run.wait()) == ("", 0)
