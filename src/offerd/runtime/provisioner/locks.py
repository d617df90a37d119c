"""Locks between the processes that share a cache. Each is a byte of one file, and is freed when its process dies."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

WHOLE_CACHE = "0"


def open_file(directory: Path) -> BinaryIO:
    # Whoever can read the file can take a lock, and keep all others waiting.
    return os.fdopen(os.open(directory / "lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "ab")


@contextlib.contextmanager
def holding(file: BinaryIO, digest: str) -> Iterator[None]:
    offset = int(digest[:15], 16)
    fcntl.lockf(file, fcntl.LOCK_EX, 1, offset)
    try:
        yield
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN, 1, offset)
