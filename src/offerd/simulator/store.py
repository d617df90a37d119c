"""A virtual disk, and the `Store` that one process has on it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from offerd.simulator.clock import Process
from offerd.store.grouping import Changes


class Disk:
    """What outlives a process."""

    def __init__(self, commit_seconds: Callable[[], float] = lambda: 0.0) -> None:
        self.tables: defaultdict[str, dict[bytes, bytes]] = defaultdict(dict)
        self.commit_seconds = commit_seconds
        self.on_write: Callable[[Changes], object] = lambda changes: None
        self.fails_next_write = False
        self.writes = 0

    def write(self, changes: Changes) -> None:
        for (table, key), value in changes.items():
            if value is None:
                self.tables[table].pop(key, None)
            else:
                self.tables[table][key] = value
        self.writes += 1
        self.on_write(changes)


@dataclass
class _Batch:
    changes: Changes = field(default_factory=dict)
    waiting: list[Callable[[], object]] = field(default_factory=list)


class VirtualStore:
    """As in a real store, one batch fills while another is committed, and a failed write stops the process."""

    def __init__(self, disk: Disk, process: Process) -> None:
        self._disk, self._process = disk, process
        self._filling: _Batch | None = None
        self._committing: _Batch | None = None

    def load(self, table: str) -> dict[bytes, bytes]:
        return dict(sorted(self._disk.tables[table].items()))

    def put(self, table: str, key: bytes, value: bytes) -> None:
        self._batch().changes[table, key] = value

    def delete(self, table: str, key: bytes) -> None:
        self._batch().changes[table, key] = None

    def when_durable(self, callback: Callable[[], object]) -> None:
        if batch := self._filling or self._committing:
            batch.waiting.append(callback)
        else:
            callback()

    def _batch(self) -> _Batch:
        if not self._filling:
            self._filling = _Batch()
            self._process.call_soon(self._commit_next)
        return self._filling

    def _commit_next(self) -> None:
        if self._filling and not self._committing:
            self._committing, self._filling = self._filling, None
            self._process.call_later(self._disk.commit_seconds(), self._commit, self._committing)

    def _commit(self, batch: _Batch) -> None:
        if self._disk.fails_next_write:
            self._disk.fails_next_write = False
            self._process.die()
        if self._process.acts():
            self._disk.write(batch.changes)
        if self._process.acts():  # It may die without learning that the batch is durable.
            for callback in batch.waiting:
                callback()
            self._committing = None
            self._commit_next()
