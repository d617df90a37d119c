"""One HTTP/1.1 connection of a client: asyncio's streams, and llhttp as in the server.

A client library such as aiohttp takes longer to import than all the rest of `offerd ps` takes to run.
"""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Self

import httptools

if TYPE_CHECKING:  # A master imports this module, and starts faster without yarl.
    from yarl import URL

CONNECT_SECONDS = 5
READ_BYTES = 256 << 10
MAX_HEAD_BYTES = 1 << 20

_LOST = "the connection was lost"


class BrokenConnectionError(Exception):
    """The peer cannot be reached or heard. The text is the cause, worded as the end of a sentence."""


class ClientResponse:
    """A response whose body can be read once. llhttp calls the `on_` methods."""

    def __init__(self, url: URL, reader: asyncio.StreamReader, timeout: float | None) -> None:
        self.url = url
        self.status = 0
        self.headers: dict[str, str] = {}  # Names are in lower case.
        self.is_complete = self.keeps_alive = False
        self._reader, self._timeout = reader, timeout
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body, as it arrives."""
        while self._pieces or not self.is_complete:
            if self._pieces:
                pieces, self._pieces = self._pieces, []
                yield b"".join(pieces)
            else:
                await self._receive()

    async def read(self, most: int | None = None) -> bytes:
        while not self.is_complete and (most is None or sum(map(len, self._pieces)) < most):
            await self._receive()
        return b"".join(self._pieces)[:most]

    async def read_head(self) -> None:
        received = 0
        while not self.status:
            if (received := received + await self._receive()) > MAX_HEAD_BYTES:
                raise BrokenConnectionError("its answer is not HTTP")

    def be_lenient(self) -> None:
        """Accept lines that end without a CR, since the server may be a shell script."""
        if self._parser:
            self._parser.set_dangerous_leniencies(lenient_headers=True, lenient_optional_cr_before_lf=True)

    def release(self) -> None:
        self._parser = None  # The parser refers back to this object.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._parser and (status := self._parser.get_status_code()) >= 200:  # A 1xx precedes the response.
            self.status, self.keeps_alive = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)

    async def _receive(self) -> int:
        if self._parser is None:
            raise BrokenConnectionError(_LOST)
        with _as_broken():
            async with asyncio.timeout(self._timeout):
                data = await self._reader.read(READ_BYTES)
            self._parser.feed_data(data)
        if not data:
            if not self.status or self.headers.keys() & {"content-length", "transfer-encoding"}:
                raise BrokenConnectionError(_LOST)
            self.is_complete = True
        return len(data)


class _Statuses:
    """Reads the responses to pipelined requests, and keeps only their statuses. llhttp calls the `on_` methods."""

    def __init__(self) -> None:
        self.statuses: list[int] = []
        self.keeps_alive = self._stays_open = True
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        self._parser.feed_data(data)
        self.keeps_alive &= bool(data)

    def close(self) -> None:
        del self._parser  # The parser refers back to this object.

    def on_headers_complete(self) -> None:
        self._stays_open = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.statuses.append(status)
            self.keeps_alive &= self._stays_open


class ClientConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._upload: asyncio.Task[None] | None = None

    @classmethod
    async def dial(cls, url: URL, tls: ssl.SSLContext | None) -> Self:
        with _as_broken():
            async with asyncio.timeout(CONNECT_SECONDS):
                return cls(*await asyncio.open_connection(url.raw_host, url.port, ssl=tls, limit=READ_BYTES))

    @property
    def is_usable(self) -> bool:
        return not (self._upload or self._reader.at_eof() or self._writer.is_closing())

    def send(
        self, url: URL, body: bytes | AsyncIterable[bytes] | None, headers: Mapping[str, str], timeout: float | None
    ) -> ClientResponse:
        """POST the body, or GET without one. `timeout` is the longest silence to bear in the response."""
        head = _head("GET" if body is None else "POST", url, headers)
        if body is None:
            self._writer.write(head + b"\r\n")
        elif isinstance(body, bytes):
            self._writer.write(_with_body(head, body))
        else:
            self._writer.write(head + b"Transfer-Encoding: chunked\r\n\r\n")
            self._upload = asyncio.create_task(self._send_chunks(body))
        return ClientResponse(url, self._reader, timeout)

    async def pipeline(
        self, url: URL, bodies: Sequence[bytes], headers: Mapping[str, str], timeout: float
    ) -> list[int]:
        """POST the bodies in one write, and return the status of each response.

        If the server ends the connection early, as a proxy may, the list is shorter and the connection is closed.
        """
        head, answers = _head("POST", url, headers), _Statuses()
        self._writer.write(b"".join(_with_body(head, body) for body in bodies))
        with _as_broken(), closing(answers):
            while answers.keeps_alive and len(answers.statuses) < len(bodies):
                async with asyncio.timeout(timeout):
                    answers.feed(await self._reader.read(READ_BYTES))
        if not answers.keeps_alive:
            self.close()
        return answers.statuses

    def close(self) -> None:
        if self._upload:
            self._upload.cancel()
        self._writer.transport.abort()

    async def _send_chunks(self, body: AsyncIterable[bytes]) -> None:
        with suppress(OSError):  # The reader of the response gets the error.
            async for data in body:
                if self._writer.is_closing():
                    return
                self._writer.write(b"%x\r\n%b\r\n" % (len(data), data) if data else b"")
                await self._writer.drain()
            self._writer.write(b"0\r\n\r\n")


def _head(method: str, url: URL, headers: Mapping[str, str]) -> bytes:
    """A request's head, without the length of its body and the empty line."""
    lines = [f"{method} {url.raw_path_qs} HTTP/1.1", f"Host: {url.host_port_subcomponent}"]
    lines += (f"{name}: {value}" for name, value in headers.items())
    if not all(map(str.isprintable, lines)):
        raise ValueError("a header holds a control character")
    return ("\r\n".join(lines) + "\r\n").encode()


def _with_body(head: bytes, body: bytes) -> bytes:
    return b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body)


@contextmanager
def _as_broken() -> Iterator[None]:
    try:
        yield
    except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
        raise BrokenConnectionError("its answer is not HTTP") from error
    except (OSError, UnicodeError) as error:
        raise BrokenConnectionError(_cause(error)) from error


def _cause(error: OSError | UnicodeError) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "the name is not known"
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = error.verify_message
        return f"its certificate is not trusted ({reason}); check the address, and ca_file or OFFERD_CA_FILE"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error}); check that it has TLS on"
    if "Connect call failed" in str(error) and not error.errno:  # Each of a name's addresses has an error of its own.
        return "none of its addresses takes a connection"
    return os.strerror(error.errno).lower() if error.errno else _LOST
