"""The `Store` of one machine: a SQLite file, written by one thread in grouped commits."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from offerd.model.errors import OfferdError

FORMAT_VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE records (kind TEXT NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, PRIMARY KEY (kind, key));
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class StoreError(OfferdError):
    """The store cannot be read or written."""


@dataclass
class _Batch:
    changes: dict[tuple[str, bytes], bytes | None] = field(default_factory=dict)  # None deletes.
    waiting: list[Callable[[], object]] = field(default_factory=list)


class SqliteStore:
    """While one batch is being committed the next fills up, so a slow disk makes batches larger, not more."""

    def __init__(self, path: Path, on_failure: Callable[[StoreError], object]) -> None:
        self._path, self._on_failure = path, on_failure
        self._loop = asyncio.get_running_loop()
        self._writer = ThreadPoolExecutor(1, "store")
        self._filling: _Batch | None = None
        self._committing: _Batch | None = None
        try:
            self._database = _open(path)
        except (sqlite3.Error, OSError) as error:
            raise self._unreadable(error) from None

    def load(self, table: str) -> dict[bytes, bytes]:
        try:
            return dict(self._database.execute("SELECT key, value FROM records WHERE kind = ? ORDER BY key", [table]))
        except sqlite3.Error as error:
            raise self._unreadable(error) from None

    def put(self, table: str, key: bytes, value: bytes) -> None:
        self._batch().changes[table, key] = value

    def delete(self, table: str, key: bytes) -> None:
        self._batch().changes[table, key] = None

    def when_durable(self, callback: Callable[[], object]) -> None:
        if batch := self._filling or self._committing:
            batch.waiting.append(callback)
        else:
            callback()

    async def durable(self) -> None:
        done = asyncio.Event()
        self.when_durable(done.set)
        await done.wait()

    async def close(self) -> None:
        """Finish what was written. Do not call this after a failure."""
        await self.durable()
        self._writer.shutdown()
        self._database.close()

    def _batch(self) -> _Batch:
        if not self._filling:
            self._filling = _Batch()
            self._loop.call_soon(self._commit_next)
        return self._filling

    def _commit_next(self) -> None:
        if self._filling and not self._committing:
            self._committing, self._filling = self._filling, None
            written = self._loop.run_in_executor(self._writer, self._write, self._committing)
            written.add_done_callback(self._committed)

    def _write(self, batch: _Batch) -> None:
        puts = [(*place, value) for place, value in batch.changes.items() if value is not None]
        deletes = [place for place, value in batch.changes.items() if value is None]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", puts)
            self._database.executemany("DELETE FROM records WHERE kind = ? AND key = ?", deletes)

    def _committed(self, written: "asyncio.Future[None]") -> None:
        if error := written.exception():
            self._on_failure(StoreError(f"Cannot write to {self._path}: {error}. Free or mend the disk, then restart."))
            return
        # A callback that asks again joins this list, and so keeps its place in the order.
        for callback in self._committing.waiting if self._committing else ():
            try:
                callback()
            except Exception as bug:
                self._loop.call_exception_handler({"message": "work after a commit failed", "exception": bug})
        self._committing = None
        self._commit_next()

    def _unreadable(self, error: Exception) -> StoreError:
        return StoreError(f"Cannot read {self._path}: {error}. Restore it from a backup, or use an empty --work_dir.")


@asynccontextmanager
async def open_store(path: Path) -> AsyncIterator[SqliteStore]:
    """For a command that writes and then ends. It raises if what was written is not durable."""
    outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    store = SqliteStore(path, outcome.set_exception)
    yield store
    store.when_durable(lambda: outcome.set_result(None))
    await outcome
    await store.close()


def _open(path: Path) -> sqlite3.Connection:
    path.touch(0o600)  # Tasks' environments are stored, and may hold secrets.
    database = sqlite3.connect(path, check_same_thread=False)
    [version] = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        database.close()
        raise StoreError(f"{path} has format {version}, and this offerd reads up to {FORMAT_VERSION}. Upgrade offerd.")
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = FULL")
    if version == 0:
        database.executescript(_SCHEMA)
    return database
