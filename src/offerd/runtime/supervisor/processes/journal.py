"""The supervisor's memory on disk, from which the next supervisor takes its processes over.

Each line updates some fields of one record. No process runs before its record is written. Any other change that cannot
be written is kept and tried again. Nothing is synced, since a power cut ends the processes as well.

A history is the life of one journal during one boot. Within one history, an unknown key has never been launched.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from offerd.runtime.supervisor.protocol import Record
from offerd.runtime.supervisor.system import linux, procfs

SLACK_BYTES = 1 << 20  # So many bytes of outdated lines may pile up before the file is rewritten.
RESERVE_BYTES = 1 << 18  # Taken ahead, so that launches do not fail in the moment when a task has filled the disk.
HEADER = ""  # The key of the record about the supervisor itself.


class ProcessJournal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._room = SLACK_BYTES  # How many bytes may still be appended before a rewrite.
        self._reserved = 0  # How many of them have their disk space already.
        self._reserve()
        self.unwritten: dict[str, Record] = {}
        self.found = read(path)  # What the last supervisor left.
        self.header = self.found.pop(HEADER, {})
        self.is_continued = self.header.get("history", "").startswith(procfs.BOOT_ID)
        if not self.is_continued:
            self.note_header(**new_header())

    def note(self, key: str, fields: Record) -> None:
        """Keep a change in memory until the next `write`."""
        self.unwritten.setdefault(key, {"key": key}).update(fields)

    def discard(self, key: str) -> None:
        self.unwritten.pop(key, None)

    def note_header(self, **fields: object) -> None:
        self.header |= fields
        self.note(HEADER, self.header)

    def write(self) -> None:
        """Raises `OSError`, and then keeps all that was noted."""
        if self.unwritten:
            try:
                written = _write(self._file, self.unwritten.values())
            except OSError as error:
                error.filename = str(self.path)
                raise
            self.unwritten.clear()
            self._room -= written
            self._reserved -= written
            if self._reserved < RESERVE_BYTES / 2:
                self._reserve()

    def try_to_write(self) -> None:
        with contextlib.suppress(OSError):
            self.write()

    def is_bloated(self) -> bool:
        return self._room < 0

    def rewrite(self, records: Iterable[Record]) -> None:
        """Replace the file by one with just these records. If that fails, the old file stays in use."""
        self._room = SLACK_BYTES
        with contextlib.suppress(OSError):
            outdated, self._file = self._file, create(self.path, [self.header, *records])
            self.unwritten.clear()
            os.close(outdated)
            self._room += 2 * os.fstat(self._file).st_size
            self._reserve()

    def _reserve(self) -> None:
        self._reserved = 0
        with contextlib.suppress(OSError):  # The next write tries again.
            linux.reserve_after_end(self._file, RESERVE_BYTES)
            self._reserved = RESERVE_BYTES


def new_header() -> Record:
    """`alone_since` is when the last agent hung up, on the monotonic clock, or None while one is connected."""
    return {"key": HEADER, "history": f"{procfs.BOOT_ID}/{os.urandom(8).hex()}", "alone_since": None}


def has_unended(records: dict[str, Record]) -> bool:
    return any(record.get("stage", "ENDED") != "ENDED" for record in records.values())


def create(path: Path, records: Iterable[Record]) -> int:
    """Puts a whole journal in the place of another, and returns it, open for appending."""
    draft = path.with_suffix(".new")
    file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    try:
        _write(file, records)
        draft.replace(path)
    except OSError:
        os.close(file)
        draft.unlink()
        raise
    return file


def read(path: Path) -> dict[str, Record]:
    """An unreadable journal raises `OSError`, since taking it for empty would disown running tasks."""
    records: dict[str, Record] = {}
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # A full disk or a power cut leaves half a line.
                fields = json.loads(line)
                records.setdefault(fields["key"], {}).update(fields)
    return records


def _write(file: int, records: Iterable[Record]) -> int:
    # The newline comes first, so that half a line never spoils the next one.
    data = memoryview("".join(f"\n{json.dumps(record)}" for record in records).encode())
    written = 0
    while written < len(data):
        written += os.write(file, data[written:])
    return written
