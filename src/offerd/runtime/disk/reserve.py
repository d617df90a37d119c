"""WORK_DIR/reserve.v1: bytes and inodes that the agent holds, and frees when it needs them on a full disk."""

import contextlib
import os
from pathlib import Path

from offerd.runtime.filesystem.free_space import FileSystem
from offerd.runtime.supervisor.system.linux import closing

FILES = 16
DISK_SHARE, MAX_BYTES = 0.02, 8 << 20


class DiskReserve:
    def __init__(self, work_dir: Path) -> None:
        self._directory = work_dir / "reserve.v1"
        self._is_filled = False

    def fill(self) -> None:
        """Take the space, unless the reserve is filled already or the disk is nearly full."""
        if self._is_filled or self._is_disk_within(4):
            return
        self._is_filled = True
        with contextlib.suppress(OSError):
            self._directory.mkdir(mode=0o700, exist_ok=True)
            for path in self._files():
                path.touch(0o600)
            with closing(os.open(self._files()[0], os.O_WRONLY)) as file:
                os.posix_fallocate(file, 0, self._size())

    def release_if_needed(self) -> None:
        """Any thread may call this."""
        with contextlib.suppress(OSError):
            if self._is_disk_within(1):
                for path in self._files():
                    path.unlink(missing_ok=True)
                self._is_filled = False

    def _is_disk_within(self, reserves: int) -> bool:
        """Whether the disk has less room than so many reserves take."""
        disk = FileSystem.at(self._directory.parent)
        return disk.free.bytes < reserves * self._size() or disk.free.files < min(reserves * FILES, disk.size.files)

    def _files(self) -> list[Path]:
        return [self._directory / str(number) for number in range(FILES)]

    def _size(self) -> int:
        return min(int(FileSystem.at(self._directory.parent).size.bytes * DISK_SHARE), MAX_BYTES)
