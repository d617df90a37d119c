"""How much memory and how many processes tasks use, and how many processes the machine has for them."""

import contextlib
import os
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from offerd.runtime.supervisor.cgroups.layout import CgroupLayout
from offerd.runtime.supervisor.system import procfs
from offerd.runtime.supervisor.system.procfs import PARENT_FIELD, SESSION_FIELD, START_TIME_FIELD, THREADS_FIELD

# What the kernel cannot drop when memory is short. Files in a tmpfs count as anonymous.
_UNRECLAIMABLE = (b"active_anon", b"inactive_anon", b"unevictable")
_UNRECLAIMABLE_IN_KERNEL = (b"kernel_stack", b"pagetables", b"slab_unreclaimable", b"sock")  # Only v2 counts these.
_MEMORY_FIELDS = slice(20, 26)  # In /proc/PID/stat: a process's size, resident pages and layout of memory.
SETTLING_SECONDS = 0.05


class Usage(NamedTuple):
    mem: int = 0  # Bytes, without the page cache.
    pids: int = 0  # Processes and threads.
    shmem: int = 0  # The part of `mem` that can outlive its processes.


def total(parts: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*parts, strict=True)))


def of_cgroup(layout: CgroupLayout, cgroup: str = "") -> Usage:
    """The usage of a cgroup, by default the root. A resource whose controller is missing counts as 0."""
    memory, pids = layout.roots.get("memory"), layout.roots.get("pids")
    counters = procfs.counters(f"{memory}/{cgroup}/memory.stat") if memory else {}
    prefix = b"" if layout.mount else b"total_"
    return Usage(
        sum(counters.get(prefix + name, 0) for name in (*_UNRECLAIMABLE, *_UNRECLAIMABLE_IN_KERNEL)),
        procfs.number(f"{pids}/{cgroup}/pids.current") if pids else 0,
        counters.get(prefix + b"shmem", 0),
    )


def of_machine() -> Usage:
    return Usage(_kilobytes("/proc/meminfo", b"AnonPages", b"Shmem"), _threads_of_machine())


def pid_room(enclosing: Iterable[str], used_by_tasks: int) -> int:
    """How many processes tasks could have together before somebody's `fork` fails."""
    rooms = [procfs.max_threads() - _threads_of_machine()]
    for cgroup in enclosing:
        if limit := procfs.number(f"{cgroup}/pids.max"):
            rooms.append(limit - procfs.number(f"{cgroup}/pids.current"))
    room = min(rooms) + used_by_tasks
    # The kernel does not say how many processes a user has.
    return min(room, pids_of_user()) if os.geteuid() else room


def pids_of_user() -> int:
    """How many processes this user can have."""
    own_limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return procfs.max_threads() if own_limit == resource.RLIM_INFINITY else min(own_limit, procfs.max_threads())


def traced_pids(sessions: Iterable[int], markers: Iterable[str] = ()) -> Iterator[int]:
    """Without cgroups, a container's processes are those in its sessions or with its sandbox in their environment."""
    second = int(time.monotonic())
    found = {pid for session in sessions for pid in _pids_by(os.getsid, second).get(session, ())}
    yield from found.union(*(_pids_by(procfs.marker, second).get(marker, ()) for marker in markers))


@lru_cache(maxsize=2)
def _pids_by(trait: Callable[[int], object], second: int) -> dict[object, list[int]]:
    """One reading of /proc serves every container, for the rest of the second."""
    found = defaultdict(list)
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            found[trait(pid)].append(pid)
    return found


class ProcessScanner:
    """Finds the processes of tasks without cgroups, by their sessions, their ancestors and their environment."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bytes], str] = {}  # Keys by PID and start time, to follow a process that detaches.
        self._threads: dict[str, dict[int, int]] = {}  # By key and PID.
        self._vforked: set[int] = set()  # Until `exec`, such a child shows all of its parent's memory as its own.

    def scan(self, leaders: Mapping[int, str], markers: Mapping[str, str]) -> None:
        """Read all of /proc. `leaders` and `markers` give the container's key for a session and for a marker."""
        stats = {pid: fields for pid in procfs.pids() if (fields := procfs.stat(pid))}
        children = defaultdict(list)
        for pid, fields in stats.items():
            children[int(fields[PARENT_FIELD])].append(pid)
        # An orphan goes to the parent of the tasks.
        parents = {int(stats[pid][PARENT_FIELD]) for pid in leaders if pid in stats}
        orphans = {pid for parent in parents for pid in children[parent]}
        known, threads = {}, defaultdict[str, dict[int, int]](dict)
        unvisited = [(pid, "") for parent in children.keys() - stats.keys() for pid in children[parent]]
        while unvisited:
            pid, key = unvisited.pop()
            fields = stats[pid]
            key = leaders.get(int(fields[SESSION_FIELD])) or key or self._known.get((pid, fields[START_TIME_FIELD]), "")
            if not key and pid in orphans:
                key = markers.get(procfs.marker(pid) or "", "")
            if key:
                known[pid, fields[START_TIME_FIELD]] = key
                threads[key][pid] = int(fields[THREADS_FIELD])
            unvisited += [(child, key) for child in children[pid]]
        self._known, self._threads = known, threads
        memory = {pid: fields[_MEMORY_FIELDS] for pid, fields in stats.items()}
        self._vforked = {pid for pid, _ in known if memory[pid] == memory.get(int(stats[pid][PARENT_FIELD]))}

    def usage(self, bound: int) -> dict[str, Usage]:
        """Resident sizes count a shared page many times, so slower, proportional ones are read if they pass `bound`."""
        sizes = {pid: _resident_bytes(pid) * (pid not in self._vforked) for it in self._threads.values() for pid in it}
        # Processes are read one after another, so a child that comes or goes can make pages count twice for a moment.
        for pause in (0, SETTLING_SECONDS):
            if 0 < bound < sum(sizes.values()):
                time.sleep(pause)
                sizes = {pid: min(size, _proportional_bytes(pid)) for pid, size in sizes.items()}
        return {key: Usage(sum(sizes[pid] for pid in it), sum(it.values())) for key, it in self._threads.items()}


def _resident_bytes(pid: int) -> int:
    return _kilobytes(f"/proc/{pid}/status", b"RssAnon", b"RssShmem")


def _proportional_bytes(pid: int) -> int:
    """A process can make this file unreadable, and is then taken to share nothing."""
    return _kilobytes(f"/proc/{pid}/smaps_rollup", b"Pss_Anon", b"Pss_Shmem") or _resident_bytes(pid)


def _kilobytes(path: str, *names: bytes) -> int:
    """In bytes, the sum of some lines such as `Shmem:  12 kB`."""
    text = procfs.read(path)
    return sum(int(text.partition(b"\n%b:" % name)[2].partition(b"kB")[0] or 0) for name in names) << 10


def _threads_of_machine() -> int:
    """Raises `OSError`, so that an agent without a free descriptor does not act on files that all read as empty."""
    return int(Path("/proc/loadavg").read_bytes().partition(b"/")[2].partition(b" ")[0])
