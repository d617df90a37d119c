"""Accepts a daemon's connections. Where it has TLS, a look at the first byte tells whether the caller speaks it.

uvloop's own server accepts one connection in each turn of the loop, so at a busy daemon a caller would wait for as many
turns as others have connections queued.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import structlog

from offerd.model.phrases import SPEAKS_TLS
from offerd.net.callers import is_own_address, owner_of_socket
from offerd.net.http import Answer, Handler, HttpError, Request, Response
from offerd.net.limits import ServerLimits
from offerd.net.server.bodies import frame
from offerd.net.server.connection import Connection
from offerd.net.sockets import TcpSocket
from offerd.net.tls import Tls

BACKLOG = 8192  # After a restart every agent connects at once.
PAUSE_SECONDS = 0.1  # Accepting pauses for this long when no file descriptor is left.
ACCEPTS_PER_TURN = 128  # A flood of connections must not starve those that are open.
TLS_ACCEPTS_PER_TURN = 32  # Each brings a handshake, and an agent's brings another for the link to it.
_HANDSHAKE_RECORD = b"\x16"

log = structlog.get_logger()


def open_port(ip: str, port: int, limits: ServerLimits) -> socket.socket:
    """Listen, with keep-alive set first: a connection inherits it when it is made, and not when it is accepted."""
    with contextlib.ExitStack() as opened:
        listening = opened.enter_context(socket.socket())
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        limits.keep_alive(listening)
        listening.bind((ip, port))
        listening.listen(BACKLOG)
        opened.pop_all()
    return listening


class Listener:
    def __init__(
        self, port: socket.socket, tls: Tls | None, limits: ServerLimits, new_handler: Callable[[], Handler]
    ) -> None:
        self._port, self._tls, self._limits, self._new_handler = port, tls, limits, new_handler
        self._setups: dict[asyncio.Task[None], Connection] = {}
        self._sockets: dict[Connection, socket.socket] = {}  # Those that the event loop does not own yet.
        address = port.getsockname()
        self._only_address = None if address[0] == "0.0.0.0" else address
        port.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._port)
        self._port.close()
        for setup in self._setups:
            setup.cancel()

    def _listen(self) -> None:
        if self._port.fileno() >= 0:
            self._loop.add_reader(self._port, self._on_caller)

    def _on_caller(self) -> None:
        for _ in range(TLS_ACCEPTS_PER_TURN if self._tls else ACCEPTS_PER_TURN):
            try:  # `accept` would make a plain `socket.socket`.
                descriptor, address = self._port._accept()  # type: ignore[attr-defined]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                self._loop.remove_reader(self._port)
                self._loop.call_later(PAUSE_SECONDS, self._listen)
                return
            caller = TcpSocket(socket.AF_INET, socket.SOCK_STREAM, 0, descriptor)
            ip, uid = address[0], owner_of_socket(address, self._only_address or caller.getsockname())
            connection = Connection(self._new_handler(), self._limits, ip, uid)
            if connection.admit():
                connection.opening = setup = self._loop.create_task(self._set_up(connection, ip))
                self._setups[setup], self._sockets[connection] = connection, caller
                setup.add_done_callback(self._on_set_up)
            else:
                self._refuse(caller, ip)

    def _refuse(self, caller: socket.socket, ip: str) -> None:
        reason = f"{self._limits.connections.capacity} connections are open already (--max_connections)"
        log.warning("refused a connection", ip=ip, reason=reason)
        with contextlib.closing(caller), contextlib.suppress(OSError):
            if not self._tls:
                caller.send(b"".join(frame(None, Response(503, reason.encode()))), socket.MSG_DONTWAIT)

    async def _set_up(self, connection: Connection, ip: str) -> None:
        """Give the connection its transport."""
        try:
            tls = self._tls
            options: dict[str, Any] = {}
            if tls and await self._first_byte(self._sockets[connection]) == _HANDSHAKE_RECORD:
                options = {"ssl": tls.server, "ssl_handshake_timeout": self._limits.request_seconds}
                connection.has_tls = True
            elif tls and not tls.allows_plain:
                connection.guard(partial(_serve_without_tls, tls))
            await self._loop.connect_accepted_socket(lambda: connection, self._sockets.pop(connection), **options)
        except OSError as error:
            reason = str(error) or "it hung up, perhaps because it does not trust our certificate"
            log.warning("no TLS with a caller" if self._tls else "lost a connection", ip=ip, reason=reason)

    async def _first_byte(self, caller: socket.socket) -> bytes:
        readable = asyncio.Event()
        self._loop.add_reader(caller, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(caller)
        return caller.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)

    def _on_set_up(self, setup: asyncio.Task[None]) -> None:
        if (connection := self._setups.pop(setup)).opening:  # It has failed, or was evicted.
            connection.forget()
            if caller := self._sockets.pop(connection, None):
                caller.close()


def _serve_without_tls(tls: Tls, handler: Handler, request: Request) -> Answer:
    if tls.is_plain_request(request) and is_own_address(request.peer.ip):
        return handler(request)
    log.warning("no TLS with a caller", ip=request.peer.ip, reason="it speaks plain HTTP")
    request.keep_alive = False
    raise HttpError(400, f"{SPEAKS_TLS}: use https://")
