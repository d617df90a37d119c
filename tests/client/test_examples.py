"""Runs the programs in examples/ and in docs/guides/writing-a-framework.md, as a user would, on one cluster."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from cli.test_docs import blocks, matches
from harness.waiting import TIMEOUT, eventually
from offerd.testing import Cluster

ROOT = Path(__file__).parents[2]
SECTIONS = {
    section.splitlines()[0]: section
    for section in (ROOT / "docs" / "guides" / "writing-a-framework.md").read_text().split("\n## ")
    if "```python" in section
}


@pytest.fixture(scope="module")
def shared():
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}  # For `python3`.
    with Cluster(agents=2, agent_flags={"executor_environment_variables": variables}) as cluster:
        cluster.add_agent("cpus:1;mem:256;disk:0")
        yield cluster


class Program:
    def __init__(self, process):
        self.process, self.lines = process, []
        self.reader = threading.Thread(target=lambda: [self.lines.append(line) for line in process.stdout])
        self.reader.start()

    def find(self, pattern, count=1):
        def found():
            return hits if len(hits := re.findall(pattern, "".join(self.lines))) >= count else None

        return eventually(found, 2 * TIMEOUT, lambda: "".join(self.lines))

    def output(self, exit_code=0):
        assert self.process.wait(3 * TIMEOUT) == exit_code, "".join(self.lines)
        self.reader.join()
        return "".join(self.lines)

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        assert "Traceback" not in self.output()


@pytest.fixture
def start(shared, tmp_path):
    def start(program, *arguments):
        process = subprocess.Popen(
            [sys.executable, ROOT / "examples" / program, *arguments],
            cwd=tmp_path,
            env=os.environ | {"OFFERD_MASTER": shared.address},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return Program(process)

    with contextlib.ExitStack() as stack:
        yield start


def test_batch(start):
    assert start("batch.py", "10000", "--parts=3").output().endswith("There are 1229 primes below 10000.\n")


def test_workers(start):
    workers = start("workers.py", "--count=2")
    addresses = workers.find(r"listens at (\S+):(\d+)", 2)
    assert len(set(addresses)) == 2
    with socket.create_connection(addresses[0]) as link:
        link.sendall(b"to be or not to\n")
    workers.find('Top words on .*"to": 2')
    workers.interrupt()


def test_database(start):
    start("database.py", "create", "create table notes as select 'kept' as text").output()
    assert start("database.py", "query", "select text, 1 from notes").output() == "kept|1\n"
    assert "exists already" in start("database.py", "create").output(1)
    start("database.py", "destroy").output()
    assert "No connected agent has" in start("database.py", "query").output(1)


def test_gang(start):
    members, total = start("gang.py", "--count=3").output().splitlines()
    assert (sorted(members.split()[1:]), total) == (["127.0.0.1", "127.0.0.2", "127.0.0.3"], "Sum: 6")


@pytest.mark.parametrize("title", SECTIONS)
def test_manual(start, tmp_path, title):
    """A block whose first line names a file is saved under that name. The last is run, and prints the `text` block."""
    for code in blocks(SECTIONS[title], "python"):
        program = tmp_path / (named[1] if (named := re.match(r"# (\S+\.py)\n", code)) else "program.py")
        program.write_text(code)
    [expected] = blocks(SECTIONS[title], "text")
    output = start(program).output()
    assert matches(expected, output), output
