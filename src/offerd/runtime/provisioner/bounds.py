"""What a prelude may use of the machine. An archive or an image can be made to cost any amount to unpack.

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

from offerd.runtime.filesystem.free_space import BYTES, FILES, UNITS, Disk
from offerd.runtime.provisioner.request import ProvisionError
from offerd.runtime.supervisor.system import procfs

MEGABYTE = 1 << 20
SHARE_OF_ROOM = 0.75  # Of what is free before the disk counts as low. The rest is left to others.
SHARE_OF_LOW = 0.5  # So much may be taken of a disk that is low, unless that leaves it nearly full.
_DATA_FIELD = 5  # Of /proc/self/statm.
_OOM_SCORE = "/proc/self/oom_score_adj"


class TooLargeError(ProvisionError):
    pass


class Room:
    """What one prelude may write to one file system."""

    def __init__(self, place: Path | int, granted: int = 0) -> None:
        """`granted` is the task's disk in bytes, which is its to fill."""
        self._place = place
        disk = Disk.at(place)
        self._most = [max((disk.free[it] - disk.low(it)) * SHARE_OF_ROOM, disk.low(it) * SHARE_OF_LOW) for it in UNITS]
        self._most[BYTES] = max(self._most[BYTES], granted)
        self._free_at_first = disk.free

    def check(self, size: int, files: int = 0) -> None:
        """Of all that it has written. For a figure that is 0, whatever the disk has lost is taken to be its doing."""
        disk = Disk.at(self._place)
        used = size or self._free_at_first.bytes - disk.free.bytes, files or self._free_at_first.files - disk.free.files
        for unit in (BYTES, FILES) if disk.size.files else (BYTES,):
            is_too_much = used[unit] > self._most[unit] or disk.is_nearly_full(unit)
            if is_too_much and used[unit] > disk.trivial(unit) and disk.size[unit]:
                amount = f"{used[unit] / MEGABYTE:.1f}MB" if unit == BYTES else f"{used[unit]} files"
                raise TooLargeError(f"it takes over {amount}, which is more than the agent's disk can spare")


def limit_program(memory: int) -> None:
    """Before a program is run. The stack of each of its threads counts in full, so those are kept small."""
    _lower(resource.RLIMIT_DATA, memory)
    _lower(resource.RLIMIT_STACK, 2 * MEGABYTE)


def _lower(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


@contextlib.contextmanager
def growing_by(most: int) -> Iterator[None]:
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
def first_to_be_killed() -> Iterator[None]:
    """If the machine runs out of memory, the kernel takes a prelude before a task or the agent."""
    before = int(procfs.read(_OOM_SCORE))
    procfs.write(_OOM_SCORE, 1000)
    yield
    procfs.write(_OOM_SCORE, before)


@contextlib.contextmanager
def within(seconds: float, cause: str) -> Iterator[None]:
    """These can be nested."""

    def give_up(*_: object) -> NoReturn:
        raise ProvisionError(cause)

    outer, began = signal.getitimer(signal.ITIMER_REAL)[0], time.monotonic()
    if 0 < outer <= seconds:
        yield
        return
    handler = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # It repeats, in case a library swallows the error.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if outer:
            signal.setitimer(signal.ITIMER_REAL, max(outer - (time.monotonic() - began), 1e-3), 1)
