"""Processes that run one after another on one slot, on the real supervisor."""

import contextlib
import ctypes
import dataclasses
import os
import signal
import time

import psutil
import pytest

from harness.cluster import is_running
from offerd.runtime.supervisor.processes.spares import MAX_AGE_SECONDS
from offerd.runtime.supervisor.system import linux

from .machine import shell
from .test_output import WAIT

PIDFD_GETFD = 438

# With a delay, the next process of a series is made ready ahead of its turn.
with_and_without_delay = pytest.mark.parametrize("delay", [0, 0.01])


def series(machine, *scripts, **fields):
    keys = [machine.open() for _ in scripts]
    for earlier, key, script in zip(["", *keys], keys, scripts, strict=False):
        machine.host.launch(machine.runs[key][0], dataclasses.replace(shell(script), runs_after=earlier, **fields))
    return keys


def endings(machine, keys):
    machine.until(lambda: all(key in machine.reports for key in keys))
    return ["dropped" if report.is_dropped else report.status for report in map(machine.ended, keys)]


@with_and_without_delay
def test_each_starts_once_all_of_the_one_before_has_gone(machine, public, monkeypatch, delay):
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    script = f"mkdir {public}/slot && sleep 0.02 && rmdir {public}/slot && echo $$"
    keys = series(machine, script, "exit 3", script, script, report_delay=delay)
    assert endings(machine, keys) == [0, 3 << 8, 0, 0]
    assert machine.read(keys[3]) == f"{machine.reports[keys[3]].pid}\n"
    machine.until(lambda: not machine.cgroups())


@pytest.mark.parametrize(
    ("script", "is_passed_on"),
    [("echo one >&2", True), ("setsid sleep 60 & sleep 0.1", False), ("head -c 8000000 /dev/zero > big", False)],
    ids=["small", "leaves a process", "leaves memory in use"],
)
def test_only_a_cgroup_that_is_as_good_as_new_is_passed_on(machine, monkeypatch, script, is_passed_on):
    machine.require("memory", "pids")
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    began = time.monotonic()
    first, _, third = keys = series(machine, f"{WAIT}; {script}", "true", "cat /proc/self/cgroup", report_delay=0.01)
    machine.run("true")  # The supervisor has the whole series before its first process ends.
    (machine.sandbox(first) / "go").touch()
    assert endings(machine, keys) == [0, 0, 0]
    if not is_passed_on or time.monotonic() < began + MAX_AGE_SECONDS:
        assert (first if is_passed_on else third) in machine.read(third)
    assert (machine.read(first), machine.read(third, "stderr")) == ("", "")
    machine.until(lambda: machine.cgroups() == list((machine.work_dir / "supervisor/pipes").iterdir()) == [])


@pytest.mark.parametrize("stream", [1, 2])
def test_a_stream_that_another_process_has_does_not_reach_a_later_log(machine, monkeypatch, stream):
    """The client of a shared SSH connection hands its streams to a server, which gets what `pidfd_getfd` gives here."""
    machine.require("memory", "pids")
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    first, _, third = keys = series(machine, f"echo $$; {WAIT}", "true", f"echo own; {WAIT}", report_delay=0.01)
    with linux.closing(linux.pidfd_open(int(machine.line(first)))) as process:
        handed = ctypes.CDLL(None).syscall(PIDFD_GETFD, process, stream, 0)
    (machine.sandbox(first) / "go").touch()
    machine.until(lambda: third in machine.reports)
    assert machine.line(third) == "own"
    with contextlib.suppress(BrokenPipeError), os.fdopen(handed, "wb", buffering=0) as late:
        late.write(b"late\n")
    (machine.sandbox(third) / "go").touch()
    assert endings(machine, keys) == [0, 0, 0]
    assert (machine.read(third), machine.read(third, "stderr")) == ("own\n", "")


@pytest.mark.parametrize("change", [{}, {"mem": 64}, {"role": "another"}], ids=["nothing", "limits", "tenant"])
def test_cgroup_is_passed_on_between_equal_tasks_alone(machine, change):
    machine.require("memory", "pids")
    keys, began = [machine.open(mem=32), machine.open(**{"mem": 32} | change)], time.monotonic()
    for key in keys:
        machine.host.launch(machine.runs[key][0], dataclasses.replace(shell("cat /proc/self/cgroup"), report_delay=60))
        assert endings(machine, [key]) == [0]
    if change or time.monotonic() < began + MAX_AGE_SECONDS:
        assert keys[bool(change)] in machine.read(keys[1])


@pytest.mark.parametrize("victims", ["supervisor", "supervisor and reaper"])
def test_passed_cgroup_and_pipes_outlast_every_daemon(machine, monkeypatch, victims):
    machine.require("memory", "pids")
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    first, _, second = series(machine, "echo first", "true", f"echo before; {WAIT}; echo after", report_delay=0.01)
    machine.until(lambda: second in machine.reports)
    assert machine.line(second) == "before"
    assert machine.statistics(second).processes >= 1
    machine.host.forget(first)
    machine.run("true")  # The supervisor has read all that came before.
    machine.disconnect()
    machine.kill_supervisor_and_reaper() if "reaper" in victims else os.kill(
        machine.host.supervisor.pid, signal.SIGKILL
    )
    machine.connect()
    assert machine.statistics(second).processes >= 1
    (machine.sandbox(second) / "go").touch()
    machine.ended(second)
    assert (machine.read(first), machine.read(second)) == ("first\n", "before\nafter\n")
    machine.until(lambda: not machine.cgroups())


