"""HTTP to masters and agents, with every failure turned into an `OfferdError`."""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Self

from google.protobuf.message import DecodeError
from yarl import URL

from offerd.client.connection.login import Login
from offerd.model import errors
from offerd.model.phrases import SPEAKS_TLS
from offerd.net.client import BrokenConnectionError, ClientConnection, ClientResponse
from offerd.wire.errors import WireError

log = logging.getLogger(__name__)

MAX_REDIRECTS = 5
MAX_CONNECTIONS = 100  # The limit on concurrent fetches, and also on idle connections.
IDLE_SECONDS = 15  # Well below a proxy's idle timeout, so that its close cannot cross a request.
RESPONSE_SECONDS = 60
ELECTION_SECONDS = 5  # A master that has just started answers 503 until it has recovered.
MAX_REASON_BYTES = 2000
PROTOBUF = {"Content-Type": "application/x-protobuf", "Accept": "application/x-protobuf"}
JSON = {"Content-Type": "application/json", "Accept": "application/json"}

_NO_CREDENTIALS = (
    "it needs credentials. Put them in ~/.config/offerd/config.toml, or OFFERD_PRINCIPAL and OFFERD_SECRET."
)
_WRONG_CREDENTIALS = "Check config.toml, or OFFERD_PRINCIPAL and OFFERD_SECRET. An admin can give you a new secret."
_NEEDS_TLS = "it speaks TLS. Put the config.toml that its admin gave you in ~/.config/offerd, or use https://."
_NOT_SENT = {
    "master": "credentials were not sent to it. Use https://, or list it among the masters in config.toml.",
    "agent": "it takes no token from the master for you. Set agent_secret to your secret in its --http_credentials.",
}


class NoLeaderError(errors.UnavailableError):
    """The master answers, but does not lead and knows of no leader yet."""


class NotLoggedInError(errors.ForbiddenError):
    """The daemon wants credentials, or other ones."""


class UnreachableError(errors.UnavailableError):
    peer = ""

    @classmethod
    def of(cls, peer: str, url: URL, cause: object) -> Self:
        error = cls(f"Cannot reach the {peer} at {url.host}:{url.port}: {cause}.")
        error.peer = peer
        return error


_ERRORS = {
    401: NotLoggedInError,
    403: errors.ForbiddenError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    501: errors.UnsupportedError,
    503: NoLeaderError,
}


