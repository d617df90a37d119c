"""A write to the journal, a log or a cgroup that fails gives a whole launch, or a failure with the cause."""

import errno
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest

from harness.cluster import is_running
from harness.waiting import becomes, stays
from offerd.runtime.supervisor import dialing
from offerd.runtime.supervisor.processes import journal
from offerd.runtime.supervisor.protocol import JOURNAL_NAME

from .machine import needs_root, shell
from .test_output import WAIT, numbers


@pytest.fixture
def faulty(start, monkeypatch):
    monkeypatch.setattr(dialing, "__file__", str(Path(__file__).with_name("faulty_supervisor") / "dialing.py"))
    return start(container_log_max_size="4KB")


def fail(machine, number, first=1, count=10**9):
    directory = machine.work_dir / "supervisor"
    (directory / "writes").write_text("")
    (directory / "draft").write_text(f"{number} {first} {count}")
    (directory / "draft").replace(directory / "faults")


def writes(machine):
    return (machine.work_dir / "supervisor/writes").stat().st_size


def whole_log(machine, key):
    return "".join(map(Path.read_text, sorted(machine.sandbox(key).glob("stdout*"), reverse=True)))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
@pytest.mark.parametrize("count", [1, 3])
def test_each_write_fails_in_turn(faulty, number, count):
    path, outcomes = faulty.work_dir / "supervisor" / JOURNAL_NAME, set()
    script = f"""grep -c '"leader": '$$, '{path}' > recorded; seq 1500"""
    for first in itertools.count(1):
        fail(faulty, number, first, count)
        report = faulty.ended(key := faulty.launch(script, cpus=0.1, mem=64))
        recorded = faulty.sandbox(key) / "recorded"
        if not report.error:
            assert (report.status, whole_log(faulty, key)) == (0, numbers(1500))
            assert int(recorded.read_text())
            outcomes.add("whole")
        elif report.pid:
            assert (report.limitation, number) == ("disk", errno.EIO)
            assert os.strerror(number) in report.error
            assert numbers(1500).startswith(whole_log(faulty, key))
            outcomes.add("failed")
        else:
            assert os.strerror(number) in report.error
            assert not recorded.exists()
            outcomes.add("refused")
        assert faulty.cgroups() == list(path.with_name("pipes").glob("*")) == []
        if writes(faulty) < first:
            break
    assert outcomes == {"whole", "refused"} | ({"failed"} if number == errno.EIO else set())
    fail(faulty, number, count=0)
    faulty.kill_supervisor_and_reaper()
    before = dict(faulty.reports)
    faulty.disconnect()
    faulty.connect()
    assert faulty.reports == before


def test_exit_status_that_cannot_be_written_keeps_the_supervisor_there(faulty):
    key = faulty.launch(f"{WAIT}; exit 3")
    faulty.disconnect()
    fail(faulty, errno.ENOSPC)
    (faulty.sandbox(key) / "go").touch()
    becomes(lambda: is_running(faulty.reports[key].pid), False)
    stays(lambda: is_running(faulty.host.supervisor.pid), True, seconds=0.2)
    fail(faulty, errno.ENOSPC, count=0)
    becomes(lambda: is_running(faulty.host.supervisor.pid), False)
    faulty.connect()
    assert faulty.reports[key].status == 3 << 8


def test_kill_ends_a_task_whose_output_waits_for_room_and_says_what_is_lost(faulty):
    key = faulty.launch(f"{WAIT}; echo last words")
    fail(faulty, errno.ENOSPC)
    (faulty.sandbox(key) / "go").touch()
    faulty.until(lambda: not is_running(faulty.reports[key].pid) and writes(faulty) > 5)
    assert faulty.reports[key].running
    assert faulty.kill(key).error == "Cannot write its stdout: No space left on device. The end of its output is lost."


def test_task_whose_limits_cannot_be_changed_is_stopped(faulty):
    faulty.require("cpu")
    key = faulty.launch("sleep 100", cpus=0.1)
    fail(faulty, errno.EIO)
    faulty.allot(key, cpus=1)
    assert "limits could not be changed: Input/output error" in faulty.ended(key).error


@pytest.fixture
def small_disk(public):
    (disk := public / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "small", disk], check=False).returncode:
        pytest.skip("needs to mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@needs_root
def test_disk_fills_while_tasks_start(small_disk, start):
    machine = start(small_disk / "work")
    machine.chores[1].cancel()  # The agent's own care for the disk would end the tasks.
    printer = machine.launch(f"{WAIT}; seq 100000")
    keys = [machine.open() for _ in range(60)]
    for number, key in enumerate(keys):
        if number == 20:
            machine.until(lambda: len(machine.reports) > 20)
            path = machine.work_dir / "supervisor" / JOURNAL_NAME
            os.truncate(path, path.stat().st_size)  # As if the journal had spent its reserve.
            subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler"], capture_output=True, check=False)
            (machine.sandbox(printer) / "go").touch()
        machine.host.launch(machine.runs[key][0], shell("touch ran; exec sleep 100"))
    machine.until(lambda: len(machine.reports) == 61)
    running = {key for key in keys if machine.reports[key].running}
    assert 20 <= len(running) < 60
    assert all("No space left" in machine.reports[key].error for key in set(keys) - running)
    machine.until(lambda: {key for key in keys if (machine.sandbox(key) / "ran").exists()} == running)
    machine.disconnect()
    machine.kill_supervisor_and_reaper()
    machine.connect()
    machine.chores[1].cancel()
    assert {key for key, report in machine.reports.items() if report.running} == running | {printer}
    (small_disk / "filler").unlink()
    machine.ended(printer)
    assert machine.read(printer) == numbers(100000)


def test_journal_skips_half_a_line(tmp_path):
    (path := tmp_path / "journal").write_text(json.dumps({"key": "a", "pid": 1, "status": None}) + '\n{"key": "b", "p')
    log = journal.ProcessJournal(path)
    log.note("a", {"status": 2})
    log.write()
    assert journal.ProcessJournal(path).found == {"a": {"key": "a", "pid": 1, "status": 2}}


def test_journal_stays_small_however_large_its_records(tmp_path):
    log = journal.ProcessJournal(path := tmp_path / "journal")
    for number in range(100):
        log.note(str(number), {"plan": "x" * 100_000})
        log.write()
        if log.is_bloated():
            log.rewrite([])
        assert path.stat().st_size < 2 * journal.SLACK_BYTES
    assert journal.ProcessJournal(path).header == log.header
