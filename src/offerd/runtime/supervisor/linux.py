"""The system calls that `os` lacks."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from offerd.runtime.supervisor.plan import Way

_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNS = 0x20000
_MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x20, 0x1000, 0x4000, 0x80000
_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # These have the same values for `mount`.

_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl")


def leave_mount_namespace() -> None:
    """From now on, what this process mounts is its own, and goes when it and its children are gone."""
    _check(_libc.unshare(_CLONE_NEWNS), "a mount namespace")
    mount("none", "/", "", _MS_REC | _MS_SLAVE)


def mount(source: str, target: str, kind: str, flags: int = 0, options: str = "") -> None:
    arguments = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*arguments, ctypes.c_ulong(flags), os.fsencode(options)), target)


def bind(source: Way, target: str, flags: int) -> None:
    with opened(source) as descriptor:
        # A remount does not reach the mounts below, so a restricted view goes without them.
        mount(f"/proc/self/fd/{descriptor}", target, "", _MS_BIND if flags else _MS_BIND | _MS_REC)
    if flags:
        mount("none", target, "", _MS_REMOUNT | _MS_BIND | flags | os.statvfs(target).f_flag & _KEPT_FLAGS)


@contextlib.contextmanager
def opened(way: Way, flags: int = os.O_PATH) -> Iterator[int]:
    descriptor = os.open(way[0], flags | os.O_NOFOLLOW)
    try:
        for name in way[1:]:
            parent, descriptor = descriptor, os.open(name, flags | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def _check(result: int, subject: str) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number), subject)
