"""A SQLite store that goes on working on a disk that others have filled.

Space that is merely freed goes to whoever writes fastest. So the room is kept inside the store's own files: as free
pages of the database, and as a write-ahead log that is reused and never given back.
"""

import contextlib
import errno
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from offerd.store.group_commit import Changes, StoreError
from offerd.store.sqlite import Database

DISK_SHARE, MAX_PADDING_BYTES = 0.02, 1 << 20
RETRY_SECONDS = 0.1
RETRIES = 600  # Then the daemon stops, since it can promise nothing.
RETRIES_BEFORE_FREEING = 20  # By then the task that fills the disk has been killed, and cannot take the space.
_WAL_HEADER_BYTES = 32
_LOCK_OUT_READERS = "PRAGMA busy_timeout = 0; PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT"
_FULL = ("SQLITE_FULL", "SQLITE_IOERR_SHM")


class PaddedDatabase(Database):
    def __init__(self, path: Path, free_room: Callable[[], object]) -> None:
        """`free_room` is called, in the thread that writes, if the padding does not suffice."""
        self._free_room = free_room
        self._log, self._spare = (path.with_name(f"{path.name}-{suffix}") for suffix in ("wal", "spare"))
        self._is_exclusive = False
        self._reuse_spare_log()
        try:
            super().__init__(path)
        except StoreError as error:
            if not _is_full(error) and getattr(error.__context__, "sqlite_errorname", "") != "SQLITE_CANTOPEN":
                raise
            free_room()
            self._is_exclusive = True
            super().__init__(path)
        disk = os.statvfs(path)
        self._padding_bytes = min(int(disk.f_blocks * disk.f_frsize * DISK_SHARE), MAX_PADDING_BYTES)
        self._page_bytes: int = self._connection.execute("PRAGMA page_size").fetchone()[0]
        # The log starts over at the size that the padding gives it. A sync of a file that has grown takes longer.
        self._connection.execute(f"PRAGMA wal_autocheckpoint = {max(1, self._padding_bytes // self._page_bytes)}")
        with contextlib.suppress(OSError):  # The file of the commit count is empty until the first commit.
            os.posix_fallocate(self._count_file, 0, 1)
        self._pad()

    def write(self, changes: Changes) -> None:
        for attempt in range(RETRIES + 1):
            try:
                super().write(changes)
                break
            except StoreError as error:
                if not _is_full(error) or attempt == RETRIES:
                    raise
            if attempt == RETRIES_BEFORE_FREEING:
                self._free_room()
            time.sleep(RETRY_SECONDS * bool(attempt))
            with contextlib.suppress(sqlite3.Error):  # The next commit then starts at the beginning of the log.
                self._connection.execute("PRAGMA wal_checkpoint")
        self._pad()

    def _prepare(self, commits_made: int) -> None:
        if self._is_exclusive:  # Exclusive mode needs no shared memory, whose file SQLite makes anew at each start.
            self._connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        super()._prepare(commits_made)

    def _pad(self) -> None:
        execute = self._connection.execute
        with contextlib.suppress(sqlite3.Error, OSError):  # The next commit tries again.
            if execute("PRAGMA freelist_count").fetchone()[0] * self._page_bytes >= self._padding_bytes / 2:
                return
            disk = os.statvfs(self._path)
            if disk.f_bavail * disk.f_frsize >= 4 * self._padding_bytes:
                execute(f"CREATE TABLE IF NOT EXISTS padding AS SELECT zeroblob({self._padding_bytes})")
                execute("PRAGMA wal_checkpoint")
                execute("DROP TABLE padding")

    def close(self) -> None:
        """Keep the log's space, which SQLite would free: rename the log once it is checkpointed and has no reader."""
        with contextlib.suppress(sqlite3.Error, OSError):
            self._connection.executescript(_LOCK_OUT_READERS)
            is_busy, frames, copied = self._connection.execute("PRAGMA wal_checkpoint").fetchone()
            if not is_busy and frames == copied:
                self._log.rename(self._spare)
        super().close()

    def _reuse_spare_log(self) -> None:
        """Put the renamed log back with its header zeroed, so that SQLite takes it for an empty log."""
        with contextlib.suppress(OSError):
            if self._log.exists():
                self._spare.unlink()
                return
            with self._spare.open("r+b", buffering=0) as spare:
                spare.write(bytes(_WAL_HEADER_BYTES))
                os.fsync(spare.fileno())
            self._spare.rename(self._log)


def _is_full(error: StoreError) -> bool:
    cause = error.__context__
    if isinstance(cause, OSError):
        return cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return getattr(cause, "sqlite_errorname", "").startswith(_FULL)
