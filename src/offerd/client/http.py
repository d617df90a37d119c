"""HTTP to masters and agents, with every failure turned into an `OfferdError`."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Self

import aiohttp
from google.protobuf.message import DecodeError
from yarl import URL

from offerd.client.login import Login
from offerd.model import errors
from offerd.wire.errors import WireError

MAX_REDIRECTS = 5
CONNECT_SECONDS = 5
ANSWER_SECONDS = 60
ELECTION_SECONDS = 5  # A master that has just started answers 503 until it has recovered.
MAX_REASON_BYTES = 2000
PROTOBUF = {"Content-Type": "application/x-protobuf", "Accept": "application/x-protobuf"}

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=ANSWER_SECONDS)
_NO_READ_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
_NO_CREDENTIALS = (
    "it needs credentials. Put them in ~/.config/offerd/config.toml, or OFFERD_PRINCIPAL and OFFERD_SECRET."
)
_UNVOUCHED = "credentials were not sent to it. Use https://, or list it among the masters in config.toml."
_ERRORS = {
    401: errors.ForbiddenError,
    403: errors.ForbiddenError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    501: errors.UnsupportedError,
}


class NoLeaderError(errors.UnavailableError):
    """The master answers, but does not lead and knows of no leader yet."""


class Http:
    """A pool of connections to one kind of peer. It follows a standby master's redirect to the leader."""

    def __init__(self, peer: str, login: Login | None = None) -> None:
        self._peer, self._login = peer, login or Login()
        self._strangers: set[URL] = set()  # Origins that only a redirect has named. They get no credentials.
        connector = aiohttp.TCPConnector(ssl=self._login.tls or True)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, url: URL, body: bytes | None = None, headers: Mapping[str, str] = PROTOBUF) -> bytes:
        """POST the body, or GET without one, and return the answer."""
        for _ in range(ELECTION_SECONDS * 10):
            try:
                async with self.open(url, body, headers) as response:
                    return await response.read()
            except NoLeaderError as error:
                refusal = error
                await asyncio.sleep(0.1)
        raise refusal

    @asynccontextmanager
    async def open(
        self, url: URL, body: bytes | AsyncIterable[bytes] | None, headers: Mapping[str, str], *, endless: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, timeout = "GET" if body is None else "POST", _NO_READ_TIMEOUT if endless else _TIMEOUT
        request, named = partial(self._session.request, method, data=body, timeout=timeout), url.origin()
        try:
            for _ in range(MAX_REDIRECTS):
                async with request(url, headers={**headers, **self._proof(url)}, allow_redirects=False) as response:
                    if response.status < 300:
                        yield response
                        return
                    if not (target := self._redirect(response)):
                        raise await self._refusal(response)
                url = target
                if url.origin() != named and not self._login.vouches_for(url):
                    self._strangers.add(url.origin())
            raise errors.UnavailableError(f"Cannot reach the {self._name(url)}: it redirects in a circle.")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise errors.UnavailableError(f"Cannot reach the {self._name(url)}: {_cause(error)}.") from error
        except (WireError, DecodeError) as error:
            raise errors.InvalidError(f"The {self._name(url)} does not speak the Mesos API: {error}.") from error

    def _proof(self, url: URL) -> dict[str, str]:
        is_stranger = self._strangers and url.origin() in self._strangers
        return {} if is_stranger else self._login.headers(url, is_agent=self._peer == "agent")

    def _redirect(self, response: aiohttp.ClientResponse) -> URL | None:
        """Only a master's, and never from TLS to none."""
        if self._peer == "agent" or response.status not in (307, 308) or "Location" not in response.headers:
            return None
        with suppress(ValueError):
            if (target := response.url.join(URL(response.headers["Location"]))).scheme in (
                response.url.scheme,
                "https",
            ):
                return target.origin().join(target.relative())
        return None

    async def _refusal(self, response: aiohttp.ClientResponse) -> errors.OfferdError:
        reason = " ".join((await response.content.read(MAX_REASON_BYTES)).decode(errors="replace").split())
        if response.content_type == "text/html":
            reason = f"a web page. Check that this is the {self._peer}'s address."
        if response.status == 401 and not self._proof(response.url):
            reason = _UNVOUCHED if self._login.config.principal else _NO_CREDENTIALS
        if response.status == 503:
            kind: type[errors.OfferdError] = NoLeaderError
        else:
            kind = _ERRORS.get(
                response.status, errors.InvalidError if response.status < 500 else errors.UnavailableError
            )
        return kind(f"The {self._name(response.url)} answered {response.status}: {reason or response.reason}")

    def _name(self, url: URL) -> str:
        return f"{self._peer} at {url.host}:{url.port}"


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the name is not known"
    if isinstance(error, aiohttp.ClientResponseError):
        return "its answer is not HTTP"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "")
        return f"its certificate is not trusted ({reason}); check the address, and ca_file or OFFERD_CA_FILE"
    if isinstance(error, aiohttp.ClientSSLError):
        return f"TLS failed ({error.os_error}); check that it has TLS on"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the connection was lost"
