"""Which connection speaks for a libprocess sender.

libprocess sends everything for one address down one connection, and opens another only when it has closed that one. So
while a sender's connection is open, the same name on another is an impostor's.
"""

import contextlib
import socket
from functools import cache

from offerd.model.errors import ForbiddenError, UnavailableError
from offerd.model.services import host_of
from offerd.net.accounts import SharedPool
from offerd.net.callers import Peer
from offerd.net.http import Request

MAX_BINDINGS = 500_000


class SenderBindings:
    """Maps each sender's pid to the connection that speaks for it, until that connection is lost."""

    def __init__(self) -> None:
        self._names = SharedPool(MAX_BINDINGS, self.release)
        self.holders: dict[str, Peer] = {}
        self._held: dict[Peer, dict[str, None]] = {}  # A small dict takes less memory than a set.

    def bind(self, name: str, peer: Peer) -> None:
        if name in self.holders:
            self.release(name)
        if not self._names.take(peer.account, name):
            raise UnavailableError(f"{MAX_BINDINGS} senders are connected, and this caller has the most")
        if peer not in self._held:
            peer.log_in()
            self._held[peer] = {}
            peer.on_lost.append(self._on_lost)
        self._held[peer][name] = None
        self.holders[name] = peer

    def release(self, name: str) -> None:
        if holder := self.holders.pop(name, None):
            del self._held[holder][name]
            self._names.release(holder.account, name)

    def _on_lost(self, peer: Peer) -> None:
        for name in list(self._held[peer]):
            self.release(name)
        del self._held[peer]


def require_unopposed(holder: Peer | None, sender: str, request: Request) -> None:
    """Refuse the request if the sender is bound to another connection that is still open."""
    if holder and holder is not request.caller.peer and holder.is_open:
        # The first connection may have died unnoticed. Closing this one makes the sender retry after the probe.
        request.keep_alive = False
        _probe(holder)
        raise ForbiddenError(f"{sender} speaks on another connection, which is still open")


def require_own_address(sender: str, peer: Peer) -> None:
    """Answers go to the address in a pid, so a false one would have the daemon call wherever the sender likes."""
    host = host_of(sender)
    if peer.ip == ("127.0.0.1" if host == "localhost" else host) or peer.is_certified:
        return
    # On this machine, libprocess goes by LIBPROCESS_IP or the machine's name, and calls from whatever the kernel picks.
    ours, _ = peer.transport.get_extra_info("sockname") or ("", 0)
    if peer.ip not in (ours, "127.0.0.1") or host not in (ours, _default_address()):
        raise ForbiddenError(
            f"{sender} wrote from another address, {peer.ip}. "
            "If NAT or a proxy is between, start this daemon with --no-require_peer_address_ip_match."
        )


@cache
def _default_address() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return ""


def _probe(peer: Peer) -> None:
    """Have the kernel send a keep-alive soon, which ends the connection if the peer has gone."""
    with contextlib.suppress(OSError):
        link = peer.transport.get_extra_info("socket")
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
