import json
import random
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness.cluster import OFFERD, is_running
from harness.waiting import TIMEOUT, becomes, eventually

from .support import give_back_all_offers


@pytest.fixture
def agent(cluster, terminal):
    terminal.use(cluster.master.address)
    return cluster.add_agent(attributes="rack:r1")


def tasks_by_role(cluster):
    tasks = cluster.master.query("GET_TASKS").get("tasks", [])
    return Counter(task["resources"][0]["allocation_info"]["role"] for task in tasks)


def test_arguments_reach_the_program_as_given(terminal, agent):
    result = terminal.run("run", "printf", "[%s]", "$HOME", "a b", "", "--count", "--", "é;*")
    assert (result.returncode, result.stdout, result.stderr) == (0, "[$HOME][a b][][--count][--][é;*]", "")


def test_exit_codes(terminal, agent):
    result = terminal.run("run", "sh", "-c", "echo out; echo err >&2; exit 3")
    assert (result.returncode, result.stdout, result.stderr) == (3, "out\n", "err\n")
    assert terminal.run("run", "sh", "-c", "kill -TERM $$").returncode == 128 + signal.SIGTERM

    result = terminal.run("run", "--count=6", "sh", "-c", "echo ran; test $OFFERD_TASK_INDEX != 1")
    assert (result.returncode, result.stdout) == (1, "ran\n" * 6)
    assert "1 of 6 tasks failed" in result.stderr

    result = terminal.run("run", "no-such-program")
    assert result.returncode != 0
    assert "no-such-program" in result.stderr


def test_a_program_that_cannot_start_names_the_remedy(terminal, agent, tmp_path):
    for name, text in {"windows": b"#!/bin/sh\r\ntrue\r\n", "foreign": b"#!/bin/absent\n"}.items():
        (tmp_path / name).write_bytes(text)
        (tmp_path / name).chmod(0o755)
    cases = {
        tmp_path / "windows": "line ends",
        tmp_path / "foreign": "/bin/absent",
        "./job": "--upload or --fetch",
        "ls -l": "sh -c",
    }
    for program, words in cases.items():
        assert words in terminal.run("run", program).stderr


def test_a_run_imports_nothing_slow_that_it_does_not_use(terminal, agent):
    terminal.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = terminal.run("run", "true").stderr
    assert "offerd.client.scheduler.matcher" in imported
    assert not re.findall(r"uvloop|wire\.codec|local\.cluster|rich|structlog|kazoo", imported)


def test_large_binary_output_arrives_whole(terminal, agent, tmp_path):
    data = random.Random(1).randbytes(5_000_000)
    (tmp_path / "data").write_bytes(data)
    assert terminal.run("run", "cat", tmp_path / "data", text=False).stdout == data


def test_lines_of_different_tasks_are_not_torn(terminal, agent):
    script = """
import os, time
for _ in range(3):
    for piece in [os.environ["OFFERD_TASK_INDEX"] * 70_000] * 2 + ["\\n"]:
        print(end=piece, flush=True)
        time.sleep(0.06)
"""
    result = terminal.run("run", "--count=3", sys.executable, "-c", script)
    assert Counter(result.stdout.splitlines()) == {digit * 140_000: 3 for digit in "012"}


def test_a_closed_pipe_ends_the_job_quietly(terminal, cluster, agent):
    run = terminal.start("run", "sh", "-c", "while echo $$; do sleep 0.01; done")
    pid = int(run.stdout.readline())
    run.stdout.close()
    assert (run.wait(TIMEOUT), run.stderr.read()) == (128 + signal.SIGPIPE, b"")
    assert not is_running(pid)


def test_a_closed_stdout_is_like_dev_null(terminal, agent):
    assert terminal.run("-c", '"$@" >&-', "sh", *OFFERD, "run", "echo", "hello", program=["sh"]).returncode == 0


def test_an_interrupt_ends_a_job_whose_reader_has_stopped(terminal, cluster, agent):
    run = terminal.start("run", "sh", "-c", "seq 200000; sleep 600")
    run.stdout.readline()
    run.send_signal(signal.SIGINT)
    assert run.wait(TIMEOUT) == 128 + signal.SIGINT
    assert cluster.master.frameworks() == {}


def test_output_that_cannot_be_written_is_an_error(terminal, agent):
    terminal.environment.pop("PYTHONUNBUFFERED", None)  # With that set, the last flush would fail too.
    with Path("/dev/full").open("wb") as full:
        result = terminal.run("run", "echo", "hello", stdout=full)
    assert result.returncode == 125
    assert result.stderr == "offerd run: Cannot write the tasks' output: No space left on device.\n"


