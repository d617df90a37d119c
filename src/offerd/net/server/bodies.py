"""Turns a response into the writes that carry it, and unpacks the body of a request.

A small response is one write. A large one is cut into slices that each take little time.
"""

import time
import zlib
from collections.abc import Iterator
from itertools import chain

from offerd.net.http import HttpError, Request, Response, chunk, is_accepted
from offerd.net.limits import body_limit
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
    framing = []
    pieces: Iterator[bytes] = chain([first], (piece for piece, _ in rest))
    length = response.length
    is_worth_gzip = not is_last or len(first) >= MIN_GZIP_BYTES
    if is_worth_gzip and request and is_accepted(request.headers.get(b"accept-encoding", b""), b"gzip", b"*"):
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
    elif request:
        request.keep_alive = False  # In HTTP/1.0, only the end of the connection can end this body.
    if not (request and request.keep_alive):
        framing.append("Connection: close")
    elif not request.chunks_allowed:
        framing.append("Connection: keep-alive")
    if request and request.method == b"HEAD":
        yield response.head(*framing)
    else:
        yield response.head(*framing) + next(pieces)
        yield from pieces


def unpack(request: Request) -> None:
    """Undo gzip in the request's body. Any other `Content-Encoding` is ignored, as in Mesos: some give a charset."""
    if request.headers[b"content-encoding"].strip().lower() not in (b"gzip", b"x-gzip"):
        return
    if request.stream:
        raise HttpError(415, "A streamed request cannot be compressed", Accept_Encoding="identity")
    limit, decompressor = body_limit(request.target, request.headers), zlib.decompressobj(GZIP_WINDOW)
    try:
        body = decompressor.decompress(request.body, limit + 1)
    except zlib.error as error:
        raise HttpError(400, f"The request's body is not gzip, which its 'Content-Encoding' says: {error}") from None
    if len(body) > limit:
        raise HttpError(413, f"The request's body is over the limit of {limit} bytes once unpacked; split the call")
    if request.body and (decompressor.unused_data or not decompressor.eof):
        raise HttpError(400, "The request's body is not one whole gzip stream")
    request.body = body


def _cut(body: bytes) -> Iterator[bytes]:
    return (body[start : start + SLICE_BYTES] for start in range(0, len(body), SLICE_BYTES))


def slices(pieces: Pieces) -> Iterator[tuple[bytes, bool]]:
    """Join pieces until a slice is large, or has taken long to make. Each comes with whether it is the last."""
    gathered: list[bytes] = []
    size = 0

    def gather(piece: bytes | float | None) -> float | None:
        nonlocal size
        if isinstance(piece, bytes):
            gathered.append(piece)
            size += len(piece)
        return PAUSE if size >= SLICE_BYTES else None

    job = map(gather, pieces)
    while not Slice(time.monotonic, SLICE_SECONDS).run(job):
        yield _take(gathered), False
        size = 0
    yield _take(gathered), True


def _take(gathered: list[bytes]) -> bytes:
    whole = b"".join(gathered)
    gathered.clear()
    return whole


def _gzip(pieces: Iterator[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(GZIP_LEVEL, wbits=GZIP_WINDOW)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()
