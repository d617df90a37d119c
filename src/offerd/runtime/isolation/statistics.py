"""What a container uses, from its cgroups or, without those, from the processes of its sessions."""

import math
import os
import time
from collections.abc import Iterable

from offerd.agent.allotments import Allotment
from offerd.runtime.isolation.limits import to_bytes
from offerd.runtime.isolation.usage import traced_pids
from offerd.runtime.supervisor.cgroups.layout import UNIFIED, CgroupLayout, pids_in
from offerd.runtime.supervisor.cgroups.task_cgroups import Cgroups
from offerd.runtime.supervisor.protocol import UNLIMITED, CgroupLimits
from offerd.runtime.supervisor.system import procfs
from offerd.wire.proto.statistics_pb2 import ResourceStatistics

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Fields of /proc/PID/stat, counted from the one after the command name.
_USER, _SYSTEM, _CHILDREN_USER, _CHILDREN_SYSTEM, _RESIDENT = 11, 12, 13, 14, 21
_MEMORY_COUNTERS = {  # Field: its name in memory.stat on v1 and on v2.
    "mem_rss_bytes": (b"total_rss", b"anon"),
    "mem_anon_bytes": (b"total_rss", b"anon"),
    "mem_file_bytes": (b"total_cache", b"file"),
    "mem_cache_bytes": (b"total_cache", b"file"),
    "mem_mapped_file_bytes": (b"total_mapped_file", b"file_mapped"),
    "mem_unevictable_bytes": (b"total_unevictable", b"unevictable"),
}
_UINT32 = 1 << 32


def allotted(allotment: Allotment, limits: CgroupLimits, disk_used: int | None) -> ResourceStatistics:
    statistics = ResourceStatistics(timestamp=time.time(), disk_used_bytes=disk_used)
    if allotment.cpus:
        statistics.cpus_soft_limit = allotment.cpus
        if allotment.cpus_limit != math.inf:
            statistics.cpus_limit = limits.get("cpus_cap", allotment.cpus)
    if allotment.mem:
        statistics.mem_soft_limit_bytes = to_bytes(allotment.mem)
        if allotment.mem_limit != math.inf:
            statistics.mem_limit_bytes = to_bytes(allotment.mem_limit or allotment.mem)
    if allotment.disk:
        statistics.disk_limit_bytes = to_bytes(allotment.disk)
    return statistics


def add_usage(statistics: ResourceStatistics, layout: CgroupLayout, cgroup: str, sessions: Iterable[int]) -> None:
    """`sessions` is only read if there are no cgroups."""
    if not layout.roots:
        _add_processes(statistics, traced_pids(sessions))
        return
    _add_processes(statistics, set(pids_in(f"{layout.directories[0]}/{cgroup}")))
    roots = {name: f"{root}/{cgroup}" for name, root in layout.roots.items()}
    (_add_cpu_v2 if layout.mount else _add_cpu_v1)(statistics, roots)
    if "memory" in roots and (counters := procfs.counters(f"{roots['memory']}/memory.stat")):
        for field, names in _MEMORY_COUNTERS.items():
            setattr(statistics, field, counters.get(names[bool(layout.mount)], 0))
        total = procfs.read(f"{roots['memory']}/memory.{'current' if layout.mount else 'usage_in_bytes'}")
        statistics.mem_total_bytes = int(total or 0)
        if statistics.mem_limit_bytes and (cap := Cgroups(layout).memory_cap(cgroup)) < UNLIMITED:
            statistics.mem_limit_bytes = cap


def _add_cpu_v1(statistics: ResourceStatistics, roots: dict[str, str]) -> None:
    if "cpuacct" in roots and (ticks := procfs.counters(f"{roots['cpuacct']}/cpuacct.stat")):
        statistics.cpus_user_time_secs = ticks[b"user"] / _TICKS
        statistics.cpus_system_time_secs = ticks[b"system"] / _TICKS
    if "cpu" in roots:
        counters = procfs.counters(f"{roots['cpu']}/cpu.stat")
        _add_throttling(statistics, counters, counters.get(b"throttled_time", 0) / 1e9)


def _add_cpu_v2(statistics: ResourceStatistics, roots: dict[str, str]) -> None:
    if counters := procfs.counters(f"{roots[UNIFIED]}/cpu.stat"):
        statistics.cpus_user_time_secs = counters[b"user_usec"] / 1e6
        statistics.cpus_system_time_secs = counters[b"system_usec"] / 1e6
        _add_throttling(statistics, counters, counters.get(b"throttled_usec", 0) / 1e6)


def _add_throttling(statistics: ResourceStatistics, counters: dict[bytes, int], seconds: float) -> None:
    if periods := counters.get(b"nr_periods"):
        statistics.cpus_nr_periods = periods % _UINT32
        statistics.cpus_nr_throttled = counters[b"nr_throttled"] % _UINT32
        statistics.cpus_throttled_time_secs = seconds


def _add_processes(statistics: ResourceStatistics, pids: Iterable[int]) -> None:
    processes = list(filter(None, map(procfs.stat, pids)))

    def total(*fields: int) -> int:
        return sum(int(process[field]) for process in processes for field in fields)

    statistics.processes, statistics.threads = len(processes), total(procfs.THREADS_FIELD)
    statistics.cpus_user_time_secs = total(_USER, _CHILDREN_USER) / _TICKS
    statistics.cpus_system_time_secs = total(_SYSTEM, _CHILDREN_SYSTEM) / _TICKS
    statistics.mem_rss_bytes = total(_RESIDENT) * _PAGE_BYTES
