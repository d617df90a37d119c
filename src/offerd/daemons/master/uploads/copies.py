"""Every master has a copy of every upload, since ZooKeeper is no place for files. Each fetches what it lacks.

The registry lists the uploads, and only masters can read it. So to know a file's name is the proof of being a master.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Annotated, NoReturn, TypeAlias

import msgspec
import structlog

from offerd.daemons.master.api.agent_client import BAD_GATEWAY, AgentClient
from offerd.daemons.master.api.handling import decode_body
from offerd.daemons.master.uploads.files import NAME_PATTERN, StoredUpload, UploadFiles
from offerd.daemons.shell import Shell
from offerd.model.errors import ConflictError, NotFoundError, OfferdError
from offerd.model.uploads import MAX_ARCHIVE_BYTES
from offerd.net.http import HttpError, Request, Response
from offerd.net.server.router import POST

PATH = "/offerd/uploads/copy"
PIECE_BYTES = 4 << 20
POLL_SECONDS = 0.05
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.5, 30.0
WAIT_FOR_COPY_SECONDS = 30.0

OtherMasters: TypeAlias = Callable[[], Awaitable[list[str]]]  # Gives the `ip:port` of each.

log = structlog.get_logger()


class _Wanted(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=NAME_PATTERN)]
    offset: Annotated[int, msgspec.Meta(ge=0, le=MAX_ARCHIVE_BYTES)]


def serve_copies(shell: Shell) -> None:
    """Add the route from which other masters copy. A standby has it too."""
    files = UploadFiles(shell.flags.work_dir)

    async def serve(request: Request) -> Response:
        wanted = decode_body(request, _Wanted)
        if not files.has(wanted.name):
            raise NotFoundError("This master has no such upload")
        return Response(200, await files.read(wanted.name, wanted.offset, PIECE_BYTES), "application/octet-stream")

    shell.router.add(PATH, serve, POST)


class Copier:
    def __init__(self, shell: Shell, others: OtherMasters) -> None:
        self._files, self._tls, self._others = UploadFiles(shell.flags.work_dir), shell.tls, others
        self._table: dict[bytes, bytes] | None = None
        self._has_changed = asyncio.Event()

    def follow(self, table: Mapping[bytes, bytes]) -> None:
        """Tell a standby's copier what the registry's table has now."""
        if table != self._table:
            self._table = dict(table)
            self._has_changed.set()

    async def keep_following(self) -> NoReturn:
        """On a standby, fetch each upload that the registry comes to list, and remove those that it ceases to."""
        pause = None
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._has_changed.wait()
            pause = FIRST_RETRY_SECONDS if self._has_changed.is_set() or not pause else _longer(pause)
            self._has_changed.clear()
            listed = [msgspec.json.decode(it, type=StoredUpload) for it in (self._table or {}).values()]
            with contextlib.suppress(ConflictError):  # The next change tries again.
                for name in self._files.all_but({it.name for it in listed}):
                    await self._files.remove(name)
            if await self._fetch_missing(listed):
                pause = None

    async def complete(self, listed: Callable[[], Collection[StoredUpload]]) -> None:
        """On a new leader, fetch what it had not copied as a standby. The master that has it may come back later."""
        pause = FIRST_RETRY_SECONDS
        while not await self._fetch_missing(listed()):
            await asyncio.sleep(pause := _longer(pause))

    async def wait_for_copies(self, uploads: Collection[StoredUpload]) -> bool:
        """Returns True once each upload is on another master or there is no other, and False if that takes long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WAIT_FOR_COPY_SECONDS):
                for upload in uploads:
                    while not await self._is_copied(upload):
                        await asyncio.sleep(POLL_SECONDS)
            return True
        return False

    async def _is_copied(self, upload: StoredUpload) -> bool:
        with contextlib.suppress(OfferdError):  # ZooKeeper may be away.
            for address in (others := await self._others()):
                with contextlib.suppress(OfferdError, TimeoutError):
                    async with asyncio.timeout(4 * FIRST_RETRY_SECONDS):
                        await self._read(address, upload, upload.size)
                    return True
            return not others
        return False

    async def _fetch_missing(self, listed: Collection[StoredUpload]) -> bool:
        """Returns whether this master has them all."""
        missing = [it for it in reversed([*listed]) if not self._files.has(it.name)]
        causes: dict[str, str] = {}
        with contextlib.suppress(OfferdError):  # ZooKeeper may be away.
            for address in await self._others() if missing else ():
                for upload in [it for it in missing if not self._files.has(it.name)]:
                    try:
                        await self._fetch(address, upload)
                    except OfferdError as error:
                        status = error.status if isinstance(error, HttpError) else None
                        causes[address] = f"{address} lacks them too." if status == 404 else str(error)
                        if status == BAD_GATEWAY:
                            break
        if missing := [it for it in missing if not self._files.has(it.name)]:
            log.warning("this master lacks some uploads", count=len(missing), reason=" ".join(causes.values()) or None)
        return not missing

    async def _fetch(self, address: str, upload: StoredUpload) -> None:
        if upload.size > self._files.room():
            raise ConflictError("Its disk has no room for them.")
        draft = self._files.draft(upload)
        try:
            while draft.offset < upload.size:
                await draft.add(draft.offset, await self._read(address, upload, draft.offset))
        finally:
            await draft.discard()

    async def _read(self, address: str, upload: StoredUpload, offset: int) -> bytes:
        client = AgentClient(address, self._tls, {}, "master")
        async with client.open(PATH, msgspec.json.encode(_Wanted(upload.name, offset))) as response:
            return await response.read(PIECE_BYTES)


def _longer(pause: float) -> float:
    return min(2 * pause, LONGEST_RETRY_SECONDS)
