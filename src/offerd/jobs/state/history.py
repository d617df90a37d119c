"""The attempts that have ended, by job or service. They are kept in chunks of JSON lines, compressed once full."""

import zlib
from collections.abc import Iterator

import msgspec
import structlog

from offerd.model.listings.jobs import AttemptRecord, AttemptState
from offerd.model.services import Store

CHUNK_ATTEMPTS = 64  # The last chunk is stored again with each attempt, so a larger one would cost more writes.

_TABLE = "history"
_OPEN = b"["  # How a chunk begins until it is compressed.

log = structlog.get_logger()


class PastAttempt(AttemptRecord, frozen=True, kw_only=True, array_like=True):
    """An `AttemptRecord` as it is stored."""

    def as_record(self) -> AttemptRecord:
        return AttemptRecord(**msgspec.structs.asdict(self))


_decode = msgspec.json.Decoder(PastAttempt).decode_lines


class History:
    """An attempt that was given up as lost is added a second time if its agent returns and tells how it ended."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._chunks: dict[str, list[bytes]] = {}
        self._dropped: dict[str, int] = {}  # How many of the oldest chunks are gone, where any are.
        self.bytes = 0
        for key, chunk in store.load(_TABLE).items():
            work, _, number = key.decode().partition("/")
            if work not in self._chunks and int(number):
                self._dropped[work] = int(number)
            self._chunks.setdefault(work, []).append(chunk)
            self.bytes += len(chunk)

    def add(self, work: str, attempt: PastAttempt, most: int) -> None:
        """Keep about the last `most` attempts of this job or service."""
        chunks = self._chunks.setdefault(work, [])
        before = chunks.pop() if chunks and chunks[-1].startswith(_OPEN) else b""
        chunk = before + msgspec.json.encode(attempt) + b"\n"
        if chunk.count(b"\n") == CHUNK_ATTEMPTS:
            chunk = zlib.compress(chunk)
        self._store.put(_TABLE, self._key(work, len(chunks)), chunk)
        chunks.append(chunk)
        self.bytes += len(chunk) - len(before)
        if (len(chunks) - 2) * CHUNK_ATTEMPTS >= most:
            self._store.delete(_TABLE, self._key(work, 0))
            self.bytes -= len(chunks.pop(0))
            self._dropped[work] = self._dropped.get(work, 0) + 1

    def forget(self, work: str) -> None:
        for at, chunk in enumerate(self._chunks.pop(work, ())):
            self._store.delete(_TABLE, self._key(work, at))
            self.bytes -= len(chunk)
        self._dropped.pop(work, None)

    def is_whole(self, work: str) -> bool:
        return work not in self._dropped

    def read(
        self, work: str, before: int | None = None, index: int | None = None, state: AttemptState | None = None
    ) -> Iterator[list[tuple[int, PastAttempt]]]:
        """Yield each chunk's attempts that match, with their positions, the latest first. Each chunk is a step."""
        first, chunks = self._dropped.get(work, 0), list(self._chunks.get(work, ()))
        # Most chunks have no match, and searching their text costs a tenth of decoding it.
        signs = [b"[%d," % (index or 0)] * (index is not None) + [f'"{state}"'.encode()] * (state is not None)
        for number, chunk in reversed(list(enumerate(chunks, first))):
            if before is not None and number * CHUNK_ATTEMPTS >= before:
                continue
            try:
                text = chunk if chunk.startswith(_OPEN) else zlib.decompress(chunk)
                attempts = _decode(text) if all(sign in text for sign in signs) else []
            except (zlib.error, msgspec.DecodeError):
                log.error("cannot read some stored attempts", work=work, chunk=number)
                continue
            yield [
                (position, it)
                for position, it in reversed(list(enumerate(attempts, number * CHUNK_ATTEMPTS)))
                if (before is None or position < before) and index in (None, it.index) and state in (None, it.state)
            ]

    def _key(self, work: str, at: int) -> bytes:
        return f"{work}/{self._dropped.get(work, 0) + at:010}".encode()