class Http:
    """A pool of connections to one kind of peer. It follows a standby master's redirect to the leader."""

    def __init__(self, peer: str, login: Login | None = None) -> None:
        self._peer, self._login = peer, login or Login()
        self._untrusted: set[URL] = set()  # Origins known only from a redirect, which get no credentials.
        self._tls = self._login.tls
        self._idle: dict[ClientConnection, tuple[URL, float]] = {}  # Origin and time of last use, the oldest first.
        self._idle_timer: asyncio.TimerHandle | None = None
        self._handshakes: dict[URL, asyncio.Task[ClientConnection]] = {}  # The latest for each origin.
        self._abandoned: set[asyncio.Task[ClientConnection]] = set()  # Handshakes whose callers were cancelled.
        self._fetches = asyncio.Semaphore(MAX_CONNECTIONS)
        self._is_closed = self._has_warned = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._is_closed = True
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        for handshake in self._abandoned:
            handshake.cancel()
        while self._idle:
            self._idle.popitem()[0].close()
        await asyncio.sleep(0)  # A transport closes its socket in the next turn.

    async def fetch(self, url: URL, body: bytes | None = None, headers: Mapping[str, str] = PROTOBUF) -> bytes:
        """POST the body, or GET without one, and return the answer."""
        for _ in range(ELECTION_SECONDS * 10):
            try:
                async with self._fetches, self.open(url, body, headers) as response:
                    return await response.read()
            except NoLeaderError as error:
                refusal = error
                await asyncio.sleep(0.1)
        raise refusal

    async def fetch_when_ready(self, url: URL, body: bytes, headers: Mapping[str, str]) -> bytes:
        """Fetch, and retry after any number of 503s. Use it beside a stream, which ends if the peer is lost."""
        while True:
            try:
                return await self.fetch(url, body, headers)
            except NoLeaderError as error:
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("%s. Calls are repeated until it takes them.", str(error).rstrip("."))

    async def pipeline(self, url: URL, bodies: Sequence[bytes], headers: Mapping[str, str]) -> list[bytes]:
        """POST small bodies in one write, and return those that were refused or not answered.

        That spares both ends a system call and a TLS record for each. The bodies must be safe to send twice.
        """
        origin, sent = url.origin(), {**headers, **self._authorization(url)}
        statuses: list[int] = []
        with suppress(BrokenConnectionError), ExitStack() as unless_kept:
            connection = self._take_idle(origin) or await self._new_connection(url)
            unless_kept.callback(connection.close)
            statuses = await connection.pipeline(url, bodies, sent, RESPONSE_SECONDS)
            if connection.is_usable:
                unless_kept.pop_all()
                self._keep(connection, origin)
        return [body for index, body in enumerate(bodies) if index >= len(statuses) or statuses[index] >= 300]

    @asynccontextmanager
    async def open(
        self, url: URL, body: bytes | AsyncIterable[bytes] | None, headers: Mapping[str, str], *, endless: bool = False
    ) -> AsyncIterator[ClientResponse]:
        named, timeout = url.origin(), None if endless else RESPONSE_SECONDS
        try:
            for _ in range(MAX_REDIRECTS):
                sent = {**headers, **self._authorization(url)}
                async with self._exchange(url, body, sent, timeout) as response:
                    if response.status < 300:
                        yield response
                        return
                    if not (target := self._redirect(response)):
                        raise await self._refusal(response, "Authorization" in sent)
                url = target
                if url.origin() != named and not self._login.is_trusted(url):
                    self._untrusted.add(url.origin())
            raise UnreachableError.of(self._peer, url, "it redirects in a circle")
        except (BrokenConnectionError, TimeoutError) as error:
            cause = error if isinstance(error, BrokenConnectionError) else "it does not answer"
            raise UnreachableError.of(self._peer, url, cause) from error
        except (WireError, DecodeError) as error:
            raise errors.InvalidError(f"The {self._name(url)} does not speak the Mesos API: {error}.") from error

    @asynccontextmanager
    async def _exchange(
        self, url: URL, body: bytes | AsyncIterable[bytes] | None, headers: Mapping[str, str], timeout: float | None
    ) -> AsyncIterator[ClientResponse]:
        """A request is sent once, and never again: only its caller knows whether it may be repeated."""
        origin = url.origin()
        connection = self._take_idle(origin) or await self._new_connection(url)
        response = None
        try:
            response = connection.send(url, body, headers, timeout)
            await response.read_head()
            yield response
        finally:
            if response:
                response.release()
            # A daemon closes the connection after a stream, which has no `timeout` and no length.
            is_finite = response and response.is_complete and (timeout or "content-length" in response.headers)
            if response and is_finite and response.keeps_alive and connection.is_usable:
                self._keep(connection, origin)
            else:
                connection.close()

    async def _new_connection(self, url: URL) -> ClientConnection:
        """A handshake outlasts a call, so whoever finds one under way waits, and then tries the idle ones again."""
        if url.scheme != "https":
            return await ClientConnection.dial(url, None)
        if handshake := self._handshakes.get(origin := url.origin()):
            await asyncio.wait([handshake])
            if connection := self._take_idle(origin):
                return connection
        self._tls = self._tls or ssl.create_default_context()
        handshake = self._handshakes[origin] = asyncio.create_task(ClientConnection.dial(url, self._tls))
        handshake.add_done_callback(lambda _: self._handshakes.pop(origin, None))
        try:
            await asyncio.wait([handshake])
        except asyncio.CancelledError:
            # It goes on for the next call. A daemon takes one that is broken off for a refusal of its certificate.
            self._abandoned.add(handshake)
            handshake.add_done_callback(partial(self._keep_abandoned, origin))
            if self._is_closed:
                handshake.cancel()
            raise
        return handshake.result()

    def _keep_abandoned(self, origin: URL, handshake: asyncio.Task[ClientConnection]) -> None:
        self._abandoned.remove(handshake)
        if not (handshake.cancelled() or handshake.exception()):
            self._keep(handshake.result(), origin)

    def _take_idle(self, origin: URL) -> ClientConnection | None:
        while connection := next((it for it in reversed(self._idle) if self._idle[it][0] == origin), None):
            if time.monotonic() - self._idle.pop(connection)[1] < IDLE_SECONDS and connection.is_usable:
                return connection
            connection.close()
        return None

    def _keep(self, connection: ClientConnection, origin: URL) -> None:
        self._idle[connection] = origin, time.monotonic()
        if len(self._idle) > MAX_CONNECTIONS or self._is_closed:
            del self._idle[oldest := next(iter(self._idle))]
            oldest.close()
        if not self._idle_timer:
            self._close_unused()

    def _close_unused(self) -> None:
        """Otherwise a scheduler would hold, in both processes, all the connections of its busiest moment."""
        for connection in [it for it, (_, used) in self._idle.items() if time.monotonic() - used >= IDLE_SECONDS]:
            del self._idle[connection]
            connection.close()
        loop = asyncio.get_running_loop()
        self._idle_timer = loop.call_later(IDLE_SECONDS, self._close_unused) if self._idle else None

    def _authorization(self, url: URL) -> dict[str, str]:
        is_untrusted = self._untrusted and url.origin() in self._untrusted
        return {} if is_untrusted else self._login.headers(url)

    def _redirect(self, response: ClientResponse) -> URL | None:
        """The redirect's target, if it is to be followed: only a master's is, and never from TLS to plain HTTP."""
        if self._peer == "agent" or response.status not in (307, 308) or "location" not in response.headers:
            return None
        with suppress(ValueError):
            target = response.url.join(URL(response.headers["location"]))
            if target.scheme in (response.url.scheme, "https"):
                return target.origin().join(target.relative())
        return None

    async def _refusal(self, response: ClientResponse, has_credentials: bool) -> errors.OfferdError:
        reason = " ".join((await response.read(MAX_REASON_BYTES)).decode(errors="replace").split())
        if response.headers.get("content-type", "").startswith("text/html"):
            reason = f"a web page. Check that this is the {self._peer}'s address."
        if response.status == 401 and not has_credentials:
            reason = _NOT_SENT[self._peer] if self._login.config.principal else _NO_CREDENTIALS
        elif response.status == 401 and self._peer == "master":
            reason = f"{reason.partition(': ')[0].rstrip('.') or 'it refuses your credentials'}. {_WRONG_CREDENTIALS}"
        elif response.status == 400 and reason.startswith(SPEAKS_TLS):
            reason = _NEEDS_TLS
        kind = _ERRORS.get(response.status, errors.InvalidError if response.status < 500 else errors.UnavailableError)
        return kind(f"The {self._name(response.url)} answered {response.status}: {reason or 'no reason was given'}")

    def _name(self, url: URL) -> str:
        return f"{self._peer} at {url.host}:{url.port}"