def test_an_interrupt_kills_the_tasks_and_shows_their_final_output(terminal, cluster, agent):
    script = "trap 'echo bye; exit' TERM; echo $$; while :; do sleep 0.05; done"
    run = terminal.start("run", "--count=9", "sh", "-c", script, bufsize=0)
    pids = [int(run.stdout.readline()) for _ in range(4)]
    run.send_signal(signal.SIGINT)
    assert run.communicate(timeout=TIMEOUT)[0] == b"bye\n" * 4
    assert run.returncode == 128 + signal.SIGINT
    assert not any(map(is_running, pids))
    assert cluster.master.frameworks() == {}


@pytest.mark.parametrize("agents", [["cpus:8"], ["cpus:4", "cpus:4"]])
def test_two_jobs_settle_at_their_weights(terminal, cluster, agents):
    terminal.use(cluster.start_master(weights="light=1,heavy=3").address)
    for role in ("light", "heavy"):
        terminal.start("run", "--role", role, "--count=1000", "sleep", "600", stderr=subprocess.DEVNULL)
    for role in ("light", "heavy"):
        eventually(lambda role=role: "request" in terminal.run("why", role, "--json").stdout)
    for cpus in agents:
        cluster.add_agent(f"{cpus};mem:8192")
    becomes(lambda: tasks_by_role(cluster), {"light": 2, "heavy": 6})


def test_a_job_that_came_first_gives_way_as_its_tasks_end(terminal, cluster):
    terminal.use(cluster.start_master(weights="light=1,heavy=3").address)
    cluster.add_agent("cpus:8;mem:8192")
    terminal.start("run", "--role=light", "--count=1000", "sleep", "0.5")
    becomes(lambda: tasks_by_role(cluster), {"light": 8})
    terminal.start("run", "--role=heavy", "--count=1000", "sleep", "0.5")
    for _ in range(3):
        becomes(lambda: tasks_by_role(cluster), {"light": 2, "heavy": 6})


def test_a_job_too_large_says_so_and_starts_when_an_agent_joins(terminal, cluster):
    terminal.use(cluster.master.address)
    cluster.add_agent("cpus:1;mem:1024")
    run = terminal.start("run", "--mem=2G", "--name=big", "echo", "done", text=True)
    assert "needs mem:2G, and no agent is large enough: the largest has mem:1G" in run.stderr.readline()
    explanation = terminal.run("why", "big").stdout
    assert "needs mem:2G" in explanation
    assert "mem:1G" in explanation
    assert json.loads(terminal.run("why", "big", "--json").stdout)["subjects"][0]["reasons"][0]["code"] == "too_large"
    cluster.add_agent("cpus:1;mem:4096")
    assert run.communicate(timeout=TIMEOUT)[0] == "done\n"


def test_a_wait_at_the_limit_is_explained(terminal, cluster, agent):
    assert terminal.run("quota", "web", "--limit", "cpus:1").returncode == 0
    run = terminal.start("run", "--role=web", "--count=2", "sleep", "600", text=True)
    assert "limit" in run.stderr.readline()


def test_a_wait_is_explained_by_options_and_not_by_calls(terminal, cluster):
    agent = cluster.add_agent("cpus:2;mem:512")
    cluster.add_agent("cpus:2;mem:512;gpus:1")
    other = cluster.subscribe()
    terminal.use(cluster.master.address)
    other.run(agent, "half")
    give_back_all_offers(cluster, other)
    line = terminal.start("run", "--prefer=unreserved", "--cpus=2", "true", text=True).stderr.readline()
    assert "--gpus" in line
    assert "REVIVE" not in line


def test_constraints_and_gpus_choose_the_agent(terminal, cluster, agent):
    cluster.add_agent(attributes="rack:r2")
    cluster.add_agent("cpus:1;mem:512;gpus:1")
    for flags, host in [
        ("--constraint=rack=r2", "agent2"),
        ("--constraint=rack!=r2", "agent1"),
        ("--gpus=1", "agent3"),
    ]:
        assert terminal.run("run", flags, "printenv", "OFFERD_HOST").stdout == f"{host}.localhost\n"


def test_a_job_outlives_restarts_of_both_daemons(terminal, cluster, agent, tmp_path):
    script = f"echo before; until test -e {tmp_path}/go; do sleep 0.05; done; echo after; exit 7"
    run = terminal.start("run", "sh", "-c", script, bufsize=0)
    assert run.stdout.readline() == b"before\n"
    cluster.master.restart()
    agent.restart()
    (tmp_path / "go").touch()
    assert (run.communicate(timeout=TIMEOUT)[0], run.returncode) == (b"after\n", 7)


def test_why_names_what_it_does_not_know(terminal, agent):
    result = terminal.run("why", "no such&thing")
    assert (result.returncode, result.stderr.count("\n")) == (5, 1)
    assert "no such&thing" in result.stderr
