"""The supervisor's memory on disk, from which the next supervisor learns how processes ended.

Each line is the latest record of one process. Nothing is synced: a power cut ends the processes as well,
and the agent reports as lost whatever the journal lacks.
"""

import contextlib
import json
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

    def read(self) -> list[Record]:
        return read(self._path)

    def append(self, record: Record) -> None:
        self._lines += 1
        with contextlib.suppress(OSError):  # A full disk must not take the parent of all tasks down.
            self._file.write(_line(record))

    def is_bloated(self, records: int) -> bool:
        return self._lines > 4 * records + SLACK_LINES

    def rewrite(self, records: Iterable[Record]) -> None:
        self._lines = 0
        draft = self._path.with_suffix(".new")
        with contextlib.suppress(OSError):
            draft.write_bytes(b"".join(map(_line, records)))
            draft.replace(self._path)
            outdated, self._file = self._file, self._path.open("ab", buffering=0)
            outdated.close()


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
