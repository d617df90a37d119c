"""One inbound HTTP connection. llhttp parses it, and each request is answered in place, in order.

There is no task or future for a request that needs none: those cost several times what handling a call does.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import count
from typing import cast

import httptools
import structlog

from offerd.net.bodies import frame
from offerd.net.http import RECORDIO, Answer, Handler, HttpError, Request, Response, Takeover, refusal

MAX_HEAD_BYTES = 64 << 10
MAX_BODY_BYTES = 64 << 20
LINGER_SECONDS = 2  # After a refusal, so that a peer that is still sending gets to read it.
_STREAMED = RECORDIO.encode()
_numbers = count()

log = structlog.get_logger()


class Connection(asyncio.Protocol):
    def __init__(self, handler: Handler) -> None:
        self._handler, self._number = handler, next(_numbers)
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._target, self._body = b"", bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._waiting: deque[Request | HttpError] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None  # Set while the peer is behind.
        self._on_lost: Callable[[], object] | None = None
        self._stream: asyncio.StreamReader | None = None  # The body of the last request that this connection takes.
        self._peer_is_done = False

    # asyncio's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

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
            self._refuse(HttpError(431, f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes"))
        self._serve()

    def eof_received(self) -> bool:
        self._peer_is_done = True
        if self._stream:
            self._stream.feed_eof()
        return self._sending is not None

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # It refers back to this, and old cycles are never collected.
        self._waiting.clear()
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

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers = self._headers
        if self._stream:
            raise HttpError(400, "No request may follow a streamed one")
        if headers.get(b"content-type") == _STREAMED:
            self._stream = asyncio.StreamReader()
            self._stream.set_transport(self._transport)  # It stops reading while the handler is behind.
        elif len(length := headers.get(b"content-length", b"")) > 6:
            self._check_size(int(length))
        if b"expect" in headers and not self._waiting and not self._sending:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self._stream:
            self._enqueue()

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        if self._stream:
            self._stream.feed_data(part)
            return
        self._body += part
        if len(self._body) > MAX_BODY_BYTES:
            self._check_size(len(self._body))

    def on_message_complete(self) -> None:
        if self._stream:
            self._stream.feed_eof()
        else:
            self._enqueue()

    def _enqueue(self) -> None:
        parser = cast(httptools.HttpRequestParser, self._parser)
        self._waiting.append(
            Request(
                parser.get_method(),
                self._target,
                self._headers,
                bytes(self._body),
                self._transport,
                parser.should_keep_alive() and not self._stream,
                parser.get_http_version() != "1.0",
                self._stream,
                self._number,
            )
        )
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self._body.clear()

    def _check_size(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise HttpError(413, f"The request's body is over the limit of {MAX_BODY_BYTES} bytes; split the call")

    def _ignore_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and llhttp then stops before the body: parse it again."""
        request = cast(Request, self._waiting.pop())
        if request.headers.pop(b"upgrade", None) is None:
            self._refuse(HttpError(405, "CONNECT is not supported"))
            return
        headers = b"".join(b"%b: %b\r\n" % header for header in request.headers.items())
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (request.method, request.target, headers, rest))

    def _refuse(self, error: HttpError) -> None:
        self._parser = None
        self._body.clear()
        if self._stream:
            self._stream.set_exception(error)
        self._waiting.append(error)

    # Answering.

    def _serve(self) -> None:
        """Answer what waits, up to the first request whose answer is not a bare status."""
        waiting = self._waiting
        output: list[bytes] = []
        while waiting and not self._sending:
            request = waiting.popleft()
            if isinstance(request, HttpError):
                self._transport.writelines([*output, *frame(None, _failure(request))])
                self._transport.write_eof()
                asyncio.get_running_loop().call_later(LINGER_SECONDS, self._transport.close)
                return
            try:
                answer: Answer = self._handler(request)
            except Exception as error:
                answer = _failure(error)
            if type(answer) is Response and answer.bare and request.keep_alive:
                output.append(answer.bare)
            elif isinstance(answer, Takeover):
                self._transport.writelines(output)
                self._hand_over(answer)
                return
            else:
                self._sending = asyncio.create_task(self._send(request, answer))
        if output:
            self._transport.write(b"".join(output))
        if waiting:
            self._transport.pause_reading()

    def _hand_over(self, takeover: Takeover) -> None:
        self._parser = None
        self._waiting.clear()
        self._transport.resume_reading()  # Only to notice the end.
        self._on_lost = takeover.begin(self._transport)

    async def _send(self, request: Request, answer: Response | Awaitable[Response | Takeover]) -> None:
        try:
            response = answer if isinstance(answer, Response) else await answer
        except Exception as error:
            response = _failure(error)
        if isinstance(response, Takeover):
            self._sending = None
            self._hand_over(response)
            if self._peer_is_done:
                self._transport.close()
            return
        try:
            for number, data in enumerate(frame(request, response)):
                if number:
                    await (self._writable or asyncio.sleep(0))
                self._transport.write(data)
        except Exception:
            log.exception("a response broke off", path=request.path)
            self._transport.abort()
            return
        self._sending = None
        if not (request.keep_alive and request.chunks_allowed):
            self._transport.close()
            return
        if not self._writable:
            self._transport.resume_reading()
        self._serve()
        if self._peer_is_done and not self._sending:
            self._transport.close()


def _failure(error: Exception) -> Response:
    if response := refusal(error):
        return response
    log.error("a request failed", exc_info=error)
    return Response(500, b"Internal error; the daemon's log has the details")
