"""The reading half of an inbound HTTP connection. llhttp parses it, and whole requests are queued."""

import asyncio
import hmac
import re
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, cast

import httptools
import structlog

from offerd.model.errors import OfferdError
from offerd.net.callers import Peer
from offerd.net.http import RECORDIO, Handler, HttpError, Request, Response, is_libprocess_itself, is_message, refusal
from offerd.net.limits import MAX_HEAD_BYTES, MAX_MESSAGE_BYTES, ServerLimits, body_limit, is_report
from offerd.wire.cache import cached, total_length
from offerd.wire.sizes import MAX_BODY_BYTES

_STREAMED = RECORDIO.encode()
_ABSOLUTE_FORM = re.compile(rb"https?://(?:[^/?#]*@)?([^/?#]+)/?(.*)", re.IGNORECASE | re.DOTALL)
_SLASH = ord("/")
_LIST_HEADERS = (b"accept", b"accept-encoding", b"message-accept")
_NO_HEADERS: Mapping[bytes, bytes] = {}
_numbers = count()
# Headers' names as they are spelled, and in lower case. Connections keep theirs, so those that agree share one copy.
_shared_names: Callable[[tuple[bytes, ...]], tuple[tuple[bytes, ...], tuple[bytes, ...]]] = cached(
    lambda names: (names, tuple(map(bytes.lower, names))), budget=16 << 10, size=total_length
)

log = structlog.get_logger()


class _Secret(bytes):
    """A header's value that is compared in constant time, since a proxy may send many callers' on one connection."""

    __slots__ = ()
    __hash__ = bytes.__hash__

    def __eq__(self, other: Any) -> bool:
        return hmac.compare_digest(self, other)


