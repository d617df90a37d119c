"""The kernel's files, and what /proc says of processes. Either may vanish at any moment, and then reads as empty."""

import os
from collections.abc import Container
from pathlib import Path

from offerd.runtime.supervisor.protocol import SANDBOX_VARIABLE

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
# Fields of /proc/PID/stat, counted from the one after the command name.
STATE_FIELD, PARENT_FIELD, GROUP_FIELD, SESSION_FIELD = range(4)
FLAGS_FIELD, THREADS_FIELD, START_TIME_FIELD, STATUS_FIELD = 6, 17, 19, 49
_PF_FORKNOEXEC = 0x40
READ_BYTES = 1 << 16


def read(path: str, *, is_short: bool = False) -> bytes:
    """`is_short` is for a file that the kernel gives whole in one read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            chunks = [os.read(descriptor, READ_BYTES)]
            while chunks[-1] and not is_short:
                chunks.append(os.read(descriptor, READ_BYTES))
            return b"".join(chunks)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def number(path: str) -> int:
    """Returns 0 if the file is missing or says `max`."""
    return int(text) if (text := read(path, is_short=True).strip()).isdigit() else 0


def max_threads() -> int:
    return min(number("/proc/sys/kernel/pid_max"), number("/proc/sys/kernel/threads-max"))


def counters(path: str) -> dict[bytes, int]:
    """Read a file that has a name and a number on each line."""
    words = read(path).split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def counter(path: str, name: bytes) -> int:
    return int((b"\n" + read(path)).partition(b"\n%b " % name)[2].partition(b"\n")[0] or 0)


def stat(pid: int) -> list[bytes]:
    return read(f"/proc/{pid}/stat", is_short=True).rpartition(b")")[2].split()


def status(pid: int) -> dict[bytes, bytes]:
    return {line.partition(b":")[0]: line.partition(b":")[2] for line in read(f"/proc/{pid}/status").splitlines()}


def birth(pid: int) -> str:
    """The boot and the start time, which tell this process from any other that has had, or will have, its PID."""
    return birth_in(stat(pid))


def birth_in(fields: list[bytes]) -> str:
    return f"{BOOT_ID}/{int(fields[START_TIME_FIELD])}" if fields else ""


def is_zombie(fields: list[bytes]) -> bool:
    """The state alone does not tell, since a process shows it as soon as its first thread has ended."""
    return fields[STATE_FIELD] in b"ZX" and int(fields[THREADS_FIELD]) <= 1


def has_run_no_program(fields: list[bytes]) -> bool:
    return bool(int(fields[FLAGS_FIELD]) & _PF_FORKNOEXEC)


def parent(pid: int) -> int:
    fields = stat(pid)
    return int(fields[PARENT_FIELD]) if fields else 0


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children(of: int, known: Container[int]) -> list[int]:
    """The children that are not known yet. This reads all of /proc, as not every kernel lists a process's children."""
    return [pid for pid in pids() if pid not in known and parent(pid) == of]


def marker(pid: int) -> str | None:
    """The `SANDBOX_VARIABLE` of the environment that the process started with."""
    _, found, rest = (b"\0" + read(f"/proc/{pid}/environ")).partition(f"\0{SANDBOX_VARIABLE}=".encode())
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None
