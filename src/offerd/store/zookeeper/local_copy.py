"""A master's own copy of the registry or the jobs store, from which a wiped ZooKeeper is noticed and restored.

The leader updates its copy with each commit, and a standby reads ZooKeeper again soon after it has changed. No
master ever leads on its copy, since it cannot know whether another master has stored more.
"""

import threading
import time
from pathlib import Path

import msgspec
import structlog

from offerd.model.errors import ConflictError
from offerd.store.group_commit import Changes, StoreError, Tables
from offerd.store.sqlite import Database, differences, remove_database
from offerd.store.zookeeper.address import ZkAddress

FOLDER = "zookeeper"
REGISTRY, JOBS = "registry", "jobs"  # The names of the two journals, and of their nodes.
NOUNS = {REGISTRY: "registry", JOBS: "jobs store"}
RETRY_SECONDS = 30.0  # After a failed write. The next attempt compares every record.

_FILES = {REGISTRY: "copy.sqlite3", JOBS: "jobs.sqlite3"}
_CONTENTS = {REGISTRY: "quota, weights and gone agents", JOBS: "jobs, services and schedules"}
_SOURCE_TABLE, _SOURCE_KEY = "copied_from", b""  # This table is the copy's own, and not the registry's.

log = structlog.get_logger()


class Position(msgspec.Struct, frozen=True):
    """Identifies a registry in ZooKeeper, and how far its commits have got."""

    path: str
    created: int  # When the registry's node was made. A wipe changes this.
    restored: int  # When an operator last put a registry there, or 0.
    end: int  # The number of the next piece, which grows with each commit.

    def follows(self, earlier: "Position") -> bool:
        """Whether this registry has all that the earlier one had, or an operator has chosen it in its place."""
        if self.path != earlier.path:
            return self.end > 0
        if self.restored != earlier.restored:
            return self.restored > earlier.restored
        return self.created == earlier.created and self.end >= earlier.end


class _Source(msgspec.Struct):
    position: Position
    time: float


class LocalCopy:
    """The copy in a master's work directory. Any thread may update it."""

    def __init__(self, work_dir: Path, name: str = REGISTRY) -> None:
        self._folder, self._name = work_dir / FOLDER, name
        try:
            self._folder.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise StoreError(f"Cannot make {self._folder}: {error.strerror}. Free or mend the disk.") from None
        self._database = Database(self._folder / _FILES[name])
        source = self._database.load(_SOURCE_TABLE).get(_SOURCE_KEY)
        self._source = msgspec.json.decode(source, type=_Source) if source else None
        self._lock = threading.Lock()
        self._not_before = 0.0

    def close(self) -> None:
        self._database.close()

    @staticmethod
    def is_in(work_dir: Path, name: str = REGISTRY) -> bool:
        return (work_dir / FOLDER / _FILES[name]).exists()

    @staticmethod
    def remove(work_dir: Path, name: str) -> None:
        remove_database(work_dir / FOLDER / _FILES[name])

    @property
    def position(self) -> Position | None:
        """The position of the copy, or None if nothing has been copied."""
        return self._source.position if self._source else None

    def read(self) -> Tables:
        return {name: rows for name, rows in self._database.load_all().items() if name != _SOURCE_TABLE}

    def clear(self) -> None:
        self._database.write(differences(self._database.load_all(), {}))
        self._source = None

    def check(self, address: ZkAddress, found: Position) -> None:
        """Raise if the registry that was found in ZooKeeper lacks something that this master has seen there."""
        if self._source and not found.follows(self._source.position):
            changed = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(self._source.time))
            noun, files = NOUNS[self._name], self._folder / ("" if self._name == REGISTRY else f"{_FILES[JOBS]}*")
            raise ConflictError(
                f"The {noun} at {address} is not the one that this master has used: ZooKeeper was wiped or set back, "
                f"or --zk has changed. Going on would lose {_CONTENTS[self._name]}. Stop all masters, and "
                f"restore the {noun} with 'offerd registry --from {self._folder.parent} --to {address} --replace', "
                f"or from a backup. This master's copy ends at entry {self._source.position.end}, of {changed}; use "
                f"the master whose copy ends last. To go on without the {noun}, remove {files} on each master."
            )

    def replace(self, position: Position, tables: Tables) -> None:
        with self._lock:
            if self.position is None or (position != self.position and position.follows(self.position)):
                changes: Changes = {}
                for name in (self._database.table_names() | tables.keys()) - {_SOURCE_TABLE}:  # One at a time is small.
                    changes |= differences({name: self._database.load(name)}, {name: tables.get(name, {})})
                self._write(position, changes)

    def update(self, position: Position, tables: Tables, before: Position | None, changes: Changes) -> None:
        """`changes` lead from `before` to `position`. A failure is only logged, since ZooKeeper has the registry."""
        if time.monotonic() < self._not_before:
            return
        try:
            with self._lock:
                if before and before == self.position:
                    self._write(position, changes)
                    return
            self.replace(position, tables)
        except StoreError as error:
            self._not_before = time.monotonic() + RETRY_SECONDS
            log.warning(f"this master's copy of the {NOUNS[self._name]} is out of date", reason=str(error))

    def _write(self, position: Position, changes: Changes) -> None:
        source = _Source(position, time.time())
        self._database.write(changes | {(_SOURCE_TABLE, _SOURCE_KEY): msgspec.json.encode(source)})
        self._source = source