class RequestReader:
    """The half of `Connection` that reads. It is a base class, since two objects would cost each request a call."""

    __slots__ = (
        "_body", "_deadline", "_discards_answers", "_fields", "_handler", "_head_bytes", "_headers", "_is_large_report",
        "_is_message", "_is_old_http", "_length_at", "_limits", "_number", "_parser", "_peer", "_stream", "_target",
        "_transport", "_usual_fields", "_waiting",
    )  # fmt: skip

    _transport: asyncio.Transport
    _peer: Peer

    def __init__(self, handler: Handler, limits: ServerLimits) -> None:
        self._handler, self._limits, self._number = handler, limits, next(_numbers)
        self._waiting: list[Request | Response] = []  # A response is a refusal, and ends the connection.
        self._deadline: asyncio.TimerHandle | None = None  # Runs only while a request has partly arrived.
        self._target, self._head_bytes = b"", 0
        self._body: bytes | bytearray = b""  # Most bodies come in one part, which need not be copied.
        self._is_old_http = False
        self._is_large_report = False  # An admitted agent's large report is arriving.
        self._fields: list[bytes] = []  # The name, as it is spelled, and then the value of each header that has come.
        self._usual_fields: list[bytes] | None = None  # With these, the next line stays valid.
        self._length_at = -1  # Where the usual fields have the length's value. `_headers` may have an older one.
        self._headers, self._is_message, self._discards_answers = _NO_HEADERS, False, False
        self._stream: asyncio.StreamReader | None = None  # The body of the last request that this connection takes.
        self._parser: httptools.HttpRequestParser | None = None  # The parser refers back to this object.

    @property
    def _header_count(self) -> int:
        """How many headers of the arriving request have come."""
        return len(self._fields) // 2

    def _ask_for_body(self) -> None:
        raise NotImplementedError

    def _start_reading(self) -> None:
        self._parser = httptools.HttpRequestParser(self)

    def _parse(self, data: bytes) -> None:
        while self._parser:
            self._head_bytes += len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                self._refuse(_cause(error))
        if self._head_bytes > MAX_HEAD_BYTES and self._parser:
            self._refuse(_long_head())

    # llhttp's callbacks.

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append(name)  # Pairs would take twice as long to compare and to free.
        self._fields.append(value)

    def on_headers_complete(self) -> None:
        """A busy peer repeats its headers, so they are only looked into when they change."""
        is_usual = self._fields == self._usual_fields or self._differs_only_in_length()
        if not is_usual or self._head_bytes > MAX_HEAD_BYTES or self._target[0] != _SLASH:
            self._read_headers()

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        if self._stream:
            self._stream.feed_data(part)
            return
        if not self._body:
            self._body = part
        elif isinstance(self._body, bytes):
            self._body = bytearray(self._body) + part
        else:
            self._body += part
        if (size := len(self._body)) > MAX_BODY_BYTES:
            self._check_size(size)

    def on_message_complete(self) -> None:
        if self._stream:
            self._stream.feed_eof()
            return
        parser: Any = self._parser
        body: Any = self._body
        keeps_alive = parser.should_keep_alive()
        request = Request(
            parser.get_method(),
            self._target,
            self._headers,
            self._is_message,
            body if type(body) is bytes or len(body) > MAX_MESSAGE_BYTES else bytes(body),  # A large copy would stall.
            self._transport,
            keeps_alive,
            not (self._is_old_http if keeps_alive else self._speaks_old_http()),
            self._peer,
            None,
            self._number,
        )
        self._waiting.append(request)
        self._target, self._body, self._head_bytes = b"", b"", 0
        self._fields.clear()
        if self._deadline or self._is_large_report:
            self._forget_request()

    def _differs_only_in_length(self) -> bool:
        """Bodies vary in size, which is no reason to identify the caller again."""
        fields, usual, at = self._fields, self._usual_fields, self._length_at
        if not usual or not 0 <= at < len(fields) or fields[at - 1] != usual[at - 1] or _is_large(fields[at]):
            return False
        usual[at] = fields[at]
        return fields == usual

    def _read_headers(self) -> None:
        (spelled, names), values = _shared_names(tuple(self._fields[::2])), self._fields[1::2]
        headers = self._headers = dict(zip(names, values))  # noqa: B905
        if len(headers) < len(names):
            _merge_repeats(headers, list(zip(names, values, strict=True)))
        self._is_old_http = self._speaks_old_http()
        if absolute := _ABSOLUTE_FORM.fullmatch(self._target):  # As a request is sent to a proxy.
            headers[b"host"], self._target = absolute[1], b"/" + absolute[2]
        self._is_message, self._discards_answers = is_message(headers), is_libprocess_itself(headers)
        if self._stream:
            raise HttpError(400, "No request may follow a streamed one")
        if self._head_bytes > MAX_HEAD_BYTES and _size(self._target, headers) > MAX_HEAD_BYTES:
            raise _long_head()
        is_large, expects = _is_large(length := headers.get(b"content-length", b"")), b"expect" in headers
        is_streamed = headers.get(b"content-type") == _STREAMED
        if is_large and not is_streamed:
            self._check_size(int(length))
        if expects:
            self._ask_for_body()
        if is_streamed or absolute or is_large or expects or b"upgrade" in headers:  # These need action each time.
            self._usual_fields = None
        else:
            if secret := headers.get(b"authorization"):
                values = [_Secret(it) if it is secret else it for it in values]
            self._usual_fields = usual = self._fields.copy()
            usual[::2], usual[1::2] = spelled, values
            self._length_at = 2 * names.index(b"content-length") + 1 if length else -1
        if is_streamed:
            self._begin_stream()

    def _begin_stream(self) -> None:
        """Queue a request whose body is read as it arrives. It is the last on its connection."""
        self.on_message_complete()
        request, self._stream = cast(Request, self._waiting[-1]), asyncio.StreamReader()
        self._stream.set_transport(self._transport)  # The stream pauses reading while the handler is behind.
        request.stream, request.keep_alive = self._stream, False

    def _speaks_old_http(self) -> bool:
        return cast(Any, self._parser).get_http_version() == "1.0"  # type: ignore[no-any-return]

    def _forget_request(self) -> None:
        self._body = b""
        if self._is_large_report:
            self._is_large_report = False
            self._limits.reports.release(self._peer.account, self)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _check_size(self, size: int) -> None:
        if size > (limit := body_limit(self._target, self._headers)):
            raise HttpError(413, f"The request's body is over the limit of {limit} bytes, at {size}; split the call")
        if not self._is_large_report and is_report(self._target, self._headers):
            head = cast(Any, self._parser).get_method(), self._target, self._headers, self._is_message
            preview = Request(*head, b"", self._transport, True, not self._speaks_old_http(), self._peer)
            preview.connection, preview.authorize_only = self._number, True
            self._handler(preview)  # This raises unless the sender is an admitted agent.
            self._is_large_report = True

    def _without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 with every request, and llhttp then stops before the body: parse it again."""
        if self._stream:
            self._refuse(HttpError(400, "A streamed request cannot offer an 'Upgrade'"))
            return b""
        request = cast(Request, self._waiting.pop())
        if b"upgrade" not in request.headers:
            self._refuse(HttpError(405, "CONNECT is not supported"))
            return b""
        headers = b"".join(b"%b: %b\r\n" % header for header in request.headers.items() if header[0] != b"upgrade")
        self._start_reading()
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method, request.target, headers)

    def _refuse(self, error: OfferdError) -> None:
        """Read no more, and answer with the error once the earlier requests have been answered."""
        if self._is_message and self._target:  # A libprocess sender does not read the response.
            name, sender = self._target[:255].decode(errors="replace"), self._peer.ip
            log.warning("refused a message", message=name, sender=sender, reason=str(error))
        self._parser, self._target, self._head_bytes = None, b"", 0
        self._fields.clear()
        self._forget_request()
        if self._stream:
            self._stream.set_exception(error)
        self._waiting.append(cast(Response, refusal(error)))


def _merge_repeats(headers: dict[bytes, bytes], fields: list[tuple[bytes, bytes]]) -> None:
    """The lines of a header that is a list are joined. Of any other the last one counts, as in Mesos."""
    for listed in headers.keys() & _LIST_HEADERS:
        headers[listed] = b", ".join(dict.fromkeys(value for name, value in fields if name == listed))
    if len({value for name, value in fields if name == b"host"}) > 1:
        raise HttpError(400, "The request has two different 'Host' headers")


def _is_large(length: bytes) -> bool:
    return len(length) > 6


def _size(target: bytes, headers: Mapping[bytes, bytes]) -> int:
    return len(target) + sum(map(len, headers)) + sum(map(len, headers.values()))


def _long_head() -> HttpError:
    return HttpError(431, f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes")


def _cause(error: httptools.HttpParserError) -> OfferdError:
    cause = error.__context__
    return cause.with_traceback(None) if isinstance(cause, OfferdError) else HttpError(400, f"Malformed HTTP: {error}")
