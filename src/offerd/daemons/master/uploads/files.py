"""WORK_DIR/uploads: one file for each upload. Its name is random, and is known only from the registry."""

import asyncio
import contextlib
import hashlib
import os
import secrets
import threading
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from offerd.model.errors import ConflictError, InvalidError
from offerd.model.uploads import DIGEST_PREFIX
from offerd.runtime.filesystem.free_space import BYTES, FileSystem

T = TypeVar("T")

UPLOADS = "uploads"  # In the registry: a `StoredUpload` as JSON, by its name.
NAME_PATTERN = "^[0-9a-f]{32}$"

_threads = ThreadPoolExecutor(4, "uploads")  # With threads of their own, uploads delay no commit.


class StoredUpload(msgspec.Struct, frozen=True):
    owner: str  # A principal, or empty.
    digest: str
    size: int
    name: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))


class Draft:
    """A file that is arriving. It gets its name only once it is whole, checked and on the disk."""

    def __init__(self, folder: Path, upload: StoredUpload) -> None:
        self.offset, self._upload = 0, upload
        self._path, self._hash = folder / f"{secrets.token_hex(16)}.part", hashlib.sha256()
        self._lock = threading.Lock()  # A thread goes on when its request is cancelled.

    async def add(self, offset: int, data: bytes) -> None:
        """A piece that does not begin at `self.offset` is ignored. After an error, discard the draft."""
        await _in_thread(lambda: self._add(offset, data))

    async def discard(self) -> None:
        await _in_thread(lambda: self._path.unlink(missing_ok=True))

    def _add(self, offset: int, data: bytes) -> None:
        upload = self._upload
        with self._lock:
            if offset != self.offset or offset == upload.size:
                return
            if not 0 < len(data) <= upload.size - offset:
                raise InvalidError(f"The upload has {upload.size:,} bytes, so the piece at {offset:,} does not fit.")
            self._hash.update(data)
            with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
                file.write(data)
                file.flush()
                if offset + len(data) == upload.size:
                    self._finish(file.fileno())
            self.offset += len(data)

    def _finish(self, file: int) -> None:
        if DIGEST_PREFIX + self._hash.hexdigest() != self._upload.digest:
            raise InvalidError(f"What was sent does not have the digest {self._upload.digest}. Send it again.")
        os.fsync(file)
        self._path.replace(self._path.with_name(self._upload.name))
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class UploadFiles:
    """A failure of the disk raises `ConflictError`."""

    def __init__(self, work_dir: Path) -> None:
        self._folder = work_dir / "uploads"

    def has(self, name: str) -> bool:
        return os.access(self._folder / name, os.F_OK)

    def room(self) -> float:
        """The bytes that uploads may take before the disk is low. The registry needs the rest."""
        with _disk_errors():
            disk = FileSystem.at(self._folder.parent)
        return disk.free.bytes - disk.low(BYTES)

    def draft(self, upload: StoredUpload) -> Draft:
        with _disk_errors():
            self._folder.mkdir(mode=0o700, exist_ok=True)
        return Draft(self._folder, upload)

    async def read(self, name: str, offset: int, length: int) -> bytes:
        def read() -> bytes:
            with (self._folder / name).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), length, offset)

        return await _in_thread(read)

    async def remove(self, name: str) -> None:
        await _in_thread(lambda: (self._folder / name).unlink(missing_ok=True))

    def all_but(self, kept: Container[str]) -> list[str]:
        """The names of the other files, drafts included."""
        return [path.name for path in self._folder.glob("*") if path.name not in kept]


async def _in_thread(work: Callable[[], T]) -> T:
    with _disk_errors():
        return await asyncio.get_running_loop().run_in_executor(_threads, work)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # The path is left out, since it is a secret.
        raise ConflictError(f"The master cannot use its folder of uploads: {error.strerror}. Mend its disk.") from None
