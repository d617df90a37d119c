"""Requests and responses, as handlers see them."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from typing import Any, TypeAlias, cast
from urllib.parse import parse_qsl, unquote

import msgspec

from offerd.model import errors
from offerd.net.callers import Caller, Peer
from offerd.wire.errors import WireError
from offerd.wire.steps import Pieces

TEXT = "text/plain; charset=utf-8"
RECORDIO = "application/recordio"
MAX_FORM_FIELDS = 100

_ZERO_WEIGHT = re.compile(rb";q=0*\.?0*(;|$)")
_STATUS_OF = {
    WireError: 400,
    errors.InvalidError: 400,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.UnsupportedError: 501,
    errors.UnavailableError: 503,
    errors.OfferdError: 500,
}


class Request(msgspec.Struct, eq=False):
    method: bytes
    target: bytes
    headers: Mapping[bytes, bytes]  # Names are in lower case. The next request shares this if its headers are equal.
    is_message: bool  # Whether this is a libprocess message.
    body: bytes
    transport: asyncio.Transport
    keep_alive: bool
    chunks_allowed: bool  # HTTP/1.0 has no chunks.
    peer: Peer
    stream: asyncio.StreamReader | None = None  # In place of `body`, for RecordIO, which is read as it arrives.
    connection: int = 0  # The connection's serial number.
    caller: Caller = cast(Caller, None)  # Set by the connection's `ConnectionLogin`.
    authorize_only: bool = False  # Do not handle this request yet: it is incomplete, or its authorizer put it off.

    @property
    def path(self) -> str:
        return unquote(self.target.partition(b"?")[0].decode(errors="replace"))

    @property
    def query(self) -> dict[str, str]:
        return _parse_form(self.target.partition(b"?")[2])

    @property
    def form(self) -> dict[str, str]:
        return _parse_form(self.body)


@dataclass(frozen=True)
class Response:
    """A body that is an iterator is sent piece by piece, and other requests are served between the pieces."""

    status: int = 200
    body: bytes | Pieces = b""
    content_type: str = TEXT
    headers: dict[str, str] = field(default_factory=dict)
    length: int | None = None  # The total length of a body in pieces, if that is known.

    def head(self, *framing: str) -> bytes:
        lines = [f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}", *framing]
        if self.body != b"":
            lines += f"Content-Type: {self.content_type}", "X-Content-Type-Options: nosniff"
        lines += (f"{name}: {value}" for name, value in self.headers.items())
        errors.require(all(map(str.isprintable, lines)), "a header holds a control character")
        return ("\r\n".join(lines) + "\r\n\r\n").encode()

    @cached_property
    def bare(self) -> bytes | None:
        """The whole response, if it has no body."""
        return self.head("Content-Length: 0") if self.body == b"" else None


@dataclass(frozen=True)
class Takeover:
    """A response that takes over its connection, as an event stream does.

    `begin` writes the response, head included, and returns what to call when the peer has gone.
    """

    begin: Callable[[asyncio.Transport], Callable[[], object]]
    opening: Callable[[asyncio.Transport], Coroutine[Any, Any, None]] | None = None  # A long read that follows `begin`.


Answer: TypeAlias = Response | Takeover | Awaitable[Response | Takeover]
Handler: TypeAlias = Callable[[Request], Answer]

OK, ACCEPTED = Response(200), Response(202)


class HttpError(errors.OfferdError):
    """A refusal that only has a meaning in HTTP."""

    def __init__(self, status: int, message: str, **headers: str) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


def is_message(headers: Mapping[bytes, bytes]) -> bool:
    """Whether the request is a libprocess message."""
    return b"libprocess-from" in headers or is_libprocess_itself(headers)


def is_libprocess_itself(headers: Mapping[bytes, bytes]) -> bool:
    """Whether the sender is Mesos's libprocess, which keeps to one connection and discards responses.

    mesos-go does neither, and sends Go's User-Agent.
    """
    return headers.get(b"user-agent", b"").startswith(b"libprocess/")


def is_accepted(header: bytes, *names: bytes) -> bool:
    """Whether `Accept` or `Accept-Encoding` allows what has these names. The first name that it lists decides."""
    items = {item.partition(b";")[0]: item for item in header.lower().translate(None, b" \t").split(b",")}
    return next((not _ZERO_WEIGHT.search(items[name]) for name in names if name in items), False)


def parameter(fields: dict[str, str], name: str) -> str:
    """Return a required field of a query or a form."""
    if name not in fields:
        raise errors.InvalidError(f"Missing '{name}' query parameter")
    return fields[name]


def json_response(value: object) -> Response:
    return Response(200, msgspec.json.encode(value), "application/json")


def refusal(error: BaseException) -> Response | None:
    """Return the response for an error that the caller can put right, or None for a bug in offerd."""
    message = str(error).encode(errors="replace")
    if isinstance(error, HttpError):
        return Response(error.status, message, headers=error.headers)
    return next((Response(status, message) for kind, status in _STATUS_OF.items() if isinstance(error, kind)), None)


def chunk(data: bytes) -> bytes:
    """An empty chunk ends a response."""
    return b"%x\r\n%b\r\n" % (len(data), data)


def _parse_form(encoded: bytes) -> dict[str, str]:
    text = encoded.decode(errors="replace").replace(";", "&")  # Mesos parts the fields at either.
    try:
        return dict(parse_qsl(text, True, max_num_fields=MAX_FORM_FIELDS))
    except ValueError:
        raise errors.InvalidError(f"A query or form may have at most {MAX_FORM_FIELDS} fields") from None
