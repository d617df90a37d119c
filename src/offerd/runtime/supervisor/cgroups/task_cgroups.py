"""Makes, limits and removes the cgroup of each container, on v1 or v2.

A cgroup is named by its path below the supervisor's root: KEY, or PARENT/KEY for a nested container. `CgroupLimits`
says what to limit, and this module knows the kernel's files for it.
"""

import contextlib
import errno
import os
from functools import cached_property
from pathlib import Path

from offerd.runtime.supervisor.cgroups.layout import UNIFIED, CgroupLayout, enclosing, pids_of, remove_or_kill
from offerd.runtime.supervisor.protocol import CAP_EXCEEDED, MEGABYTE, UNLIMITED, CgroupLimits
from offerd.runtime.supervisor.system import procfs

PERIOD_MICROSECONDS = 100_000  # The kernel's default.
MIN_QUOTA_MICROSECONDS = 1000
MAX_QUOTA_MICROSECONDS = 1 << 43
SHARES_PER_CPU, MIN_SHARES, MAX_SHARES = 1024, 10, 1 << 18
WEIGHT_PER_CPU, MIN_WEIGHT, MAX_WEIGHT = 100, 1, 10_000


class Cgroups:
    def __init__(self, layout: CgroupLayout) -> None:
        self.layout = layout
        self._directories = layout.directories
        self._is_v2 = bool(layout.mount)

    def create(self, cgroup: str, limits: CgroupLimits, *, for_nested: bool = False) -> None:
        """`for_nested` is for a cgroup that will hold only other cgroups, as that of a default executor does."""
        for root in self._directories:
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{root}/{cgroup}")
        if self._is_v2 and for_nested:
            wanted = " ".join(f"+{name}" for name in self.layout.roots if name != UNIFIED)
            if wanted:
                procfs.write(f"{self._directories[0]}/{cgroup}/cgroup.subtree_control", wanted)
        elif self._is_v2 and (memory := self._directory("memory", cgroup)):
            procfs.write(f"{memory}/memory.oom.group", 1)
        self.limit(cgroup, limits, is_new=True)

    def top_level(self) -> list[str]:
        return [it.name for root in self._directories[:1] for it in Path(root).glob("*") if it.is_dir()]

    def exists(self, cgroup: str) -> bool:
        return all(os.path.isdir(f"{root}/{cgroup}") for root in self._directories)

    def limit(self, cgroup: str, limits: CgroupLimits, *, is_new: bool = False) -> None:
        """Raises `OSError`. Some of the limits may then hold and others not, so the cgroup must not be used."""
        is_nested = "/" in cgroup
        if cpu := self._directory("cpu", cgroup):
            if limits.get("cpus") or ("cpus" in limits and not is_nested):
                self._set_cpu_weight(cpu, limits["cpus"])
            if "cpus_cap" in limits or not is_new:
                self._cap_cpu(cpu, limits.get("cpus_cap"))
        cap = min(limits.get("mem_cap", UNLIMITED), UNLIMITED if is_nested else limits.get("mem_ceiling", UNLIMITED))
        memory = self._directory("memory", cgroup)
        # A cap is never lowered, since that would kill what has grown within the old one.
        if memory and (cap < UNLIMITED if is_new else cap > self._present_cap(memory)):
            self._cap_memory(memory, cap, limits.get("swap", 0) if limits.get("caps_swap") else None, is_new=is_new)
        if memory and "mem" in limits:
            with contextlib.suppress(OSError):  # Not every kernel has it, and it is only a preference.
                procfs.write(f"{memory}/memory.{'low' if self._is_v2 else 'soft_limit_in_bytes'}", limits["mem"])
        if is_new and "pids" in limits and (pids := self._directory("pids", cgroup)):
            procfs.write(f"{pids}/pids.max", min(limits["pids"], self._max_pids // 2))

    def limit_all(self, limits: CgroupLimits) -> None:
        """Cap the sum of all tasks."""
        if "mem_cap" in limits and (memory := self.layout.roots.get("memory")):
            self._cap_memory(memory, min(limits["mem_cap"], UNLIMITED), None, is_new=True)
        if "pids" in limits and (pids := self.layout.roots.get("pids")):
            procfs.write(f"{pids}/pids.max", limits["pids"])

    def members(self, cgroup: str, *, uses_runc: bool) -> list[int]:
        """The container's processes, without those of the containers that are nested in it."""
        own = f"{self._directories[0]}/{cgroup}"
        return [*pids_of(own), *(pids_of(f"{own}/{self.layout.old_runc_cgroup(cgroup)}") if uses_runc else ())]

    def is_empty(self, cgroup: str) -> bool:
        """False also if that is not known. Unlike `members`, this counts the cgroups that a task has made below it."""
        pids = self.layout.roots.get("pids")
        return bool(pids) and procfs.read(f"{pids}/{cgroup}/pids.current", is_short=True) == b"0\n"

    def clear(self, cgroup: str, *, uses_runc: bool = False) -> bool:
        """Kill what is in the cgroup, and return whether it is gone. If it is not, call again."""
        names = {cgroup, cgroup.rpartition("/")[2]} if uses_runc else ()  # offerd 0.1.0 used the key alone.
        others = [f"{root}/{name}" for root in self.layout.others for name in names]
        return remove_or_kill([*(f"{root}/{cgroup}" for root in self._directories), *others])

    def memory_cap(self, cgroup: str) -> int:
        return min(self._memory_number(cgroup, "max" if self._is_v2 else "limit_in_bytes") or UNLIMITED, UNLIMITED)

    def peak_memory(self, cgroup: str) -> int:
        """The most bytes that the cgroup has had in use, or 0 if the kernel does not say, as v2 before Linux 5.19."""
        if "memory" not in self.layout.roots:
            return 0
        return self._memory_number(cgroup, "peak" if self._is_v2 else "max_usage_in_bytes")

    def out_of_memory(self, cgroup: str, *, uses_runc: bool) -> str:
        """The message for the task, if the kernel has killed a process of the cgroup for lack of memory."""
        if "memory" not in self.layout.roots:
            return ""
        memory = f"{self.layout.roots['memory']}/{cgroup}"
        files = [f"{memory}/memory.{'events' if self._is_v2 else 'oom_control'}"]
        if uses_runc and not self._is_v2:  # v1 counts a kill in the victim's own cgroup alone.
            files.append(f"{memory}/{self.layout.old_runc_cgroup(cgroup)}/memory.oom_control")
        if not any(procfs.counter(file, b"oom_kill") for file in files):
            return ""
        cap = min(self.memory_cap(cgroup), self.memory_cap(cgroup.partition("/")[0]))
        peak = self.peak_memory(cgroup)
        used = f" Maximum Used: {peak // MEGABYTE}MB" if peak else ""
        if not any(map(self._has_reached_cap, {cgroup, cgroup.partition("/")[0]})):
            return f"Memory limit exceeded: the agent or its machine ran out of memory.{used}"
        return f"{CAP_EXCEEDED}{cap // MEGABYTE}MB{used}"

    @cached_property
    def _max_pids(self) -> int:
        caps = (procfs.number(f"{cgroup}/pids.max") for cgroup in enclosing(self.layout, "pids"))
        return min([procfs.max_threads(), *filter(None, caps)])

    def _has_reached_cap(self, cgroup: str) -> bool:
        if self._is_v2:
            return procfs.counter(f"{self.layout.roots['memory']}/{cgroup}/memory.events", b"oom") > 0
        return self._memory_number(cgroup, "max_usage_in_bytes") > self.memory_cap(cgroup) - MEGABYTE

    def _present_cap(self, memory: str) -> int:
        text = Path(memory, f"memory.{'max' if self._is_v2 else 'limit_in_bytes'}").read_bytes().strip()
        return int(text) if text.isdigit() else UNLIMITED

    def _directory(self, controller: str, cgroup: str) -> str | None:
        """The cgroup's directory for a controller, or None if that controller cannot limit it."""
        root = self.layout.roots.get(controller)
        if root and self._is_v2 and "/" in cgroup:  # Below a cgroup with processes, v2 offers no controllers.
            with contextlib.suppress(FileNotFoundError):  # Another error must not pass for a missing controller.
                root = root if controller in Path(root, cgroup, "cgroup.controllers").read_text().split() else None
        return root and f"{root}/{cgroup}"

    def _memory_number(self, cgroup: str, name: str) -> int:
        return procfs.number(f"{self.layout.roots['memory']}/{cgroup}/memory.{name}")

    def _set_cpu_weight(self, cpu: str, cpus: float) -> None:
        if self._is_v2:
            procfs.write(f"{cpu}/cpu.weight", _clamp(cpus * WEIGHT_PER_CPU, MIN_WEIGHT, MAX_WEIGHT))
        else:
            procfs.write(f"{cpu}/cpu.shares", _clamp(cpus * SHARES_PER_CPU, MIN_SHARES, MAX_SHARES))

    def _cap_cpu(self, cpu: str, cpus: float | None) -> None:
        quota = cpus and _clamp(cpus * PERIOD_MICROSECONDS, MIN_QUOTA_MICROSECONDS, MAX_QUOTA_MICROSECONDS)
        if self._is_v2:
            procfs.write(f"{cpu}/cpu.max", f"{quota or 'max'} {PERIOD_MICROSECONDS}")
            return
        try:
            procfs.write(f"{cpu}/cpu.cfs_quota_us", quota or -1)
        except OSError as error:
            # v1 refuses a quota above that of a cgroup further up, which then is the one that counts.
            if error.errno != errno.EINVAL:
                raise

    def _cap_memory(self, memory: str, cap: int, swap: int | None, *, is_new: bool) -> None:
        settings = [("max" if self._is_v2 else "limit_in_bytes", cap)]
        if swap is not None:  # On v1, memory with swap may at no moment be less than memory alone.
            settings.append(("swap.max", swap) if self._is_v2 else ("memsw.limit_in_bytes", cap + swap))
        for name, value in settings if is_new else reversed(settings):
            procfs.write(f"{memory}/memory.{name}", value)


def _clamp(value: float, lowest: int, highest: int) -> int:
    return round(min(max(value, lowest), highest))
