"""Turns a response into the writes that carry it: one if it is small, and else slices that each take little time."""

import time
import zlib
from collections.abc import Iterator
from io import BytesIO
from itertools import chain

from offerd.net.http import Request, Response, chunk
from offerd.wire.steps import PAUSE, Pieces, Slice

SLICE_BYTES = 256 << 10
SLICE_SECONDS = 0.003
MIN_GZIP_BYTES = 1024  # As in Mesos.
GZIP_LEVEL = 1  # Higher levels take several times as long, and save little more.
GZIP_WINDOW = 16 + zlib.MAX_WBITS


def frame(request: Request | None, response: Response) -> Iterator[bytes]:
    """Yield the bytes to write, head included. `request` is None if the request could not be parsed."""
    body = response.body
    rest = slices(_cut(body) if isinstance(body, bytes) else body)
    first, is_last = next(rest)
    framing = [] if request and request.keep_alive and request.chunks_allowed else ["Connection: close"]
    pieces: Iterator[bytes] = chain([first], (piece for piece, _ in rest))
    length = response.length
    is_worth_gzip = not is_last or len(first) >= MIN_GZIP_BYTES
    if is_worth_gzip and request and b"gzip" in request.headers.get(b"accept-encoding", b""):
        framing.append("Content-Encoding: gzip")
        pieces, length = _gzip(pieces), None
    if is_last:
        whole = b"".join(pieces)
        framing.append(f"Content-Length: {len(whole)}")
        pieces = iter([whole])
    elif length is not None:
        framing.append(f"Content-Length: {length}")
    elif request and request.chunks_allowed:
        framing.append("Transfer-Encoding: chunked")
        pieces = chain((piece and chunk(piece) for piece in pieces), [chunk(b"")])
    if request and request.method == b"HEAD":
        yield response.head(*framing)
    else:
        yield response.head(*framing) + next(pieces)
        yield from pieces


def _cut(body: bytes) -> Iterator[bytes]:
    return (body[start : start + SLICE_BYTES] for start in range(0, len(body), SLICE_BYTES))


def slices(pieces: Pieces) -> Iterator[tuple[bytes, bool]]:
    """Join pieces until a slice is large, or has taken long to make. Each comes with whether it is the last."""
    gathered = BytesIO()

    def gather(piece: bytes | float | None) -> float | None:
        if isinstance(piece, bytes):
            gathered.write(piece)
        return PAUSE if gathered.tell() >= SLICE_BYTES else None

    job = map(gather, pieces)
    while not Slice(time.monotonic, SLICE_SECONDS).run(job):
        yield gathered.getvalue(), False
        gathered = BytesIO()
    yield gathered.getvalue(), True


def _gzip(pieces: Iterator[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(GZIP_LEVEL, wbits=GZIP_WINDOW)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()
