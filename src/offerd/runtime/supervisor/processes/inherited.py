"""Processes that are not the supervisor's children, since an earlier supervisor started them.

The reaper reports the ends of its own children. If it was killed too they have another parent, and then the kernel may
still tell how one ended: while it is a zombie, or through a pidfd that was open by then.
"""

import contextlib
import os
from collections.abc import Callable
from functools import partial

from offerd.runtime.supervisor.system import linux, procfs
from offerd.runtime.supervisor.system.loop import Loop

POLL_SECONDS = 0.2


class Orphans:
    def __init__(self, loop: Loop, reaper: Callable[[], int], on_exit: Callable[[int, int | None], None]) -> None:
        self._loop, self._reaper, self._on_exit = loop, reaper, on_exit
        self._watched: dict[int, tuple[str, int]] = {}  # The birth and the pidfd, or -1, by PID.

    def __contains__(self, pid: int) -> bool:
        return pid in self._watched

    def watch(self, pid: int, birth: str) -> None:
        if pid in self._watched:
            return
        self._watched[pid] = birth, -1
        with contextlib.suppress(OSError):
            pidfd = linux.keep(os.pidfd_open(pid))
            if procfs.birth(pid) == birth:
                self._watched[pid] = birth, pidfd
                self._loop.watch(pidfd, partial(self._check, pid, birth))
                return
            os.close(pidfd)
        self._loop.call_later(0, partial(self._check, pid, birth))

    def unwatch(self, pid: int) -> None:
        _, pidfd = self._watched.pop(pid, ("", -1))
        if pidfd >= 0:
            self._loop.unwatch(pidfd)
            os.close(pidfd)

    def _check(self, pid: int, birth: str) -> None:
        watched, pidfd = self._watched.get(pid, (None, -1))
        if watched != birth:
            return
        fields = procfs.stat(pid)
        status = None
        if fields and procfs.birth_in(fields) == birth:
            if not procfs.is_zombie(fields) or int(fields[procfs.PARENT_FIELD]) == self._reaper():
                self._loop.unwatch(pidfd)
                self._loop.call_later(POLL_SECONDS, partial(self._check, pid, birth))
                return
            status = _status_of_zombie(pid, fields)
        self._on_exit(pid, linux.status_of_reaped(pidfd) if status is None and pidfd >= 0 else status)


def _status_of_zombie(pid: int, fields: list[bytes]) -> int | None:
    """The kernel shows 0 to whoever may not trace the process, and refuses them its links."""
    status = int(fields[procfs.STATUS_FIELD])
    with contextlib.suppress(OSError):
        if status or os.readlink(f"/proc/{pid}/ns/pid"):
            return status
    return None
