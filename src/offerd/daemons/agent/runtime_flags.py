"""The agent's flags for isolation, fetching, images, logs and clean-up."""

import json
from dataclasses import dataclass
from pathlib import Path

from offerd.daemons.flags.common import DaemonFlags, flag, optional
from offerd.model.parsers import boolean, byte_size, choice, duration, integer, names, number, positive_duration
from offerd.store.flag_files import path

ISOLATOR_CONTROLLERS = {  # What each of Mesos's isolators limits.
    "cgroups/all": ("cpu", "memory", "pids"),
    "cgroups/cpu": ("cpu",),
    "cgroups/mem": ("memory",),
    "cgroups/pids": ("pids",),
    "cgroups": ("cpu", "memory"),
}
DISK_ISOLATORS = ("disk/du", "posix/disk")
# These isolators are accepted, and what they do in Mesos is always done here.
_OTHER_ISOLATORS = (
    *("docker/runtime", "environment_secret", "filesystem/linux", "filesystem/posix", "gpu/nvidia", "posix/cpu"),
    *("posix/mem", "posix/rlimits", "process", "volume/host_path", "volume/sandbox_path"),
)
MIN_LOG_BYTES = 4096


def _isolators(text: str) -> tuple[str, ...]:
    known = (*ISOLATOR_CONTROLLERS, *DISK_ISOLATORS, *_OTHER_ISOLATORS)
    if lacking := [name for name in names(text) if name not in known]:
        raise ValueError(f"{', '.join(lacking)} would not be enforced; expected some of {', '.join(sorted(known))}")
    return names(text)


def _registry(text: str) -> str:
    if "@" in text and not text.startswith("/"):  # Tasks' errors and /flags show the registry.
        raise ValueError("expected no login in the URL; give it with --docker_config")
    return text


def _docker_config(text: str) -> str:
    try:
        content = Path(text).read_text("utf-8-sig") if text.startswith("/") else text
        if isinstance(json.loads(content), dict):
            return content
    except json.JSONDecodeError:
        pass
    raise ValueError("expected Docker's config.json, or its path")


def _log_size(text: str) -> int:
    if (size := byte_size(text)) < MIN_LOG_BYTES:
        raise ValueError("expected a size of at least 4KB")
    return size


@dataclass(frozen=True, kw_only=True)
class RuntimeFlags(DaemonFlags):
    isolation: tuple[str, ...] = flag(
        _isolators,
        "cgroups/all,disk/du",
        "What is enforced: by default as much of this as can be; if given, all of it or the agent does not start.",
    )
    launcher: str = flag(choice("linux", "posix"), "linux", "With posix, no cgroups are used, even to end tasks.")
    cgroups_hierarchy: Path = flag(path, "/sys/fs/cgroup", "Where the cgroups to use are mounted.")
    cgroups_enable_cfs: bool = flag(boolean, "false", "Cap each task at its cpus, even on an idle machine.")
    cgroups_limit_swap: bool = flag(boolean, "false", "Count swap towards a task's memory.")
    container_pids_limit: int = flag(integer(1, 1 << 22), "16384", "How many processes and threads a task may have.")
    enforce_container_disk_quota: bool = flag(boolean, "true", "With disk/du, end a task that outgrows its disk.")
    container_disk_watch_interval: float = flag(positive_duration, "15secs", "How often tasks' disk is measured.")
    container_log_max_size: int | None = optional(_log_size, "Rotate each task's stdout and stderr at this size.")
    container_log_max_files: int = flag(integer(1, 1000), "5", "How many rotated files are kept of each log.")
    fetcher_cache_dir: Path | None = optional(path, "Where URIs are cached, if not in the work directory.")
    fetcher_cache_size: int = flag(byte_size, "2GB", "How much the cache of URIs may hold.")
    fetcher_stall_timeout: float = flag(positive_duration, "1mins", "How long a download may receive under 1 KB/s.")
    fetcher_timeout: float = flag(positive_duration, "1hrs", "How long all of a task's URIs may take.")
    frameworks_home: Path | None = optional(path, "The directory that relative paths in URIs start from.")
    docker_registry: str | None = optional(
        _registry, "For images whose name has no registry: a URL, or a directory of NAME.tar archives."
    )
    docker_config: str | None = optional(
        _docker_config, "Credentials for registries, as Docker's config.json.", is_secret=True
    )
    image_pull_timeout: float = flag(positive_duration, "30mins", "How long each step of pulling an image may take.")
    sandbox_directory: Path = flag(path, "/mnt/mesos/sandbox", "Where a task with an image sees its sandbox.")
    gc_delay: float = flag(duration, "1weeks", "How long a finished sandbox or unused image is kept on an empty disk.")
    gc_disk_headroom: float = flag(number(0, 1), "0.1", "The share of the disk to keep free of those.")
    disk_watch_interval: float = flag(positive_duration, "1mins", "How often those are looked at.")
