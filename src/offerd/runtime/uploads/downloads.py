"""WORK_DIR/uploads: the uploads that the agent has fetched. Launches that want the same one share one download."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import structlog

from offerd.agent.host import HostError
from offerd.model.errors import OfferdError
from offerd.model.uploads import DIGEST_PREFIX
from offerd.runtime.launch.uploads import UploadRef
from offerd.runtime.provisioner.bounds import DiskAllowance
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.uploads.reader import UploadReader

log = structlog.get_logger()


@dataclass
class _Download:
    work: asyncio.Task[None] = field(init=False)
    frameworks: list[str] = field(default_factory=list)  # One ID for each launch that waits.


class Downloads:
    def __init__(self, settings: RuntimeSettings, reader: UploadReader) -> None:
        self._settings, self._reader = settings, reader
        self._running: dict[UploadRef, _Download] = {}

    async def get(self, upload: UploadRef, framework_id: str) -> Path:
        """Raises `HostError`. A download ends when the last launch that waits for it is cancelled."""
        path = upload.path(self._settings)
        with contextlib.suppress(OSError):
            os.utime(path)
            return path
        if (download := self._running.get(upload)) is None:
            download = self._running[upload] = _Download()
            download.work = asyncio.create_task(self._download(upload, path, lambda: download.frameworks[0]))
        download.frameworks.append(framework_id)
        try:
            await asyncio.shield(download.work)
        finally:
            download.frameworks.remove(framework_id)
            if not download.frameworks:
                self._running.pop(upload).work.cancel()
        return path

    async def _download(self, upload: UploadRef, path: Path, framework_id: Callable[[], str]) -> None:
        draft, digest = path.with_suffix(f".{os.urandom(4).hex()}"), hashlib.sha256()

        def add(file: BinaryIO, piece: bytes) -> None:
            allowance.spend(len(piece))
            digest.update(piece)
            file.write(piece)
            file.flush()

        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            allowance = DiskAllowance(path.parent)
            async with asyncio.timeout(self._settings.fetch.timeout):
                with draft.open("xb") as file:
                    async with contextlib.aclosing(self._reader.read(upload.digest, framework_id)) as pieces:
                        async for piece in pieces:
                            await asyncio.to_thread(add, file, piece)
                    await asyncio.to_thread(os.fsync, file)
            if DIGEST_PREFIX + digest.hexdigest() != upload.digest:
                raise HostError("the master's copy is damaged")
            draft.replace(path)
        except (OfferdError, OSError) as error:
            cause = str(error) or f"it took over {self._settings.fetch.timeout:g} s (--fetcher_timeout)"
            raise HostError(f"cannot fetch the upload {upload.digest[:19]}: {cause}") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        log.info("fetched an upload", digest=upload.digest, principal=upload.principal or None)
