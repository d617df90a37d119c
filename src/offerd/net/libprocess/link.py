"""The connection that a daemon opens to send libprocess messages to one address."""

import asyncio
import errno
import re
import socket
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec
import structlog

from offerd.net.accounts import CallerAccount
from offerd.net.http import Request
from offerd.net.limits import ServerLimits
from offerd.net.sockets import TcpSocket
from offerd.net.tls import Tls
from offerd.net.turn import Outbox, Turn

CONNECT_SECONDS = 20
SYN_RETRIES = 3  # About 15 s in all.

MessageHandler: TypeAlias = Callable[[str, bytes], object]  # Takes the sender's pid and the message's bytes.
ExitHandler: TypeAlias = Callable[[str], object]  # Takes the `ip:port` of the peer.

_IP_BIND_ADDRESS_NO_PORT = 24
_STREAM = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
_REFUSAL = re.compile(rb"HTTP/1\.1 ([45]\d\d) (?:[^\r]+\r\n){1,20}\r\n((?:(?!HTTP/1\.1 ).){0,500})", re.DOTALL)

log = structlog.get_logger()


class LinkOwner(msgspec.Struct, frozen=True):
    """What all links of a daemon have in common."""

    turn: Turn
    ip: str
    tls: Tls | None
    limits: ServerLimits
    on_open: Callable[["Link"], object]
    on_lost: Callable[["Link", str], object]  # Takes the failure, or an empty string if the link had opened.
    on_answers: Callable[[bytes], object] | None = None  # Takes the peer's responses, in place of the log.


class Link(asyncio.Protocol):
    """An outbound connection. What is written before it opens waits, and the peer's refusals are logged."""

    __slots__ = (
        "__weakref__", "_account", "_closed", "_last_refusal", "_opening", "_owner", "_transport", "address", "outbox",
        "pids", "waiting", "watchers",
    )  # fmt: skip

    def __init__(self, owner: LinkOwner, address: str) -> None:
        self._owner, self.address, self.outbox = owner, address, Outbox(owner.turn)
        self.waiting: dict[str, tuple[MessageHandler, Request]] = {}  # Messages that wait for the link, by sender.
        self.watchers: tuple[ExitHandler, ...] = ()
        self.pids: tuple[str, ...] = ()  # The keys of `MessageTransport.targets` that lead here.
        self._transport: asyncio.Transport | None = None
        self._closed = False
        self._account: CallerAccount | None = None
        self._last_refusal = b""
        self._opening: asyncio.Task[None] | None = owner.turn.loop.create_task(self._connect())

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    @property
    def certificate(self) -> object:
        """The peer's certificate, once it has been verified."""
        return self._transport and self._transport.get_extra_info("peercert")

    def charge(self, account: CallerAccount) -> None:
        """Count the link against the caller whose message caused it. The link fails if that caller has too many."""
        self._account = account
        if not self._owner.limits.links.take(account, self):
            self.evict()

    def abort(self, failure: str) -> None:
        if self._opening:
            self._opening.cancel()
            self._opening = None
        self.outbox.abort()
        asyncio.get_running_loop().call_soon(self._end, failure)

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self.outbox.flush()
            # Without TLS, closing with responses unread would reset, and could lose what was sent.
            (self._transport.write_eof if self._transport.can_write_eof() else self._transport.close)()
            asyncio.get_running_loop().call_later(CONNECT_SECONDS, self._transport.abort)

    async def _connect(self) -> None:
        try:
            if tls := self._owner.tls:
                async with asyncio.timeout(CONNECT_SECONDS):
                    await tls.connect(self, self.address, self._dial)
            else:  # The kernel bounds the dialling. Our own clock would blame peers when this daemon is behind.
                await self._owner.turn.loop.create_connection(lambda: self, sock=await self._dial())
        except (OSError, ValueError) as error:
            error.__traceback__ = None  # The frames hold the future that holds the error.
            self._end(str(error) or "timed out")
        self._opening = None

    def evict(self) -> None:
        self.abort("the daemon has no room for more links, and this peer has the most; raise its limit on open files")

    def _end(self, failure: str) -> None:
        self._transport = None
        if self._account:
            self._owner.limits.links.release(self._account, self)
        self._owner.on_lost(self, failure)

    async def _dial(self) -> socket.socket:
        """Connect from the address in this daemon's pid if possible, since the peer checks that the two match."""
        (host, _, port), own_ip = self.address.rpartition(":"), self._owner.ip
        link = TcpSocket(socket.AF_INET, _STREAM, 0)
        try:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, SYN_RETRIES)
            self._owner.limits.keep_alive(link)
            if host.startswith("127.") or not own_ip.startswith("127."):
                link.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)  # Or each link would use up a port.
                try:  # noqa: SIM105
                    link.bind((own_ip, 0))
                except OSError:  # Behind NAT, the address is another machine's.
                    pass
            peer = host, int(port)
            if _is_ip_address(host):  # A host name is left to the loop, which resolves it.
                # When many peers come at once, a turn outlasts the handshake, and the loop need not watch for its end.
                link.connect_ex(peer)
                await asyncio.sleep(0)
                if link.connect_ex(peer) in (0, errno.EISCONN):
                    return link
            await asyncio.get_running_loop().sock_connect(link, peer)
        except BaseException:
            link.close()
            raise
        return link

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self.outbox.attach(transport)
        if self._closed:
            self.close()
        else:
            self._owner.on_open(self)

    def data_received(self, data: bytes) -> None:
        if on_answers := self._owner.on_answers:
            on_answers(data)
        elif (refusal := _REFUSAL.search(data)) and refusal[1] + refusal[2] != self._last_refusal:
            self._last_refusal, reason = refusal[1] + refusal[2], refusal[2].decode(errors="replace")
            log.warning("a peer refused a message", address=self.address, status=int(refusal[1]), reason=reason)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end("")


def _is_ip_address(host: str) -> bool:
    try:
        socket.inet_pton(socket.AF_INET, host)
    except OSError:
        return False
    return True
