"""Keeps the uploads of a scheduler's jobs on the master, and sends them again to a master that lacks them."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

from offerd.client.connection.master import MasterConnection
from offerd.client.jobs.job import TrackedJob
from offerd.client.uploads.sending import send_uploads
from offerd.client.uploads.upload import Upload
from offerd.model.errors import OfferdError, UnavailableError

RETRY_SECONDS = 0.5


class UploadKeeper:
    def __init__(self, master: MasterConnection, on_failure: Callable[[TrackedJob, OfferdError], None]) -> None:
        self._master, self._on_failure = master, on_failure
        self._needs: dict[TrackedJob, frozenset[Upload]] = {}
        self._on_sent: dict[TrackedJob, Callable[[], object]] = {}
        self._is_due = asyncio.Event()

    @property
    def is_sending(self) -> bool:
        """Whether a job has not asked for resources yet, since the master lacks its uploads."""
        return bool(self._on_sent)

    def keep(self, job: TrackedJob, on_sent: Callable[[], object] | None = None) -> None:
        """Call this whenever a job may have more uploads. They are kept until it is done."""
        if len(self._needs.get(job, ())) < len(job.uploads):
            self._needs[job] = frozenset(job.uploads)
            self._is_due.set()
        if on_sent:
            self._on_sent[job] = on_sent

    def renew_soon(self) -> None:
        self._is_due.set()

    async def run(self) -> NoReturn:
        pause = None
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._is_due.wait()
            self._is_due.clear()
            try:
                pause = await self._renew()
            except UnavailableError:  # The subscription decides how long the master may be away.
                pause = RETRY_SECONDS

    async def _renew(self) -> float | None:
        """Returns the seconds until the next renewal."""
        sharing: dict[frozenset[Upload], list[TrackedJob]] = {}
        for job, uploads in list(self._needs.items()):
            if job.done:
                del self._needs[job]
                self._on_sent.pop(job, None)
            else:
                sharing.setdefault(uploads, []).append(job)
        pause = None
        for uploads, jobs in sharing.items():
            try:
                pause = await send_uploads(self._master, uploads)
            except UnavailableError:
                raise
            except OfferdError as error:
                for job in jobs:
                    del self._needs[job]
                    self._on_sent.pop(job, None)
                    self._on_failure(job, error)
            for on_sent in filter(None, [self._on_sent.pop(job, None) for job in jobs]):
                on_sent()
        return pause
