"""Keeps all tasks together within the agent's memory, and short of the machine's last processes.

The kernel can cap a sum, but it cannot choose a victim by what tasks asked for, and at a cap on processes it fails
everybody's `fork`. So the agent watches, the more often the nearer tasks are to a bound, and ends the offender.
The kernel's caps lie a little further out, for when the agent is late or away.
"""

import asyncio
import contextlib
import dataclasses
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import structlog

from offerd.agent.host import ProcessReport
from offerd.runtime.container import HostContainer
from offerd.runtime.isolation import usage
from offerd.runtime.isolation.limits import MIN_MEMORY_MB, PIDS_EVICTION_SHARE, PIDS_MAX_SHARE, limits_of
from offerd.runtime.isolation.usage import Usage
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.layout import CgroupLayout, enclosing
from offerd.runtime.supervisor.cgroups.task_cgroups import Cgroups
from offerd.runtime.supervisor.protocol import CAP_EXCEEDED, MEGABYTE, CgroupLimits
from offerd.runtime.supervisor_client import SupervisorClient

log = structlog.get_logger()
T = TypeVar("T")

MEMORY_MARGIN = 256 * MEGABYTE  # The kernel's cap lies this far above the agent's memory.
HARMLESS_PIDS = 16  # A task with no more than these is not why processes run short.
# How fast a greedy task is expected to grow, in a second.
BYTES_PER_SECOND, PIDS_PER_SECOND = 2 << 30, 10_000
SHORTEST_WAIT_SECONDS, IDLE_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.02, 0.25, 0.5
CPU_SHARE, LONGEST_REST_SECONDS = 0.03, 5.0  # A costly check is followed by a rest, to keep to this share.
ENDING_SECONDS = 2.0


