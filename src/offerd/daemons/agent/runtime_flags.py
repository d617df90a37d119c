"""The agent's flags for isolation, fetching, images, logs and clean-up."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offerd.daemons.flags.common import DaemonFlags, JsonFlag, flag, optional
from offerd.model.parsers import boolean, byte_size, choice, duration, integer, names, number, positive_duration
from offerd.store.flag_files import path

ISOLATOR_CONTROLLERS = {  # What each of Mesos's isolators limits.
    "cgroups/all": ("cpu", "memory", "pids"),
    "cgroups/cpu": ("cpu",),
    "cgroups/mem": ("memory",),
    "cgroups/pids": ("pids",),
    "cgroups": ("cpu", "memory"),
}
GPU_ISOLATOR = "gpu/nvidia"
# The runtime enforces these when they are named, or always does what they do in Mesos.
_OTHER_ISOLATORS = (
    *("cgroups/devices", "docker/runtime", "docker/volume", "environment_secret", "filesystem/linux"),
    *("filesystem/posix", GPU_ISOLATOR, "linux/capabilities", "linux/devices", "linux/nnp", "linux/seccomp"),
    *("namespaces/ipc", "namespaces/pid", "network/cni", "posix/cpu", "posix/mem", "posix/rlimits", "process"),
    *("volume/host_path", "volume/sandbox_path", "volume/secret", "disk/du", "posix/disk", "filesystem/shared"),
)
# These protect nothing: in Mesos they only count, or allow tasks that offerd refuses one by one.
_IDLE_ISOLATORS = (
    *("appc/runtime", "cgroups/blkio", "cgroups/cpuset", "cgroups/hugetlb", "cgroups/net_cls", "cgroups/net_prio"),
    *("cgroups/perf_event", "volume/image"),
)
_LACKING_ISOLATORS = {
    "disk/xfs": "there are no XFS quotas, and disk/du enforces disk",
    "network/port_mapping": "a task gets a network of its own by CNI",
    "network/ports": "a task on the host's network may listen on any port",
    "volume/csi": "there is no CSI",
}
MIN_LOG_BYTES = 4096


def _isolators(text: str) -> tuple[str, ...]:
    known = (*ISOLATOR_CONTROLLERS, *_OTHER_ISOLATORS)
    if lacking := [name for name in names(text) if name not in (*known, *_IDLE_ISOLATORS)]:
        expected = f"expected some of {', '.join(sorted(known))}"
        causes = dict.fromkeys(_LACKING_ISOLATORS.get(name, expected) for name in lacking)
        raise ValueError(f"{', '.join(lacking)} would not be enforced: {'; '.join(causes)}")
    return names(text)


def _registry(text: str) -> str:
    if "@" in text and not text.startswith("/"):  # Tasks' errors and /flags show the registry.
        raise ValueError("expected no login in the URL; give it with --docker_config")
    return text


def parse_message(kind: str, text: str) -> Any:
    """Parse the JSON of the message that has this name. Protobuf is imported late, so that `--help` is quick."""
    from offerd.wire.codec import JSON
    from offerd.wire.proto import mesos_pb2

    return JSON.parse(getattr(mesos_pb2, kind), text.encode())


@JsonFlag
def _json_object(text: str) -> str:
    if not isinstance(json.loads(text), dict):
        raise ValueError("expected a JSON object")
    return text


@JsonFlag
def _capabilities(text: str) -> frozenset[str]:
    info = parse_message("CapabilityInfo", text)
    return frozenset(map(info.Capability.Name, info.capabilities))


@JsonFlag
def _devices(text: str) -> tuple[tuple[str, str], ...]:
    """Return each device's path, and its access in letters such as `rwm`."""
    devices = []
    for it in parse_message("DeviceWhitelist", text).allowed_devices:
        access = "r" * it.access.read + "w" * it.access.write + "m" * it.access.mknod
        if not (it.device.path.startswith("/") and access):
            raise ValueError("each device needs an absolute 'path', and one of 'read', 'write' and 'mknod'")
        devices.append((it.device.path, access))
    return tuple(devices)


def _indexes(text: str) -> tuple[int, ...]:
    return tuple(map(integer(), names(text)))


def _resolver(text: str) -> Path | None:
    if text and not text.startswith("/"):
        raise ValueError("expected the absolute path of a program; C++ modules cannot be loaded")
    return Path(text) if text else None


