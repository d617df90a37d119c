"""The registry or the jobs store in ZooKeeper: a snapshot and the commits since, in nodes under the size limit.

The journal's node holds the head, which names the range of its numbered children that count. Pieces are written
first and the head last, so a commit of any size is all or nothing. Every transaction also rewrites the head at the
version that this writer left it, and a new writer begins by rewriting it, so an earlier one can store nothing more.
"""

import contextlib
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
from kazoo.exceptions import BadVersionError, ConnectionLoss, NoNodeError

from offerd.store.group_commit import Changes, DamageError, StoreError, Tables, check_format
from offerd.store.zookeeper.local_copy import NOUNS, REGISTRY, Position
from offerd.store.zookeeper.session import SessionError, ZkSession, failure_of

FORMAT_VERSION = 2  # Version 1 lacks only some tables, and `restored` in its head.
PIECE_BYTES = 512 << 10  # ZooKeeper takes a little under 1 MB in one request.
MAX_COMMITS = 500  # Between two snapshots. A new leader reads them all.
SNAPSHOT_BYTES_PER_COMMIT = 8 << 10  # A large snapshot is followed by more commits, so that its cost is shared.
MIN_SNAPSHOT_BYTES = 1 << 20
DELETES_PER_TRANSACTION = 1000
ROWS_PER_BATCH = 1000
POLL_SECONDS = 0.05
ATTEMPTS = 5

_ARRAY_32 = b"\xdd"  # In MessagePack, this and four bytes of length begin an array.

_Row = tuple[str, bytes, bytes | None]
_Commit = list[_Row]


class _Version(msgspec.Struct):
    format: int


class _Head(_Version):
    first: int = 0
    end: int = 0
    writer: str = ""
    restored: int = 0  # See `Position`.


