"""Downloads that are kept for later tasks of the same user. The least recently used make room for a new one."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from offerd.runtime.provisioner import locks
from offerd.runtime.provisioner.bounds import DiskAllowance, TooLargeError
from offerd.runtime.provisioner.request import FetchSettings, ProvisionError

MAX_ENTRIES = 10_000
# The directory may hold other people's files too, so only names of these forms are ever removed.
_SUFFIX = ".v1"
_ENTRIES = "[0-9a-f]" * 64 + _SUFFIX
_DRAFT = "0" * 64 + _SUFFIX  # The draft is named like an entry, so one that a kill leaves is evicted like one.


class CacheEntry:
    def __init__(self, path: Path, max_bytes: int, lock_file: BinaryIO) -> None:
        self._path, self._max_bytes, self._lock_file = path, max_bytes, lock_file

    def open(self) -> BinaryIO | None:
        with contextlib.suppress(FileNotFoundError):
            self._touch()
            return self._path.open("rb")
        return None

    def store(self, source: BinaryIO) -> None:
        """Copy a download into the cache. A failure is ignored, since the task has its file already."""
        size = os.fstat(source.fileno()).st_size
        if size > self._max_bytes:
            return
        draft = self._path.with_name(_DRAFT)
        with contextlib.suppress(OSError, TooLargeError), locks.holding(self._lock_file, locks.WHOLE_CACHE):
            try:
                self._make_room(size)
                DiskAllowance(draft.parent).spend(size, 1)
                draft.unlink(missing_ok=True)
                with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
                    done = 0
                    while done < size and (sent := os.sendfile(copy.fileno(), source.fileno(), done, size - done)):
                        done += sent
                draft.replace(self._path)
                self._touch()
            finally:
                draft.unlink(missing_ok=True)

    def _touch(self) -> None:
        os.utime(self._path, ns=(time.time_ns(),) * 2)  # The kernel's own stamps are too coarse to keep the order.

    def _make_room(self, size: int) -> None:
        found = [(path.stat(), path) for path in self._path.parent.glob(_ENTRIES)]
        for count, (status, path) in enumerate(sorted(found, key=lambda it: -it[0].st_mtime_ns), start=1):
            size += status.st_size
            if size > self._max_bytes or count >= MAX_ENTRIES:
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def entry(settings: FetchSettings, uid: int, uri: str) -> Iterator[CacheEntry]:
    """Lock a URI's entry. Other provisioners that want it wait, so that it is downloaded once."""
    directory = _directory(settings)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.lstat().st_uid != os.geteuid() or directory.stat().st_mode & stat.S_IWOTH:
        raise ProvisionError(f"another user can write to the cache {directory}; choose another --fetcher_cache_dir")
    digest = hashlib.sha256(f"{uid} {uri}".encode()).hexdigest()
    with locks.open_file(directory) as lock_file, locks.holding(lock_file, digest):
        yield CacheEntry(directory / f"{digest}{_SUFFIX}", settings.cache_bytes, lock_file)


def empty(settings: FetchSettings) -> None:
    """As in Mesos, a restart of the agent is what refreshes a URI whose content has changed."""
    with contextlib.suppress(OSError):
        for path in _directory(settings).glob(_ENTRIES):
            path.unlink(missing_ok=True)


def used_bytes(settings: FetchSettings) -> int:
    total = 0
    with contextlib.suppress(OSError):
        for found in _directory(settings).glob(_ENTRIES):
            with contextlib.suppress(FileNotFoundError):
                total += found.stat().st_size
    return total


def _directory(settings: FetchSettings) -> Path:
    return Path(settings.cache_dir, "downloads")
