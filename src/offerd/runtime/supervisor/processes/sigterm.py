"""Tells an operator's SIGTERM, which ends all tasks while no agent is connected, from one that a task has sent."""

import os
from collections.abc import Mapping

from offerd.runtime.supervisor.processes.process import MARKER, Child
from offerd.runtime.supervisor.system import procfs


class Terminations:
    def __init__(self, leaders: Mapping[int, Child]) -> None:
        self._leaders = leaders
        self._last_senders: dict[int, int] = {}  # By the process that got the signal.

    def is_from_operator(self, sender: int, receiver: int, reaper: int) -> bool:
        """A sender that has exited cannot be traced. It counts if it signalled both processes, as `pkill` does."""
        self._last_senders[receiver] = sender
        own, pid = (os.getpid(), reaper), sender
        markers = {child.marker for child in self._leaders.values()}
        while fields := procfs.stat(pid):
            is_in_task = int(fields[procfs.SESSION_FIELD]) in self._leaders
            if pid in own or is_in_task or procfs.variable(pid, MARKER.encode()) in markers:
                return False
            if not (pid := int(fields[procfs.PARENT_FIELD])):
                return True
        return all(self._last_senders.get(it) == sender for it in own)
