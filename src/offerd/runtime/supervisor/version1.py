"""The files of the supervisor of offerd 0.1.0, which spoke version 1 of the protocol.

While that supervisor runs it keeps its tasks, and the present one runs beside it with files of other names. Once it has
gone, its journal is converted into the directory `previous`, where a supervisor of this release takes its tasks over.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from offerd.runtime.supervisor.processes import journal
from offerd.runtime.supervisor.processes.process import Stage, restore
from offerd.runtime.supervisor.protocol import JOURNAL_NAME, LAYOUT_NAME, Record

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
    """The keys of the containers in which the old supervisor has, or has had, nested processes."""
    records = journal.read(directory / _JOURNAL) | journal.read(directory / SUCCESSOR / JOURNAL_NAME)
    return {record["parent"] for record in records.values() if record.get("parent")}


def save_notes(directory: Path, notes: Mapping[str, object]) -> None:
    """The old supervisor keeps notes in memory alone, and its successor cannot adopt a task without them."""
    with contextlib.suppress(OSError):
        (directory / _NOTES).write_text(json.dumps(notes))


def convert(directory: Path) -> Path:
    """Convert a dead supervisor's files, and return its successor's directory. This can be repeated if cut short."""
    successor = directory / SUCCESSOR
    if (directory / _JOURNAL).exists():
        notes = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            notes = json.loads((directory / _NOTES).read_bytes())
        records = journal.read(directory / _JOURNAL)
        converted = [_converted(record, records, notes.get(key)) for key, record in records.items()]
        successor.mkdir(mode=0o700, exist_ok=True)
        os.close(journal.create(successor / JOURNAL_NAME, [journal.new_header(), *converted]))
        with contextlib.suppress(FileNotFoundError):
            (directory / _LAYOUT).rename(successor / LAYOUT_NAME)
        _remove_own_files(directory)
    return successor


def remove_remains(directory: Path) -> None:
    """All the old supervisor's processes must be forgotten, and it and its successor must have exited."""
    _remove_own_files(directory)
    for path in (directory / SUCCESSOR).glob("*"):
        path.rmdir() if path.is_dir() else path.unlink()
    with contextlib.suppress(FileNotFoundError):
        (directory / SUCCESSOR).rmdir()


def _remove_own_files(directory: Path) -> None:
    for name in (SOCKET_NAME, "history", _LAYOUT, _NOTES, _JOURNAL):
        (directory / name).unlink(missing_ok=True)


def _converted(old: Record, records: Mapping[str, Record], notes: Record | None) -> Record:
    new = {name: old[name] for name in ("key", "pid", "status", "error", "limitation", "leader", "birth", "parent")}
    new["stage"] = (Stage.RUNNING if old["running"] else Stage.ENDED).name
    if old["running"]:
        new |= {"cgroup": _cgroup(old["key"], records), "notes": notes, "survives": SURVIVES_SECONDS}
        new["uses_runc"] = notes is None or notes.get("has_image", False)
        if notes is None or not old["pid"]:  # Its GPUs and its image, or its plan, were lost with the supervisor.
            new |= {"stage": Stage.CLEARING.name, "pid": old["pid"] or -1, "status": None}
            new["error"] = "its supervisor died, or the machine restarted"
    return restore(new).record()


def _cgroup(key: str, records: Mapping[str, Record]) -> str:
    parent = records.get(key, {}).get("parent")
    return f"{_cgroup(parent, records)}/{key}" if parent else key
