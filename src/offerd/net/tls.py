"""A daemon's TLS, for the links that it opens and the connections that it takes."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from offerd.net.http import Request

_WRONG_ADDRESS = 64  # OpenSSL's X509_V_ERR_IP_ADDRESS_MISMATCH.
_HANDSHAKE_ROUNDS = 4


@dataclass(frozen=True, eq=False)
class Tls:
    server: ssl.SSLContext
    client: ssl.SSLContext
    allows_plain: bool = False
    looks_up_names: bool = False
    names: dict[str, str] = field(default_factory=dict)  # By IP address: the name that the operator gave for it.
    # These exempt some traffic within this machine from TLS.
    is_plain_request: Callable[[Request], bool] = lambda request: False
    is_plain_peer: Callable[[str], bool] = lambda address: False

    @property
    def proves_peers(self) -> bool:
        return self.client.check_hostname and not self.allows_plain

    async def connect(self, link: asyncio.Protocol, address: str, dial: Callable[[], Awaitable[socket.socket]]) -> None:
        """Open the link with TLS, or without where that is allowed. `dial` gives a new socket for each attempt."""
        loop, ip = asyncio.get_running_loop(), address.rpartition(":")[0]

        async def attempt(connected: socket.socket, name: str) -> None:
            await loop.create_connection(lambda: link, sock=connected, ssl=self.client, server_hostname=name)

        connected = await dial()
        try:
            await attempt(connected, ip)
        except ssl.SSLCertVerificationError as error:
            if error.verify_code != _WRONG_ADDRESS or not (name := await self._name_of(ip)):
                raise
            await attempt(await dial(), name)
        except OSError as error:
            if not (self.allows_plain or self.is_plain_peer(address)):
                raise ConnectionError(f"no TLS handshake; check that the peer has TLS on ({error!r})") from None
            await loop.create_connection(lambda: link, sock=await dial())

    def objection_to(self, name: str) -> str | None:
        """Return why a peer with this daemon's settings would refuse its certificate under this name, if it would."""
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        try:
            ends = self.client.wrap_bio(back, there, server_hostname=name), self.server.wrap_bio(there, back, True)
            for end in ends * _HANDSHAKE_ROUNDS:
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except (ssl.SSLError, ValueError) as error:
            return getattr(error, "verify_message", str(error))
        return None

    async def _name_of(self, ip: str) -> str | None:
        if ip in self.names or not self.looks_up_names:
            return self.names.get(ip)
        with contextlib.suppress(OSError):
            return (await asyncio.get_running_loop().getnameinfo((ip, 0), socket.NI_NAMEREQD))[0]
        return None
