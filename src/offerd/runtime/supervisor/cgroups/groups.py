"""The cgroup of each process, on v1 or v2. A group is named by its path below the supervisor's root."""

import contextlib
import errno
import os
from functools import cached_property
from pathlib import Path

from offerd.runtime.supervisor.cgroups import layout
from offerd.runtime.supervisor.protocol import Limits
from offerd.runtime.supervisor.system import procfs

PERIOD_MICROSECONDS = 100_000  # The kernel's default.
MIN_QUOTA_MICROSECONDS = 1000
MAX_QUOTA_MICROSECONDS = 1 << 43
SHARES_PER_CPU, MIN_SHARES, MAX_SHARES = 1024, 10, 1 << 18
WEIGHT_PER_CPU, MIN_WEIGHT, MAX_WEIGHT = 100, 1, 10_000
UNLIMITED = 1 << 62  # v1 shows a little under 2**63, and v2 a word.
MEGABYTE = 1 << 20


class Cgroups:
    def __init__(self, places: layout.Layout) -> None:
        self.layout = places
        self._directories = places.directories
        self._is_v2 = bool(places.mount)

    def create(self, group: str, limits: Limits, *, for_members: bool = False) -> None:
        for root in self._directories:
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{root}/{group}")
        if self._is_v2 and for_members:
            wanted = " ".join(f"+{name}" for name in self.layout.roots if name != layout.UNIFIED)
            if wanted:
                procfs.write(f"{self._directories[0]}/{group}/cgroup.subtree_control", wanted)
        elif self._is_v2 and (memory := self._place("memory", group)):
            procfs.write(f"{memory}/memory.oom.group", 1)
        self.limit(group, limits, is_new=True)

    def exists(self, group: str) -> bool:
        return all(os.path.isdir(f"{root}/{group}") for root in self._directories)

    def limit(self, group: str, limits: Limits, *, is_new: bool = False) -> None:
        """Raises `OSError`. Some of the limits may then hold and others not, so the group must not be used."""
        is_member = "/" in group
        if cpu := self._place("cpu", group):
            if limits.get("cpus") or ("cpus" in limits and not is_member):
                self._weigh(cpu, limits["cpus"])
            if "cpus_cap" in limits or not is_new:
                self._cap(cpu, limits.get("cpus_cap"))
        cap = min(limits.get("mem_cap", UNLIMITED), UNLIMITED if is_member else limits.get("mem_ceiling", UNLIMITED))
        memory = self._place("memory", group)
        # A cap is never lowered, since that would kill what has grown within the old one.
        if memory and (cap < UNLIMITED if is_new else cap > self._present_cap(memory)):
            self._cap_memory(memory, cap, caps_swap=limits.get("caps_swap", False), is_new=is_new)
        if memory and "mem" in limits:
            with contextlib.suppress(OSError):  # Not every kernel has it, and it is only a preference.
                procfs.write(f"{memory}/memory.{'low' if self._is_v2 else 'soft_limit_in_bytes'}", limits["mem"])
        if is_new and "pids" in limits and (pids := self._place("pids", group)):
            procfs.write(f"{pids}/pids.max", min(limits["pids"], self._most_pids // 2))

    def limit_all(self, limits: Limits) -> None:
        """Cap the sum of all groups."""
        if "mem_cap" in limits and (memory := self.layout.roots.get("memory")):
            self._cap_memory(memory, min(limits["mem_cap"], UNLIMITED), caps_swap=False, is_new=True)
        if "pids" in limits and (pids := self.layout.roots.get("pids")):
            procfs.write(f"{pids}/pids.max", limits["pids"])

    def clear(self, group: str, *, has_engine: bool = False) -> bool:
        """Kill what is in the group. Says whether it is gone; if not, ask again."""
        others = [f"{root}/{group.rpartition('/')[2]}" for root in self.layout.others] if has_engine else []
        return layout.clear([*(f"{root}/{group}" for root in self._directories), *others])

    def memory_cap(self, group: str) -> int:
        return min(self._memory_number(group, "max" if self._is_v2 else "limit_in_bytes") or UNLIMITED, UNLIMITED)

    def out_of_memory(self, group: str, *, has_engine: bool) -> str:
        """What to report, if the kernel has killed a process of the group for lack of memory."""
        if "memory" not in self.layout.roots:
            return ""
        memory = f"{self.layout.roots['memory']}/{group}"
        files = [f"{memory}/memory.{'events' if self._is_v2 else 'oom_control'}"]
        if has_engine and not self._is_v2:  # v1 counts a kill in the victim's own cgroup alone.
            files.append(f"{memory}/{self.layout.engine_group(group.rpartition('/')[2])}/memory.oom_control")
        if not any(procfs.counter(file, b"oom_kill") for file in files):
            return ""
        cap = min(self.memory_cap(group), self.memory_cap(group.partition("/")[0]))
        peak = self._memory_number(group, "peak" if self._is_v2 else "max_usage_in_bytes")
        used = f" Maximum Used: {peak // MEGABYTE}MB" if peak else ""
        if not any(map(self._has_reached_cap, {group, group.partition("/")[0]})):
            return f"Memory limit exceeded: the agent or its machine ran out of memory.{used}"
        return f"Memory limit exceeded: Requested: {cap // MEGABYTE}MB{used}"

    @cached_property
    def _most_pids(self) -> int:
        caps = (number(f"{cgroup}/pids.max") for cgroup in layout.enclosing(self.layout, "pids"))
        return min([most_threads(), *filter(None, caps)])

    def _has_reached_cap(self, group: str) -> bool:
        if self._is_v2:
            return procfs.counter(f"{self.layout.roots['memory']}/{group}/memory.events", b"oom") > 0
        return self._memory_number(group, "max_usage_in_bytes") > self.memory_cap(group) - MEGABYTE

    def _present_cap(self, memory: str) -> int:
        text = Path(memory, f"memory.{'max' if self._is_v2 else 'limit_in_bytes'}").read_bytes().strip()
        return int(text) if text.isdigit() else UNLIMITED

    def _place(self, controller: str, group: str) -> str | None:
        root = self.layout.roots.get(controller)
        if root and self._is_v2 and "/" in group:  # A member of a container with a process has no limits of its own.
            with contextlib.suppress(
                FileNotFoundError
            ):  # Any other failure must not pass for the lack of a controller.
                root = root if controller in Path(root, group, "cgroup.controllers").read_text().split() else None
        return root and f"{root}/{group}"

    def _memory_number(self, group: str, name: str) -> int:
        return number(f"{self.layout.roots['memory']}/{group}/memory.{name}")

    def _weigh(self, cpu: str, cpus: float) -> None:
        if self._is_v2:
            procfs.write(f"{cpu}/cpu.weight", _clamp(cpus * WEIGHT_PER_CPU, MIN_WEIGHT, MAX_WEIGHT))
        else:
            procfs.write(f"{cpu}/cpu.shares", _clamp(cpus * SHARES_PER_CPU, MIN_SHARES, MAX_SHARES))

    def _cap(self, cpu: str, cpus: float | None) -> None:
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

    def _cap_memory(self, memory: str, cap: int, *, caps_swap: bool, is_new: bool) -> None:
        if self._is_v2:
            settings = [("max", cap), *[("swap.max", 0)] * caps_swap]
        else:  # Memory with swap may at no moment be less than memory alone.
            settings = [("limit_in_bytes", cap), *[("memsw.limit_in_bytes", cap)] * caps_swap]
        for name, value in settings if is_new else reversed(settings):
            procfs.write(f"{memory}/memory.{name}", value)


def number(path: str) -> int:
    """0 if the file is missing or says `max`."""
    return int(text) if (text := procfs.read(path).strip()).isdigit() else 0


def most_threads() -> int:
    return min(number("/proc/sys/kernel/pid_max"), number("/proc/sys/kernel/threads-max"))


def _clamp(value: float, lowest: int, highest: int) -> int:
    return round(min(max(value, lowest), highest))
