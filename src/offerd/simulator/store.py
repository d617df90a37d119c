"""A virtual disk, and the `Store` that one process has on it."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum, auto
from itertools import count

from offerd.model.errors import OfferdError
from offerd.simulator.clock import Process
from offerd.store.group_commit import SLICE_SECONDS, Changes, GroupCommit, StoreError

CALLBACKS_PER_SLICE = 5
STOP_SECONDS = 0.5  # A daemon handles more input between a failed write and its exit.


class Failure(Enum):
    """How a write fails. The store cannot tell whether the disk has taken the changes."""

    BEFORE_WRITING = auto()
    AFTER_WRITING = auto()


class Disk:
    """The `Backend` under a store. It keeps its tables when the process dies."""

    def __init__(
        self,
        commit_seconds: Callable[[], float] = lambda: 0.0,
        on_write: Callable[[Changes], object] = lambda changes: None,
    ) -> None:
        self.tables: defaultdict[str, dict[bytes, bytes]] = defaultdict(dict)
        self.commit_seconds, self._on_write = commit_seconds, on_write
        self.next_failure: Failure | None = None
        self.writes = 0

    def load(self, table: str) -> dict[bytes, bytes]:
        return dict(sorted(self.tables[table].items()))

    def write(self, changes: Changes) -> None:
        failure, self.next_failure = self.next_failure, None
        if failure is not Failure.BEFORE_WRITING:
            for (table, key), value in changes.items():
                if value is None:
                    self.tables[table].pop(key, None)
                else:
                    self.tables[table][key] = value
            self.writes += 1
            self._on_write(changes)
        if failure:
            raise StoreError("Cannot write to the virtual disk")


class VirtualStore(GroupCommit):
    """The daemons' real group commit, on a virtual disk. A failed write stops the process."""

    def __init__(self, disk: Disk, process: Process) -> None:
        # A step takes no virtual time, so each reading moves the store's clock on. Otherwise no slice would ever end.
        readings = (number * SLICE_SECONDS / CALLBACKS_PER_SLICE for number in count())
        super().__init__(disk, lambda _: process.call_later(STOP_SECONDS, process.die), process, readings.__next__)
        self._disk, self._process = disk, process

    def _begin_write(self, changes: Changes) -> None:
        self._process.call_later(self._disk.commit_seconds(), self._write, changes)

    def _write(self, changes: Changes) -> None:
        error = None
        if self._process.acts():
            try:
                self._disk.write(changes)
            except OfferdError as failure:
                error = failure
        if self._process.acts():  # The process may die without learning that the batch is durable.
            self._committed(error)
