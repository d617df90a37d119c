"""The resources that `--resources` leaves out, found as Mesos finds them."""

import os
import shutil
from pathlib import Path

from offerd.model.resources.algebra import Resources
from offerd.model.resources.decoding import from_entries
from offerd.model.resources.text_forms import parse_resource_entries, parse_resources
from offerd.runtime.supervisor.protocol import MEGABYTE

SYSTEM_MEM_MB = 1024
SYSTEM_DISK_MB = 5 * 1024
DEFAULT_PORTS = "[31000-32000]"


def agent_resources(declared: str, default_role: str, work_dir: Path, gpus: int = 0) -> Resources:
    """A name that is declared, even as zero, is not detected."""
    entries = parse_resource_entries(declared, default_role)
    named = {entry.kind.name for entry in entries}
    found = _detect(work_dir) | {"gpus": gpus}
    detected = ";".join(f"{name}:{amount}" for name, amount in found.items() if name not in named)
    return from_entries(entries) + parse_resources(detected, default_role)


def _detect(work_dir: Path) -> dict[str, int | str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "cpus": len(os.sched_getaffinity(0)),  # Tasks inherit the agent's affinity.
        "mem": offered_share(memory // MEGABYTE, SYSTEM_MEM_MB),
        "disk": offered_share(shutil.disk_usage(work_dir).total // MEGABYTE, SYSTEM_DISK_MB),
        "ports": DEFAULT_PORTS,
    }


def offered_share(total: int, for_system: int) -> int:
    """Some of the resource is left to the system, but never more than half."""
    return max(total - for_system, total // 2)
