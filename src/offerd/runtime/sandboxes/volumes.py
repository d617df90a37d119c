"""The directories of persistent volumes, laid out as in Mesos, and who may enter them.

A volume is closed to all but its owner and the users of the containers that hold it. A process in an image may change
to any user, so a volume is open while an image has it, and its role's directory is closed instead.
"""

import asyncio
import contextlib
import os
import stat
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import structlog

from offerd.agent.host import HostError, StillEmptyingError, Volume
from offerd.runtime.filesystem.acl import allow_users
from offerd.runtime.filesystem.background import SLICE_SECONDS, Trash, run_to_end
from offerd.runtime.filesystem.paths import file_name, host_errors
from offerd.runtime.filesystem.trees import emptying_steps
from offerd.runtime.sandboxes.directories import make_directories
from offerd.runtime.supervisor.system.linux import closing
from offerd.wire.steps import Slice

log = structlog.get_logger()

OPEN, CLOSED, ROLE_CLOSED = 0o755, 0o750, 0o710
_TRASH_NAME = "[0-9a-f]" * 32


class VolumeUser(NamedTuple):
    uid: int
    has_image: bool


class Volumes:
    def __init__(self, work_dir: Path, trash: Trash) -> None:
        self._work_dir, self._trash = work_dir, trash
        self._held: dict[str, tuple[set[Path], VolumeUser]] = {}  # By container ID.
        self._mount_disks: set[Path] = set()  # These are in no role's directory.
        self._emptying: dict[Path, asyncio.Task[None]] = {}

    def path(self, volume: Volume) -> Path:
        disk = self._work_dir / volume.disk_root
        if volume.fills_disk:
            self._mount_disks.add(disk)
            return disk
        return disk / "volumes" / "roles" / file_name(volume.role.replace("/", " ")) / file_name(volume.id)

    def empty_trash(self, disk_roots: Iterable[str]) -> None:
        """Finish the removals that a restart cut short."""
        for root in disk_roots:
            with contextlib.suppress(OSError):
                for path in self._trash_of(root).glob(_TRASH_NAME):
                    self._trash.add(path)

    def recover(self, volumes: Iterable[Volume]) -> None:
        """Close what an earlier agent left open. The containers that run must have been given their volumes."""
        for volume in volumes:
            try:
                if not (path := self.path(volume)).exists() and not volume.fills_disk:
                    path.mkdir(CLOSED)  # The agent died between destroying it and recording that.
                self._set_access(path)
            except (OSError, HostError) as error:
                log.warning("cannot recover a volume", volume=volume.id, role=volume.role, reason=str(error))

    def change(self, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
        """Make all the changes or, with `HostError`, none. Only a MOUNT disk that was being emptied is not restored.

        Destroyed data is out of reach on return, so a new volume of the same name starts empty.
        """
        for volume in (*created, *destroyed):
            if volume.fills_disk and self._work_dir.resolve().is_relative_to(self.path(volume).resolve()):
                raise HostError(f"the MOUNT disk of the volume '{volume.id}' holds the agent's work directory")
        for volume in (it for it in destroyed if it.fills_disk):
            with host_errors(f"destroy the volume '{volume.id}'"):
                self._empty(self.path(volume))
        with contextlib.ExitStack() as undo:
            trashed = [self._move_to_trash(volume, undo) for volume in destroyed if not volume.fills_disk]
            for volume in created:
                self._create(volume, undo)
            with host_errors("write the change of volumes to disk"):
                for directory in {self.path(it).parent for it in (*created, *destroyed) if not it.fills_disk}:
                    _sync(directory)
            undo.pop_all()
        for path in filter(None, trashed):
            self._trash.add(path)

    def hold(self, key: str, paths: set[Path], user: VolumeUser) -> None:
        """Let the container's user into exactly these volumes. Raises `HostError`."""
        before, was = self._held.get(key, (set(), user))
        self._held[key] = paths, user
        self._close(before - paths)
        with host_errors("let the task's user into its volume"):
            for path in paths - before if was == user else paths:
                self._set_access(path)

    def release(self, key: str) -> None:
        if key in self._held:
            self._close(self._held.pop(key)[0])

    def _close(self, paths: Iterable[Path]) -> None:
        for path in paths:
            try:
                self._set_access(path)
            except OSError as error:
                log.warning("cannot close a volume", path=str(path), reason=str(error))

    def _create(self, volume: Volume, undo: contextlib.ExitStack) -> None:
        with host_errors(f"create the volume '{volume.id}'"):
            if not (path := self.path(volume)).is_dir():
                undo.callback(_quietly, path.rmdir)
                make_directories(str(path), CLOSED)
            with contextlib.suppress(PermissionError):  # An agent that is not root may not own a MOUNT disk.
                if volume.fills_disk:
                    path.chmod(CLOSED)
            if not volume.fills_disk:  # The trash is made now, so that the volume can be destroyed on a full disk.
                self._trash_of(volume.disk_root).mkdir(mode=0o700, exist_ok=True)
            self._set_access(path)

    def _empty(self, disk: Path) -> None:
        """A mount point cannot be renamed, and a trash inside it would show in the next volume.

        What takes longer than one slice is left to the background.
        """
        if disk not in self._emptying:
            if disk.exists() and disk.stat().st_uid == os.geteuid():
                disk.chmod(CLOSED)
            if Slice(time.monotonic, SLICE_SECONDS).run(steps := emptying_steps(disk)):
                return
            self._emptying[disk] = asyncio.create_task(run_to_end(steps))
        if not self._emptying[disk].done():
            raise StillEmptyingError(f"the MOUNT disk at {disk} is being emptied")
        self._emptying.pop(disk).result()

    def _move_to_trash(self, volume: Volume, undo: contextlib.ExitStack) -> Path | None:
        with host_errors(f"destroy the volume '{volume.id}'"):
            if not (path := self.path(volume)).exists():
                return None
            (trash := self._trash_of(volume.disk_root)).mkdir(mode=0o700, exist_ok=True)
            if not os.access(path, os.W_OK):  # Moving a directory writes to it.
                path.chmod(CLOSED)
            moved = path.rename(trash / uuid.uuid4().hex)
        undo.callback(_quietly, lambda: moved.rename(path))
        return moved

    def _trash_of(self, disk_root: str) -> Path:
        return self._work_dir / disk_root / "volumes" / "trash"

    def _set_access(self, path: Path) -> None:
        status = path.stat()
        if os.geteuid() not in (0, status.st_uid):
            return
        users = [user for paths, user in self._held.values() if path in paths]
        uids = {user.uid for user in users}
        is_open = not allow_users(path, () if uids == {status.st_uid} else uids - {0})
        if path not in self._mount_disks:
            is_open |= any(user.has_image for user in users)
            if is_open:
                self._set_role_access(path.parent)
        if stat.S_IMODE(status.st_mode) == (CLOSED if is_open else OPEN):  # Any other mode is its owner's choice.
            path.chmod(OPEN if is_open else CLOSED)
        if path not in self._mount_disks and not is_open:
            self._set_role_access(path.parent)

    def _set_role_access(self, role: Path) -> None:
        users = [user for paths, user in self._held.values() if any(path.parent == role for path in paths)]
        is_closed = any(user.has_image for user in users)
        is_closed &= allow_users(role, {user.uid for user in users if user.uid and is_closed})
        if stat.S_IMODE(role.stat().st_mode) == (OPEN if is_closed else ROLE_CLOSED):
            role.chmod(ROLE_CLOSED if is_closed else OPEN)


def _sync(directory: Path) -> None:
    with contextlib.suppress(FileNotFoundError), closing(os.open(directory, os.O_RDONLY)) as descriptor:
        os.fsync(descriptor)


def _quietly(step: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):
        step()
