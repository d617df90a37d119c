"""A task's stdout and stderr are pipes, and every byte of them reaches its logs."""

import resource
import signal
import sys
from pathlib import Path

import psutil
import pytest

from offerd.runtime.sandboxes.logs import LogReader

from .machine import needs_root, shell

WAIT = "until [ -e go ]; do sleep 0.01; done"


def numbers(last):
    return "".join(f"{n}\n" for n in range(1, last + 1))


@pytest.mark.parametrize("user", [None, pytest.param("nobody", marks=needs_root)])
def test_reopening_a_stream_loses_nothing(machine, user):
    script = "seq 1000; echo a > /dev/stdout; echo b; echo c >&2; echo d | tee /dev/stderr; test -p /dev/stdout"
    assert machine.ended(key := machine.launch(script, user=user)).status == 0
    assert (machine.read(key), machine.read(key, "stderr")) == (numbers(1000) + "a\nb\nd\n", "c\nd\n")


@needs_root
def test_task_that_changes_its_user_may_reopen_its_streams(machine):
    assert machine.run("setpriv --reuid=65534 sh -c 'echo a > /dev/stdout'") == "a\n"


def test_all_output_is_there_when_the_end_is_reported(machine):
    keys, sizes = [machine.open() for _ in range(20)], {}

    class Measuring(dict):
        def update(self, reports):
            sizes.update({key: (machine.sandbox(key) / "stdout").stat().st_size for key in reports})
            super().update(reports)

    machine.reports = Measuring()
    for key in keys:
        machine.host.launch(machine.runs[key][0], shell("exec head -c 300000 /dev/zero"))
    machine.until(lambda: all(key in machine.reports and not machine.reports[key].running for key in keys))
    assert set(sizes.values()) == {300000}
    assert list((machine.work_dir / "supervisor/pipes").iterdir()) == []


@pytest.mark.parametrize(
    "change",
    [
        "rm stdout",
        ": > stdout",
        "mv stdout old",
        "touch new; mv new stdout",
        "rm stdout; ln -s $VICTIM stdout",
        "rm stdout; mkfifo stdout",
        "rm stdout; mkdir stdout",
        "rm stdout; chmod 500 .",
    ],
)
def test_output_follows_a_log_that_the_task_changes(machine, public, change):
    (victim := public / "victim").write_text("untouched")
    after = "x" * 100
    key = machine.launch(shell(f"echo before; {WAIT}; {change}; echo {after}", {"VICTIM": str(victim)}))
    machine.line(key)
    reader = LogReader([str(machine.sandbox(key))], "stdout")
    assert b"".join(reader.pieces()) == b"before\n"
    (machine.sandbox(key) / "go").touch()
    assert (machine.ended(key).status, machine.ended(key).error) == (0, "")
    assert machine.read(key) == b"".join(reader.pieces()).decode() == f"{after}\n"
    assert victim.read_text() == "untouched"
    reader.close()


@needs_root
def test_file_of_another_user_in_the_place_of_a_log_is_not_written(machine, public):
    (victim := public / "victim").write_text("untouched")
    key = machine.launch(f"{WAIT}; echo after", user="nobody")
    (machine.sandbox(key) / "stdout").unlink()
    (machine.sandbox(key) / "stdout").hardlink_to(victim)
    (machine.sandbox(key) / "go").touch()
    machine.ended(key)
    assert (machine.read(key), victim.read_text()) == ("after\n", "untouched")


def test_task_that_has_removed_its_sandbox_runs_on(machine):
    report = machine.ended(machine.launch("cd /; rm -r $MESOS_SANDBOX; seq 100000"))
    assert (report.status, report.error) == (0, "")


def test_task_that_locks_its_pipe_or_floods_it_holds_up_no_other(start):
    machine = start(container_log_max_size="1MB", container_log_max_files=1)
    locking = (
        "import os, socket; a, b = socket.socketpair(); os.write(1, b'x'); open('up', 'w'); os.splice(a.fileno(), 1, 9)"
    )
    reaper = psutil.Process(machine.host.supervisor.pid).parent()
    locker = machine.launch(f'{WAIT}; exec {sys.executable} -IS -c "{locking}"')
    reaper.suspend()  # Or it could read the byte before the pipe is locked.
    (machine.sandbox(locker) / "go").touch()
    machine.until((machine.sandbox(locker) / "up").exists)
    flood = machine.launch("exec yes")
    assert machine.run("seq 100000") == numbers(100000)
    assert (machine.kill(flood).status, machine.kill(locker).status) == (signal.SIGKILL, signal.SIGKILL)
    assert machine.read(locker) == "x"


def test_launch_beyond_the_descriptors_fails_and_the_rest_end_well(machine):
    resource.prlimit(
        machine.host.supervisor.pid, resource.RLIMIT_NOFILE, (48, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    keys = [machine.launch("echo up; exec sleep 100") for _ in range(16)]
    running = [key for key in keys if machine.reports[key].running]
    assert 5 < len(running) < 16
    assert "limit of 48 open files" in machine.reports[keys[-1]].error
    assert {machine.line(key) for key in running} == {"up"}
    assert {machine.kill(key).status for key in running} == {signal.SIGKILL}
    assert machine.run("echo again") == "again\n"


def test_logs_are_rotated_without_losing_a_byte(start):
    machine = start(container_log_max_size="64KB", container_log_max_files=1000)
    key = machine.launch("seq 100000; echo oops >/dev/stderr")
    machine.ended(key)
    files = sorted(machine.sandbox(key).glob("stdout*"), key=lambda path: -int(path.suffix[1:] or 0))
    assert "".join(map(Path.read_text, files)) == numbers(100000)
    assert max(path.stat().st_size for path in files) <= 64 << 10
    assert machine.read(key, "stderr") == "oops\n"


def test_old_logs_go_unless_the_task_keeps_them(start):
    machine = start(container_log_max_size="4KB", container_log_max_files=2)
    machine.ended(key := machine.launch("seq 100000"))
    assert sorted(path.name for path in machine.sandbox(key).iterdir()) == ["stderr", "stdout", "stdout.1", "stdout.2"]
    assert (machine.read(key, "stdout.1") + machine.read(key)).endswith("99999\n100000\n")
    assert machine.run(shell("seq 100000", {"OFFERD_KEEP_LOGS": "1"})).count("\n") == 100000


def test_asyncio_does_not_take_its_output_for_closed(machine):
    program = """
import asyncio, sys
async def main():
    transport, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, sys.stdout)
    for number in range(1, 2001):
        transport.write(b"%d\\n" % number)
        await asyncio.sleep(0)
asyncio.run(main())
"""
    assert machine.run(f"{sys.executable} -c '{program}'") == numbers(2000)
