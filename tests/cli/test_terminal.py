"""What only a terminal or a shell shows: questions, progress, tables that fit, and completion."""

import contextlib
import fcntl
import os
import re
import select
import shlex
import shutil
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from agent.tasks import start
from harness.cluster import OFFERD, Cluster
from harness.waiting import TIMEOUT
from offerd.cli.exits import Exit

from .support import give_back_all_offers

LONG_NAME = "名前" * 40
# Like a login, this program makes the terminal the controlling one of a new session.
IN_SESSION = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("shared"))) as cluster:
        cluster.agent, cluster.site = cluster.add_agent(), cluster.subscribe("eng/web", name=LONG_NAME)
        for name in ("web.1", "web.2"):
            start(cluster.site, cluster.agent, name, "trap '' TERM; sleep 600")
        give_back_all_offers(cluster, cluster.site)
        cluster.environment = {**os.environ, "OFFERD_MASTER": cluster.master.address, "TERM": "xterm", "NO_COLOR": ""}
        yield cluster


class Screen:
    def __init__(self, cluster, line, columns=80):
        self.ours, theirs = os.openpty()
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
        command = [sys.executable, "-ISc", IN_SESSION, *OFFERD, *shlex.split(line)]
        self.process, self.seen = subprocess.Popen(command, stdin=theirs, env=cluster.environment), b""
        os.close(theirs)

    def expect(self, text):
        while text.encode() not in self.seen:
            assert select.select([self.ours], [], [], TIMEOUT)[0], self.seen
            self.seen += os.read(self.ours, 4096)

    def type(self, text):
        os.write(self.ours, text.encode())

    def finish(self):
        with contextlib.suppress(OSError):  # The command's side of the terminal has closed.
            self.expect("\0")
        os.close(self.ours)
        return self.process.wait(TIMEOUT)

    @property
    def lines(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.seen.decode()).splitlines()


def test_a_table_fits_and_keeps_what_one_types_next(shared):
    screen = Screen(shared, "ps", columns=110)
    assert screen.finish() == 0
    assert b"\x1b[32mrunning\x1b[0m" in screen.seen
    heading, row, _ = screen.lines
    assert row.startswith("web.2") and "名…" in row.replace("前…", "名…")
    assert len(heading) <= 110 and heading.index("ROLE") == row.index("eng/web") + sum(map(row.count, "名前"))
    narrow = Screen(shared, "ps", columns=40)
    assert narrow.finish() == 0
    assert max(map(len, narrow.lines)) <= 40 and narrow.lines[0].split() == ["ID", "STATE", "AGENT", "AGE"]


@pytest.mark.parametrize(("keys", "code"), [("\n", Exit.NOT_CONFIRMED), ("\x04", Exit.NOT_CONFIRMED), ("\x03", 130)])
def test_anything_but_yes_changes_nothing(shared, keys, code):
    screen = Screen(shared, "kill web.1")
    screen.expect("[y/N]")
    screen.type(keys)
    assert screen.finish() == code
    assert b"Traceback" not in screen.seen and shared.master.task_states()["web.1"] == "TASK_RUNNING"


def test_run_shows_progress_between_whole_lines(shared, tmp_path):
    script = f"echo out $OFFERD_TASK_INDEX; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo end"
    screen = Screen(shared, f"run --count 2 --cpus 0.1 sh -c '{script}'")
    screen.expect("2 running")
    (tmp_path / "go").touch()
    assert screen.finish() == 0
    assert sorted(line for line in screen.lines if line and "/2" not in line) == ["end", "end", "out 0", "out 1"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("offerd re", "reactivate registry remove reserve resubmit resume"),
        ("offerd kill --g", "--grace"),
        ("offerd logs w", "web.1 web.2"),
        ("offerd drain a", "agent1.localhost"),
        ("offerd run --role eng/", "eng/web"),
        ("offerd master --work", "--work_dir"),
        ("offerd ps --master 127.0.0.1:0 w", ""),
    ],
)
def test_bash_completes(shared, line, expected):
    script = (
        f'eval "$(offerd completion bash)"; COMP_LINE={shlex.quote(line)} COMP_POINT={len(line)}; '
        '$(complete -p offerd | grep -o "_python[a-z_]*") offerd 2>&1; echo "${COMPREPLY[@]}"'
    )
    assert sorted(in_shell(shared, "bash", script).splitlines()[-1].split()) == expected.split()


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
def test_fish_completes(shared):
    answer = in_shell(shared, "fish", "offerd completion fish | source; complete -C 'offerd kill we'")
    assert answer.split() == ["web.1", "running", "web.2", "running"]


def in_shell(cluster, shell, script):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = cluster.environment | {"PATH": path, "HOME": str(cluster.directory)}
    return subprocess.check_output([shell, "-c", script], env=environment, text=True, timeout=TIMEOUT)


def test_yes_kills_and_a_drain_shows_progress(shared):
    screen = Screen(shared, "kill web.1 --grace 0")
    screen.expect("[y/N]")
    screen.type("Y\n")
    assert screen.finish() == 0
    shared.site.update("web.1", state="TASK_KILLED")

    shared.agent.pause()
    screen = Screen(shared, "drain agent1 --yes --grace 0")
    screen.expect("0/1")
    shared.agent.resume()
    assert screen.finish() == 0
    assert screen.lines[-1].startswith("Drained agent1")


def test_a_listing_imports_nothing_slow(shared):
    """Each of these would take a good part of the time that `offerd ps` needs in all."""
    command = [sys.executable, "-X", "importtime", *OFFERD[1:], "ps"]
    imported = subprocess.run(command, env=shared.environment, capture_output=True, text=True, check=True).stderr
    assert "offerd.client.operator.operator" in imported
    assert not re.findall(r"aiohttp|_pb2|rich|structlog|argcomplete|kazoo", imported)


@pytest.mark.parametrize(("command", "unwanted"), [("kill", "_pb2"), ("exec", r"offerd\.client\.jobs")])
def test_naming_a_jobs_task_imports_nothing_that_describes_jobs(command, unwanted):
    line = [sys.executable, "-X", "importtime", *OFFERD[1:], command, "--help"]
    imported = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert "offerd.client.workloads.client" in imported
    assert not re.findall(unwanted, imported)
