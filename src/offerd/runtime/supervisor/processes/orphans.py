"""Where there are no cgroups: finding the daemons that ended tasks left behind.

Processes that left their task's group become the supervisor's children once their parent dies, since it is a subreaper.
Those of a task that it has adopted become the reaper's.
"""

import contextlib
import os
import signal
from collections.abc import Mapping

from offerd.runtime.supervisor.processes.process import MARKER, Child
from offerd.runtime.supervisor.system import procfs


def kill_strays(leaders: Mapping[int, Child], reaper: int) -> bool:
    """Says whether there were any. Their deaths bring us their children, and call for another round."""
    parents = {os.getpid(), reaper}
    adopted = [
        pid
        for pid in procfs.pids()
        if pid not in leaders and pid not in parents and (fields := procfs.stat(pid))
        if int(fields[procfs.PARENT_FIELD]) in parents and not procfs.is_zombie(fields)
    ]
    markers = {child.marker for child in leaders.values()} if adopted else set()
    killed = False
    for pid in adopted:
        with contextlib.suppress(OSError):
            if os.getsid(pid) not in leaders and not _may_be_wanted(pid, markers):
                os.kill(pid, signal.SIGKILL)
                killed = True
    return killed


def _may_be_wanted(pid: int, markers: set[str]) -> bool:
    marker = procfs.variable(pid, MARKER.encode())
    # A daemon that also dropped its environment could be any task's, so it stays while any task runs.
    return bool(markers) if marker is None else marker in markers


def marked_groups() -> set[tuple[int, str | None]]:
    """Each process group, with its members' markers. That tells a task's group from a later one of the same number."""
    found = ((pid, procfs.stat(pid)) for pid in procfs.pids())
    return {(int(it[procfs.GROUP_FIELD]), procfs.variable(pid, MARKER.encode())) for pid, it in found if it}
