"""Processes that run one after another on one slot, on the real supervisor."""

import dataclasses
import signal

from .machine import shell
from .test_output import WAIT


def series(machine, *scripts):
    keys = [machine.open() for _ in scripts]
    for earlier, key, script in zip(["", *keys], keys, scripts, strict=False):
        machine.host.launch(machine.runs[key][0], dataclasses.replace(shell(script), runs_after=earlier))
    return keys


def endings(machine, keys):
    machine.until(lambda: all(key in machine.reports for key in keys))
    return ["dropped" if report.is_dropped else report.status for report in map(machine.ended, keys)]


def test_each_starts_once_all_of_the_one_before_has_gone(machine, public, monkeypatch):
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    script = f"mkdir {public}/slot && rmdir {public}/slot && echo $$"
    keys = series(machine, script, "exit 3", script, script)
    assert endings(machine, keys) == [0, 3 << 8, 0, 0]
    assert machine.read(keys[3]) == f"{machine.reports[keys[3]].pid}\n"
    assert machine.cgroups() == []


def test_those_behind_a_long_one_are_dropped_and_never_run(machine):
    first, *rest = series(machine, WAIT, "touch ran", "touch ran")
    assert endings(machine, rest) == ["dropped"] * 2
    (machine.sandbox(first) / "go").touch()
    assert endings(machine, [first]) == [0]
    assert not any((machine.sandbox(key) / "ran").exists() for key in rest)


def test_kill_of_one_that_waits_starts_no_later_one_early(machine, monkeypatch):
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    first, *rest = series(machine, WAIT, "true", "true")
    machine.host.signal(rest[0], signal.SIGTERM)
    assert endings(machine, rest) == [signal.SIGKILL, "dropped"]
    assert machine.reports[first].running


def test_next_agent_finds_none_that_waits(machine, monkeypatch):
    monkeypatch.setattr("offerd.runtime.launch.planner.TURN_SECONDS", 60)
    first, second = series(machine, WAIT, "true")
    machine.until(lambda: first in machine.reports)
    machine.run("true")  # The supervisor has read all that came before.
    machine.disconnect()
    machine.connect()
    assert (machine.reports[first].running, machine.reports[second].is_dropped) == (True, True)


def test_start_of_a_brief_process_is_not_reported_by_itself(machine):
    key = machine.open()
    machine.host.launch(machine.runs[key][0], dataclasses.replace(shell("true"), report_delay=60))
    report = machine.until(lambda: machine.reports.get(key))
    assert (report.running, report.status, report.pid > 0) == (False, 0, True)
