"""Builds the machine's side of an agent from its flags."""

import os
import resource
from pathlib import Path

from offerd.daemons.agent.runtime_flags import GPU_ISOLATOR, ISOLATOR_CONTROLLERS, RuntimeFlags
from offerd.daemons.flags.sources import NATIVE_LIBRARY_VARIABLES
from offerd.model.errors import InvalidError
from offerd.model.resources.text_forms import parse_resource_entries
from offerd.runtime.detection import agent_resources
from offerd.runtime.host import LinuxHost
from offerd.runtime.isolation import gpus
from offerd.runtime.isolation.limits import PIDS_MAX_SHARE
from offerd.runtime.isolation.usage import pids_of_user
from offerd.runtime.network.settings import settings_from
from offerd.runtime.provisioner.request import FetchSettings, ImageSettings, SecretSettings
from offerd.runtime.settings import RuntimeSettings

MAX_GPUS = 4096
_LIBMESOS = [Path(folder, "libmesos.so") for folder in ("/usr/lib", "/usr/lib64", "/usr/local/lib")]


def build_host(flags: RuntimeFlags, resources: str, default_role: str) -> LinuxHost:
    """Make the real `Host`. Call this before the daemon raises its limit on open files, or opens its store."""
    declared = [it.amount for it in parse_resource_entries(resources, default_role) if it.kind.name == "gpus"]
    thousandths = sum(amount for amount in declared if isinstance(amount, int))
    if thousandths % 1000 or thousandths > MAX_GPUS * 1000:
        raise InvalidError(f"Bad --resources: gpus must be a whole number, of at most {MAX_GPUS}.")
    may_offer = GPU_ISOLATOR in flags.isolation or not flags.has_defaults_of_mesos
    detected = gpus.detect() if thousandths or (may_offer and not declared) else []
    # The work directory may not exist yet, and only the disk's size depends on it.
    mem = agent_resources(resources, default_role, Path("/")).quantities.get("mem", 0) / 1000
    chosen = flags.nvidia_gpu_devices or ()
    offered = thousandths // 1000 if declared else len(detected)
    return LinuxHost(runtime_settings(flags, mem), gpus.Gpus(detected, offered, chosen))


def native_library_variables() -> dict[str, str]:
    """Tell tasks where libmesos is, as Mesos's agent does. Executors on Apache's own drivers load it."""
    installed = next((str(file) for file in _LIBMESOS if file.exists()), "")
    return {name: file for name in NATIVE_LIBRARY_VARIABLES if (file := os.environ.get(name, installed))}


def runtime_settings(flags: RuntimeFlags, mem: float) -> RuntimeSettings:
    asks_disk = flags.enforce_container_disk_quota
    controllers = frozenset(name for isolator in flags.isolation for name in ISOLATOR_CONTROLLERS.get(isolator, ()))
    return RuntimeSettings(
        work_dir=flags.work_dir,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE),
        mem=mem,
        hierarchy=str(flags.cgroups_hierarchy) if flags.launcher == "linux" else "",
        cgroups_parent=flags.cgroups_parent or "",
        controllers=controllers,
        requires_controllers="isolation" in flags.given or flags.cgroups_enable_cfs or flags.cgroups_limit_swap,
        caps_cpus=flags.cgroups_enable_cfs,
        caps_swap=flags.cgroups_limit_swap,
        max_pids=flags.container_pids_limit,
        user_pids=int(pids_of_user() * PIDS_MAX_SHARE) if os.geteuid() and "pids" in controllers else 0,
        enforces_disk=not flags.has_defaults_of_mesos if asks_disk is None else asks_disk,
        enforces_executor_disk=bool(asks_disk),
        disk_watch_interval=flags.container_disk_watch_interval,
        log_bytes=flags.container_log_max_size or 0,
        log_files=flags.container_log_max_files,
        gc_delay=flags.gc_delay,
        gc_headroom=flags.gc_disk_headroom,
        gc_interval=flags.disk_watch_interval,
        isolators=frozenset(flags.isolation),
        allows_privileged=flags.allow_privileged,
        effective_capabilities=flags.effective_capabilities,
        bounding_capabilities=flags.bounding_capabilities,
        allowed_devices=flags.allowed_devices or (),
        seccomp_dir=str(flags.seccomp_config_dir or ""),
        seccomp_profile=flags.seccomp_profile_name or "",
        default_shm_bytes=flags.default_container_shm_size or 0,
        forbids_host_pids=flags.disallow_sharing_agent_pid_namespace,
        forbids_host_ipc=flags.disallow_sharing_agent_ipc_namespace,
        cdi_dirs=flags.cdi_spec_dirs,
        network=settings_from(flags.network_cni_config_dir, flags.network_cni_plugins_dir, flags.default_container_dns),
        fetch=FetchSettings(
            cache_dir=str(flags.fetcher_cache_dir or flags.work_dir / "fetch"),
            cache_bytes=flags.fetcher_cache_size,
            stall_timeout=flags.fetcher_stall_timeout,
            timeout=flags.fetcher_timeout,
            frameworks_home=str(flags.frameworks_home or ""),
        ),
        secrets=SecretSettings(str(flags.secrets_dir or flags.work_dir / "secrets"), str(flags.secret_resolver or "")),
        images=ImageSettings(
            store=str(flags.work_dir / "images"),
            registry=flags.docker_registry or "",
            docker_config=flags.docker_config or "",
            pull_timeout=flags.image_pull_timeout,
            sandbox_directory=str(flags.sandbox_directory),
        ),
    )
