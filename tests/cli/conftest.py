import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness.cluster import OFFERD, processes_under
from harness.waiting import TIMEOUT
from offerd.testing import Cluster


class Terminal:
    """Runs `offerd` commands with a temporary directory of their own, and stops those that are left."""

    def __init__(self, scratch):
        self.scratch = scratch
        self.environment = {**os.environ, "TMPDIR": str(scratch), "OFFERD_MASTER": "127.0.0.1:0"}
        self._started = []

    def use(self, address):
        self.environment["OFFERD_MASTER"] = address

    def start(self, *arguments, program=OFFERD, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*program, *map(str, arguments)]
        self._started.append(subprocess.Popen(command, env=self.environment, start_new_session=True, **options))
        return self._started[-1]

    def run(self, *arguments, text=True, **options):
        process = self.start(*arguments, text=text, **options)
        stdout, stderr = process.communicate(timeout=3 * TIMEOUT)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def start_local(self, *arguments):
        process = self.start("local", "--port=0", *arguments, text=True)
        announcement = process.stdout.readline()
        assert announcement, process.stderr.read()
        self.use(announcement.partition(" at ")[2].partition(",")[0])
        return process

    def leftovers(self):
        return [*self.scratch.iterdir(), *processes_under(self.scratch)]

    def close(self):
        for process in reversed(self._started):
            with process:
                process.send_signal(signal.SIGTERM)
                try:
                    if "run" in process.args:  # `offerd run` would wait for a master that the test has stopped.
                        process.send_signal(signal.SIGINT)
                    process.wait(TIMEOUT)
                finally:
                    process.kill()


@pytest.fixture(scope="module")
def jobs_cluster():
    """A cluster with the jobs framework, whose tasks find `python3`."""
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    with Cluster(agents=1, agent_flags={"executor_environment_variables": variables}) as cluster:
        yield cluster


@pytest.fixture
def terminal():
    with tempfile.TemporaryDirectory() as scratch:
        terminal = Terminal(Path(scratch))
        yield terminal
        terminal.close()
