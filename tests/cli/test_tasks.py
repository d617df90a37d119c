"""`offerd exec` and `offerd logs`, and what `offerd run` gives a task."""

import fcntl
import os
import select
import signal
import struct
import termios

import pytest

from agent.tasks import WAIT_FOR_GO, command_task, sandbox, start
from harness.cluster import is_running
from harness.waiting import TIMEOUT, becomes


@pytest.fixture
def running(cluster, terminal):
    terminal.use(cluster.master.address)
    agent, framework = cluster.add_agent(), cluster.subscribe()
    start(framework, agent, "web.1", "sleep 100")
    return agent, framework


def test_exec_passes_on_streams_and_exit_codes(running, terminal, tmp_path):
    done = terminal.run("exec", "-e", "A=a b", "web", "--", "sh", "-c", "cat; echo $A; echo err >&2; exit 7")
    assert (done.stdout, done.stderr, done.returncode) == ("a b\n", "err\n", 7)
    (tmp_path / "input").write_bytes(data := bytes(range(256)) * 20_000)
    with (tmp_path / "input").open() as file:
        assert terminal.run("exec", "-i", "web.1", "cat", stdin=file, text=False).stdout == data
    assert [terminal.run("exec", "web", program).returncode for program in ("absent", "./stdout")] == [127, 126]

    waiting = terminal.start("exec", "web", "sh", "-c", "trap 'echo caught' INT; echo $$; while :; do sleep 1; done")
    pid = int(waiting.stdout.readline())
    waiting.send_signal(signal.SIGINT)
    assert waiting.stdout.readline() == b"caught\n"
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(20) == 130
    becomes(lambda: is_running(pid), False)


def test_exec_lends_its_terminal_and_restores_it(running, terminal):
    ours, theirs = os.openpty()

    def resize(rows):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, 90, 0, 0))

    def expect(text, seen=b""):
        while text not in seen:
            assert select.select([ours], [], [], TIMEOUT)[0], seen
            seen += os.read(ours, 1000)

    resize(20)
    before = termios.tcgetattr(theirs)
    script = "trap 'stty size' WINCH; stty size; while :; do sleep 0.05; done"
    process = terminal.start("exec", "-it", "web", "sh", "-c", script, stdin=theirs, stdout=theirs)
    expect(b"20 90\r\n")
    resize(33)
    process.send_signal(signal.SIGWINCH)
    expect(b"33 90\r\n")
    os.write(ours, b"\x03")
    assert (process.wait(20), termios.tcgetattr(theirs)) == (130, before)
    os.close(ours)
    os.close(theirs)


def test_task_is_named_without_doubt(running, terminal):
    agent, framework = running
    framework.launch(agent, command_task(agent, "web.2", "true"))
    framework.update("web.2", state="TASK_FINISHED")
    assert terminal.run("exec", "web", "true").returncode == 0  # Only one of the two is live.
    start(framework, agent, "web.3", "sleep 100")
    for task, words in (("web", "matches 2 tasks"), ("db", "knows no task"), ("web.2", "TASK_FINISHED")):
        done = terminal.run("exec", task, "true")
        assert (done.returncode, words in done.stderr) == (125, True), done.stderr


def test_logs_come_in_order_across_rotations_and_after_the_end(cluster, terminal):
    terminal.use(cluster.master.address)
    agent = cluster.add_agent(container_log_max_size="4KB", container_log_max_files=200)
    framework = cluster.subscribe()
    start(framework, agent, "t", f"seq 5000; {WAIT_FOR_GO}; seq 5001 60000; echo end >&2")
    lines = "".join(f"{n}\n" for n in range(1, 60001))
    follower = terminal.start("logs", "-f", "t", text=True)
    first = "".join(follower.stdout.readline() for _ in range(5000))
    (sandbox(agent, framework, "t") / "go").touch()
    assert (first + follower.stdout.read(), follower.stderr.read(), follower.wait()) == (lines, "end\n", 0)
    framework.update("t", state="TASK_FINISHED")
    assert terminal.run("logs", "t").stdout == lines

    (log := sandbox(agent, framework, "t") / "stdout").unlink()
    log.symlink_to(agent.log)
    refused = terminal.run("logs", "t")
    assert (refused.returncode, refused.stdout, "special file" in refused.stderr) == (7, "", True)


def test_run_fetches_sets_variables_and_retries(terminal, tmp_path):
    (tmp_path / "job").write_text("#!/bin/sh\necho $A $OFFERD_TASK_RETRY\nexit $((2 - OFFERD_TASK_RETRY))\n")
    terminal.environment["A"] = "own"
    done = terminal.run("run", "--local", "--fetch=job", "--env=A", "--retries=5", "./job", cwd=tmp_path)
    assert (sorted(done.stdout.splitlines()), done.returncode) == (["own 0", "own 1", "own 2"], 0)
    assert done.stderr.count("Trying again") == 2
    assert terminal.run("run", "--local", "--retries=1", "sh", "-c", "echo x; exit 4").returncode == 4
