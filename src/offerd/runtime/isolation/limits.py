"""What each container's cgroup is limited to. The supervisor's `task_cgroups` writes these limits to the kernel."""

import math
import os
import shutil

import structlog

from offerd.agent.allotments import Allotment
from offerd.model.errors import OfferdError
from offerd.runtime.container import LaunchNotes
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.layout import CgroupLayout
from offerd.runtime.supervisor.protocol import MEGABYTE, UNLIMITED, CgroupLimits

log = structlog.get_logger()

MIN_MEMORY_MB = 32
# Shares of the processes that the machine can spare, for all tasks together.
PIDS_EVICTION_SHARE = 2 / 3  # Above this share, the agent ends the task that has the most.
PIDS_MAX_SHARE = 7 / 8  # This share is the kernel's `pids.max`, at which `fork` fails.
MAX_OOM_SCORE = 1000


def limits_of(allotment: Allotment, settings: RuntimeSettings, notes: LaunchNotes | None = None) -> CgroupLimits:
    """As in Mesos, a DOCKER container is held to its cpus and its memory whatever --isolation says."""
    limits, is_docker = CgroupLimits(), notes and notes.is_docker
    if is_docker or "cpu" in settings.controllers:
        limits["cpus"] = allotment.cpus
        cpus_cap = allotment.cpus_limit or (allotment.cpus if settings.caps_cpus else 0)
        if 0 < cpus_cap < math.inf:
            limits["cpus_cap"] = cpus_cap
    if is_docker or "memory" in settings.controllers:
        limits |= _memory_limits(allotment, settings)
    if "pids" in settings.controllers:
        limits["pids"] = settings.max_pids
    if notes and notes.max_pids:
        limits["pids"] = min(notes.max_pids, limits.get("pids", notes.max_pids))
    if notes and 0 < notes.memory_and_swap < UNLIMITED and "mem_cap" in limits and not settings.caps_swap:
        limits["caps_swap"], limits["swap"] = True, max(notes.memory_and_swap - limits["mem_cap"], 0)
    return limits


def _memory_limits(allotment: Allotment, settings: RuntimeSettings) -> CgroupLimits:
    limits = CgroupLimits()
    requested, agent_total = allotment.mem, settings.mem
    cap = allotment.mem_limit or requested or math.inf
    if requested and allotment.mem_limit:
        limits["mem"] = memory_bytes(requested)
    if cap < math.inf:
        limits["mem_cap"], limits["caps_swap"] = memory_bytes(cap), settings.caps_swap
    can_exceed_request = cap > requested
    if agent_total and can_exceed_request:
        if cap > agent_total:
            limits["mem_ceiling"], limits["caps_swap"] = memory_bytes(max(agent_total, requested)), settings.caps_swap
        # The smaller the request, the higher the score, so the kernel first kills what is furthest beyond its request.
        limits["oom_score"] = max(1, round(MAX_OOM_SCORE * (1 - requested / agent_total)))
    return limits


def enforced_disk(allotment: Allotment, settings: RuntimeSettings) -> float:
    """The megabytes that a sandbox is held to. Frameworks give a default executor a token amount, and tasks none."""
    return 0 if allotment.is_disk_nominal and not settings.enforces_executor_disk else allotment.disk


def memory_bytes(megabytes: float) -> int:
    return to_bytes(max(megabytes, MIN_MEMORY_MB))


def to_bytes(megabytes: float) -> int:
    return int(min(megabytes * MEGABYTE, UNLIMITED))


def check_enforceable(layout: CgroupLayout, settings: RuntimeSettings) -> None:
    by_runc = sorted(settings.isolators & {"cgroups/devices", "namespaces/ipc", "namespaces/pid"})
    by_runc += ["linux/seccomp"] * bool(settings.seccomp_profile)
    by_runc += ["linux/capabilities"] * ({settings.effective_capabilities, settings.bounding_capabilities} != {None})
    if by_runc and (os.geteuid() or not layout.roots or not shutil.which("runc")):
        raise OfferdError(
            f"Cannot enforce {', '.join(by_runc)} of --isolation: that needs runc, cgroups and an agent that is root."
        )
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
