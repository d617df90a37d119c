"""Removal stays inside the tree that it was given, whatever is in it."""

import asyncio
import os
import re
import resource
import subprocess
import time
from pathlib import Path

import pytest

import offerd
from harness.cluster import OFFERD
from offerd.agent.host import HostError, Run
from offerd.runtime.filesystem.trees import OPEN_LEVELS, removal_steps, remove_tree
from offerd.runtime.sandboxes.collector import SandboxCollector
from offerd.runtime.sandboxes.directories import Sandboxes

from .disks import NOBODY, as_ordinary_user, make_deep, mount, mounts_under, tmpfs


def names(directory):
    return [path.name for path in Path(directory).iterdir()]


@pytest.fixture
def disk(public):
    with tmpfs(public / "disk", "size=8m") as disk:
        (disk / "share/inner").mkdir(parents=True)
        (disk / "share/inner/keep").write_text("kept")
        (disk / "tree/a").mkdir(parents=True)
        yield disk
        assert (disk / "share/inner/keep").read_text() == "kept"


@pytest.mark.parametrize("place", ["tree", "tree/a"])
def test_mounts_are_unmounted_and_keep_their_files(disk, place):
    (disk / "tree/a/covered").touch()
    (disk / "tree/file").touch()
    mount("--bind", disk / "share/inner/keep", disk / "tree/file")
    for _ in range(2):
        mount("--bind", disk / "share", disk / place)
    remove_tree(disk / "tree")
    assert (names(disk), mounts_under(disk)) == (["share"], [])


def test_unmounting_a_copy_leaves_the_original_mounted(disk):
    mount("--make-shared", disk)
    with tmpfs(disk / "share/below") as below:
        mount("--rbind", disk / "share", disk / "tree/a")
        remove_tree(disk / "tree")
        assert below.is_mount()


def test_user_who_cannot_unmount_removes_the_rest_and_names_the_mount(disk):
    (disk / "tree/other").mkdir()
    mount("--bind", disk / "share", disk / "tree/a")
    subprocess.run(["chown", "-R", str(NOBODY), disk], check=True)
    assert f"cannot unmount {disk}/tree/a" in str(as_ordinary_user(lambda: remove_tree(disk / "tree")))
    assert names(disk / "tree") == ["a"]


def test_collector_is_not_led_astray_by_a_mount_above_a_sandbox(disk):
    sandboxes = Sandboxes(disk)
    sandboxes.open(run := Run("S", "F", "E", "c"), None)
    mount("--bind", disk / "share", Path(sandboxes.path(run)).parent)
    collector = SandboxCollector(sandboxes.root, (), delay=0, headroom=0, interval=1)
    asyncio.run(collector.collect())
    assert collector.removals()["failed"] == 1
    subprocess.run(["umount", Path(sandboxes.path(run)).parent], check=True)


def test_local_cluster_leaves_a_share_alone_and_nothing_mounted(disk):
    script = f"mkdir d && mount --bind {disk}/share d"
    environment = os.environ | {"TMPDIR": str(disk / "tree/a")}
    subprocess.run([*OFFERD, "run", "--local", "--", "sh", "-c", script], env=environment, check=True, timeout=60)
    assert (names(disk / "tree/a"), mounts_under(disk)) == ([], [])


def test_any_depth_and_modes_with_few_descriptors(public):
    public.chmod(0o777)

    def case():
        (top := public / "tree").mkdir()
        os.fchmod(make_deep(top, 3000), 0)
        for mode in range(8):
            (top / f"{mode}/inner").mkdir(parents=True)
            (top / f"{mode}/link").symlink_to(public)
            (top / str(mode)).chmod(mode << 6)
        top.chmod(0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(names("/proc/self/fd")) + 2 * OPEN_LEVELS,) * 2)
        remove_tree(top)

    (public / "keep").touch()
    assert (as_ordinary_user(case), names(public)) == (None, ["keep"])


@pytest.mark.parametrize("depth", [2, OPEN_LEVELS + 4])
def test_rename_at_any_step_leads_nowhere_else(tmp_path, depth):
    for step in range(2 * depth + 8):
        (outside := tmp_path / f"outside{step}/deeper").mkdir(parents=True)
        (outside / "empty").mkdir()
        (outside / "keep").touch()
        (moved := tmp_path.joinpath("tree", *["deeper"] * depth)).joinpath("inner").mkdir(parents=True)
        (moved.parent / "empty").mkdir()
        for number, _ in enumerate(removal_steps(tmp_path / "tree")):
            if number == step and moved.exists():
                moved.rename(outside / "moved")
                moved.symlink_to(outside)
        assert {"empty", "keep"} <= set(names(outside))
        assert not (tmp_path / "tree").exists()


def test_files_of_a_user_in_the_work_directory_are_left(start, public):
    own = [public / "work" / name / "notes" for name in ("launches/2024", "containers/db", "volumes/trash/old")]
    for path in own:
        path.parent.mkdir(parents=True)
        path.touch()
        os.utime(path.parent, (time.time() - 1e8,) * 2)
    (ours := public / "work/launches" / ("a" * 32)).mkdir()
    machine = start(public / "work", gc_delay="1ms")
    machine.loop.call_soon(machine.host.volumes.empty_trash, [""])
    own[1].parent.chmod(0o755)
    with pytest.raises(HostError, match="not a sandbox"):
        machine.host.open_sandbox(Run("", "", "db", "key"), None)
    with pytest.raises(HostError, match="not a sandbox"):
        machine.host.remove_sandbox(Run("", "", "db", ""))
    machine.run("true")
    machine.until(lambda: not ours.exists())
    assert all(path.exists() for path in own)


def test_nothing_else_in_the_source_removes_a_tree():
    others = re.compile(r"rmtree|TemporaryDirectory|\brm(\W+| .* )-\w*[rR]|shutil\.move")
    assert [path for path in Path(offerd.__file__).parent.rglob("*.py") if others.search(path.read_text())] == []
