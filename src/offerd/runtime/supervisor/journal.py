"""The supervisor's memory on disk, from which the next supervisor learns how processes ended.

Each line is the latest record of one process. Nothing is synced: a power cut ends the processes as well,
and the agent reports as lost whatever the journal lacks.

A history is a run of supervisors, each of which has left a whole journal to the next. Within one, a process that is
not known has never been started.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from offerd.runtime.supervisor import procfs

Record = dict[str, Any]

SLACK_LINES = 4096  # Outdated lines that may pile up before the file is rewritten.


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._lines = 0
        self._is_whole = False
        self._seal = path.with_name("history")
        self.history = f"{procfs.BOOT_ID}/{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            earlier = self._seal.read_text()
            self._seal.unlink()
            if earlier.startswith(procfs.BOOT_ID):
                self.history = earlier

    def read(self) -> list[Record]:
        return read(self._path)

    def append(self, record: Record) -> None:
        self._lines += 1
        with contextlib.suppress(OSError):  # A full disk must not take the parent of all tasks down.
            self._file.write(_line(record))

    def is_bloated(self, records: int) -> bool:
        return self._lines > 4 * records + SLACK_LINES

    def rewrite(self, records: Iterable[Record]) -> None:
        self._lines, self._is_whole = 0, False
        draft = self._path.with_suffix(".new")
        with contextlib.suppress(OSError):
            draft.write_bytes(b"".join(map(_line, records)))
            draft.replace(self._path)
            outdated, self._file = self._file, self._path.open("ab", buffering=0)
            outdated.close()
            self._is_whole = True

    def seal(self) -> None:
        """Right after the last `rewrite`."""
        if self._is_whole:
            with contextlib.suppress(OSError):
                self._seal.write_text(self.history)


def read(path: Path) -> list[Record]:
    latest: dict[str, Record] = {}
    for line in procfs.read(str(path)).splitlines():
        with contextlib.suppress(ValueError):  # A full disk or a power cut leaves half a line.
            record = json.loads(line)
            latest[record["key"]] = record
    return list(latest.values())


def _line(record: Record) -> bytes:
    # The newline comes first, so that half a line never spoils the next one.
    return b"\n" + json.dumps(record).encode()
