"""Each write in making a sandbox, a link, a scratch directory or a volume fails in turn."""

import asyncio
import contextlib
import errno
import itertools
import os
import uuid
from pathlib import Path

import pytest

from offerd.agent.host import HostError, Run, Volume
from offerd.runtime.filesystem.background import Trash
from offerd.runtime.launch.scratch import ScratchDirectories
from offerd.runtime.sandboxes.collector import SandboxCollector
from offerd.runtime.sandboxes.directories import Sandboxes
from offerd.runtime.sandboxes.volumes import Volumes, VolumeUser

pytestmark = pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO])
WRITES = [(os, name) for name in ("mkdir", "symlink", "chmod", "fchmod", "chown", "rename", "replace", "fsync")]
WRITES += [(os, "setxattr"), (Path, "write_bytes")]


@contextlib.contextmanager
def failing(position, number):
    """The write at this position fails. Yields a list that holds its name once it has."""
    failed, count = [], itertools.count()

    def wrap(write):
        def attempt(*arguments, **options):
            if next(count) != position:
                return write(*arguments, **options)
            failed.append(write.__name__)
            raise OSError(number, os.strerror(number))

        return attempt

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in WRITES:
            patch.setattr(owner, name, wrap(getattr(owner, name)))
        yield failed


def test_launch_fails_cleanly_and_leaves_nothing(tmp_path, number):
    users = ("nobody", "daemon") if os.geteuid() == 0 else (None, None)

    async def case(work_dir, position):
        trash, key, volume = Trash(), uuid.uuid4().hex, Volume("db", "v", "", False)
        sandboxes, scratch, volumes = Sandboxes(work_dir), ScratchDirectories(work_dir, trash), Volumes(work_dir, trash)
        volumes.change([volume], [])
        collector = SandboxCollector(sandboxes.root, sandboxes.live, delay=0, headroom=0, interval=1)
        executor, task = Run("S", "F", "E", "c"), Run("S", "F", "E", key, parent="c")
        is_whole = False
        with failing(position, number) as failed, contextlib.suppress(HostError):
            sandboxes.open(executor, users[0])
            sandboxes.open(task, users[1])
            sandboxes.name_task(task, "t")
            sandboxes.attach(task, {"var/data": volumes.path(volume)})
            volumes.hold(key, {volumes.path(volume)}, VolumeUser(1, has_image=True))
            scratch.make(key, {"order": b"secret"})
            is_whole = True
        assert not is_whole or Path(sandboxes.path(executor), "tasks/t/var/data").samefile(volumes.path(volume))
        scratch.drop(key)
        volumes.release(key)
        collector.mark_finished(sandboxes.path(executor))
        for run in (task, executor):
            if run.container_id in sandboxes.live:
                sandboxes.close(run)
        await asyncio.gather(collector.collect(), trash.wait_until_empty(60))
        assert [*sandboxes.root.glob("*"), *scratch.root.glob("*")] == [], failed
        assert (volumes.path(volume).stat().st_mode & 0o007, os.listxattr(volumes.path(volume))) == (0, [])
        return failed

    positions = itertools.takewhile(lambda it: asyncio.run(case(tmp_path / str(it), it)), itertools.count())
    assert len(list(positions)) > 20


def test_change_of_volumes_is_whole_or_not_at_all(tmp_path, number):
    old, new = ([Volume(f"{age}{index}", "v", "", False) for index in range(2)] for age in ("old", "new"))

    async def case(work_dir, position):
        volumes = Volumes(work_dir, trash := Trash())
        volumes.change(old, [])
        for volume in old:
            (volumes.path(volume) / "data").touch()
        expected = [volumes.path(volume) / "data" for volume in old], list(map(volumes.path, old))
        with failing(position, number) as failed, contextlib.suppress(HostError):
            volumes.change(new, old)
            expected = [], list(map(volumes.path, new))
        await trash.wait_until_empty(60)
        assert (sorted(work_dir.rglob("data")), sorted(work_dir.glob("volumes/roles/*/*"))) == expected, failed
        return failed

    positions = itertools.takewhile(lambda it: asyncio.run(case(tmp_path / str(it), it)), itertools.count())
    assert len(list(positions)) > 10
