"""How much disk a sandbox or a volume takes: its files, and those that its processes hold after unlinking them."""

# `Path` has no `dir_fd`, and costs more than these system calls.
# ruff: noqa: PTH115, PTH116, PTH208

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from offerd.runtime.filesystem.free_space import Space
from offerd.runtime.filesystem.trees import Walk, mount_id
from offerd.runtime.supervisor.system import procfs
from offerd.runtime.supervisor.system.linux import closing
from offerd.wire.steps import Job

MIN_FILE_BYTES = 512  # An empty file costs an inode and a directory entry, so it must not count as free.
LARGE_FILE_BYTES = 1 << 16  # A file this large is worth a check that it is not merely mounted here.
_BLOCK_BYTES = 512
_DELETED = " (deleted)"


class DiskQuota(NamedTuple):
    """A sandbox or a volume, and what a container has asked for there."""

    key: str
    volume: str  # A volume's path in the sandbox, or empty for the sandbox itself.
    paths: Sequence[str]
    megabytes: float  # 0 if the container asked for none.
    pids: Callable[[], Iterable[int]] = tuple
    mounted_at: Sequence[str] = ()  # Where else those processes see the first of the paths.
    has_image: bool = False  # What the processes write to their root file system is in the paths.

    @property
    def id(self) -> tuple[str, str]:
        return self.key, self.volume


class Measurement(Walk):
    """`used` grows as `run` advances."""

    def __init__(self, quota: DiskQuota, *, anywhere: bool = False) -> None:
        """With `anywhere`, a file that was written and unlinked elsewhere on the same file system counts too."""
        super().__init__()
        self.quota, self._anywhere = quota, anywhere
        self.device = -1
        self._bytes = self._files = 0
        self._seen: set[int] = set()  # Inodes that could be met twice.
        self._prefixes: tuple[str, ...] = ()

    @property
    def used(self) -> Space:
        return Space(self._bytes, self._files)

    def run(self) -> Job:
        first = self.quota.paths[0]
        with self.noting_errors():
            self.device = os.stat(first).st_dev
            self._prefixes = tuple(f"{path}/" for path in (os.path.realpath(first), *self.quota.mounted_at))
        for path in self.quota.paths:
            with self.noting_errors(), closing(os.open(path, os.O_PATH | os.O_DIRECTORY)) as top:
                yield from self.steps(top)
        for pid in self.quota.pids():
            with contextlib.suppress(OSError):  # The process has ended.
                yield from self._add_unlinked(pid)

    def on_directory(self, status: os.stat_result) -> None:
        self._add(status)

    def on_file(self, directory: int, name: str) -> None:
        status = os.lstat(name, dir_fd=directory)
        if status.st_blocks * _BLOCK_BYTES >= LARGE_FILE_BYTES:
            with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)) as file:
                if mount_id(file) != self.mount:
                    return
        if status.st_nlink < 2 or self._is_new(status.st_ino):
            self._add(status)

    def _add(self, status: os.stat_result) -> None:
        self._bytes += max(status.st_blocks * _BLOCK_BYTES, MIN_FILE_BYTES)
        self._files += 1

    def _is_new(self, inode: int) -> bool:
        is_new = inode not in self._seen
        self._seen.add(inode)
        return is_new

    def _add_unlinked(self, pid: int) -> Job:
        process = f"/proc/{pid}"
        if not (descriptors := os.listdir(f"{process}/fd")):  # The first thread may have ended while others run on.
            process = f"/proc/{os.listdir(f'{process}/task')[-1]}"
            descriptors = os.listdir(f"{process}/fd")
        root = _image_device(process) if self.quota.has_image else None
        for link in (f"{process}/fd/{number}" for number in descriptors):
            with contextlib.suppress(OSError):
                if (path := self._target_of(link)).endswith(_DELETED):
                    self._add_if_unlinked(link, path, root)
            yield None
        mapped: dict[int, int] = {}
        for mapping in _unlinked_mappings(process):
            try:
                self._add_if_unlinked(f"{process}/map_files/{mapping.span}", mapping.path, root)
            except PermissionError:  # Only root may ask for the size. The file is as long as what is mapped of it.
                if mapping.path.startswith(self._prefixes):
                    mapped[mapping.inode] = max(mapped.get(mapping.inode, 0), mapping.end)
            except OSError:
                pass
            yield None
        for size in (size for inode, size in mapped.items() if self._is_new(inode)):
            self._bytes += size
            self._files += 1

    def _target_of(self, link: str) -> str:
        try:
            return os.readlink(link)
        except OSError as error:  # A path too long to be told could be in a deep tree of the sandbox.
            if error.errno == errno.ENAMETOOLONG and self._prefixes and not self.quota.volume:
                return f"{self._prefixes[0]}{_DELETED}"
            raise

    def _add_if_unlinked(self, link: str, path: str, root: int | None) -> None:
        status = os.stat(link)
        is_here = status.st_dev == self.device and bool(
            path.startswith(self._prefixes) or (self._anywhere and os.lstat(link).st_mode & stat.S_IWUSR)
        )
        if (is_here or status.st_dev == root) and not status.st_nlink and self._is_new(status.st_ino):
            self._add(status)


def _image_device(process: str) -> int | None:
    """The device of the process's root file system, or None if the process is not in an image."""
    device = os.stat(f"{process}/root").st_dev
    return None if device == os.stat("/").st_dev else device


class _Mapping(NamedTuple):
    span: str  # The mapping's name in /proc/PID/map_files.
    inode: int
    end: int  # The offset in the file at which the mapping ends.
    path: str


def _unlinked_mappings(process: str) -> Iterator[_Mapping]:
    maps = os.fsdecode(procfs.read(f"{process}/maps"))
    for line in maps.split("\n") if _DELETED in maps else ():
        if line.endswith(_DELETED):
            span, _, offset, _, inode, path = line.split(maxsplit=5)
            first, last = (int(address, 16) for address in span.split("-"))
            yield _Mapping(f"{first:x}-{last:x}", int(inode), int(offset, 16) + last - first, path)
