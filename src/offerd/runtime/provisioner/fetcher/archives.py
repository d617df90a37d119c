"""Writing files and archives into a sandbox, and nowhere else.

An archive may hold a link to anywhere, as a virtual environment does, but nothing is written through one that leads
outside. The kernel resolves each directory, and is then asked where it is.
"""

# `Path` has no `dir_fd`.
# ruff: noqa: PTH101, PTH115

import bz2  # noqa: F401 (the task's user may be unable to read Python's library later on)
import contextlib
import encodings.cp437  # noqa: F401
import gzip
import os
import stat
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, BinaryIO, Self

from offerd.runtime.provisioner.bounds import DiskAllowance, check_task_disk
from offerd.runtime.provisioner.request import ProvisionError
from offerd.runtime.supervisor.protocol import MEGABYTE

CHUNK_BYTES = 1 << 18
BLOCK_BYTES = 4096  # A file's last block is half empty, on average.
MAX_LINK_BYTES = 4096
MAX_HEADER_BYTES = MEGABYTE
BYTES_PER_FILE = 256  # What an empty file is taken to cost of a task's disk.
_HEADER_TYPES = (b"L", b"K", b"x", b"X", b"g")  # Long names of GNU tar, and the extended headers of pax.
_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")
_PERMISSIONS = 0o777


