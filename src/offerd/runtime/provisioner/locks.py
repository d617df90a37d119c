"""Locks between the processes that share a cache. They are ranges of one file, and go with their holder."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

WHOLE_CACHE = "0"


@contextlib.contextmanager
def opened(directory: Path) -> Iterator["Locks"]:
    # Whoever can read the file can take a lock, and keep all others waiting.
    with os.fdopen(os.open(directory / "lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "ab") as file:
        yield Locks(file.fileno())


class Locks:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @contextlib.contextmanager
    def holding(self, digest: str) -> Iterator[None]:
        offset = int(digest[:15], 16)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, offset)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, offset)
