"""A disk that fills costs only the task that fills it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from harness import messages as m
from harness.waiting import eventually, stays
from offerd.agent.allotments import VolumeShare
from offerd.agent.host import Volume
from offerd.runtime.disk.pressure import DiskPressure, DiskReserve, DiskSnapshot, choose_victims
from offerd.runtime.disk.usage import DiskQuota
from offerd.runtime.filesystem.free_space import BYTES, FileSystem, Space
from offerd.runtime.sandboxes import collector
from offerd.runtime.supervisor.processes import journal

from .disks import fill, tmpfs

MB = 1 << 20
WAIT = "until [ -e go ]; do sleep 0.05; done"
EVICTED = {"state": "TASK_FAILED", "reason": "REASON_CONTAINER_LIMITATION_DISK"}


@pytest.fixture
def disk(tmp_path):
    with tmpfs(tmp_path / "disk") as disk:
        yield disk


class Site:
    """An agent with default settings on a small disk, and a checkpointing framework."""

    def __init__(self, cluster, disk):
        self.disk, self.agent = disk, cluster.add_agent(work_dir=str(disk / "work"))
        self.framework = cluster.subscribe(checkpoint=True, failover_timeout=600)

    def launch(self, scripts, *resources):
        fields = {"agent_id": m.ident(self.agent.id), "resources": [m.cpus(0.01), m.mem(32), *resources]}
        tasks = [{"name": name, "task_id": m.ident(name), "command": {"value": it}} for name, it in scripts.items()]
        self.framework.launch(self.agent, *(task | fields for task in tasks))

    def run(self, name, script, *resources):
        self.launch({name: f"{script}; touch ready; {WAIT}"}, *resources)
        self.framework.update(name, state="TASK_RUNNING")
        eventually((self.sandbox(name) / "ready").exists)

    def finish(self, name):
        (self.sandbox(name) / "go").touch()
        self.framework.update(name, state="TASK_FINISHED")

    def sandbox(self, name):
        executors = Path(self.disk, "work/slaves", self.agent.id, "frameworks", self.framework.id, "executors")
        return executors / name / "runs/latest"

    def has_room(self):
        return not FileSystem.at(self.disk).low_units()


@pytest.fixture
def site(disk, cluster):
    return Site(cluster, disk)


def test_each_kind_of_offender_is_ended_and_its_space_is_freed(site):
    site.run("within", "head -c 12M /dev/zero > file", m.disk(13))
    site.run("modest", "head -c 1M /dev/zero > file")
    offenders = {
        "prints": "yes; sleep 100",
        "writes": "while :; do cat /dev/zero >> file; done 2> /dev/null",
        "unlinks": "exec 3> file; rm file; cat /dev/zero >&3; sleep 100",
        "touches": "seq 5000 | xargs touch 2> /dev/null; sleep 100",
    }
    for name, script in offenders.items():
        site.launch({name: script})
        assert "disk ran low" in site.framework.update(name, **EVICTED)["message"]
        eventually(site.has_room)
    site.launch({f"many{number}": offenders["writes"] for number in range(5)}, m.disk(1))
    for number in range(5):
        site.framework.update(f"many{number}", **EVICTED)
    site.finish("within")
    site.finish("modest")


def test_tasks_start_in_the_moment_when_another_has_filled_the_disk(disk, start):
    machine = start(disk / "work")
    machine.chores[1].cancel()  # Without the disk's watch, the moment lasts.
    machine.ended(machine.launch("cat /dev/zero > file 2> /dev/null"))
    assert not FileSystem.at(disk).free.bytes
    for _ in range(20):
        machine.run("true")


def test_journal_has_room_on_a_full_disk_whatever_it_has_written(disk):
    log = journal.ProcessJournal(disk / "journal")
    for number in range(10):
        log.note("before", {"notes": "x" * 10_000})
        log.write()
        if number == 5:
            log.rewrite([])
        fill(disk)
        log.note("during", {"notes": "x" * (journal.RESERVE_BYTES // 4)})
        log.write()
        (disk / "filler").unlink()


def test_volume_is_held_to_its_size_long_before_the_disk_is_full(disk, start):
    machine = start(disk / "work", container_disk_watch_interval="1hrs")
    volume = {"attached": {"data": Volume("web", "v", "", False)}, "volumes": (VolumeShare("data", 2, False),)}
    report = machine.ended(machine.launch("head -c 8M /dev/zero > data/file; sleep 100", **volume))
    assert report.error.endswith("of the volume at 'data'")


def test_finished_sandboxes_go_before_any_task(site):
    for name, script in {"small": "echo result", "large": "echo result; head -c 20M /dev/zero > file"}.items():
        site.launch({name: script})
        site.framework.update(name, state="TASK_FINISHED")
    site.run("next", "head -c 10M /dev/zero > file")
    eventually(lambda: not (site.sandbox("large") / "file").exists())
    assert [(site.sandbox(name) / "stdout").read_text() for name in ("small", "large")] == ["result\n"] * 2
    site.finish("next")


def test_disk_that_stays_low_costs_no_output(disk, monkeypatch):
    monkeypatch.setattr(collector, "LOW_DISK_AGE_SECONDS", 0)
    monkeypatch.setattr(collector, "MIN_AGE_SECONDS", 0)
    space = FileSystem.at(disk)
    (disk / "other").write_bytes(bytes(int(space.free.bytes - space.low(BYTES) * 0.9)))
    gc = collector.SandboxCollector(disk / "slaves", (), delay=3600, headroom=0.1, interval=60)
    nothing = partial(asyncio.sleep, 0)
    parts = {"quotas": tuple, "is_idle": bool, "measure_slowly": None, "drop_caches": nothing, "evict": None}
    pressure = DiskPressure(disk, gc, DiskReserve(disk), **parts)
    sandbox = disk / "slaves/a/frameworks/f/executors/e/runs/c"

    async def case():
        for _ in range(2):  # The first check takes the reserve.
            await pressure._check()
        sandbox.mkdir(parents=True)
        for name in ("stdout", "file"):
            (sandbox / name).write_bytes(bytes(100_000))
        gc.mark_finished(str(sandbox))
        await pressure._check()
        assert sorted(it.name for it in sandbox.iterdir()) == ["file", "stdout"]
        await gc.collect()
        assert [it.name for it in sandbox.iterdir()] == ["stdout"]
        fill(disk)
        await pressure._check()
        assert not sandbox.exists()

    asyncio.run(case())


def test_disk_that_somebody_else_keeps_full_costs_no_task_and_no_restart(site):
    site.run("modest", "head -c 2M /dev/zero > file")
    site.run("brief", "true")
    brief = (site.sandbox("brief") / "go").resolve()
    brief.symlink_to(signal_file := site.disk.parent / "go")
    fill(site.disk, inodes=True)
    greed = "i=0; while :; do cat /dev/zero >> filler; : > more$i && i=$((i + 1)); sleep 0.01; done"
    with subprocess.Popen(["bash", "-c", greed], cwd=site.disk, stderr=subprocess.DEVNULL) as outsider:
        try:
            site.launch({f"late{number}": "true" for number in range(60)})
            for number in range(60):
                assert "No space left" in site.framework.update(f"late{number}", state="TASK_FAILED")["message"]
            for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
                site.agent.signal(number)
                site.agent.process.wait()
                site.agent.start()
            signal_file.touch()
            site.framework.update("brief", state="TASK_FINISHED")
        finally:
            outsider.kill()
    for path in site.disk.glob("filler*"):
        path.unlink()
    site.finish("modest")


def test_idle_agent_restarts_again_and_again_on_a_disk_that_is_kept_full(site):
    for _ in range(3):  # Its supervisor ends with it, and the reserve serves only the first start.
        site.agent.signal(signal.SIGTERM)
        site.agent.process.wait()
        with contextlib.suppress(OSError), (site.disk / "filler").open("ab") as filler:
            while filler.write(bytes(MB)):
                pass
        site.agent.start()
    (site.disk / "filler").unlink()
    site.run("task", "true")


def test_restart_on_a_full_disk_removes_only_what_has_ended(site):
    names = [f"live{number}" for number in range(20)]
    site.launch(dict.fromkeys(names, "exec sleep 100") | {"offender": f"{WAIT}; cat /dev/zero > file; sleep 100"})
    for name in (*names, "offender"):
        site.framework.update(name, state="TASK_RUNNING")
        os.utime(site.sandbox(name), (0, 0))
    site.agent.kill()
    (finished := site.sandbox("old").with_name("c")).mkdir(parents=True)
    os.utime(finished, (time.time() - 30,) * 2)
    (site.sandbox("offender") / "go").touch()
    eventually(lambda: not FileSystem.at(site.disk).free.bytes)
    site.agent.start()
    site.framework.update("offender", **EVICTED)
    eventually(site.has_room)
    assert not finished.exists()
    stays(lambda: [name for name in names if not (site.sandbox(name) / "stdout").exists()], [], 0.1)


def test_second_agent_on_a_full_work_directory_removes_nothing(site, cluster):
    site.agent.pause()
    (finished := site.sandbox("old").with_name("c")).mkdir(parents=True)
    os.utime(finished, (0, 0))
    fill(site.disk)
    before = sorted(site.disk.rglob("*"))
    (second := cluster.new_agent(work_dir=site.agent.flags["work_dir"])).spawn()
    assert (second.process.wait(), sorted(site.disk.rglob("*"))) == (1, before)


@pytest.mark.parametrize(
    ("free", "tasks", "victims"),
    [
        # Megabytes of a disk of 1,000: free at the last survey and now; asked for, used then and used now.
        ((500, 50), {"a": (0, 0, 450), "b": (400, 390, 390), "c": (0, 20, 20)}, ["a"]),
        ((500, 50), {"a": (0, 100, 100), "b": (10, 5, 5)}, []),  # Somebody else has filled it.
        ((500, 50), {"a": (0, 450, 450)}, ["a"]),  # But it holds much of the disk without having asked.
        ((30, 0), {"a": (0, 0, 30)}, ["a"]),  # It takes the little that somebody else has left.
        ((80, 35), {"a": (0, 0, 45)}, []),  # It was low before, and there is still room.
        ((35, 15), {"a": (0, 45, 65)}, ["a"]),
        ((120, 20), {"a": (0, 300, 300), "b": (600, 400, 500)}, ["a"]),  # One within its request needs the room.
        ((120, 20), {"a": (0, 2, 2), "b": (600, 400, 500)}, []),  # Ending it would not help.
        ((200, 0), {"a": (0, 0, 70), "b": (0, 0, 69), "c": (0, 0, 61), "d": (0, 65, 65)}, ["a", "b"]),
        ((None, 0), {"a": (0, 0, 300), "b": (0, 0, 20)}, ["a"]),
        ((None, 0), {"b": (0, 0, 20)}, []),
    ],
)
def test_choice_of_victims(free, tasks, victims):
    def space(megabytes):
        return Space(megabytes * MB, 0)

    last = free[0] and DiskSnapshot(space(free[0]), {(key, ""): space(then) for key, (_, then, _) in tasks.items()})
    used = [(DiskQuota(key, "", [], asked), space(now)) for key, (asked, _, now) in tasks.items()]
    assert list(choose_victims(FileSystem(space(1000), space(free[1])), BYTES, used, last)) == victims
