"""A failure in the middle of a change: the change is finished, or the daemon stops with none of it stored."""

import contextlib
import os
import select
import subprocess
import sys

import pytest

from harness import wire
from harness.cluster import OFFERD
from harness.waiting import TIMEOUT, becomes, eventually

WITH_FULL_STDERR = ["sh", "-c", 'exec "$@" 2>/dev/full', "sh", *OFFERD]
WITH_CLOSED_PIPE = [
    sys.executable,
    "-c",
    "import os, sys; reader, writer = os.pipe(); os.dup2(writer, 2); os.execv(sys.argv[1], sys.argv[1:])",
    *OFFERD,
]
FAILING_AFTER_A_WRITE = """
import sys
from offerd.cli import main
from offerd.master.registry.tables import Table

def put(table, key, message, put=Table.put_encoded):
    put(table, key, message)
    if key == b"second":
        raise KeyError("planted")

Table.put_encoded = put
sys.exit(main())
"""
FAILING_IN_A_TIMER = """
import sys
from offerd.cli import main
from offerd.daemons.shell import Shell

async def serve(shell, *arguments, serve=Shell.serve):
    async def chore():
        raise KeyError("planted")

    {}
    await serve(shell, *arguments)

Shell.serve = serve
sys.exit(main())
"""


@pytest.mark.parametrize("command", [WITH_FULL_STDERR, WITH_CLOSED_PIPE], ids=["full disk", "closed pipe"])
def test_a_framework_times_out_whole_while_no_log_can_be_written(cluster, command):
    master, agent = cluster.start_master(command=command), cluster.add_agent(command=command)
    framework = cluster.subscribe(failover_timeout=0.1)
    framework.run(agent, "t")
    framework.close()
    eventually(lambda: not agent.query("GET_EXECUTORS").get("executors"))
    assert [it["id"] for it in master.get("/state")["completed_frameworks"]] == [framework.id]
    becomes(master.task_states, {})
    for daemon in (agent, master):
        daemon.process.terminate()
        assert daemon.process.wait(TIMEOUT) == 0


def test_an_error_keeps_its_exit_code_when_it_cannot_be_printed():
    assert subprocess.run([*WITH_FULL_STDERR, "master", "--no-such-flag"], timeout=TIMEOUT).returncode == 1


def test_the_log_counts_the_lines_that_it_lost(tmp_path):
    program = """
import resource, structlog
from offerd.daemons.logs import configure_logs
configure_logs("INFO", "logfmt")
for size in (10, 10, 10, resource.RLIM_INFINITY, resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    structlog.get_logger().info("tick")
"""
    with (tmp_path / "log").open("wb") as log:
        subprocess.run([sys.executable, "-B", "-c", program], stderr=log, check=True)
    cut_short, first, second = (tmp_path / "log").read_text().splitlines()
    assert (len(cut_short), first.split()[2:], second.split()[2:]) == (
        10,
        ["event=tick", "lost_lines=3"],
        ["event=tick"],
    )


def test_a_log_that_nobody_reads_holds_nothing_up_and_every_lost_agent_is_logged():
    program = """
import sys, structlog
from offerd.daemons.logs import configure_logs
configure_logs("INFO", "logfmt")
for _ in range(5000):
    structlog.get_logger().warning("agent lost")
print(flush=True)
sys.stdin.readline()
structlog.get_logger().info("last")
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as logger:
        try:
            assert select.select([logger.stdout], [], [], TIMEOUT)[0]
            written = os.read(logger.stderr.fileno(), 1 << 24).count(b"agent lost")
            assert f"lost_lines={5000 - written}".encode() in logger.communicate(b"\n", TIMEOUT)[1]
        finally:
            logger.kill()


def test_an_exception_in_a_call_stops_the_master_and_stores_none_of_the_call(cluster):
    master = cluster.start_master(command=[sys.executable, "-c", FAILING_AFTER_A_WRITE])
    assert master.set_weights({"earlier": 2}) == 200
    with contextlib.suppress(*wire.BROKEN):
        assert master.set_weights({"first": 2, "second": 2, "third": 2}) == 500
    assert master.process.wait(TIMEOUT) == 1
    assert "KeyError: 'planted'" in master.log.read_text()
    assert "internal error" in master.log.read_text().splitlines()[-1]
    master.start()
    assert master.query("GET_WEIGHTS")["weight_infos"] == [{"role": "earlier", "weight": 2}]


@pytest.mark.parametrize(
    "start",
    [
        "shell.clock.call_later(0, {}.pop, 'planted')",
        "shell.clock.call_soon(lambda: {}['planted'])",
        "shell.run_in_background(chore())",
    ],
    ids=["timer", "deferred work", "chore"],
)
def test_an_exception_outside_a_call_stops_the_daemon(tmp_path, start):
    command = [sys.executable, "-c", FAILING_IN_A_TIMER.format(start), "master", "--port=0", f"--work_dir={tmp_path}"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert (ended.returncode, "KeyError: 'planted'" in ended.stderr) == (1, True)
