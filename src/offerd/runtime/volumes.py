"""The directories of persistent volumes, laid out as in Mesos."""

import uuid
from collections.abc import Iterable
from pathlib import Path

from offerd.agent.ports import Volume
from offerd.runtime.confined import file_name, host_errors
from offerd.runtime.removal import remove_later, remove_tree
from offerd.runtime.sandboxes import make_directories


class Volumes:
    def __init__(self, work_dir: Path) -> None:
        self._work_dir = work_dir

    def path(self, volume: Volume) -> Path:
        disk = self._work_dir / volume.disk_root
        if volume.fills_disk:
            return disk
        return disk / "volumes" / "roles" / file_name(volume.role.replace("/", " ")) / file_name(volume.id)

    def create(self, volume: Volume) -> None:
        with host_errors(f"create the volume '{volume.id}'"):
            if not (path := self.path(volume)).is_dir():
                make_directories(str(path), 0o755)

    def destroy(self, volume: Volume) -> None:
        """The data is out of reach on return, so a new volume of the same name starts empty."""
        path = self.path(volume)
        with host_errors(f"destroy the volume '{volume.id}'"):
            if not path.exists():
                return
            if volume.fills_disk:
                _empty(path)
                return
            trash = self._trash(volume.disk_root)
            trash.mkdir(mode=0o700, exist_ok=True)
            remove_later(path.rename(trash / uuid.uuid4().hex))

    def empty_trash(self, disk_roots: Iterable[str]) -> None:
        """Finish the removals that a restart cut short."""
        for root in disk_roots:
            for path in self._trash(root).glob("*"):
                remove_later(path)

    def _trash(self, disk_root: str) -> Path:
        return self._work_dir / disk_root / "volumes" / "trash"


def _empty(mount_point: Path) -> None:
    """A mount point cannot be renamed, and a trash inside it would show in the next volume."""
    for entry in mount_point.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            remove_tree(entry)
        else:
            entry.unlink()
