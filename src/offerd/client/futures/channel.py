"""The client's end of the connection to a worker. `remote` explains how each side authenticates the other."""

import asyncio
import hashlib
import os
import socket
import ssl
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from offerd.client.futures.remote import CALL, HEADER, ONE_WRITE_BYTES, PIECE_BYTES, TOKEN_BYTES, tune
from offerd.client.racing import race

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A worker ends when its connection closes, so a forked child of the client must not keep that open."""
    with Path(os.devnull).open("rb") as nothing:
        for connection in _sockets:
            if connection.fileno() >= 0:
                os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_close_in_child)


def new_key() -> tuple[str, str]:
    """A private key and its self-signed certificate, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "offerd client")])
    # The key dies with its users, so the certificate need not expire, whatever an agent's clock says.
    span = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    draft = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *span)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, form, serialization.NoEncryption())
    return private.decode(), draft.sign(key, hashes.SHA256()).public_bytes(pem).decode()


class ClientIdentity:
    """A key that is made for one pool, and the certificate by which its workers know it."""

    def __init__(self) -> None:
        key, self.certificate = new_key()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.minimum_version = ssl.TLSVersion.TLSv1_3
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` reads a key only from a file.
            file.write((key + self.certificate).encode())
            self.context.load_cert_chain(file.name)


class Channel(asyncio.Protocol):
    """One answer is awaited at a time. Until the peer has shown its token, nothing else is read or sent."""

    def __init__(self, token_hash: str) -> None:
        self._token_hash = token_hash
        self._is_authenticated: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._input = bytearray()
        self._output: deque[memoryview] = deque()
        self._is_full = False
        self._on_answer: Callable[[int, bytearray], object] | None = None
        self.closed = asyncio.Event()

    @classmethod
    async def open(cls, host: str, port: int, token_hash: str, identity: ClientIdentity) -> Self:
        loop, channel, connection = asyncio.get_running_loop(), cls(token_hash), socket.socket()
        _sockets.add(connection)
        try:
            tune(connection)
            connection.setblocking(False)
            await loop.sock_connect(connection, (host, port))
        except BaseException:
            connection.close()
            raise
        await loop.connect_accepted_socket(lambda: channel, connection, ssl=identity.context)
        try:
            if not await channel._is_authenticated:
                raise ConnectionError("what answered is not the worker")
        except BaseException:
            channel.close()
            raise
        return channel

    def send(
        self,
        body: bytes | memoryview,
        on_answer: Callable[[int, bytearray], object] | None = None,
        kind: int = CALL,
        key: bytes = b"",
    ) -> None:
        """`key` names the shared value that a message of any other kind is about."""
        self._on_answer, header = on_answer or self._on_answer, HEADER.pack(kind, len(key) + len(body)) + key
        if len(body) < ONE_WRITE_BYTES:
            self._output.append(memoryview(header + body))
        else:
            whole = memoryview(body)
            self._output.append(memoryview(header))
            self._output.extend(whole[start : start + PIECE_BYTES] for start in range(0, len(body), PIECE_BYTES))
        self._flush()

    async def ask(self, body: bytes | memoryview, kind: int = CALL, key: bytes = b"") -> tuple[int, bytearray] | None:
        """Send a message, and return its answer, or None if the connection closes first."""
        answers: asyncio.Queue[tuple[int, bytearray]] = asyncio.Queue()
        self.send(body, lambda *answer: answers.put_nowait(answer), kind, key)
        answer = await race(answers.get(), self.closed.wait())
        return answer if isinstance(answer, tuple) else None

    def close(self) -> None:
        self._on_answer = None
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._authenticate(False)
        self._output.clear()
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        self._input += data
        if len(self._input) < HEADER.size:
            return
        kind, size = HEADER.unpack_from(self._input)
        if not self._on_answer and (self._is_authenticated.done() or size != TOKEN_BYTES):
            self.close()
        elif len(self._input) >= HEADER.size + size:
            body, self._input = self._input, bytearray()
            del body[: HEADER.size]
            on_answer, self._on_answer = self._on_answer, None
            if on_answer:
                on_answer(kind, body)
            else:
                self._authenticate(hashlib.sha256(body).hexdigest() == self._token_hash)

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        while self._output and not (self._is_full or self._transport.is_closing()):
            self._transport.write(self._output.popleft())

    def _authenticate(self, is_authenticated: bool) -> None:
        if not self._is_authenticated.done():
            self._is_authenticated.set_result(is_authenticated)
