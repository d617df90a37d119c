"""HTTP to masters and agents, with every failure turned into an `OfferdError`."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Self

import aiohttp
from google.protobuf.message import DecodeError
from yarl import URL

from offerd.model import errors
from offerd.store.zookeeper.address import without_credentials
from offerd.wire.errors import WireError

DEFAULT_PORT = 5050
CONNECT_SECONDS = 5
ANSWER_SECONDS = 60
ELECTION_SECONDS = 5  # A master that has just started answers 503 until it has recovered.
MAX_REASON_BYTES = 2000
PROTOBUF = {"Content-Type": "application/x-protobuf", "Accept": "application/x-protobuf"}

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=ANSWER_SECONDS)
_NO_READ_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
_ERRORS = {
    401: errors.ForbiddenError,
    403: errors.ForbiddenError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    501: errors.UnsupportedError,
}


class NoLeaderError(errors.UnavailableError):
    """The master answers, but does not lead and knows of no leader yet."""


def master_url(master: str) -> URL:
    """From `host`, `host:port`, `master@host:port` or a URL."""
    text = master.strip().removeprefix("master@")
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(text)
        return url.origin().with_port(url.explicit_port or (url.port if "://" in text else DEFAULT_PORT))
    except ValueError:
        shown = without_credentials(master)
        raise errors.InvalidError(f"{shown!r} is not a master's address. Write host:port, or a URL.") from None


class Http:
    """A pool of connections to one kind of peer. It follows a standby master's redirect to the leader."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._session = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())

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
        try:
            async with self._session.request(method, url, data=body, headers=headers, timeout=timeout) as response:
                if response.status >= 300:
                    raise await self._refusal(response)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise errors.UnavailableError(f"Cannot reach the {self._name(url)}: {_cause(error)}.") from error
        except (WireError, DecodeError) as error:
            raise errors.InvalidError(f"The {self._name(url)} does not speak the Mesos API: {error}.") from error

    async def _refusal(self, response: aiohttp.ClientResponse) -> errors.OfferdError:
        reason = " ".join((await response.content.read(MAX_REASON_BYTES)).decode(errors="replace").split())
        if response.content_type == "text/html":
            reason = f"a web page. Check that this is the {self._peer}'s address."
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
        return "its answer is not HTTP, or redirects in a circle"
    if isinstance(error, aiohttp.ClientSSLError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the connection was lost"
