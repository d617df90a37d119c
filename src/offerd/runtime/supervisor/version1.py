"""What the supervisor of offerd 0.1.0 leaves in its directory.

While it runs it keeps its tasks, and the present supervisor runs beside it with files of other names. Once it has gone,
its journal is converted into the directory `previous`, where a supervisor of this release takes it over.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from offerd.runtime.supervisor import JOURNAL_NAME, LAYOUT_NAME
from offerd.runtime.supervisor.processes import journal
from offerd.runtime.supervisor.processes.journal import Record
from offerd.runtime.supervisor.processes.process import Child, Stage

SOCKET_NAME = "socket"
SUCCESSOR = "previous"
PLAN_FIELDS = {
    *("key", "program", "argv", "environment", "sandbox", "survives", "user", "limits", "parent", "parent_limits"),
    *("rlimits", "mounts", "stdio", "rotation", "prelude", "prelude_environment", "scratch", "is_queued"),
    *("notes", "refusal"),
}
SURVIVES_SECONDS = 900.0  # The journal lacks this, and it is the default of --recovery_timeout.
_JOURNAL, _LAYOUT, _NOTES = "journal.v1", "cgroups", "notes.v1"


def has_remains(directory: Path) -> bool:
    return (directory / _JOURNAL).exists() or (directory / SUCCESSOR).exists()


def parents(directory: Path) -> set[str]:
    """The keys of the containers that it has, or has had, members of."""
    records = journal.read(directory / _JOURNAL) | journal.read(directory / SUCCESSOR / JOURNAL_NAME)
    return {record["parent"] for record in records.values() if record.get("parent")}


def save_notes(directory: Path, notes: Mapping[str, object]) -> None:
    """It keeps them in memory alone, and a task cannot be adopted without."""
    with contextlib.suppress(OSError):
        (directory / _NOTES).write_text(json.dumps(notes))


def convert(directory: Path) -> Path:
    """Of a supervisor that has gone. Returns its successor's directory. A conversion that is cut short is repeated."""
    successor = directory / SUCCESSOR
    if (directory / _JOURNAL).exists():
        notes = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            notes = json.loads((directory / _NOTES).read_bytes())
        records = journal.read(directory / _JOURNAL)
        converted = [_child(record, records, notes.get(key)).record() for key, record in records.items()]
        successor.mkdir(mode=0o700, exist_ok=True)
        os.close(journal.create(successor / JOURNAL_NAME, [journal.new_header(), *converted]))
        with contextlib.suppress(FileNotFoundError):
            (directory / _LAYOUT).rename(successor / LAYOUT_NAME)
        _remove_own_files(directory)
    return successor


def remove_remains(directory: Path) -> None:
    """Once all its processes are forgotten, and it and its successor have exited."""
    _remove_own_files(directory)
    for path in (directory / SUCCESSOR).glob("*"):
        path.rmdir() if path.is_dir() else path.unlink()
    with contextlib.suppress(FileNotFoundError):
        (directory / SUCCESSOR).rmdir()


def _remove_own_files(directory: Path) -> None:
    for name in (SOCKET_NAME, "history", _LAYOUT, _NOTES, _JOURNAL):
        (directory / name).unlink(missing_ok=True)


def _child(record: Record, records: Mapping[str, Record], notes: Record | None) -> Child:
    child = Child(record["key"])
    for name in ("pid", "status", "error", "limitation", "leader", "birth", "parent"):
        setattr(child, name, record[name])
    if record["running"]:
        child.group, child.notes, child.survives = _group(child.key, records), notes, SURVIVES_SECONDS
        child.is_adopted = notes is None or notes.get("has_image", False)
        child.stage = Stage.RUNNING
        if notes is None or not child.pid:  # Its GPUs and its image, or its plan, were lost with the supervisor.
            child.stage, child.pid, child.status = Stage.CLEARING, child.pid or -1, None
            child.error = "its supervisor died, or the machine restarted"
    return child


def _group(key: str, records: Mapping[str, Record]) -> str:
    parent = records.get(key, {}).get("parent")
    return f"{_group(parent, records)}/{key}" if parent else key
