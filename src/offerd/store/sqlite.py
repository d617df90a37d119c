"""The store of one machine: a SQLite file.

SQLite takes an empty file for a new database, skips a damaged end of its log without a word, and has no checksums. So
each record carries one, and the number of commits is also kept in a file beside the database, which is written after
each commit and therefore is never ahead of a sound one.
"""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from offerd.store.group_commit import Changes, DamageError, StoreError, Tables, check_format

FORMAT_VERSION = 2  # Version 1 has the same schema, and lacks only some kinds of record.

_SCHEMA = f"""
BEGIN;
CREATE TABLE records (
    kind TEXT NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (kind, key)
);
CREATE TABLE commits (number INTEGER NOT NULL);
INSERT INTO commits VALUES (0);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# Each statement gives up the interpreter's lock, and must win it back from a busy event loop. SQLite before 3.32 takes
# 999 values in one.
_ROWS_PER_INSERT = 200
_CACHED_STATEMENTS = 32  # Each number of rows is a statement, and a cached one keeps a copy of its last values.
_COUNT_BYTES = 8
_DISK_FAULTS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")


class Database:
    """A `Backend`. Any number of processes may read the file, while the one that holds the work directory writes."""

    def __init__(self, path: Path) -> None:
        self._path, self._count_path = path, path.with_name(f"{path.name}-commits")
        self._version = FORMAT_VERSION
        with self._reading(), contextlib.ExitStack() as opened:
            # Tasks' environments are stored, and may hold secrets.
            self._count_file = os.open(self._count_path, os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, self._count_file)
            if not path.exists():
                path.touch(0o600)
            self._connection = sqlite3.connect(path, check_same_thread=False, cached_statements=_CACHED_STATEMENTS)
            opened.callback(self._connection.close)
            self._prepare(int.from_bytes(os.pread(self._count_file, _COUNT_BYTES, 0)))
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def load(self, table: str) -> dict[bytes, bytes]:
        return self._select("WHERE kind = ?", table).get(table, {})

    def load_all(self) -> Tables:
        return self._select("")

    def table_names(self) -> set[str]:
        with self._reading():
            return {kind for [kind] in self._connection.execute("SELECT DISTINCT kind FROM records")}

    def write(self, changes: Changes) -> None:
        puts = [(*place, value, _checksum(place[1], value)) for place, value in changes.items() if value is not None]
        deletes = [place for place, value in changes.items() if value is None]
        try:
            with self._connection as connection:
                for at in range(0, len(puts), _ROWS_PER_INSERT):
                    rows = puts[at : at + _ROWS_PER_INSERT]
                    places = ", ".join(["(?, ?, ?, ?)"] * len(rows))
                    connection.execute(f"INSERT OR REPLACE INTO records VALUES {places}", [*chain.from_iterable(rows)])
                connection.executemany("DELETE FROM records WHERE kind = ? AND key = ?", deletes)
                connection.execute("UPDATE commits SET number = ?", [self._commits + 1])
                if self._version < FORMAT_VERSION:  # Not on opening, since an older daemon may be the writer.
                    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._version = FORMAT_VERSION
            self._commits += 1
            os.pwrite(self._count_file, self._commits.to_bytes(_COUNT_BYTES), 0)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"Cannot write to {self._path}: {error}. Free or mend the disk, then restart.") from None

    def _prepare(self, commits_made: int) -> None:
        execute = self._connection.execute
        [version] = execute("PRAGMA user_version").fetchone()
        check_format(self._path, version, FORMAT_VERSION)
        [verdict] = execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise self._damaged(verdict.splitlines()[-1])
        self._commits: int = execute("SELECT number FROM commits").fetchone()[0] if version else 0
        if self._commits < commits_made:
            raise DamageError(
                f"Cannot read {self._path}: it holds {self._commits} of the {commits_made} commits made to it. "
                f"Restore it from a backup or, to go on without those changes, remove {self._count_path}."
            )
        execute("PRAGMA journal_mode = WAL")
        execute("PRAGMA synchronous = FULL")
        execute("PRAGMA temp_store = MEMORY")  # A statement of many rows has a journal, which would go to /tmp.
        if version == 0:
            self._connection.executescript(_SCHEMA)
        self._version = version or FORMAT_VERSION

    def _select(self, condition: str, *values: str) -> Tables:
        tables: Tables = {}
        with self._reading():
            query = f"SELECT kind, key, value, checksum FROM records {condition} ORDER BY kind, key"
            for kind, key, value, checksum in self._connection.execute(query, values):
                if _checksum(key, value) != checksum:
                    raise self._damaged(f"a record of {kind!r} does not match its checksum")
                tables.setdefault(kind, {})[key] = value
        return tables

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, TypeError, UnicodeError) as error:  # Damage can also change a column's type.
            if isinstance(error, OSError) or getattr(error, "sqlite_errorname", "").startswith(_DISK_FAULTS):
                raise StoreError(f"Cannot open {self._path}: {error}. Free or mend the disk, then restart.") from None
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> StoreError:
        return DamageError(f"Cannot read {self._path}: {cause}. Restore it from a backup, or use an empty --work_dir.")


def remove_database(path: Path) -> None:
    try:
        for suffix in ("-commits", "-wal", "-shm", ""):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"Cannot remove {path}: {error.strerror}.") from None


def differences(old: Tables, new: Tables) -> Changes:
    """Return the changes that turn the old tables into the new."""
    changes: Changes = {
        (name, key): None for name, rows in old.items() for key in rows.keys() - new.get(name, {}).keys()
    }
    for name, rows in new.items():
        changes.update(((name, key), value) for key, value in rows.items() - old.get(name, {}).items())
    return changes


def _checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))
