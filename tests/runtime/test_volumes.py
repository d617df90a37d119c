import asyncio
import os
import pwd
import subprocess
from functools import partial

import pytest

from offerd.agent.allotments import VolumeShare
from offerd.agent.ports import HostError, Volume
from offerd.runtime.removal import Trash
from offerd.runtime.volumes import Volumes

from .machine import needs_root, shell
from .test_images import mesos

VOLUME = Volume("web", "v", "", False)
ATTACHED = {"attached": {"data": VOLUME}, "volumes": (VolumeShare("data", 10, False),)}


@pytest.mark.parametrize(("root", "fills_disk"), [("", False), ("disk2", False), ("disk2", True)])
def test_volume_made_again_starts_empty(tmp_path, root, fills_disk):
    async def case():
        volumes, volume = Volumes(tmp_path, trash := Trash()), Volume("eng/db", "v1", root, fills_disk)
        volumes.change([volume], [])
        (volumes.path(volume) / "deep").mkdir()
        (volumes.path(volume) / "deep/data").touch()
        volumes.path(volume).chmod(0o500)
        volumes.change([], [volume])
        volumes.change([volume], [])
        assert list(volumes.path(volume).iterdir()) == []
        await trash.settled(60)

    asyncio.run(case())
    assert list(tmp_path.rglob("data")) == []


def test_strict_umask_leaves_the_way_to_a_volume_open(tmp_path, request):
    request.addfinalizer(partial(os.umask, os.umask(0o077)))
    Volumes(tmp_path, Trash()).change([Volume("db", "v1", "", False)], [])
    path = tmp_path / "volumes/roles/db/v1"
    assert [it.stat().st_mode & 0o777 for it in (path, *path.parents[:3])] == [0o750, 0o755, 0o755, 0o755]


def test_volume_on_a_disk_that_holds_the_work_directory_is_refused(tmp_path):
    (work_dir := tmp_path / "work").mkdir()
    for root in ("", str(tmp_path)):
        with pytest.raises(HostError, match="holds the agent's work directory"):
            Volumes(work_dir, Trash()).change([], [Volume("db", "v", root, True)])
    assert work_dir.exists()


def can_read(user, path):
    entry = pwd.getpwnam(user)
    identity = {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}
    return subprocess.run(["cat", path], capture_output=True, **identity).returncode == 0


def close(machine, key):
    machine.kill(key)
    machine.host.close_sandbox(machine.runs.pop(key)[0])


@needs_root
def test_volume_is_open_to_its_holders_alone(machine):
    note = machine.host.volumes.path(VOLUME) / "note"
    first = machine.launch("echo one > data/note; echo done; sleep 100", user="nobody", **ATTACHED)
    assert (machine.line(first), can_read("daemon", note)) == ("done", False)
    second = machine.launch("cat data/note; sleep 100", user="daemon", **ATTACHED)
    assert (machine.line(second), can_read("bin", note)) == ("one", False)
    close(machine, second)
    assert (can_read("daemon", note), can_read("nobody", note)) == (False, True)
    close(machine, first)
    later = machine.launch("touch data/new && cat data/note; sleep 100", user="bin", **ATTACHED)
    assert (machine.line(later), can_read("nobody", note)) == ("one", False)
    close(machine, later)
    machine.launch("sleep 100", **ATTACHED)
    assert not can_read("bin", note)


@needs_root
def test_any_user_in_an_image_reaches_the_volume_and_none_outside(machine, registry):
    script = "echo one > data/note; ls -ldn data/. | cut -c-10; sleep 100"
    key = machine.launch(shell(script, container=mesos(registry.push("app"))), **ATTACHED)
    note = machine.host.volumes.path(VOLUME) / "note"
    assert (machine.line(key), can_read("daemon", note)) == ("drwxr-xr-x", False)
    assert machine.run("cat data/note", user="bin", **ATTACHED) == "one\n"
    close(machine, key)
    assert not can_read("daemon", note)


def test_volume_that_an_earlier_release_left_open_is_closed(tmp_path):
    volumes, lost = Volumes(tmp_path, Trash()), VOLUME._replace(id="lost")
    volumes.path(VOLUME).mkdir(parents=True)
    volumes.path(VOLUME).chmod(0o755)
    volumes.take_up([VOLUME, lost])
    assert [volumes.path(it).stat().st_mode & 0o007 for it in (VOLUME, lost)] == [0, 0]


@needs_root
def test_nested_sandbox_of_another_user_opens_its_parents_to_no_third(machine):
    key = machine.launch("echo secret; sleep 100", user="daemon", parent=machine.open(user="nobody"))
    assert (machine.line(key), can_read("bin", machine.sandbox(key) / "stdout")) == ("secret", False)
