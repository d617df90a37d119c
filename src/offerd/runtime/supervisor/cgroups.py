"""The cgroup of each process, on v1 or v2. A group is named by its path below the supervisor's root."""

import contextlib
import errno
import os

from offerd.runtime.supervisor import layout, procfs
from offerd.runtime.supervisor.plan import Limits

PERIOD_MICROSECONDS = 100_000  # The kernel's default.
MIN_QUOTA_MICROSECONDS = 1000
MAX_QUOTA_MICROSECONDS = 1 << 43
SHARES_PER_CPU, MIN_SHARES, MAX_SHARES = 1024, 2, 1 << 18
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
            layout.delegate(f"{self._directories[0]}/{group}")
        elif self._is_v2 and (memory := self._place("memory", group)):
            procfs.write(f"{memory}/memory.oom.group", 1)
        self.limit(group, limits, is_new=True)

    def limit(self, group: str, limits: Limits, *, is_new: bool = False) -> None:
        if cpu := self._place("cpu", group):
            self._weigh(cpu, limits)
            if "cpus_cap" in limits or not is_new:
                self._cap(cpu, limits.get("cpus_cap"))
        if (memory := self._place("memory", group)) and ("mem_cap" in limits or not is_new):
            cap = min(limits.get("mem_cap", UNLIMITED), UNLIMITED)
            if is_new or cap > self.memory_cap(group):  # A lower one would kill what has grown within the old.
                self._cap_memory(memory, cap, caps_swap=limits.get("caps_swap", False), is_new=is_new)
        if memory and "mem" in limits:
            with contextlib.suppress(OSError):  # Not every kernel has it, and it is only a preference.
                procfs.write(f"{memory}/memory.{'low' if self._is_v2 else 'soft_limit_in_bytes'}", limits["mem"])
        if is_new and "pids" in limits and (pids := self._place("pids", group)):
            procfs.write(f"{pids}/pids.max", limits["pids"])

    def clear(self, group: str, *, has_engine: bool = False) -> bool:
        """Kill what is in the group. Says whether it is gone; if not, ask again."""
        others = [f"{root}/{group.rpartition('/')[2]}" for root in self.layout.others] if has_engine else []
        return layout.clear([*(f"{root}/{group}" for root in self._directories), *others])

    def memory_cap(self, group: str) -> int:
        return min(self._memory_number(group, "max" if self._is_v2 else "limit_in_bytes") or UNLIMITED, UNLIMITED)

    def out_of_memory(self, group: str, *, has_engine: bool) -> str:
        """What to report, if the kernel has killed a process of the group for lack of memory."""
        if not (memory := self._place("memory", group)):
            return ""
        files = [f"{memory}/memory.{'events' if self._is_v2 else 'oom_control'}"]
        if has_engine and not self._is_v2:  # v1 counts a kill in the victim's own cgroup alone.
            files.append(f"{memory}/{self.layout.engine_group(group.rpartition('/')[2])}/memory.oom_control")
        if not any(procfs.counter(file, b"oom_kill") for file in files):
            return ""
        cap = min(self.memory_cap(group), self.memory_cap(group.partition("/")[0]))
        peak = self._memory_number(group, "peak" if self._is_v2 else "max_usage_in_bytes")
        used = f" Maximum Used: {peak // MEGABYTE}MB" if peak else ""
        if cap == UNLIMITED:
            return f"Memory limit exceeded: the agent's machine ran out of memory.{used}"
        return f"Memory limit exceeded: Requested: {cap // MEGABYTE}MB{used}"

    def _place(self, controller: str, group: str) -> str | None:
        root = self.layout.roots.get(controller)
        if root and self._is_v2 and "/" in group:  # A member of a container with a process has no limits of its own.
            given = procfs.read(f"{root}/{group}/cgroup.controllers").decode().split()
            root = root if controller in given else None
        return root and f"{root}/{group}"

    def _memory_number(self, group: str, name: str) -> int:
        text = procfs.read(f"{self.layout.roots['memory']}/{group}/memory.{name}").strip()
        return int(text) if text.isdigit() else 0

    def _weigh(self, cpu: str, limits: Limits) -> None:
        if "cpus" not in limits:
            return
        if self._is_v2:
            procfs.write(f"{cpu}/cpu.weight", _clamp(limits["cpus"] * WEIGHT_PER_CPU, MIN_WEIGHT, MAX_WEIGHT))
        else:
            procfs.write(f"{cpu}/cpu.shares", _clamp(limits["cpus"] * SHARES_PER_CPU, MIN_SHARES, MAX_SHARES))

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


def _clamp(value: float, lowest: int, highest: int) -> int:
    return round(min(max(value, lowest), highest))
