"""Questions about processes, answered from /proc. A process may vanish at any moment, and then has no answer."""

import os
from collections.abc import Container
from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
# Fields of /proc/PID/stat, counted from the one after the command name.
_PARENT_FIELD = 1
_START_TIME_FIELD = 19


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path doubles the cost, on every launch)
            return file.read()
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def birth(pid: int) -> str:
    """What tells this process from any other that has had, or will have, its PID."""
    fields = _stat(pid)
    return f"{_BOOT_ID}/{int(fields[_START_TIME_FIELD])}" if fields else ""


def children(parent: int, known: Container[int]) -> list[int]:
    """The children that are not known yet. This reads all of /proc, as not every kernel lists a process's children."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())  # noqa: PTH208
    wanted = [b"%d" % parent]
    return [pid for pid in pids if pid not in known and _stat(pid)[_PARENT_FIELD : _PARENT_FIELD + 1] == wanted]


def variable(pid: int, name: bytes) -> str | None:
    """A variable of the environment that the process started with."""
    _, found, rest = (b"\0" + _read(f"/proc/{pid}/environ")).partition(b"\0" + name + b"=")
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None