class Destination:
    """A sandbox and its volumes, with a count of what has been written to them."""

    def __init__(self, sandbox: int, volumes: Sequence[str], most_bytes: int) -> None:
        """`most_bytes` is 0 for a task whose disk is not limited."""
        self._sandbox, self._most_bytes, self._bytes = sandbox, most_bytes, 0
        self._allowances: dict[int, DiskAllowance] = {}  # By device.
        self._roots = [_location(sandbox), *(Path(volume).resolve() for volume in volumes)]

    def create(self, path: str, mode: int = 0o644) -> BinaryIO:
        with self._free_name(path) as (directory, name):
            descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=directory)
        os.fchmod(descriptor, mode & _PERMISSIONS)
        return os.fdopen(descriptor, "r+b")

    def fill(self, file: BinaryIO, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            self._charge(file.fileno(), size=len(chunk))
            file.write(chunk)
        file.flush()

    def write(
        self, path: str, content: IO[bytes] | gzip.GzipFile, mode: int = 0o644, when: float | None = None
    ) -> None:
        with self.create(path, mode) as file:
            self.fill(file, iter(partial(content.read, CHUNK_BYTES), b""))
            if when is not None:
                os.utime(file.fileno(), (when, when))

    def remove(self, path: str, size: int) -> None:
        with self._free_name(path):
            self._bytes -= size

    def make_directory(self, path: str) -> None:
        with self._directory(path, _names(path)):
            pass

    def finish_directories(self, found: Iterable[tuple[str, int, float]]) -> None:
        """Set the mode and time of each path, once it has been filled. Sandboxes and volumes keep their own."""
        for path, mode, when in sorted(found, key=lambda it: -len(_names(it[0]))):
            with self._directory(path, _names(path)) as directory:
                if _location(directory) not in self._roots and os.fstat(directory).st_uid == os.geteuid():
                    os.utime(f"/proc/self/fd/{directory}", (when, when))
                    os.chmod(f"/proc/self/fd/{directory}", mode & (_PERMISSIONS | stat.S_ISVTX))

    def symlink(self, path: str, target: str) -> None:
        with self._free_name(path) as (directory, name):
            os.symlink(target, name, dir_fd=directory)

    def hard_link(self, path: str, target: str) -> None:
        *parents, original = _names(target) or [""]
        with self._directory(target, parents) as source, self._free_name(path) as (directory, name):
            os.link(original, name, src_dir_fd=source, dst_dir_fd=directory, follow_symlinks=False)

    def _charge(self, descriptor: int, *, size: int = 0, files: int = 0) -> None:
        self._bytes += size + files * BYTES_PER_FILE
        check_task_disk(self._bytes, self._most_bytes)
        if (device := os.fstat(descriptor).st_dev) not in self._allowances:
            self._allowances[device] = DiskAllowance(os.dup(descriptor), self._most_bytes)
        self._allowances[device].spend(size + files * BLOCK_BYTES // 2, files)

    @contextlib.contextmanager
    def _free_name(self, path: str) -> Iterator[tuple[int, str]]:
        names = _names(path)
        if names in ([], ["stdout"], ["stderr"]):
            raise ProvisionError(f"'{path}' cannot be the name of a file in the sandbox")
        with self._directory(path, names[:-1]) as directory:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(names[-1], dir_fd=directory)
            self._charge(directory, files=1)
            yield directory, names[-1]

    @contextlib.contextmanager
    def _directory(self, path: str, names: Sequence[str]) -> Iterator[int]:
        descriptor = os.dup(self._sandbox)
        try:
            for name in names:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o755, dir_fd=descriptor)
                    self._charge(descriptor, files=1)
                is_link = stat.S_ISLNK(os.lstat(name, dir_fd=descriptor).st_mode)
                parent, descriptor = descriptor, os.open(name, os.O_PATH | os.O_DIRECTORY, dir_fd=descriptor)
                os.close(parent)
                if is_link and not any(map(_location(descriptor).is_relative_to, self._roots)):
                    raise _outside(path)
            yield descriptor
        finally:
            os.close(descriptor)


def extractor_for(name: str) -> Callable[[BinaryIO, str, Destination], None] | None:
    """Choose how to extract a file by its suffix, as Mesos does."""
    name = name.lower()
    if name.endswith(_TAR_SUFFIXES):
        return _untar
    return _unzip if name.endswith(".zip") else _gunzip if name.endswith(".gz") else None


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Self:
        """`tarfile` reads a header whole, whatever size it claims. This is the hook that it offers to subclasses."""
        if self.type in _HEADER_TYPES and self.size > MAX_HEADER_BYTES:
            raise ProvisionError(f"it has a header of {self.size} bytes, and at most {MAX_HEADER_BYTES} are read")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def _untar(file: BinaryIO, _: str, destination: Destination) -> None:
    directories = []
    with tarfile.open(fileobj=file, tarinfo=_Member) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # `tarfile` would keep them all.
            if member.isdir():
                destination.make_directory(member.name)
                directories.append((member.name, member.mode, member.mtime))
            elif member.issym():
                destination.symlink(member.name, member.linkname)
            elif member.islnk():
                destination.hard_link(member.name, member.linkname)
            elif content := archive.extractfile(member):
                destination.write(member.name, content, member.mode, member.mtime)
            else:
                raise ProvisionError(f"'{member.name}' is a device or a pipe")
    destination.finish_directories(directories)


def _unzip(file: BinaryIO, _: str, destination: Destination) -> None:
    directories = []
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            mode, when = member.external_attr >> 16, time.mktime((*member.date_time, 0, 0, -1))
            with archive.open(member) as content:
                if member.is_dir():
                    destination.make_directory(member.filename)
                    directories.append((member.filename, mode & _PERMISSIONS or 0o755, when))
                elif stat.S_ISLNK(mode):
                    destination.symlink(member.filename, os.fsdecode(content.read(MAX_LINK_BYTES)))
                else:
                    destination.write(member.filename, content, mode & _PERMISSIONS or 0o644, when)
    destination.finish_directories(directories)


def _gunzip(file: BinaryIO, name: str, destination: Destination) -> None:
    with gzip.GzipFile(fileobj=file, mode="rb") as content:
        destination.write(Path(name).stem, content)


def _names(path: str) -> list[str]:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if path.startswith("/") or ".." in names:
        raise _outside(path)
    return names


def _outside(path: str) -> ProvisionError:
    return ProvisionError(f"'{path}' reaches outside the sandbox")


def _location(descriptor: int) -> Path:
    return Path(os.readlink(f"/proc/self/fd/{descriptor}"))
