"""Reading a log from its oldest rotated file to its newest byte, while it grows and is rotated."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from offerd.model.errors import NotFoundError, UnavailableError
from offerd.runtime.sandboxes.files import open_regular

READ_BYTES = 64 << 10
TAIL_BYTES = 256
MAX_AGE = 1000  # The most files that rotation can keep.
MAX_SEARCHES = 100


class LogReader:
    """Files are told apart by their inodes, since a rotation renames them all."""

    def __init__(self, sandbox: Sequence[str], name: str) -> None:
        self._sandbox, self._name = sandbox, name
        self._file: BinaryIO | None = None
        self._offset, self._tail = 0, b""  # How far the file has been read, and the last bytes before that.
        self.has_gap = False  # Rotation or the task has removed a file before it was read, or may have.

    def pieces(self) -> Iterator[bytes]:
        """Yield what has been written since the last call. Each file is read up to its size when it is reached."""
        while True:
            newer = self._successor()  # Look first: once a newer file exists, the present one is complete.
            try:
                yield from self._rest()
            finally:
                if newer:
                    self.close()
                    self._file, self._offset, self._tail = newer, 0, b""
            if not newer:
                return

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _rest(self) -> Iterator[bytes]:
        if not (file := self._file):
            return
        size = os.fstat(file.fileno()).st_size
        while True:
            # What was last read is read again, since a log that the task has truncated may have grown back.
            found = os.pread(file.fileno(), len(self._tail) + READ_BYTES, self._offset - len(self._tail))
            if not found.startswith(self._tail):
                self._offset, self._tail = 0, b""
            elif self._offset < size and (piece := found[len(self._tail) :]):
                self._offset, self._tail = self._offset + len(piece), found[-TAIL_BYTES:]
                yield piece
            else:
                return

    def _successor(self) -> BinaryIO | None:
        """Open the next newer file. A search may cross a rotation, so a second one must find the same."""
        own = os.fstat(self._file.fileno()).st_ino if self._file else None
        with contextlib.suppress(OSError):  # A silent log is looked at all the time, and a search opens files.
            if own and own == os.lstat("/".join((*self._sandbox, self._name))).st_ino:
                return None
        for _ in range(MAX_SEARCHES):
            ages = self._ages_until(own)
            if not (newer := [inode for inode in ages if inode != own]):
                return None
            if file := self._open(ages[newer[-1]]):
                if newer[-1] == os.fstat(file.fileno()).st_ino and ages == self._ages_until(own):
                    self.has_gap |= own is not None and own not in ages
                    return file
                file.close()
        raise UnavailableError(f"{self._name} is rotated faster than it can be read.")

    def _ages_until(self, wanted: int | None) -> dict[int, int]:
        """Each file's N in `NAME.N`, by inode. A rotation under way leaves one gap, so the files end at two."""
        ages: dict[int, int] = {}
        age = last_used = 0
        while age <= min(last_used + 2, MAX_AGE) and wanted not in ages:
            if file := self._open(age):
                with file:
                    ages[os.fstat(file.fileno()).st_ino] = last_used = age
            age += 1
        return ages

    def _open(self, age: int) -> BinaryIO | None:
        try:
            return open_regular([*self._sandbox, f"{self._name}.{age}" if age else self._name])
        except NotFoundError:
            return None