@with_and_without_delay
def test_those_behind_a_long_one_are_dropped_and_never_run(machine, delay):
    first, *rest = series(machine, WAIT, "touch ran", "touch ran", report_delay=delay)
    assert endings(machine, rest) == ["dropped"] * 2
    (machine.sandbox(first) / "go").touch()
    assert endings(machine, [first]) == [0]
    assert not any((machine.sandbox(key) / "ran").exists() for key in rest)


@with_and_without_delay
def test_kill_of_one_that_waits_starts_no_later_one_early(machine, monkeypatch, delay):
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    first, *rest = series(machine, WAIT, "true", "true", report_delay=delay)
    machine.until(lambda: first in machine.reports)
    machine.host.signal(rest[0], signal.SIGTERM)
    assert endings(machine, rest) == [signal.SIGKILL, "dropped"]
    assert machine.reports[first].running


def test_series_that_is_longer_than_our_master_allows_is_dropped_whole(machine, monkeypatch):
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    _, *rest = series(machine, WAIT, *["true"] * 200)
    machine.host.signal(rest[0], signal.SIGKILL)
    assert endings(machine, rest) == [signal.SIGKILL] + ["dropped"] * 199


@pytest.mark.parametrize("victim", ["child", "supervisor"])
def test_child_that_is_ready_for_its_turn_does_not_run_after_a_kill(machine, monkeypatch, victim):
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    first, *rest = series(machine, WAIT, "touch ran", "touch ran", report_delay=0.01)
    machine.until(lambda: first in machine.reports)
    supervisor = psutil.Process(machine.host.supervisor.pid)
    [child] = machine.until(lambda: [it for it in supervisor.children() if it.pid != machine.reports[first].pid])
    machine.run("true")  # The supervisor has confirmed all that came before.
    (child if victim == "child" else supervisor).kill()
    machine.until(lambda: not is_running(child.pid))
    assert victim == "supervisor" or endings(machine, rest) == ["dropped"] * 2
    (machine.sandbox(first) / "go").touch()
    assert endings(machine, [first]) == [0]
    assert not any((machine.sandbox(key) / "ran").exists() for key in rest)
    machine.until(lambda: not machine.cgroups())


@with_and_without_delay
def test_next_agent_finds_none_that_waits(machine, monkeypatch, delay):
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    first, second = series(machine, WAIT, "true", report_delay=delay)
    machine.until(lambda: first in machine.reports)
    machine.run("true")  # The supervisor has read all that came before.
    machine.disconnect()
    machine.connect()
    assert (machine.reports[first].running, machine.reports[second].is_dropped) == (True, True)


def test_start_of_a_brief_process_is_not_reported_by_itself(machine):
    key = machine.open()
    machine.host.launch(machine.runs[key][0], dataclasses.replace(shell("true"), report_delay=60))
    report = machine.until(lambda: machine.reports.get(key))
    assert (report.running, report.status, report.pid > 0, report.seconds > 0) == (False, 0, True, True)
    assert report.ended_by_itself


@pytest.mark.parametrize("mishap", ["none", "child dies", "supervisor dies", "agent dies"])
def test_prepared_process_is_unknown_until_it_is_launched(machine, mishap):
    key, command = machine.open(), dataclasses.replace(shell("echo ran >> proof"), report_delay=60)
    supervisor, run = psutil.Process(machine.host.supervisor.pid), machine.runs[key][0]
    machine.host.prepare(run, command)
    [child] = machine.until(supervisor.children)
    if mishap == "agent dies":
        machine.disconnect()
        machine.connect()
    elif mishap != "none":
        (child if mishap == "child dies" else supervisor).kill()
    machine.run("true")
    machine.until(lambda: mishap == "none" or not (is_running(child.pid) or machine.cgroups()))
    assert key not in machine.reports
    assert not (machine.sandbox(key) / "proof").exists()
    machine.host.launch(run, command)
    assert endings(machine, [key]) == [0]
    assert (machine.read(key, "proof"), machine.reports[key].pid == child.pid) == ("ran\n", mishap == "none")


def test_signal_does_not_wait_for_the_report_of_the_start(machine):
    key = machine.open()
    machine.host.launch(machine.runs[key][0], dataclasses.replace(shell(f"echo up; {WAIT}"), report_delay=600))
    machine.until((machine.sandbox(key) / "stdout").exists)
    machine.line(key)
    machine.host.signal(key, signal.SIGTERM)
    machine.until(lambda: key in machine.reports)
    assert (machine.ended(key).status, machine.ended(key).ended_by_itself) == (signal.SIGTERM, False)


def test_program_that_is_not_found_is_named_although_its_start_is_reported_late(machine):
    key = machine.open()
    machine.host.launch(machine.runs[key][0], dataclasses.replace(shell("absent", shell=False), report_delay=600))
    report = machine.until(lambda: machine.reports.get(key))
    assert (report.error, report.peak_memory) == ("No such file or directory: 'absent'", 0)
