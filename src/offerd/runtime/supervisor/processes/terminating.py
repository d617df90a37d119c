"""SIGTERM for a task: who gets it, and who may then use the grace period.

As under Mesos's command executor, the whole tree of processes gets it, also those that have left the process group.
"""

import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Collection, Iterable

from offerd.runtime.supervisor.cgroups.task_cgroups import Cgroups
from offerd.runtime.supervisor.processes.process import SupervisedProcess
from offerd.runtime.supervisor.system import procfs


def terminate(processes: Collection[SupervisedProcess], cgroups: Cgroups) -> None:
    """Without cgroups this reads all of /proc, so it takes many processes at once."""
    if not cgroups.layout.roots:
        _find_descendants(processes)
    for process in processes:
        if process.stop_signal:
            _send([process.leader], process.stop_signal)
            continue
        if process.uses_runc and _is_shielded_init(process.leader):
            process.is_suspended = True  # It is killed once the rest have used their grace period.
            _send([process.leader], signal.SIGSTOP)
        outside = [pid for pid in others(process, cgroups) if _group_of(pid) != process.leader]
        process.signal_group(signal.SIGTERM)
        _send(outside, signal.SIGTERM)


def others(process: SupervisedProcess, cgroups: Cgroups) -> list[int]:
    """The task's processes other than its first. Without cgroups, only those that were there at the SIGTERM."""
    if cgroups.layout.roots:
        return [pid for pid in cgroups.members(process.cgroup, uses_runc=process.uses_runc) if pid != process.leader]
    found = ((pid, birth, procfs.stat(pid)) for pid, birth in process.descendants)
    return [pid for pid, birth, fields in found if procfs.birth_in(fields) == birth and not procfs.is_zombie(fields)]


def _find_descendants(processes: Iterable[SupervisedProcess]) -> None:
    stats = {pid: fields for pid in procfs.pids() if (fields := procfs.stat(pid))}
    children, sessions, orphans = defaultdict(list), defaultdict(list), defaultdict(list)
    for pid, fields in stats.items():
        children[int(fields[procfs.PARENT_FIELD])].append(pid)
        sessions[int(fields[procfs.SESSION_FIELD])].append(pid)
    for pid in children[os.getpid()] + children[os.getppid()]:  # The supervisor and the reaper adopt all orphans.
        orphans[procfs.marker(pid)].append(pid)
    for process in processes:
        # A check or a session has the marker of the task that it runs in, so a marker counts only for a task.
        due, found = sessions[process.leader] + (orphans[process.marker] if process.notes else []), set()
        while due:
            if (pid := due.pop()) not in found:
                found.add(pid)
                due += children[pid]
        process.descendants = [(pid, procfs.birth_in(stats[pid])) for pid in found - {process.leader}]


def _is_shielded_init(pid: int) -> bool:
    """The kernel drops a signal for process 1 of a namespace, where any other process would die of it."""
    status = procfs.status(pid)
    masks = (int(status.get(name, b"0"), 16) for name in (b"SigCgt", b"SigIgn", b"SigBlk"))
    return status.get(b"NSpid", b"").split()[-1:] == [b"1"] and not any(it >> signal.SIGTERM - 1 & 1 for it in masks)


def _group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0


def _send(pids: Iterable[int], number: int) -> None:
    for pid in filter(None, pids):
        with contextlib.suppress(OSError):
            os.kill(pid, number)
