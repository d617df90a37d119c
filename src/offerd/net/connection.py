"""One inbound HTTP connection. llhttp parses it, and each request is answered in place, in order.

There is no task or future for a request that needs none: those cost several times what handling a call does.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Mapping
from itertools import count
from typing import Any, cast

import httptools
import structlog

from offerd.net.bodies import frame
from offerd.net.http import (
    RECORDIO,
    Answer,
    Handler,
    HttpError,
    Request,
    Response,
    Takeover,
    is_libprocess_itself,
    is_message,
    refusal,
)
from offerd.net.limits import MAX_HEAD_BYTES, SMALL_BODY_BYTES, Limits, body_limit

LINGER_SECONDS = 2  # After a refusal, so that a peer that is still sending gets to read it.
SERVE_SECONDS = 0.005  # After so long on one peer's pipelined requests, the others get a turn.
MAX_UNWRITTEN_ANSWERS = 256
_STREAMED = RECORDIO.encode()
_NO_HEADERS: Mapping[bytes, bytes] = {}
_numbers = count()

log = structlog.get_logger()


class Connection(asyncio.Protocol):
    def __init__(self, handler: Handler, limits: Limits | None = None) -> None:
        self._handler, self._limits, self._number = handler, limits or Limits(), next(_numbers)
        self.takes_place_of: Hashable = None  # What counted as this connection until it was made.
        self._is_silent = True
        self._held_bytes = 0  # Of the allowance for large bodies.
        self._deadline: asyncio.TimerHandle | None = None  # Runs only while a request has partly arrived.
        self._target, self._body = b"", bytearray()
        self._fields: dict[bytes, bytes] = {}  # The headers that are arriving, as they are spelled.
        self._usual_fields: dict[bytes, bytes] | None = None  # With these, all of the next line still holds.
        self._headers, self._is_message, self._discards_answers = _NO_HEADERS, False, False
        self.on_header = self._fields.__setitem__
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._head_bytes = 0
        self._waiting: deque[Request | HttpError] = deque()
        self._output: list[bytes] = []
        self._sending: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None  # Set while the peer is behind.
        self._on_lost: Callable[[], object] | None = None
        self._stream: asyncio.StreamReader | None = None  # The body of the last request that this connection takes.
        self._peer_is_done = self._awaits_answer = False

    def screen(self, check: Callable[[Request], None]) -> None:
        """Have each request pass this first."""
        handler = self._handler

        def handle(request: Request) -> Answer:
            check(request)
            return handler(request)

        self._handler = handle

    # asyncio's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, limits = cast(asyncio.Transport, transport), self._limits
        limits.remove(self.takes_place_of)
        self.takes_place_of = None
        if limits.make_room():
            limits.add(self, self._transport.abort)
        else:
            self._parser = None
            error = HttpError(503, f"{limits.max_connections} connections are open already (--max_connections)")
            self._transport.writelines(list(frame(None, _failure(error))))
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause if isinstance(cause, HttpError) else HttpError(400, f"Malformed HTTP: {error}"))
        if self._head_bytes > MAX_HEAD_BYTES and self._parser:
            self._refuse(_long_head())
        if self._target and not self._deadline and self._parser:
            self._wait_for_rest(self._wait_for_rest, self._time_out)
        self._serve()

    def eof_received(self) -> bool:
        self._peer_is_done = True
        self._flush()
        if self._stream:
            self._stream.feed_eof()
        if stays_open := self._sending is not None and self._transport.can_write_eof():  # TLS cannot stay half open.
            self._forget_request()
            self._wait_for_rest(self._wait_for_rest, self._give_up)
        return stays_open

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # It refers back to this, and old cycles are never collected.
        self._waiting.clear()
        self._forget_request()
        self._limits.remove(self)
        self._stream = None
        if self._sending:
            self._sending.cancel()
        if on_lost := self._on_lost:
            self._on_lost = None
            on_lost()

    def pause_writing(self) -> None:
        self._writable = asyncio.get_running_loop().create_future()
        if not self._on_lost:
            self._transport.pause_reading()

    def resume_writing(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        self._writable = None
        if not self._waiting:
            self._transport.resume_reading()

    # llhttp's callbacks.

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_headers_complete(self) -> None:
        """A busy peer repeats its headers, so they are only looked into when they change."""
        if self._fields != self._usual_fields or self._head_bytes > MAX_HEAD_BYTES:
            self._read_headers()

    def _read_headers(self) -> None:
        headers = self._headers = dict(zip(map(bytes.lower, self._fields), self._fields.values()))  # noqa: B905
        self._is_message, self._discards_answers = is_message(headers), is_libprocess_itself(headers)
        if self._stream:
            raise HttpError(400, "No request may follow a streamed one")
        if self._head_bytes > MAX_HEAD_BYTES and _size(self._target, headers) > MAX_HEAD_BYTES:
            raise _long_head()
        is_large, expects = len(length := headers.get(b"content-length", b"")) > 6, b"expect" in headers
        if headers.get(b"content-type") == _STREAMED:
            self._stream = asyncio.StreamReader()
            self._stream.set_transport(self._transport)  # It stops reading while the handler is behind.
        elif is_large:
            self._check_size(int(length))
        if expects and not self._waiting and not self._sending:
            self._output.append(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._flush()
        # The first three must be acted on each time. Comparing a secret would take longer the more of it is right.
        is_unusual = self._stream or is_large or expects or b"authorization" in headers
        self._usual_fields = None if is_unusual else self._fields.copy()
        if self._stream:
            self._enqueue()

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        if self._stream:
            self._stream.feed_data(part)
            return
        self._body += part
        if (size := len(self._body)) > SMALL_BODY_BYTES:
            self._check_size(size)
            self._limits.hold(size - self._held_bytes)
            self._held_bytes = size

    def on_message_complete(self) -> None:
        if self._stream:
            self._stream.feed_eof()
        else:
            self._enqueue()

    def _enqueue(self) -> None:
        parser: Any = self._parser
        self._waiting.append(
            Request(
                parser.get_method(),
                self._target,
                self._headers,
                self._is_message,
                bytes(self._body),
                self._transport,
                parser.should_keep_alive() and not self._stream,
                parser.get_http_version() != "1.0",
                self._stream,
                self._number,
            )
        )
        self._target, self._head_bytes = b"", 0
        self._fields.clear()
        self._body.clear()
        if self._deadline or self._held_bytes:
            self._forget_request()
        if self._is_silent:
            self._is_silent = False
            self._limits.keep(self)

    def _forget_request(self) -> None:
        self._body.clear()
        self._limits.arriving_bytes -= self._held_bytes
        self._held_bytes = 0
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _check_size(self, size: int) -> None:
        if size > (limit := body_limit(self._target, self._headers)):
            raise HttpError(413, f"The request's body is over the limit of {limit} bytes; split the call")

    def _wait_for_rest(self, *then: Any) -> None:
        """Half of the time. It runs twice, so that a daemon that was paused reads what came meanwhile."""
        self._deadline = asyncio.get_running_loop().call_later(self._limits.request_seconds / 2, *then)

    def _time_out(self) -> None:
        if self._sending or self._on_lost:  # It is we who do not read.
            self._wait_for_rest(self._wait_for_rest, self._time_out)
            return
        self._refuse(HttpError(408, f"The request took over {self._limits.request_seconds:g} s (--request_timeout)"))
        self._serve()

    def _give_up(self) -> None:
        """A peer that sends no more may have gone. Only writing would tell, and a wait for a container can be long."""
        if self._awaits_answer:
            self._transport.abort()
        else:
            self._wait_for_rest(self._wait_for_rest, self._give_up)

    def _ignore_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and llhttp then stops before the body: parse it again."""
        request = cast(Request, self._waiting.pop())
        if b"upgrade" not in request.headers:
            self._refuse(HttpError(405, "CONNECT is not supported"))
            return
        headers = b"".join(b"%b: %b\r\n" % header for header in request.headers.items() if header[0] != b"upgrade")
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (request.method, request.target, headers, rest))

    def _refuse(self, error: HttpError) -> None:
        self._parser = None
        self._forget_request()
        if self._stream:
            self._stream.set_exception(error)
        self._waiting.append(error)

    # Answering.

    def _serve(self) -> None:
        """Answer what waits, up to the first request whose answer is not a bare status."""
        waiting, limits, output = self._waiting, self._limits, self._output
        deadline = time.monotonic() + SERVE_SECONDS
        while waiting and not self._sending:
            request = waiting.popleft()
            if isinstance(request, HttpError):
                output += frame(None, _failure(request))
                self._flush()
                if self._transport.can_write_eof():
                    self._transport.write_eof()
                asyncio.get_running_loop().call_later(LINGER_SECONDS, self._transport.abort)
                return
            try:
                if limits.open_requests >= limits.max_open_requests:
                    limits.shed(request)
                answer: Answer = self._handler(request)
            except Exception as error:
                answer = _failure(error)
            if type(answer) is Response and answer.bare and request.keep_alive:
                output.append(answer.bare)
                if waiting and time.monotonic() > deadline:
                    self._sending = asyncio.create_task(self._serve_rest())
            elif isinstance(answer, Takeover):
                self._flush()
                self._hand_over(answer)
                return
            else:
                self._sending = asyncio.create_task(self._send(request, answer))
                self._sending.add_done_callback(limits.on_answered)
                limits.open_requests += 1
        # A write costs more than a message does, so a busy daemon saves up the answers that nobody reads.
        if self._discards_answers and len(output) < MAX_UNWRITTEN_ANSWERS:
            limits.lull.add(self._flush)
        else:
            self._flush()
        if waiting:
            self._transport.pause_reading()

    def _flush(self) -> None:
        if self._output and not self._transport.is_closing():
            self._transport.write(b"".join(self._output))
        self._output.clear()

    def _hand_over(self, takeover: Takeover) -> None:
        self._parser = None
        self._waiting.clear()
        self._transport.resume_reading()  # Only to notice the end.
        self._on_lost = takeover.begin(self._transport)

    async def _send(self, request: Request, answer: Response | Awaitable[Response | Takeover]) -> None:
        self._flush()
        self._awaits_answer = True
        try:
            response = answer if isinstance(answer, Response) else await answer
        except Exception as error:
            response = _failure(error)
        self._awaits_answer = False
        if isinstance(response, Takeover):
            self._sending = None
            self._hand_over(response)
            if self._peer_is_done:
                self._transport.close()
            return
        try:
            for number, data in enumerate(frame(request, response)):
                if number:
                    async with asyncio.timeout(self._limits.request_seconds if self._writable else None):
                        await (self._writable or asyncio.sleep(0))
                self._transport.write(data)
        except TimeoutError:  # The peer has stopped reading.
            self._transport.abort()
            return
        except Exception:
            log.exception("a response broke off", path=request.path)
            self._transport.abort()
            return
        if request.keep_alive and request.chunks_allowed:
            await self._serve_rest()
        else:
            self._sending = None
            self._transport.close()

    async def _serve_rest(self) -> None:
        self._sending = None
        if not self._writable:
            self._transport.resume_reading()
        self._serve()
        if self._peer_is_done and not self._sending:
            self._flush()
            self._transport.close()


def _size(target: bytes, headers: Mapping[bytes, bytes]) -> int:
    return len(target) + sum(map(len, headers)) + sum(map(len, headers.values()))


def _long_head() -> HttpError:
    return HttpError(431, f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes")


def _failure(error: Exception) -> Response:
    if response := refusal(error):
        return response
    log.error("a request failed", exc_info=error)
    return Response(500, b"Internal error; the daemon's log has the details")
