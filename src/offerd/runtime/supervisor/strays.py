"""Where there are no cgroups: finding the daemons that ended tasks left behind.

Processes that left their task's group become the supervisor's children once their parent dies, since it is a subreaper.
"""

import contextlib
import os
import signal
from collections.abc import Mapping

from offerd.runtime.supervisor import procfs
from offerd.runtime.supervisor.child import MARKER, Child


def kill_strays(leaders: Mapping[int, Child]) -> bool:
    """Says whether there were any. Their deaths bring us their children, and call for another round."""
    adopted = procfs.children(os.getpid(), known=leaders)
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
