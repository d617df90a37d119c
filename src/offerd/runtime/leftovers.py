"""Files that ended tasks have left in /dev/shm. They hold memory that no kill gives back.

Tasks share the machine's /dev/shm, as MPI and NCCL need, so a file's name does not say whose it is. Its pages do: the
kernel charges them to the cgroup that wrote them and, once that is removed, to the one above, which is our root.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import stat
import sys
from pathlib import Path

from offerd.runtime.supervisor.layout import Layout

SHARED_MEMORY = Path("/dev/shm")
_ENTRY_BYTES = 8  # In /proc/self/pagemap and /proc/kpagecgroup.
_FRAME_MASK = (1 << 55) - 1

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_long


def remove_leftovers(places: Layout, wanted: int) -> int:
    """The largest first, until `wanted` bytes are free. Returns how many are. Only root can tell whose pages are."""
    if os.geteuid() or "memory" not in places.roots:
        return 0
    found, freed = [], 0
    for path in SHARED_MEMORY.glob("*"):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := path.lstat()).st_mode) and status.st_blocks and status.st_nlink == 1:
                found.append((status.st_blocks * 512, path))
    for size, path in sorted(found, reverse=True):
        with contextlib.suppress(OSError):
            if freed < wanted and _remove_if_left(path, Path(places.roots["memory"]).stat().st_ino):
                freed += size
    return freed


def _remove_if_left(path: Path, root_cgroup: int) -> bool:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if _cgroup_of(descriptor) != root_cgroup:
            return False
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # Which is ignored, where SIGIO would end the agent.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)  # It fails if anybody has the file open or mapped.
        if is_same := os.path.samestat(os.fstat(descriptor), path.lstat()):
            path.unlink()
        return is_same
    finally:
        os.close(descriptor)


def _cgroup_of(descriptor: int) -> int:
    """The inode of the cgroup that the file's first page is charged to."""
    start = os.lseek(descriptor, 0, os.SEEK_DATA)
    # The page is never touched: if the file shrank meanwhile, that would end the agent with SIGBUS.
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    address = _libc.mmap(None, 1, mmap.PROT_READ, flags, descriptor, ctypes.c_long(start))
    if address == -1:
        return 0
    try:
        frame = _entry("/proc/self/pagemap", address // mmap.PAGESIZE) & _FRAME_MASK
    finally:
        _libc.munmap(ctypes.c_long(address), 1)
    return _entry("/proc/kpagecgroup", frame) if frame else 0


def _entry(table: str, index: int) -> int:
    with Path(table).open("rb", buffering=0) as file:
        return int.from_bytes(os.pread(file.fileno(), _ENTRY_BYTES, index * _ENTRY_BYTES), sys.byteorder)