def _log_size(text: str) -> int:
    if (size := byte_size(text)) < MIN_LOG_BYTES:
        raise ValueError("expected a size of at least 4KB")
    return size


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RuntimeFlags(DaemonFlags):
    isolation: tuple[str, ...] = flag(
        _isolators,
        "cgroups/all,disk/du",
        "What is enforced: by default as much of this as can be; if given, all of it or the agent does not start.",
    )
    launcher: str = flag(choice("linux", "posix"), "linux", "With posix, no cgroups are used, even to end tasks.")
    cgroups_hierarchy: Path = flag(path, "/sys/fs/cgroup", "Where the cgroups to use are mounted.")
    cgroups_parent: str | None = optional(
        str, "With cgroups v2, a delegated cgroup to keep tasks in, by its path below --cgroups_hierarchy."
    )
    cgroups_enable_cfs: bool = flag(boolean, "false", "Cap each task at its cpus, even on an idle machine.")
    cgroups_limit_swap: bool = flag(boolean, "false", "Count swap towards a task's memory.")
    container_pids_limit: int = flag(integer(1, 1 << 22), "16384", "How many processes and threads a task may have.")
    enforce_container_disk_quota: bool | None = optional(
        boolean, "End a task that outgrows its disk. Unset, it is on unless --isolation or --flags_dir is given."
    )
    container_disk_watch_interval: float = flag(positive_duration, "15secs", "How often tasks' disk is measured.")
    allow_privileged: bool = flag(
        boolean, "false", "Let tasks of any user be privileged, add capabilities and devices, and share namespaces."
    )
    effective_capabilities: frozenset[str] | None = optional(
        _capabilities, 'The capabilities of a task that names none, as {"capabilities": ["NET_RAW"]}.'
    )
    bounding_capabilities: frozenset[str] | None = optional(_capabilities, "The most that a task may have, likewise.")
    allowed_devices: tuple[tuple[str, str], ...] | None = optional(
        _devices, "Devices that every task may use, as the JSON of a DeviceWhitelist."
    )
    seccomp_config_dir: Path | None = optional(path, "The folder of the seccomp profiles that tasks may name.")
    seccomp_profile_name: str | None = optional(str, "The profile in that folder for a task that names none.")
    default_container_shm_size: int | None = optional(byte_size, "The size of a task's own /dev/shm, if it sets none.")
    disallow_sharing_agent_pid_namespace: bool = flag(boolean, "false", "Refuse tasks that ask for the agent's PIDs.")
    disallow_sharing_agent_ipc_namespace: bool = flag(boolean, "false", "Refuse tasks that ask for the agent's IPC.")
    nvidia_gpu_devices: tuple[int, ...] | None = optional(_indexes, "The GPUs to offer, as nvidia-smi numbers them.")
    cdi_spec_dirs: tuple[str, ...] = flag(names, "/etc/cdi,/var/run/cdi", "Where devices' CDI specifications are.")
    network_cni_config_dir: Path | None = optional(path, "A folder with the CNI configuration of each named network.")
    network_cni_plugins_dir: str | None = optional(str, "The folders of the CNI plug-ins, separated by colons.")
    default_container_dns: str | None = optional(
        _json_object, "DNS for tasks on networks of their own, as the JSON of a ContainerDNSInfo."
    )
    secrets_dir: Path | None = optional(
        path, "Where tasks' secrets are kept, if not in secrets/ of the work directory."
    )
    secret_resolver: Path | None = optional(_resolver, "A program that prints a secret, in place of --secrets_dir.")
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
        _json_object, "Credentials for registries, as Docker's config.json.", is_secret=True
    )
    image_pull_timeout: float = flag(positive_duration, "30mins", "How long each step of pulling an image may take.")
    sandbox_directory: Path = flag(path, "/mnt/mesos/sandbox", "Where a task with an image sees its sandbox.")
    gc_delay: float = flag(duration, "1weeks", "How long a finished sandbox or unused image is kept on an empty disk.")
    gc_disk_headroom: float = flag(number(0, 1), "0.1", "The share of the disk to keep free of those.")
    disk_watch_interval: float = flag(positive_duration, "1mins", "How often those are looked at.")

    @property
    def has_defaults_of_mesos(self) -> bool:
        """Whether the flags may have been carried over from Mesos, which enforces disk and offers GPUs only if told."""
        return "isolation" in self.given or bool(self.flags_dir)

    def differences(self) -> Mapping[str, str]:
        found = dict(self.lacking)
        if idle := [name for name in self.isolation if name in _IDLE_ISOLATORS]:
            found["isolation"] = f"these isolators do nothing: {', '.join(idle)}"
        if "isolation" in self.given and "disk/du" in self.isolation and self.enforce_container_disk_quota is None:
            found["enforce_container_disk_quota"] = "it is unset, so disk/du only measures, as in Mesos"
        return found