class ZkJournal:
    """A `Backend`, once `take_over` has returned."""

    def __init__(
        self,
        session: ZkSession,
        node: str | None = None,
        may_write: Callable[[], bool] = lambda: True,
        name: str = REGISTRY,
    ) -> None:
        """A leader gives its `node` in the election, without which no write succeeds."""
        self._session, self._client, self._node, self._may_write = session, session.client, node, may_write
        self._path, self._writer = f"{session.own_path}/{name}", str(uuid.uuid4())
        self._what = f"{NOUNS[name]} at {session.address}"
        self._head, self._version = _Head(FORMAT_VERSION), 0
        self._commits = self._snapshot_bytes = self._commit_bytes = 0
        self._created = 0
        self.tables: Tables = {}

    @property
    def position(self) -> Position:
        """The position that `tables` reflects."""
        return Position(self._session.address.path, self._created, self._head.restored, self._head.end)

    def read(self) -> Tables | None:
        """Return one consistent state, even while a leader writes, or None if no registry was ever made here."""
        with self._session.translating():
            self._await(self._client.sync_async(self._path))  # Or a server that lags would show an earlier state.
            for _ in range(ATTEMPTS):
                try:
                    self._read_head()
                except NoNodeError:
                    return None
                with contextlib.suppress(NoNodeError):  # A new snapshot has replaced the pieces.
                    self._read_pieces()
                    return self.tables
        raise self._damaged("a part of it is missing")

    def read_on(self) -> Changes | None:
        """Read the commits that others have made since `read`, and return their changes. None calls for `read`."""
        before, first, changes = self.position, self._head.first, None
        with self._session.translating(), contextlib.suppress(NoNodeError):
            self._read_head()
            if self._head.first == first and self._created == before.created and self._head.end >= before.end:
                commits = self._read_commits(before.end)
                changes = {(table, key): value for commit in commits for table, key, value in commit}
        return changes

    def take_over(self, *, discard: bool = False) -> None:
        """Shut out every earlier writer, and read what they stored. With `discard`, `restore` must come next."""
        with self._session.translating():
            try:
                self._read_head()
            except DamageError:
                if not discard:
                    raise
                self._head = _Head(FORMAT_VERSION, 0, max(self._numbers(), default=-1) + 1)
            self._transact(self._head.first, self._head.end)
            if not discard:
                try:
                    self._read_pieces()
                except NoNodeError:
                    raise self._damaged("a part of it is missing") from None
            self._delete_dead_pieces()

    def load(self, table: str) -> dict[bytes, bytes]:
        return dict(sorted(self.tables.get(table, {}).items()))

    def write(self, changes: Changes) -> None:
        commit = [(table, key, value) for (table, key), value in changes.items()]
        self._apply(commit)
        most_commits = max(MAX_COMMITS, self._snapshot_bytes // SNAPSHOT_BYTES_PER_COMMIT)
        if self._commits >= most_commits or self._commit_bytes > max(self._snapshot_bytes, MIN_SNAPSHOT_BYTES):
            self.replace(self.tables)
            return
        with self._session.translating():
            self._commit_bytes += self._append(commit, len(commit), self._head.first)
        self._commits += 1

    def replace(self, tables: Tables, restored: int = 0) -> None:
        """Store a snapshot, in place of all that was there."""
        whole = ((table, key, value) for table, rows in tables.items() for key, value in rows.items())
        with self._session.translating():
            self._snapshot_bytes = self._append(whole, sum(map(len, tables.values())), self._head.end, restored)
            self.tables, self._commits, self._commit_bytes = tables, 0, 0
            self._delete_dead_pieces()

    def restore(self, tables: Tables) -> None:
        """Store an operator's snapshot. Masters accept it even though they have seen other changes."""
        self.replace(tables, restored=max(time.time_ns(), self._head.restored + 1))

    def _read_head(self) -> None:
        data, stat = self._await(self._client.get_async(self._path))
        self._created, self._version = stat.ctime, stat.version
        if stat.version and not data:
            raise self._damaged("its head is empty")
        try:
            if data:
                version = msgspec.json.decode(data, type=_Version).format
                check_format(f"The {self._what}", version, FORMAT_VERSION)
            self._head = msgspec.json.decode(data, type=_Head) if data else _Head(FORMAT_VERSION)
        except msgspec.DecodeError as error:
            raise self._damaged(error) from None

    def _read_pieces(self) -> None:
        self.tables, self._commits, self._snapshot_bytes, self._commit_bytes = {}, 0, 0, 0
        deque(self._read_commits(self._head.first), maxlen=0)

    def _read_commits(self, first: int) -> Iterator[_Commit]:
        """Apply and yield each commit from the piece `first` on."""
        requests = deque(self._client.get_async(self._piece(number)) for number in range(first, self._head.end))
        created, self._created = self._created, 0  # Until the last has been read, `tables` is at no position.
        plain, inflater, is_whole = bytearray(), zlib.decompressobj(), True
        try:
            while requests:
                plain += inflater.decompress(self._await(requests.popleft())[0] or b"")
                if is_whole := inflater.eof:
                    self._apply(commit := msgspec.msgpack.decode(plain, type=_Commit))
                    if self._commits:
                        self._commit_bytes += len(plain)
                    else:
                        self._snapshot_bytes = len(plain)
                    self._commits, plain, inflater = self._commits + 1, bytearray(), zlib.decompressobj()
                    yield commit
        except (zlib.error, msgspec.DecodeError) as error:
            raise self._damaged(error) from None
        if not is_whole:
            raise self._damaged("its last commit is cut short")
        self._created = created

    def _apply(self, commit: _Commit) -> None:
        for table, key, value in commit:
            if value is None:
                self.tables.get(table, {}).pop(key, None)
            else:
                self.tables.setdefault(table, {})[key] = value

    def _append(self, commit: Iterable[_Row], count: int, first: int, restored: int = 0) -> int:
        """Store `count` rows, make the journal start at the piece `first`, and return the uncompressed size."""
        (packed, size), before = _pack(iter(commit), count), self._head
        cut = (packed[at : at + PIECE_BYTES] for at in range(0, len(packed), PIECE_BYTES))
        *pieces, last = enumerate(cut, before.end)
        for piece in pieces:
            self._transact(before.first, before.end, create=[piece])
        self._transact(first, last[0] + 1, create=[last], restored=restored)
        return size

    def _delete_dead_pieces(self) -> None:
        """Delete the pieces that a snapshot has replaced, and those of a commit that was never finished."""
        live = range(self._head.first, self._head.end)
        dead = [number for number in self._numbers() if number not in live]
        for at in range(0, len(dead), DELETES_PER_TRANSACTION):
            self._transact(live.start, live.stop, delete=dead[at : at + DELETES_PER_TRANSACTION])

    def _transact(
        self,
        first: int,
        end: int,
        create: Sequence[tuple[int, bytes]] = (),
        delete: Sequence[int] = (),
        restored: int = 0,
    ) -> None:
        head = _Head(FORMAT_VERSION, first, end, self._writer, restored or self._head.restored)
        encoded = msgspec.json.encode(head)

        def commit() -> Any:
            transaction = self._client.transaction()
            if self._node:
                transaction.check(self._node, 0)
            transaction.set_data(self._path, encoded, self._version)
            for number, data in create:
                transaction.create(self._piece(number), data, self._session.private_acl)
            for number in delete:
                transaction.delete(self._piece(number))
            return transaction.commit_async()

        failure = failure_of(self._retry(commit))
        if isinstance(failure, BadVersionError):  # Perhaps an attempt whose answer was lost has succeeded.
            data, stat = self._retry(lambda: self._client.get_async(self._path))
            if (data, stat.version) != (encoded, self._version + 1):
                raise SessionError(f"Another writer has taken over the {self._what}.")
        elif failure:
            raise failure
        self._head, self._version = head, self._version + 1

    def _retry(self, ask: Callable[[], Any]) -> Any:
        """Ask again over a new connection, so that losing one server of the ensemble costs no election."""
        for _ in range(ATTEMPTS - 1):
            with contextlib.suppress(ConnectionLoss):
                return self._await(ask())
            time.sleep(POLL_SECONDS)
        return self._await(ask())

    def _await(self, request: Any) -> Any:
        for _ in range(round(self._session.timeout / POLL_SECONDS)):
            if request.wait(POLL_SECONDS):
                return request.get()
            if not self._may_write():
                break
        raise self._session.unreachable()

    def _numbers(self) -> list[int]:
        children = self._retry(lambda: self._client.get_children_async(self._path))
        return [int(child) for child in children if child.isdecimal()]

    def _piece(self, number: int) -> str:
        return f"{self._path}/{number}"

    def _damaged(self, cause: object) -> StoreError:
        return DamageError(
            f"Cannot read the {self._what}: {cause}. Restore it from a backup, with 'offerd registry --replace'."
        )


def _pack(rows: Iterator[_Row], count: int) -> tuple[bytes, int]:
    """Compress a `_Commit`, and count its plain bytes. It goes by batches, since a snapshot may have tens of MB."""
    deflater, plain, packed, size = zlib.compressobj(1), _ARRAY_32 + count.to_bytes(4), [], 0
    while plain:
        packed.append(deflater.compress(plain))
        size += len(plain)
        plain = b"".join(map(msgspec.msgpack.encode, islice(rows, ROWS_PER_BATCH)))
    return b"".join([*packed, deflater.flush()]), size
