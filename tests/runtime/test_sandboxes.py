import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from offerd.agent.host import HostError, Run
from offerd.model.errors import InvalidError, NotFoundError
from offerd.model.resources.text_forms import parse_resources
from offerd.runtime.detection import agent_resources
from offerd.runtime.sandboxes import collector
from offerd.runtime.sandboxes.directories import Sandbox, Sandboxes
from offerd.runtime.sandboxes.files import MAX_READ_BYTES, SandboxFiles

RUN = Run("S0", "F", "job:1 é", "c1")
LATEST = "/frameworks/F/executors/job:1 é/runs/latest"


@pytest.fixture
def sandboxes(tmp_path):
    sandboxes = Sandboxes(tmp_path / "work")
    sandboxes.open(RUN, None)
    return sandboxes


@pytest.fixture
def box(sandboxes):
    return Path(sandboxes.path(RUN))


@pytest.fixture
def files(sandboxes):
    return SandboxFiles(sandboxes, lambda: "S0")


@pytest.mark.parametrize("name", ["..", ".", "", "../../x", "a\0b", "é" * 128])
def test_id_cannot_leave_the_work_directory(tmp_path, name):
    with pytest.raises(HostError, match="name of a directory"):
        Sandboxes(tmp_path / "work").open(RUN._replace(executor_id=name), None)
    assert list(tmp_path.iterdir()) == []


def test_reads_by_either_path_are_bounded(box, files):
    (box / "log").write_bytes(b"0123456789" * MAX_READ_BYTES)
    (box / "current").symlink_to("log")
    assert files.read(f"{box}/log", 2, 3) == files.read(f"{LATEST}/current", 2, 3) == (10 * MAX_READ_BYTES, b"234")
    assert len(files.read(f"{box}/log", 0, None)[1]) == MAX_READ_BYTES
    assert files.read(f"{box}/log", 2**64 - 1, 2**64 - 1)[1] == b""


def test_latest_is_the_newest_run(sandboxes, files):
    sandboxes.open(second := RUN._replace(container_id="c2"), None)
    Path(sandboxes.path(second), "new").touch()
    assert [name for name, _ in files.list(LATEST)] == [f"{LATEST}/new"]


def test_thread_lists_a_directory_while_tasks_come_and_go(sandboxes, files, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    sandboxes.live |= {str(number): Sandbox([], None) for number in range(5000)}
    with ThreadPoolExecutor(1) as pool:
        listings = [pool.submit(files.list, LATEST) for _ in range(100)]
        while not listings[-1].done():
            if not sandboxes.live.pop("brief", None):
                sandboxes.live["brief"] = Sandbox([], None)
    assert [listing.result() for listing in listings] == [[]] * 100


def test_nothing_outside_a_sandbox_is_read(tmp_path, box, files):
    (private := tmp_path / "private").write_text("secret")
    (box / "file").symlink_to(private)
    (box / "directory").symlink_to(tmp_path)
    (box / "loop").symlink_to("loop")
    os.mkfifo(box / "pipe")
    climb = "/".join([".."] * 9)
    inside = [
        f"{LATEST}/{name}" for name in ("file", "directory/private", f"{climb}/private", "loop", "pipe", "\0", "")
    ]
    for path in [*inside, str(private), "/frameworks/../executors/../runs/../private", f"{box.parent}/../runs"]:
        with pytest.raises((InvalidError, NotFoundError)):
            files.read(path, 0, None)
    with pytest.raises(InvalidError):
        files.list(f"{LATEST}/directory")
    assert dict(files.list(LATEST))[f"{LATEST}/file"].st_size != len("secret")


def test_volume_is_readable_while_it_is_attached(tmp_path, sandboxes, box, files):
    (volume := tmp_path / "volume").mkdir()
    sandboxes.attach(RUN, {"var/data": volume})
    (box / "var/data/note").write_text("kept")
    assert files.read(f"{LATEST}/var/data/note", 0, None)[1] == b"kept"
    sandboxes.close(RUN)
    assert not (box / "var/data").exists()
    assert (volume / "note").exists()


@pytest.mark.parametrize("place", ["/abs", "../out", "a/../../out", ".", "stdout", "trap/out"])
def test_volume_cannot_be_put_outside_the_sandbox(tmp_path, sandboxes, box, place):
    (box / "trap").symlink_to(tmp_path)
    with pytest.raises(HostError):
        sandboxes.attach(RUN, {place: tmp_path})
    assert [path.name for path in tmp_path.iterdir()] == ["work"]


def test_collector_removes_only_old_finished_sandboxes(tmp_path, sandboxes, box, monkeypatch):
    monkeypatch.setattr(collector, "MAX_REMEMBERED", 3)
    (outside := tmp_path / "outside").mkdir()
    (outside / "keep").touch()
    long_ago = (time.time() - 1000,) * 2
    for index in range(10):
        sandboxes.open(run := Run("S0", "G", f"t{index}", f"g{index}"), None)
        sandboxes.record_owner(run, "alice")
        sandboxes.close(run)
        (path := Path(sandboxes.path(run))).joinpath("link").symlink_to(outside)
        (path / "locked/inner").mkdir(parents=True)
        (path / "locked").chmod(0o500)
        os.utime(path, long_ago)
    os.utime(box, long_ago)
    sandboxes.open(recent := RUN._replace(container_id="c2"), None)
    gc = collector.SandboxCollector(sandboxes.root, sandboxes.live, delay=500, headroom=0.1, interval=60)
    gc.mark_finished(sandboxes.path(recent))
    sandboxes.close(recent)
    asyncio.run(gc.collect())
    assert [path.name for path in (sandboxes.root / "S0/frameworks").iterdir()] == ["F"]
    assert sorted(path.name for path in box.parent.iterdir()) == ["c1", "c2", "latest"]
    assert (outside / "keep").exists()


def test_only_what_the_flag_leaves_out_is_detected(tmp_path):
    found = agent_resources("cpus:14;cpus(role1):2;gpus:2;ports:[]", "*", tmp_path)
    assert found.filter(lambda kind: kind.name not in ("mem", "disk")) == parse_resources(
        "cpus:14;cpus(role1):2;gpus:2"
    )
    assert min(found.quantities["mem"], found.quantities["disk"]) > 0
    assert {kind.role for kind in agent_resources("", "web", tmp_path).kinds()} == {"web"}
