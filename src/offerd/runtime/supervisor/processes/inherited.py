"""Watching the processes of an earlier supervisor, for which this one gets no SIGCHLD.

The reaper reports the exits of its own children. If the reaper was killed too, the tasks have another parent. The
kernel may then still tell how one ended: while it is a zombie, or through a pidfd that was open by then.
"""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial

from offerd.runtime.supervisor.channel import ReaperChannel
from offerd.runtime.supervisor.processes.process import Stage, SupervisedProcess
from offerd.runtime.supervisor.system import linux, procfs
from offerd.runtime.supervisor.system.loop import EventLoop

POLL_SECONDS = 0.2
RELEASE_SECONDS = 1.0  # By now, a child that is not stalled has run its program or exited.


class InheritedProcesses:
    def __init__(self, loop: EventLoop, reaper: ReaperChannel, on_exit: Callable[[int, int | None], None]) -> None:
        self._loop, self._reaper, self._on_exit = loop, reaper, on_exit
        self._watched: dict[int, tuple[str, int]] = {}  # The birth and the pidfd, or -1, by PID.

    def watch(self, pid: int, birth: str) -> None:
        if pid in self._watched:
            return
        self._watched[pid] = birth, -1
        with contextlib.suppress(OSError):
            pidfd = linux.keep_open(linux.pidfd_open(pid))
            if procfs.birth(pid) == birth:
                self._watched[pid] = birth, pidfd
                self._loop.watch(pidfd, partial(self._check, pid, birth))
                return
            os.close(pidfd)
        self._loop.call_later(0, partial(self._check, pid, birth))

    def unwatch(self, pid: int) -> bool:
        """Returns whether the process was being watched."""
        birth, pidfd = self._watched.pop(pid, (None, -1))
        if pidfd >= 0:
            self._loop.unwatch(pidfd)
            os.close(pidfd)
        return birth is not None

    def _check(self, pid: int, birth: str) -> None:
        watched, pidfd = self._watched.get(pid, (None, -1))
        if watched != birth:
            return
        fields = procfs.stat(pid)
        status = None
        if fields and procfs.birth_in(fields) == birth:
            if not procfs.is_zombie(fields) or int(fields[procfs.PARENT_FIELD]) == self._reaper.peer:
                self._loop.unwatch(pidfd)
                self._loop.call_later(POLL_SECONDS, partial(self._check, pid, birth))
                return
            status = _status_of_zombie(pid, fields)
        self._on_exit(pid, linux.status_of_reaped(pidfd) if status is None and pidfd >= 0 else status)


def was_never_released(process: SupervisedProcess) -> bool:
    """Whether the last supervisor died between recording a child and releasing it. That launch counts as never made."""
    deadline = time.monotonic() + RELEASE_SECONDS
    while process.stage in (Stage.STARTING, Stage.PREPARING) and time.monotonic() < deadline:
        fields = procfs.stat(process.leader)
        if not fields or procfs.birth_in(fields) != process.birth or not procfs.has_run_no_program(fields):
            break
        if procfs.is_zombie(fields):
            return not process.last_signal
        time.sleep(0.001)
    return False


def _status_of_zombie(pid: int, fields: list[bytes]) -> int | None:
    """The kernel shows the status 0 to whoever may not trace the process. Reading a link tests for that right."""
    status = int(fields[procfs.STATUS_FIELD])
    with contextlib.suppress(OSError):
        if status or os.readlink(f"/proc/{pid}/ns/pid"):
            return status
    return None
