"""What a provisioner may do: its disk, memory, time and rights. An archive or an image can cost any amount to unpack.

The task's own limits would be wrong here, since a task of 32 MB may well have an image of 5 GB. Memory is bounded by an
rlimit, which needs no cgroups and does not count files that are written to a tmpfs.
"""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from offerd.runtime.filesystem.free_space import BYTES, FILES, UNITS, FileSystem
from offerd.runtime.provisioner.request import ProvisionError, ProvisionRequest
from offerd.runtime.supervisor.protocol import MEGABYTE, User
from offerd.runtime.supervisor.system import procfs

SHARE_OF_ROOM = 0.75  # A provisioner may take this share of what is free before the disk counts as low.
SHARE_OF_LOW = 0.5  # On a low disk it may take this share of `low`, unless that leaves the disk nearly full.
_DATA_FIELD = 5  # The index of the data size in /proc/self/statm.
_OOM_SCORE = "/proc/self/oom_score_adj"


class TooLargeError(ProvisionError):
    pass


class DiskAllowance:
    """What one provisioner may write to one file system."""

    def __init__(self, path: Path | int, granted: int = 0) -> None:
        """`granted` is the task's disk in bytes, which may always be used."""
        self._path, self._size, self._files = path, 0, 0
        disk = FileSystem.at(path)
        self._most = [max((disk.free[it] - disk.low(it)) * SHARE_OF_ROOM, disk.low(it) * SHARE_OF_LOW) for it in UNITS]
        self._most[BYTES] = max(self._most[BYTES], granted)
        self._free_at_first = disk.free

    def spend(self, size: int, files: int = 0) -> None:
        """Count what is written, or raise `TooLargeError`. While a count is 0, all that the disk has lost stands in."""
        self._size, self._files = self._size + size, self._files + files
        disk, first = FileSystem.at(self._path), self._free_at_first
        used = self._size or first.bytes - disk.free.bytes, self._files or first.files - disk.free.files
        for unit in (BYTES, FILES) if disk.size.files else (BYTES,):
            is_too_much = used[unit] > self._most[unit] or disk.is_nearly_full(unit)
            if is_too_much and used[unit] > disk.negligible(unit) and disk.size[unit]:
                amount = f"{used[unit] / MEGABYTE:.1f}MB" if unit == BYTES else f"{used[unit]} files"
                raise TooLargeError(f"it takes over {amount}, which is more than the agent's disk can spare")


def check_task_disk(size: int, granted: int) -> None:
    """Raise `TooLargeError` if so many bytes exceed the task's disk. `granted` is 0 if that is not limited."""
    if 0 < granted < size:
        raise TooLargeError(
            f"it takes at least {size / MEGABYTE:.2f}MB, which is more than the task's disk "
            f"({granted / MEGABYTE:.10g}MB); ask for more disk"
        )


def limit_program(memory: int) -> None:
    """Limit a forked child before `exec`. The stack of each thread counts in full, so stacks are kept small."""
    _lower(resource.RLIMIT_DATA, memory)
    _lower(resource.RLIMIT_STACK, 2 * MEGABYTE)


def _lower(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


@contextlib.contextmanager
def memory_limit(most: int) -> Iterator[None]:
    """Raise `TooLargeError` if this process grows by more than so many bytes."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    present = int(procfs.read("/proc/self/statm").split()[_DATA_FIELD]) * os.sysconf("SC_PAGE_SIZE")
    _lower(resource.RLIMIT_DATA, present + most)
    try:
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
    except MemoryError:
        raise TooLargeError(too_much_memory(most)) from None


def too_much_memory(most: int) -> str:
    return f"it takes over {most // MEGABYTE}MB of memory; a task with more mem gets more"


@contextlib.contextmanager
def long_work(request: ProvisionRequest) -> Iterator[None]:
    """Join the provisioners' cgroup. If the machine runs out of memory meanwhile, the kernel takes this process first.

    The start of a stored image does without this, so that it does not compete with pulls for their share of the CPU.
    """
    for file in request.join_files:
        with contextlib.suppress(FileNotFoundError):  # A supervisor of release 0.1.0 has no such cgroup.
            procfs.write(file, 0)
    before = int(procfs.read(_OOM_SCORE))
    procfs.write(_OOM_SCORE, 1000)
    yield
    procfs.write(_OOM_SCORE, before)


@contextlib.contextmanager
def time_limit(seconds: float, cause: str) -> Iterator[None]:
    """Raise `ProvisionError` with the cause when the time is up. Time limits can be nested."""

    def give_up(*_: object) -> NoReturn:
        raise ProvisionError(cause)

    outer, began = signal.getitimer(signal.ITIMER_REAL)[0], time.monotonic()
    if 0 < outer <= seconds:
        yield
        return
    handler = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # The alarm repeats, in case a library swallows the error.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if outer:
            signal.setitimer(signal.ITIMER_REAL, max(outer - (time.monotonic() - began), 1e-3), 1)


@contextlib.contextmanager
def acting_as(user: User | None) -> Iterator[None]:
    """Take the task's user's IDs, so that the kernel decides what a fetch may read and write.

    Only the saved IDs stay root's, and a program that is started meanwhile does not get those.
    """
    if user is None:
        yield
        return
    uid, gid, groups = user
    own_group, own_groups = os.getegid(), os.getgroups()
    os.setgroups(groups)
    os.setresgid(gid, gid, own_group)
    os.setresuid(uid, uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(own_group, own_group, own_group)
        os.setgroups(own_groups)
