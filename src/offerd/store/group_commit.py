"""The `Store` that daemons use: writes are gathered, and one thread commits them to SQLite or ZooKeeper."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from offerd.model.errors import OfferdError
from offerd.model.services import Timer
from offerd.wire.steps import Job, Slice

SLICE_SECONDS = 0.01  # One commit may have thousands of callbacks, so they run in slices.
UNAWAITED_SECONDS = 0.01  # Writes that nothing waits for are kept so long, in the hope of sharing a later commit.

Tables: TypeAlias = dict[str, dict[bytes, bytes]]
Changes: TypeAlias = dict[tuple[str, bytes], bytes | None]  # By table and key. None deletes.
OnFailure: TypeAlias = Callable[[OfferdError], object]


class Loop(Protocol):
    def call_soon(self, callback: Callable[[], object], /) -> object: ...

    def call_later(self, delay: float, callback: Callable[[], object], /) -> Timer: ...


class StoreError(OfferdError):
    """The store cannot be read or written."""


class DamageError(StoreError):
    """What is stored cannot be read. Unlike a store of a newer format, it may be overwritten."""


def check_format(what: object, version: int, newest: int) -> None:
    if version > newest:
        raise StoreError(f"{what} has format {version}, and this offerd reads up to {newest}. Upgrade offerd.")


class Backend(Protocol):
    """Where commits go. Its methods block, and raise `OfferdError`."""

    def load(self, table: str) -> dict[bytes, bytes]:
        """Return the table's records in order of key."""

    def write(self, changes: Changes) -> None:
        """Apply all of the changes or none. They are durable when this returns."""


@dataclass
class _Batch:
    changes: Changes = field(default_factory=dict)
    lazy_puts: dict[tuple[str, bytes], Callable[[], bytes]] = field(default_factory=dict)
    waiting: deque[Callable[[], object]] = field(default_factory=deque)


class GroupCommit(ABC):
    """While one batch is being committed the next fills up, so a slow backend makes batches larger, not more.

    A subclass supplies the loop, clock and thread, so the fault simulator runs this same code on virtual time.
    """

    def __init__(self, backend: Backend, on_failure: OnFailure, loop: Loop, now: Callable[[], float]) -> None:
        self._backend, self._on_failure, self._loop, self._now = backend, on_failure, loop, now
        self._timer: Timer | None = None  # Set while nothing waits for the batch that is filling.
        self._filling: _Batch | None = None
        self._committing: _Batch | None = None
        self._abandoned = False

    @abstractmethod
    def _begin_write(self, changes: Changes) -> None:
        """Write to the backend in the background, and then call `_committed` on the loop."""

    def load(self, table: str) -> dict[bytes, bytes]:
        return self._backend.load(table)

    def put(self, table: str, key: bytes, value: bytes) -> None:
        self._batch().changes[table, key] = value

    def put_lazily(self, table: str, key: bytes, make: Callable[[], bytes]) -> None:
        self._batch().lazy_puts[table, key] = make

    def delete(self, table: str, key: bytes) -> None:
        self._batch().changes[table, key] = None

    def when_durable(self, callback: Callable[[], object]) -> None:
        if batch := self._filling or self._committing:
            batch.waiting.append(callback)
            self._hurry()
        else:
            callback()

    def abandon(self) -> None:
        """Nothing more is written or called back. A commit that has begun may still succeed."""
        self._abandoned, self._committing = True, _Batch()

    def _batch(self) -> _Batch:
        if not self._filling:
            self._filling = _Batch()
            self._timer = self._loop.call_later(UNAWAITED_SECONDS, self._hurry)
        return self._filling

    def _hurry(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._loop.call_soon(self._commit_next)

    def _commit_next(self) -> None:
        if self._filling and not (self._timer or self._committing):
            self._committing, self._filling = self._filling, None
            self._committing.changes.update({place: make() for place, make in self._committing.lazy_puts.items()})
            self._begin_write(self._committing.changes)

    def _committed(self, error: BaseException | None) -> None:
        """A failed batch stays the one that is being committed, so nothing after it is written or called back."""
        if self._abandoned:
            return
        if error is None:
            self._call_back()
        elif isinstance(error, OfferdError):
            self._on_failure(error)
        else:
            self._on_failure(StoreError(f"Cannot write to the store: {error!r}"))

    def _call_back(self) -> None:
        """Run the committed batch's callbacks, a slice in each turn. Callbacks that are added meanwhile go last.

        A callback that raises may have left half a change, so it halts the store as a failed write does.
        """
        if not Slice(self._now, SLICE_SECONDS).run(self._callbacks()):
            self._loop.call_soon(self._call_back)
        elif not self._abandoned:
            self._committing = None
            self._commit_next()

    def _callbacks(self) -> Job:
        while self._committing and self._committing.waiting and not self._abandoned:
            yield None
            self._committing.waiting.popleft()()


class GroupedStore(GroupCommit):
    """The group commit of a real daemon, with asyncio's loop and one thread that writes."""

    def __init__(self, backend: Backend, on_failure: OnFailure) -> None:
        self._loop: asyncio.AbstractEventLoop
        super().__init__(backend, on_failure, asyncio.get_running_loop(), time.monotonic)
        self._writer = ThreadPoolExecutor(1, "store")

    async def durable(self) -> None:
        done = asyncio.Event()
        self.when_durable(done.set)
        await done.wait()

    async def close(self) -> None:
        """Wait for the pending writes, or raise why they failed. Do not call this after a failure."""
        closed = self._loop.create_future()
        self._on_failure = closed.set_exception
        self.when_durable(lambda: closed.set_result(None))
        try:
            await closed
        finally:
            self.abandon()

    def abandon(self) -> None:
        super().abandon()
        self._writer.shutdown(wait=False)

    def _begin_write(self, changes: Changes) -> None:
        self._writer.submit(self._write, changes)

    def _write(self, changes: Changes) -> None:
        error = None
        try:
            self._backend.write(changes)
        except BaseException as failure:
            error = failure
        self._loop.call_soon_threadsafe(self._committed, error)
