"""What each container's cgroup is limited to. The supervisor's `task_cgroups` writes these limits to the kernel."""

import math
import os

import structlog

from offerd.agent.allotments import Allotment
from offerd.model.errors import OfferdError
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.layout import CgroupLayout
from offerd.runtime.supervisor.protocol import MEGABYTE, UNLIMITED, CgroupLimits

log = structlog.get_logger()

MIN_MEMORY_MB = 32
# Tasks' share of the machine's spare processes: past the first the agent ends a task, and at the second `fork` fails.
SHARE_OF_PIDS, KERNELS_SHARE_OF_PIDS = 2 / 3, 7 / 8
MAX_OOM_SCORE = 1000


def limits_of(allotment: Allotment, settings: RuntimeSettings) -> CgroupLimits:
    limits = CgroupLimits()
    if "cpu" in settings.controllers:
        limits["cpus"] = allotment.cpus
        if 0 < (cap := allotment.cpus_limit or allotment.cpus * settings.caps_cpus) < math.inf:
            limits["cpus_cap"] = cap
    if "memory" in settings.controllers:
        if allotment.mem and allotment.mem_limit:
            limits["mem"] = memory_bytes(allotment.mem)
        if 0 < (cap := allotment.mem_limit or allotment.mem) < math.inf:
            limits["mem_cap"], limits["caps_swap"] = memory_bytes(cap), settings.caps_swap
        if settings.mem and not 0 < cap <= allotment.mem:  # The container can use more than it asked for.
            if not 0 < cap <= settings.mem:
                limits["mem_ceiling"] = memory_bytes(max(settings.mem, allotment.mem))
                limits["caps_swap"] = settings.caps_swap
            # The kernel adds this share of all memory to a process's use, which so ranks it by use beyond its request.
            limits["oom_score"] = max(1, round(MAX_OOM_SCORE * (1 - allotment.mem / settings.mem)))
    if "pids" in settings.controllers:
        limits["pids"] = settings.max_pids
    return limits


def memory_bytes(megabytes: float) -> int:
    return to_bytes(max(megabytes, MIN_MEMORY_MB))


def to_bytes(megabytes: float) -> int:
    return int(min(megabytes * MEGABYTE, UNLIMITED))


def check_enforceable(layout: CgroupLayout, settings: RuntimeSettings) -> None:
    if not (lacking := sorted(settings.controllers - layout.roots.keys())):
        return
    if not settings.hierarchy:
        cause = "--launcher=posix uses no cgroups"
    elif os.geteuid():
        cause = "the agent is not root, and has not been delegated cgroups with them"
    else:
        cause = f"{settings.hierarchy} has no writable cgroups with them"
    if settings.requires_controllers:
        raise OfferdError(
            f"Cannot enforce the limits of --isolation on {', '.join(lacking)}: {cause}. Leave it out to run without."
        )
    log.warning("some limits on tasks are not enforced", limits=",".join(lacking), reason=cause)
