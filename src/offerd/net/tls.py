"""A daemon's TLS, for the links that it opens and the connections that it takes."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from offerd.net.http import Request

_WRONG_ADDRESS = 64  # OpenSSL's X509_V_ERR_IP_ADDRESS_MISMATCH.
_HANDSHAKE_ROUNDS = 4
_RECORD_BYTES = 16 << 10  # A read gives at most one record, and none is larger.


class LeanSslObject(ssl.SSLObject):
    """Spends less on each record than `ssl` does. The event loop looks these methods up once."""

    _sslobj: Any  # The C object, whose methods `ssl` only wraps.
    write = property(attrgetter("_sslobj.write"))
    pending = property(attrgetter("_sslobj.pending"))

    def read(self, len: int = 1024, buffer: Any = None) -> Any:
        """The loop asks for 256 KB. If malloc maps that much anew, a read costs ten times what decrypting does."""
        if buffer is None:
            return self._sslobj.read(len if len < _RECORD_BYTES else _RECORD_BYTES)
        return self._sslobj.read(len, buffer)


@dataclass(eq=False)
class Tls:
    """The two contexts are replaced when the certificate is renewed. Open connections go on with the old ones."""

    server: ssl.SSLContext
    client: ssl.SSLContext
    allows_plain: bool = False
    looks_up_names: bool = False
    expiries: dict[str, float] = field(default_factory=dict)  # When the daemon's certificate and its CA's end.
    names: dict[str, str] = field(default_factory=dict)  # By IP address: the name that the operator gave for it.
    # These exempt some traffic within this machine from TLS.
    is_plain_request: Callable[[Request], bool] = lambda request: False
    is_plain_peer: Callable[[str], bool] = lambda address: False

    @property
    def proves_peers(self) -> bool:
        return self.client.check_hostname and not self.allows_plain

    def renew(self, fresh: "Tls") -> None:
        self.server, self.client, self.expiries = fresh.server, fresh.client, fresh.expiries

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


def hosts_in(certificate: Any) -> set[str]:
    """The names and addresses in a peer's verified certificate, as `ssl` gives it."""
    return {host.lower() for _, host in (certificate or {}).get("subjectAltName", ()) if isinstance(host, str)}


def is_same_holder(one: Any, other: Any) -> bool:
    """Whether two verified certificates were issued to the same peer, as one is and its renewal."""
    return bool(one and other) and one["subject"] == other["subject"] and hosts_in(one) == hosts_in(other)
