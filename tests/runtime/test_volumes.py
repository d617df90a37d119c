import asyncio
import os
import pwd
import subprocess
from functools import partial

import pytest

from harness import messages as m
from harness.waiting import eventually
from offerd.agent.allotments import VolumeShare
from offerd.agent.host import HostError, StillEmptyingError, Volume
from offerd.runtime.filesystem.background import Trash
from offerd.runtime.sandboxes.volumes import Volumes

from .disks import fill, tmpfs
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
        while True:
            try:
                volumes.change([], [volume])
                break
            except StillEmptyingError:  # On a busy machine one slice is not enough, and the core tries again too.
                await asyncio.sleep(0.01)
        volumes.change([volume], [])
        assert list(volumes.path(volume).iterdir()) == []
        await trash.wait_until_empty(60)

    asyncio.run(case())
    assert list(tmp_path.rglob("data")) == []


def test_large_mount_disk_is_emptied_in_the_background(tmp_path, monkeypatch):
    monkeypatch.setattr("offerd.runtime.sandboxes.volumes.SLICE_SECONDS", 0)
    volumes, volume = Volumes(tmp_path, Trash()), Volume("db", "v", "disk", True)
    volumes.change([volume], [])
    for number in range(100):
        (tmp_path / "disk" / str(number)).touch()

    async def case():
        with pytest.raises(StillEmptyingError):
            volumes.change([volume], [volume])
        assert len(list((tmp_path / "disk").iterdir())) > 90
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
        volumes.change([volume], [volume])

    asyncio.run(case())
    assert list((tmp_path / "disk").iterdir()) == []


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


def test_restarted_agent_closes_old_volumes_and_destroys_one_on_a_full_disk(tmp_path, cluster):
    with tmpfs(tmp_path / "disk") as disk:
        agent, framework = cluster.add_agent("cpus:1;mem:64;disk(db):20", work_dir=str(disk)), cluster.subscribe("db")
        kept, lost = (m.volume(name, 10, m.static("db")) for name in ("kept", "lost"))
        framework.accept(framework.offers(disk=20), m.create(kept, lost, id="create"))
        framework.operation_update("create", state="OPERATION_FINISHED")
        agent.kill()
        (role := disk / "volumes/roles/db").joinpath("kept").chmod(0o755)  # As 0.1.0 made it.
        (role / "kept/data").write_bytes(bytes(1 << 20))
        (role / "lost").rmdir()  # As if the agent had died while it destroyed this.
        agent.start()
        assert [path.stat().st_mode & 0o777 for path in role.iterdir()] == [0o750] * 2
        fill(disk, inodes=True)
        framework.accept(framework.offers(disk=20), m.destroy(kept, id="destroy"))
        framework.operation_update("destroy", state="OPERATION_FINISHED")
        eventually(lambda: not any(disk.glob("volumes/trash/*")))
        assert [path.name for path in role.iterdir()] == ["lost"]


@needs_root
def test_nested_sandbox_of_another_user_opens_its_parents_to_no_third(machine):
    key = machine.launch("echo secret; sleep 100", user="daemon", parent=machine.open(user="nobody"))
    assert (machine.line(key), can_read("bin", machine.sandbox(key) / "stdout")) == ("secret", False)