class UsageWatch:
    def __init__(
        self,
        settings: RuntimeSettings,
        supervisor: SupervisorClient,
        containers: Mapping[str, HostContainer],
        pids: Mapping[str, int],
    ) -> None:
        self._settings, self._supervisor, self._containers, self._pids = settings, supervisor, containers, pids
        self._mem = int(settings.mem * MEGABYTE) if "memory" in settings.controllers else 0  # 0 is no bound.
        self._bounds_pids = "pids" in settings.controllers
        self._scanner = usage.ProcessScanner()
        self._ending: dict[str, float] = {}  # Until when each victim's container is taken to be on its way out.
        self._layout = CgroupLayout("", {}, [])
        self._enclosing: list[str] = []
        self._caps: CgroupLimits | None = CgroupLimits()  # None after a failure to set them.
        self._thread = ThreadPoolExecutor(1)
        self._cpu_seconds = 0.0  # The CPU time of the present check.

    async def run(self) -> None:
        with self._thread:
            await self._in_thread(lambda: None)
            while self._mem or self._bounds_pids:
                self._cpu_seconds, wait = 0, LONGEST_WAIT_SECONDS
                with contextlib.suppress(OSError):  # The agent is out of descriptors. The kernel's caps stay.
                    wait = await self._check()
                rest = min(self._cpu_seconds / CPU_SHARE, LONGEST_REST_SECONDS)
                await asyncio.sleep(max(wait, rest, SHORTEST_WAIT_SECONDS))

    def explain_limitation(self, report: ProcessReport) -> ProcessReport:
        """The supervisor reports any cap as the task's request. Reword that if the cap was the agent's whole memory."""
        container = self._containers.get(report.key)
        capped = re.fullmatch(rf"{CAP_EXCEEDED}(\d+)MB.*", report.error)
        if container and capped:
            top = container.parent or container
            ceiling = limits_of(top.allotment, self._settings).get("mem_ceiling", 0)
            if ceiling // MEGABYTE == int(capped[1]):
                return dataclasses.replace(report, error=self._memory_excess(top, ceiling))
        return report

    async def _check(self) -> float:
        """Evict tasks if all together use too much. Returns how many seconds may pass until the next check."""
        began, layout = time.thread_time(), self._supervisor.layout
        if layout != self._layout:
            self._layout, self._enclosing, self._caps = layout, enclosing(layout, "pids"), CgroupLimits()
        has_cgroups = self._has_cgroups()
        used = usage.total(map(usage.of_cgroup, self._supervisor.layouts))
        room = usage.pid_room(self._enclosing, used.pids)
        self._cap(used, room)
        most_pids = int(room * PIDS_EVICTION_SHARE)
        if not has_cgroups:  # The machine's figures say whether those of tasks are worth finding out.
            used, most_pids = usage.of_machine(), min(most_pids, self._settings.max_pids)
        self._cpu_seconds += time.thread_time() - began
        if not self._containers:
            return IDLE_WAIT_SECONDS
        if self._seconds_left(used, most_pids) < 0:
            usages = await self._measure()
            in_tasks = usage.total(usages[key] for key in self._top_level(usages))
            if not has_cgroups:
                used = in_tasks
                most_pids = int(usage.pid_room(self._enclosing, used.pids) * PIDS_EVICTION_SHARE)
            self._ending = {key: until for key, until in self._ending.items() if until > time.monotonic()}
            self._evict_for_pids(usages, most_pids)
            self._evict_for_memory(usages, max(0, min(used.shmem - in_tasks.shmem, used.mem - in_tasks.mem)))
        return min(self._seconds_left(used, most_pids), LONGEST_WAIT_SECONDS)

    def _has_cgroups(self) -> bool:
        return self._settings.controllers - {"cpu"} <= self._layout.roots.keys()

    def _seconds_left(self, used: Usage, most_pids: int) -> float:
        return min(
            (self._mem - used.mem) / BYTES_PER_SECOND if self._mem else LONGEST_WAIT_SECONDS,
            (most_pids - used.pids) / PIDS_PER_SECOND if self._bounds_pids else LONGEST_WAIT_SECONDS,
        )

    def _cap(self, used: Usage, pid_room: int) -> None:
        """The cap on memory leaves room for every request, and for files that ended tasks may have left in memory."""
        caps = CgroupLimits()
        if self._mem:
            # A container that waits for its turn in a series has no process, and no memory of its own.
            started = (it for key, it in self._containers.items() if key in self._pids or it.has_nested)
            requested = sum(it.allotment.mem for it in started if not it.parent) * MEGABYTE
            caps["mem_cap"] = (max(self._mem, int(requested)) + used.shmem + MEMORY_MARGIN) // MEGABYTE * MEGABYTE
        if self._bounds_pids:
            caps["pids"] = max(0, int(pid_room * PIDS_MAX_SHARE))
        if caps != self._caps and used.mem <= caps.get("mem_cap", used.mem):  # A lower cap would make the kernel kill.
            try:
                Cgroups(self._layout).limit_all(caps)
                self._caps = caps
            except OSError as error:
                if self._caps is not None:
                    log.warning("cannot set the kernel's cap on all tasks; trying again", reason=str(error))
                self._caps = None

    async def _measure(self) -> dict[str, Usage]:
        """The usage of each container, with what is nested in it."""
        containers = dict(self._containers)
        layout = {key: self._supervisor.layout_of(key, it.run.parent) for key, it in containers.items()}
        leaders = {pid: key for key, pid in self._pids.items() if pid and key in containers}

        def in_cgroups() -> dict[str, Usage]:
            return {key: usage.of_cgroup(layout[key], it.cgroup) for key, it in containers.items()}

        def in_processes() -> dict[str, Usage]:
            self._scanner.scan(leaders, {it.sandbox.path: key for key, it in containers.items()})
            own = self._scanner.usage(self._mem)
            parts = defaultdict(list)
            for key, container in containers.items():
                for counted_for in filter(None, (key, container.run.parent)):
                    parts[counted_for].append(own.get(key, Usage()))
            return {key: usage.total(it) for key, it in parts.items()}

        return await self._in_thread(in_cgroups if self._has_cgroups() else in_processes)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """The thread is started beforehand and serves nothing else, since it is needed when processes run short."""

        def timed() -> T:
            began = time.thread_time()
            result = work()
            self._cpu_seconds += time.thread_time() - began
            return result

        return await asyncio.get_running_loop().run_in_executor(self._thread, timed)

    def _top_level(self, usages: Mapping[str, Usage]) -> list[str]:
        return [key for key in usages if key in self._containers and not self._containers[key].run.parent]

    def _not_ending(self, usages: Mapping[str, Usage]) -> list[str]:
        """Victims that are still exiting are left out, or a second victim would follow the first."""
        return [key for key in self._top_level(usages) if key not in self._ending]

    def _evict_for_memory(self, usages: Mapping[str, Usage], leftovers: int) -> None:
        def rank_of_nested(key: str) -> tuple[bool, float]:
            """A nested container without mem of its own shares its executor's, and may be well within that."""
            beyond = rank(key)[2]
            return beyond > 0 and self._containers[key].allotment.mem > 0, beyond

        def rank(key: str) -> tuple[bool, bool, float]:
            """Ending a task that uses next to nothing is the last resort, whatever it asked for."""
            used, request = usages[key].mem, self._containers[key].allotment.mem * MEGABYTE
            is_large = used > max(request, MIN_MEMORY_MB * MEGABYTE)
            return is_large, is_large and not request, used - request

        candidates = self._not_ending(usages)
        excess = sum(usages[key].mem for key in candidates) + leftovers - self._mem if self._mem else 0
        for key in sorted(candidates, key=rank, reverse=True):
            is_large, _, beyond = rank(key)
            if excess <= 0 or beyond <= 0 or (not is_large and excess <= leftovers):
                return
            victim = max(self._evictable(key, usages), key=rank_of_nested)
            requester = victim if self._containers[victim].allotment.mem else key
            cause = self._memory_excess(self._containers[requester], usages[requester].mem, leftovers)
            self._evict(victim, "mem", cause)
            excess -= usages[key].mem

    def _evict_for_pids(self, usages: Mapping[str, Usage], most: int) -> None:
        candidates = sorted(self._not_ending(usages), key=lambda key: -usages[key].pids) if self._bounds_pids else []
        used, most_of_one = sum(usages[key].pids for key in candidates), self._settings.max_pids
        for key in candidates:
            if usages[key].pids > most_of_one and not self._has_cgroups():
                bound = f"--container_pids_limit is {most_of_one}"
            elif used > most and usages[key].pids > HARMLESS_PIDS:
                bound = f"that was the most of any task when together they passed the {most} that the machine can spare"
            else:
                return
            victim = max(self._evictable(key, usages), key=lambda it: usages[it].pids)
            cause = f"Process limit exceeded: the task had {usages[victim].pids} processes and threads, and {bound}"
            self._evict(victim, "pids", cause)
            used -= usages[key].pids

    def _evictable(self, key: str, usages: Mapping[str, Usage]) -> list[str]:
        """The containers to choose a victim from: this one or, for a default executor, its tasks."""
        if self._containers[key].notes:
            return [key]
        return [name for name, it in self._containers.items() if it.run.parent == key and name in usages] or [key]

    def _evict(self, key: str, limitation: str, cause: str) -> None:
        self._ending[self._containers[key].run.parent or key] = time.monotonic() + ENDING_SECONDS
        self._supervisor.request("evict", key=key, limitation=limitation, error=cause)

    def _memory_excess(self, container: HostContainer, used: int, leftovers: int = 0) -> str:
        request = f"{container.allotment.mem:.10g}MB" if container.allotment.mem else "no mem"
        left = f" ({leftovers // MEGABYTE}MB are in files that ended tasks left in memory)" * (leftovers >= MEGABYTE)
        return (
            f"Memory limit exceeded: the agent's {self._mem // MEGABYTE}MB ran out{left}. The task asked for {request} "
            f"and used {used // MEGABYTE}MB. Ask for as much mem as it needs."
        )
