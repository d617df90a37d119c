"""Telling which task a process belongs to without cgroups: by its session, its ancestors and its environment.

An orphan is a process whose parent has died, such as a daemon that a task left behind. The supervisor and the reaper
are subreapers, so every orphan becomes a child of one of them.
"""

import contextlib
import os
import signal
from collections.abc import Mapping

from offerd.runtime.supervisor.processes.process import SupervisedProcess
from offerd.runtime.supervisor.system import procfs


def kill_orphans(leaders: Mapping[int, SupervisedProcess], reaper: int) -> bool:
    """Kill the orphans of ended tasks, and return whether there were any. Their children need another round."""
    parents = {os.getpid(), reaper}
    orphans = [
        pid
        for pid in procfs.pids()
        if pid not in leaders and pid not in parents and (fields := procfs.stat(pid))
        if int(fields[procfs.PARENT_FIELD]) in parents and not procfs.is_zombie(fields)
    ]
    markers = {process.marker for process in leaders.values()} if orphans else set()
    killed = False
    for pid in orphans:
        with contextlib.suppress(OSError):
            if os.getsid(pid) not in leaders and not _may_be_of_live_task(pid, markers):
                os.kill(pid, signal.SIGKILL)
                killed = True
    return killed


def _may_be_of_live_task(pid: int, markers: set[str]) -> bool:
    # A daemon that also dropped its environment could be any task's, so it stays while any task runs.
    return bool(markers) if (marker := procfs.marker(pid)) is None else marker in markers


def is_from_a_task(pid: int, leaders: Mapping[int, SupervisedProcess], reaper: int) -> bool | None:
    """Returns None if the process or one of its ancestors has exited, so that it cannot be traced."""
    markers = {process.marker for process in leaders.values()}
    while fields := procfs.stat(pid):
        if (
            pid in (os.getpid(), reaper)
            or int(fields[procfs.SESSION_FIELD]) in leaders
            or procfs.marker(pid) in markers
        ):
            return True
        if not (pid := int(fields[procfs.PARENT_FIELD])):
            return False
    return None


def marked_groups() -> set[tuple[int, str | None]]:
    """Each process group, with its members' markers. That tells a task's group from a later one of the same number."""
    return {(int(it[procfs.GROUP_FIELD]), procfs.marker(pid)) for pid in procfs.pids() if (it := procfs.stat(pid))}
