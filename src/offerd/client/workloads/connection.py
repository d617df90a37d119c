"""Calls to the jobs framework, which are repeated through a failover of the master or a restart of the framework."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

import msgspec
from yarl import URL

from offerd.client.connection.config import own_account
from offerd.client.connection.http import JSON, UnreachableError
from offerd.client.connection.master import decode_answer
from offerd.client.operator.operator import Operator
from offerd.client.uploads.upload import Upload
from offerd.model.errors import OfferdError, UnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_SECONDS = 60.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 1.0
QUIET_SECONDS = 3.0  # A shorter outage is not worth a warning.

_PREFIX = "/offerd/jobs"
_STATUS = re.compile(r"The master at \S+ answered (?:40[0349]|429|501): ")  # These answers are whole sentences.


class JobsConnection(Operator):
    def __init__(self, master: str | None = None, *, account: str = "", patience: float = PATIENCE_SECONDS) -> None:
        """Tasks run as the Unix user `account`, by default the caller. An outage may last for `patience` seconds."""
        super().__init__(master)
        self._account, self._patience = account or own_account(), patience
        self._has_warned = False  # Of the present outage, which several calls may be waiting out.

    async def _get(self, path: str, kind: type[T], *, patience: float = 0, **query: object) -> T:
        given = {name: str(value) for name, value in query.items() if value is not None} | {"account": self._account}
        return await self._persist(lambda: self._send(path, kind, given, None), max(patience, self._patience))

    async def _change(
        self, path: str, kind: type[T], *, outcome: Callable[[], Awaitable[T | None]] | None = None, **fields: object
    ) -> T:
        """A call that must not be made twice gives `outcome`, which finds its result if it has taken effect."""
        body, is_repeat = msgspec.json.encode(fields | {"account": self._account}), False

        async def call() -> T:
            nonlocal is_repeat
            if is_repeat and outcome and (result := await outcome()) is not None:
                return result
            is_repeat = True
            return await self._send(path, kind, {}, body)

        return await self._persist(call, self._patience)

    async def _send_uploads(self, uploads: Collection[Upload]) -> None:
        if uploads:
            from offerd.client.uploads.sending import send_uploads

            await self._persist(lambda: send_uploads(self, uploads, is_for_jobs=True), self._patience)

    async def _persist(self, call: Callable[[], Awaitable[T]], patience: float) -> T:
        since, pause = None, FIRST_PAUSE_SECONDS
        while True:
            try:
                return await call()
            except UnavailableError as error:
                since = since or time.monotonic()
                is_wrong_address = isinstance(error, UnreachableError) and not self._versions
                if is_wrong_address or (lasted := time.monotonic() - since) >= patience:
                    raise
                if lasted > QUIET_SECONDS and not self._has_warned:
                    self._has_warned = True
                    log.warning("%s. Trying again for %d seconds.", str(error).rstrip("."), patience)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    async def _send(self, path: str, kind: type[T], query: dict[str, str], body: bytes | None) -> T:
        async def ask(master: URL) -> T:
            url = master.with_path(_PREFIX + path).with_query(query)
            answer = await (self.http.fetch(url, None, {}) if body is None else self._post(url, body, JSON))
            return decode_answer(url, answer or b"null", kind)

        await self.require_offerd("keeps no jobs. Use 'offerd run'.")
        try:
            result = await self.ask_leader(ask)
        except OfferdError as error:
            if status := _STATUS.match(str(error)):
                raise type(error)(str(error)[status.end() :]) from None
            raise
        self._has_warned = False
        return result
