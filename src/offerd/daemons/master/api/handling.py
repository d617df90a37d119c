"""What the master's HTTP handlers share: reading a request, and answering it once the registry is durable."""

import asyncio
from dataclasses import replace
from itertools import chain
from typing import TypeVar

import msgspec

from offerd.daemons.shell import Shell
from offerd.model.errors import InvalidError
from offerd.model.listings.query import Query
from offerd.net.http import OK, Request, Response
from offerd.net.server.bodies import slices
from offerd.wire.codec import JSON

T = TypeVar("T")

READS = ("GET", "HEAD", "OPTIONS")  # HAProxy checks health with `OPTIONS /`.
PRIVATE = {"Cache-Control": "no-store", "Cross-Origin-Resource-Policy": "same-origin"}
MAX_JSON_BYTES = 64 << 10


def query_by_id(fields: dict[str, str]) -> Query:
    if not fields.get("id"):
        raise InvalidError("Missing 'id' query parameter")
    return Query.of(fields)


def decode_body(request: Request, kind: type[T]) -> T:
    if len(request.body) > MAX_JSON_BYTES:
        raise InvalidError(f"The request may have at most {MAX_JSON_BYTES} bytes")
    try:
        return msgspec.json.decode(request.body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidError(f"Cannot read the request's JSON: {error}") from None


def private_json(value: object, headers: dict[str, str] | None = None) -> Response:
    """A response that no cache may keep, and that no page of another site may load."""
    return Response(200, msgspec.json.encode(value), JSON.value, PRIVATE | (headers or {}))


async def when_durable(shell: Shell, response: Response = OK) -> Response:
    """Return the response once the registry is durable, so that no answer shows what a crash could undo."""
    if not isinstance(response.body, bytes):
        # A large answer takes its snapshot just before its first bytes, and the wait must come after that.
        rest = slices(response.body)
        while (first := next(rest)) == (b"", False):
            await asyncio.sleep(0)
        response = replace(response, body=chain([first[0]], (piece for piece, _ in rest)))
    await shell.store.durable()
    return response
