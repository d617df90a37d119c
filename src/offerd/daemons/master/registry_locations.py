"""Where a registry can be: in a master's work directory, in ZooKeeper, or in a backup file.

The jobs store goes wherever the registry goes, as more tables whose names begin with `jobs/`.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from offerd.daemons.master.jobs.stores import JOBS_FILE, lock_jobs
from offerd.daemons.work_dir import claim_work_dir
from offerd.master.registry.tables import Registry
from offerd.master.registry.transfer import import_registry
from offerd.model.errors import ConflictError, NotFoundError
from offerd.store.backup import read_backup, write_backup
from offerd.store.flag_files import path
from offerd.store.group_commit import DamageError, Tables
from offerd.store.sqlite import Database, differences, remove_database
from offerd.store.zookeeper.address import ZkAddress, is_zk, parse_zk, without_credentials
from offerd.store.zookeeper.local_copy import FOLDER, JOBS, REGISTRY, LocalCopy
from offerd.wire.proto import registry_pb2 as stored

REGISTRY_FILE = "registry.sqlite3"
BACKUP_SUFFIX = ".backup"

_JOBS_PREFIX = f"{JOBS}/"


class RegistryLocation(Protocol):
    async def read(self) -> Tables:
        """Read one consistent state, even while a master is running on it."""

    async def write(self, tables: Tables, replace: bool) -> None:
        """Write the jobs store, and then the registry, each whole or not at all.

        Raises `ConflictError` while a master is running on this location.
        """


def parse_location(text: str) -> RegistryLocation:
    if is_zk(text) or without_credentials(text) != text:
        return ZooKeeper(parse_zk(text))
    return BackupFile(path(text)) if text.lower().endswith(BACKUP_SUFFIX) else WorkDir(path(text))


@dataclass(frozen=True)
class WorkDir:
    path: Path

    def has_registry(self) -> bool:
        return (self.path / REGISTRY_FILE).exists() and bool(_joined(self._read(REGISTRY_FILE), self._read(JOBS_FILE)))

    def check_not_of_zookeeper(self) -> None:
        """Refuse to start without --zk where a master ran with it: the registry here would be empty or stale."""
        if self._copied(REGISTRY) is not None:
            raise ConflictError(
                f"The master of {self.path} has kept its registry in ZooKeeper. Give --zk again, or move the registry "
                f"here with 'offerd registry --from zk://... --to {self.path} --replace'. To go on without that "
                f"registry, remove {self.path / FOLDER}."
            )

    async def read(self) -> Tables:
        """Read the registry here, or else the local copy that a master with --zk keeps."""
        if (copied := self._copied(REGISTRY)) is not None:
            return _joined(copied, self._copied(JOBS) or {})
        if not (self.path / REGISTRY_FILE).is_file():
            raise NotFoundError(
                f"There is no registry in {self.path}. Name a master's --work_dir, a zk:// URL or a *{BACKUP_SUFFIX}."
            )
        return _joined(self._read(REGISTRY_FILE), self._read(JOBS_FILE))

    async def write(self, tables: Tables, replace: bool) -> None:
        registry, jobs = _split(tables)
        with claim_work_dir(self.path), lock_jobs(self.path), closing(Database(self.path / REGISTRY_FILE)) as database:
            old = database.load_all()
            if not replace and _joined(old, self._read(JOBS_FILE)):
                raise _occupied(self.path)
            self._write_jobs(jobs)
            database.write(differences(old, registry))
            if LocalCopy.is_in(self.path):
                with closing(LocalCopy(self.path)) as copy:
                    copy.clear()
                LocalCopy.remove(self.path, JOBS)

    def _write_jobs(self, jobs: Tables) -> None:
        try:
            old = self._read(JOBS_FILE)
        except DamageError:
            remove_database(self.path / JOBS_FILE)
            old = {}
        if old or jobs:
            with closing(Database(self.path / JOBS_FILE)) as database:
                database.write(differences(old, jobs))

    def _copied(self, name: str) -> Tables | None:
        if not LocalCopy.is_in(self.path, name):
            return None
        with closing(LocalCopy(self.path, name)) as copy:
            return copy.read() if copy.position else None

    def _read(self, file: str) -> Tables:
        if not (self.path / file).exists():
            return {}
        with closing(Database(self.path / file)) as database:
            return database.load_all()


@dataclass(frozen=True)
class BackupFile:
    path: Path

    async def read(self) -> Tables:
        return read_backup(self.path)

    async def write(self, tables: Tables, replace: bool) -> None:
        if self.path.exists() and not replace:
            raise _occupied(self.path)
        write_backup(self.path, tables)


@dataclass(frozen=True)
class ZooKeeper:
    address: ZkAddress

    async def read(self) -> Tables:
        from offerd.store.zookeeper.journal import ZkJournal
        from offerd.store.zookeeper.session import ZkSession

        async with ZkSession(self.address) as session:
            if (tables := ZkJournal(session).read()) is None:
                raise NotFoundError(f"There is no registry of offerd's at {self.address}. Check the path.")
            return _joined(tables, ZkJournal(session, name=JOBS).read() or {})

    async def write(self, tables: Tables, replace: bool) -> None:
        """Refuses while masters of offerd are running. Masters of Mesos keep their registry elsewhere, so may run."""
        from offerd.store.zookeeper.election import has_offerd_masters
        from offerd.store.zookeeper.journal import ZkJournal
        from offerd.store.zookeeper.session import ZkSession

        async def refuse_masters() -> None:
            if await has_offerd_masters(session):
                raise ConflictError(f"Masters are running on {self.address}. Stop them all first.")

        async with ZkSession(self.address) as session:
            await refuse_masters()
            await session.prepare(REGISTRY, JOBS)
            registry, jobs = ZkJournal(session), ZkJournal(session, name=JOBS)
            registry.take_over(discard=replace)
            await refuse_masters()  # A master that starts later fences this writer off, or reads what it wrote.
            jobs.take_over(discard=replace)
            if any(_joined(registry.tables, jobs.tables).values()):
                raise _occupied(self.address)
            new_registry, new_jobs = _split(tables)
            jobs.restore(new_jobs)
            registry.restore(new_registry)


def _joined(registry: Tables, jobs: Tables) -> Tables:
    is_unused = jobs.keys() <= {"format"}  # The jobs framework stores its format at its first start.
    return registry if is_unused else registry | {_JOBS_PREFIX + name: rows for name, rows in jobs.items()}


def _split(tables: Tables) -> tuple[Tables, Tables]:
    """Undo `_joined`."""
    registry = {name: rows for name, rows in tables.items() if not name.startswith(_JOBS_PREFIX)}
    return registry, {name.removeprefix(_JOBS_PREFIX): rows for name, rows in tables.items() if name not in registry}


def _occupied(place: object) -> ConflictError:
    return ConflictError(f"{place} has a registry already. Add --replace to overwrite it.")


class _MemoryStore:
    """A `Store` that collects its writes in memory."""

    def __init__(self) -> None:
        self.tables: Tables = {}

    def load(self, table: str) -> dict[bytes, bytes]:
        return {}

    def put(self, table: str, key: bytes, value: bytes) -> None:
        self.tables.setdefault(table, {})[key] = value

    def put_lazily(self, table: str, key: bytes, make: Callable[[], bytes]) -> None:
        self.put(table, key, make())

    def delete(self, table: str, key: bytes) -> None:
        del self.tables[table][key]

    def when_durable(self, callback: Callable[[], object]) -> None:
        callback()


def tables_of(whole: stored.Registry) -> Tables:
    """Convert a registry that another master has exported into tables that can be stored."""
    draft = _MemoryStore()
    import_registry(Registry(draft), whole)
    return draft.tables
