"""What the operator has chosen for the runtime."""

from dataclasses import dataclass, field
from pathlib import Path

from offerd.runtime.network.settings import NetworkSettings
from offerd.runtime.provisioner.request import FetchSettings, ImageSettings, SecretSettings


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings:
    work_dir: Path
    open_files: tuple[int, int]  # The RLIMIT_NOFILE that tasks get. The agent raises its own.
    mem: float  # The agent's whole memory, in megabytes.
    hierarchy: str  # Where cgroups are mounted. Empty for none.
    cgroups_parent: str = ""  # On v2, the delegated cgroup that holds the supervisor and the tasks.
    controllers: frozenset[str]  # Those of "cpu", "memory" and "pids" that should limit tasks.
    requires_controllers: bool  # The operator has named the controllers, so the agent does not start without them.
    caps_cpus: bool
    caps_swap: bool
    max_pids: int
    user_pids: int  # The RLIMIT_NPROC of tasks that run as the agent's user and so share its count. 0 to leave it.
    enforces_disk: bool
    disk_watch_interval: float
    log_bytes: int  # 0 for logs that are not rotated.
    log_files: int
    gc_delay: float
    gc_headroom: float
    gc_interval: float
    fetch: FetchSettings
    images: ImageSettings
    secrets: SecretSettings
    network: NetworkSettings = field(default_factory=NetworkSettings)
    isolators: frozenset[str] = frozenset()  # The names in --isolation.
    enforces_executor_disk: bool = False  # Also for a task group whose only disk is that of its default executor.
    allows_privileged: bool = False  # Tasks of any user may have what those of root may.
    effective_capabilities: frozenset[str] | None = None  # Named without `CAP_`.
    bounding_capabilities: frozenset[str] | None = None
    allowed_devices: tuple[tuple[str, str], ...] = ()  # Each path, with some of "rwm".
    seccomp_dir: str = ""
    seccomp_profile: str = ""  # The name of the default profile in that directory.
    default_shm_bytes: int = 0
    forbids_host_pids: bool = False
    forbids_host_ipc: bool = False
    cdi_dirs: tuple[str, ...] = ("/etc/cdi", "/var/run/cdi")
