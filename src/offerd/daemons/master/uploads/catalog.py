"""The leader's list of uploads: whose each is, how much room a user has, and when an upload is removed.

Each user has uploads of her own, even where the content is the same, so a digest gives nobody another's files.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
import structlog

from offerd.daemons.master.uploads.files import UPLOADS, Draft, StoredUpload, UploadFiles
from offerd.model import units
from offerd.model.errors import ConflictError, InvalidError, OfferdError
from offerd.model.services import Store
from offerd.model.uploads import UploadsOfJobs, format_bytes

MAX_UPLOADS_PER_USER = 10_000
LEASE_SECONDS = 120.0  # An upload that a client has asked to keep so recently is not removed to make room.
RENEWALS_PER_LEASE = 4

log = structlog.get_logger()


@dataclass(eq=False)
class Entry:
    stored: StoredUpload
    draft: Draft | None = None
    is_recorded: bool = True  # Whether the registry has it. Then a draft replaces a file that was lost.
    needed_at: float = field(default_factory=time.monotonic)

    @property
    def key(self) -> tuple[str, str]:
        return self.stored.owner, self.stored.digest


class Catalog:
    def __init__(
        self,
        store: Store,
        files: UploadFiles,
        ask_jobs: Callable[[], Awaitable[UploadsOfJobs]],
        quota: int,
        gc_delay: float,
    ) -> None:
        self._store, self._files, self._ask_jobs, self._quota, self._gc_delay = store, files, ask_jobs, quota, gc_delay
        self._lease = min(LEASE_SECONDS, gc_delay)
        self.renew_seconds = self._lease / RENEWALS_PER_LEASE
        self._by_owner: defaultdict[str, dict[str, Entry]] = defaultdict(dict)  # Then by digest.
        self._receiving: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # A user has one piece at a time.
        for encoded in store.load(UPLOADS).values():
            stored = msgspec.json.decode(encoded, type=StoredUpload)
            self._by_owner[stored.owner][stored.digest] = Entry(stored)
        self._strays = files.all_but({it.stored.name for it in self._entries()})

    def recorded(self) -> list[StoredUpload]:
        return [it.stored for it in self._entries() if it.is_recorded]

    def find(self, owner: str, digest: str) -> Entry | None:
        return self._by_owner.get(owner, {}).get(digest)

    def is_whole(self, entry: Entry) -> bool:
        return entry.is_recorded and self._files.has(entry.stored.name)

    def keep(self, owner: str, digest: str) -> StoredUpload | None:
        """Note that the upload is needed, and return it if this master has it."""
        if not ((entry := self.find(owner, digest)) and self.is_whole(entry)):
            return None
        entry.needed_at = time.monotonic()
        return entry.stored

    async def receive(self, offered: StoredUpload, offset: int, data: bytes) -> int:
        """Take a piece, and return where the next begins. Two senders of one upload add to the same draft."""
        async with self._receiving[offered.owner]:
            entry = self.find(offered.owner, offered.digest) or await self._admit(offered)
            if entry.stored.size != offered.size:
                raise InvalidError(
                    f"The upload {offered.digest} has {entry.stored.size:,} bytes, not {offered.size:,}."
                )
            entry.needed_at = time.monotonic()
            if self.is_whole(entry):
                return offered.size
            draft = entry.draft = entry.draft or self._files.draft(entry.stored)
            try:
                await draft.add(offset, data)
            except OfferdError:
                await self._drop_draft(entry)
                raise
            if draft.offset == offered.size:
                entry.draft, entry.is_recorded, entry.needed_at = None, True, time.monotonic()
                self._store.put(UPLOADS, entry.stored.name.encode(), msgspec.json.encode(entry.stored))
            return draft.offset

    async def keep_collecting(self) -> NoReturn:
        while True:
            try:
                while self._strays:
                    await self._files.remove(self._strays.pop())
                await self._collect()
            except OfferdError as error:
                log.warning("cannot remove unused uploads, and will try again", reason=str(error))
            await asyncio.sleep(self._lease / 2)

    async def _collect(self) -> None:
        for entry in self._entries():
            if entry.draft and self._is_idle(entry, self._lease):  # Its sender has gone.
                await self._drop_draft(entry)
        if idle := [it for it in self._entries() if self._is_idle(it, self._gc_delay)]:
            jobs = await self._ask_jobs()
            for entry in idle:
                is_of_a_job = entry.key in jobs.needed or entry.key in jobs.of_ended
                if not is_of_a_job and self._is_idle(entry, self._gc_delay):
                    await self._remove(entry)

    async def _admit(self, offered: StoredUpload) -> Entry:
        if offered.size <= self._quota and (self._is_over_quota(offered) or self._is_short_of_disk(offered)):
            await self._make_room(offered)
        own = self._by_owner[offered.owner]
        if self._is_over_quota(offered):
            raise ConflictError(
                f"With this one you would have {len(own) + 1:,} uploads of {format_bytes(self._bytes_of(offered))} in "
                f"all, over the limit of {format_bytes(self._quota)} (--upload_quota) or {MAX_UPLOADS_PER_USER:,} for "
                f"a user. End the work that needs some, and wait for {units.format_time(self._lease)}."
            )
        if self._is_short_of_disk(offered):
            raise ConflictError(f"The master's disk has no room for an upload of {format_bytes(offered.size)}.")
        own[offered.digest] = Entry(offered, is_recorded=False)
        return own[offered.digest]

    async def _make_room(self, offered: StoredUpload) -> None:
        """Remove what no job or client needs now, the longest unused first: her own, or for the disk anybody's."""
        needed = (await self._ask_jobs()).needed
        spare = sorted((it for it in self._entries() if it.key not in needed), key=lambda it: it.needed_at)
        own = [it for it in spare if it.stored.owner == offered.owner]
        for entries, is_short in ((own, self._is_over_quota), (spare, self._is_short_of_disk)):
            for entry in (it for it in entries if self._has_lapsed(it, self._lease)):
                if not is_short(offered):
                    break
                await self._remove(entry)

    def _bytes_of(self, offered: StoredUpload) -> int:
        return offered.size + sum(it.stored.size for it in self._by_owner[offered.owner].values())

    def _is_over_quota(self, offered: StoredUpload) -> bool:
        return len(self._by_owner[offered.owner]) >= MAX_UPLOADS_PER_USER or self._bytes_of(offered) > self._quota

    def _is_short_of_disk(self, offered: StoredUpload) -> bool:
        promised = sum(it.stored.size - it.draft.offset for it in self._entries() if it.draft)
        return offered.size + promised > self._files.room()

    def _entries(self) -> list[Entry]:
        return [entry for own in self._by_owner.values() for entry in own.values()]

    def _has_lapsed(self, entry: Entry, seconds: float) -> bool:
        is_listed = self.find(*entry.key) is entry
        return is_listed and time.monotonic() - entry.needed_at > seconds

    def _is_idle(self, entry: Entry, seconds: float) -> bool:
        return self._has_lapsed(entry, seconds) and not self._receiving[entry.stored.owner].locked()

    async def _drop_draft(self, entry: Entry) -> None:
        draft, entry.draft = entry.draft, None
        if not entry.is_recorded:
            await self._remove(entry)
        if draft:
            await draft.discard()

    async def _remove(self, entry: Entry) -> None:
        stored = entry.stored
        del self._by_owner[stored.owner][stored.digest]
        if entry.is_recorded:
            self._store.delete(UPLOADS, stored.name.encode())
        if entry.draft:
            await entry.draft.discard()
        await self._files.remove(stored.name)
