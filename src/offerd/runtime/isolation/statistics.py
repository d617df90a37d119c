"""What a container uses, from its cgroups or, without those, from the processes of its sessions."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from offerd.agent.allotments import Allotment
from offerd.runtime.supervisor.cgroups import layout
from offerd.runtime.supervisor.cgroups.groups import MEGABYTE, UNLIMITED, Cgroups
from offerd.runtime.supervisor.protocol import Limits
from offerd.runtime.supervisor.system import procfs
from offerd.wire.proto.statistics_pb2 import ResourceStatistics

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Fields of /proc/PID/stat, counted from the one after the command name.
_SESSION, _USER, _SYSTEM, _CHILDREN_USER, _CHILDREN_SYSTEM, _THREADS, _RESIDENT = 3, 11, 12, 13, 14, 17, 21
_MEMORY_COUNTERS = {  # Field: its name in memory.stat on v1 and on v2.
    "mem_rss_bytes": (b"total_rss", b"anon"),
    "mem_anon_bytes": (b"total_rss", b"anon"),
    "mem_file_bytes": (b"total_cache", b"file"),
    "mem_cache_bytes": (b"total_cache", b"file"),
    "mem_mapped_file_bytes": (b"total_mapped_file", b"file_mapped"),
    "mem_unevictable_bytes": (b"total_unevictable", b"unevictable"),
}
_UINT32 = 1 << 32


def allotted(allotment: Allotment, limits: Limits, disk_used: int | None) -> ResourceStatistics:
    statistics = ResourceStatistics(timestamp=time.time(), disk_used_bytes=disk_used)
    if allotment.cpus:
        statistics.cpus_soft_limit = allotment.cpus
        if allotment.cpus_limit != math.inf:
            statistics.cpus_limit = limits.get("cpus_cap", allotment.cpus)
    if allotment.mem:
        statistics.mem_soft_limit_bytes = _bytes(allotment.mem)
        if allotment.mem_limit != math.inf:
            statistics.mem_limit_bytes = _bytes(allotment.mem_limit or allotment.mem)
    if allotment.disk:
        statistics.disk_limit_bytes = _bytes(allotment.disk)
    return statistics


def add_usage(statistics: ResourceStatistics, places: layout.Layout, group: str, sessions: Iterable[int]) -> None:
    """`sessions` is only read if there are no cgroups."""
    if not places.roots:
        by_session = _processes_by_session(int(time.monotonic()))
        _add_processes(statistics, [fields for session in sessions for fields in by_session.get(session, ())])
        return
    _add_processes(statistics, filter(None, map(procfs.stat, set(layout.members(f"{places.directories[0]}/{group}")))))
    roots = {name: f"{root}/{group}" for name, root in places.roots.items()}
    (_add_cpu_v2 if places.mount else _add_cpu_v1)(statistics, roots)
    if "memory" in roots and (counters := procfs.counters(f"{roots['memory']}/memory.stat")):
        for field, names in _MEMORY_COUNTERS.items():
            setattr(statistics, field, counters.get(names[bool(places.mount)], 0))
        total = procfs.read(f"{roots['memory']}/memory.{'current' if places.mount else 'usage_in_bytes'}")
        statistics.mem_total_bytes = int(total or 0)
        if statistics.mem_limit_bytes and (cap := Cgroups(places).memory_cap(group)) < UNLIMITED:
            statistics.mem_limit_bytes = cap


def _add_cpu_v1(statistics: ResourceStatistics, roots: dict[str, str]) -> None:
    if "cpuacct" in roots and (ticks := procfs.counters(f"{roots['cpuacct']}/cpuacct.stat")):
        statistics.cpus_user_time_secs = ticks[b"user"] / _TICKS
        statistics.cpus_system_time_secs = ticks[b"system"] / _TICKS
    if "cpu" in roots:
        counters = procfs.counters(f"{roots['cpu']}/cpu.stat")
        _add_throttling(statistics, counters, counters.get(b"throttled_time", 0) / 1e9)


def _add_cpu_v2(statistics: ResourceStatistics, roots: dict[str, str]) -> None:
    if counters := procfs.counters(f"{roots[layout.UNIFIED]}/cpu.stat"):
        statistics.cpus_user_time_secs = counters[b"user_usec"] / 1e6
        statistics.cpus_system_time_secs = counters[b"system_usec"] / 1e6
        _add_throttling(statistics, counters, counters.get(b"throttled_usec", 0) / 1e6)


def _add_throttling(statistics: ResourceStatistics, counters: dict[bytes, int], seconds: float) -> None:
    if periods := counters.get(b"nr_periods"):
        statistics.cpus_nr_periods = periods % _UINT32
        statistics.cpus_nr_throttled = counters[b"nr_throttled"] % _UINT32
        statistics.cpus_throttled_time_secs = seconds


def _add_processes(statistics: ResourceStatistics, found: Iterable[list[bytes]]) -> None:
    processes = list(found)

    def total(*fields: int) -> int:
        return sum(int(process[field]) for process in processes for field in fields)

    statistics.processes, statistics.threads = len(processes), total(_THREADS)
    statistics.cpus_user_time_secs = total(_USER, _CHILDREN_USER) / _TICKS
    statistics.cpus_system_time_secs = total(_SYSTEM, _CHILDREN_SYSTEM) / _TICKS
    statistics.mem_rss_bytes = total(_RESIDENT) * _PAGE_BYTES


@lru_cache(maxsize=1)
def _processes_by_session(second: int) -> dict[int, list[list[bytes]]]:
    """One reading of /proc serves every container, for the rest of the second."""
    by_session = defaultdict(list)
    for fields in filter(None, map(procfs.stat, procfs.pids())):
        by_session[int(fields[_SESSION])].append(fields[: _RESIDENT + 1])
    return by_session


def _bytes(megabytes: float) -> int:
    return int(min(megabytes * MEGABYTE, UNLIMITED))
