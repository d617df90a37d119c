"""The config.json that runc runs, from the task's request and the image's own configuration."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from offerd.runtime.provisioner.images import devices, seccomp
from offerd.runtime.provisioner.request import ProvisionError, RuncRequest, with_prefixes
from offerd.runtime.supervisor.protocol import User

Json = dict[str, Any]
Bind: TypeAlias = tuple[str, str, int]  # Source, target, and `os.ST_RDONLY` or 0.

DOCKER_SHM_MEGABYTES = 64
INIT_PATH = "/sbin/docker-init"
_MASKED = [
    *(f"/proc/{name}" for name in ("acpi", "kcore", "keys", "latency_stats", "sched_debug", "scsi", "timer_list")),
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
]
_READ_ONLY = [f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger")]
_SAFE = ["nosuid", "noexec", "nodev"]


def spec_of(runc: RuncRequest, config: Json, user: User, own: Sequence[Bind], volumes: Sequence[Bind] = ()) -> Json:
    """`config` is the image's, and empty without one. `own` are the agent's mounts, and `volumes` the task's."""
    confinement = runc.confinement
    kinds = {"mount": ""} | runc.namespaces
    if runc.image and runc.cgroup.startswith("/"):  # On cgroups v2. On v1, runc mounts each cgroup by itself.
        kinds["cgroup"] = ""
    hides_kernel = runc.image and not confinement.is_privileged
    spec: Json = {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": runc.is_read_only},
        "hostname": hostname_of(runc) if kinds.get("uts") == "" else "",
        "annotations": runc.labels,
        "process": _process(runc, config, user),
        "mounts": [*_system_mounts(runc), *(_bind(*bind) for bind in own)],
        "linux": {
            "namespaces": [{"type": kind, "path": path} for kind, path in kinds.items()],
            "cgroupsPath": runc.cgroup,
            "sysctl": confinement.sysctls,
            "maskedPaths": _MASKED if hides_kernel else [],
            "readonlyPaths": _READ_ONLY if hides_kernel else [],
        },
    }
    if confinement.seccomp:
        spec["linux"]["seccomp"] = seccomp.filter_of(confinement.seccomp, _named(confinement.bounding))
    devices.add(spec, runc)
    # The task's mounts come last, since runc makes a mount point as root, even inside a volume.
    targets = [target for _, target, _ in volumes]
    spec["mounts"] = [it for it in spec["mounts"] if not any(map(PurePath(it["destination"]).is_relative_to, targets))]
    add_binds(spec, volumes)
    return spec


def add_binds(spec: Json, binds: Sequence[Bind]) -> None:
    spec["mounts"] += [_bind(*bind) for bind in binds]


def hostname_of(runc: RuncRequest) -> str:
    return runc.hostname or os.uname().nodename


def arguments_of(runc: RuncRequest, config: Json) -> list[str]:
    if not runc.image:
        return runc.arguments
    entry_point, default = config.get("Entrypoint") or [], config.get("Cmd") or []
    if runc.entry_point is not None:  # As in Docker, this also drops the image's Cmd.
        entry_point, default = [runc.entry_point] * bool(runc.entry_point), []
    if runc.shell and runc.value:
        return [runc.entry_point or "/bin/sh", "-c", runc.value]
    if runc.image.is_docker:
        arguments = entry_point + ([*filter(None, [runc.value]), *runc.arguments] or default)
    elif runc.value:
        arguments = [runc.value, *runc.arguments[1:]]
    elif entry_point:
        arguments = entry_point + (runc.arguments or default)
    else:
        arguments = default and default[:1] + (runc.arguments or default[1:])
    if not arguments:
        raise ProvisionError(f"the command has no value, and '{runc.image.name}' has no Entrypoint or Cmd")
    return list(arguments)


def _process(runc: RuncRequest, config: Json, user: User) -> Json:
    confinement = runc.confinement
    from_image = dict(entry.partition("=")[::2] for entry in config.get("Env") or [])
    variables = with_prefixes(runc.defaults | from_image | runc.environment, runc.prefixes)
    uid, gid, groups = user
    chosen = _named(confinement.effective or ())
    held = _named(confinement.bounding) if confinement.effective is None and not uid else chosen
    passed_on = chosen if uid else []  # Only by these two sets does another user than root keep any across `exec`.
    return {
        "user": {"uid": uid, "gid": gid, "additionalGids": groups[:]},
        "args": [INIT_PATH, "--"] * bool(runc.init) + arguments_of(runc, config),
        "env": [f"{name}={value}" for name, value in variables.items()],
        "cwd": _working_directory(runc, config),
        "capabilities": {"bounding": _named(confinement.bounding), "effective": held, "permitted": held}
        | {"inheritable": passed_on, "ambient": passed_on},
        "rlimits": [
            {"type": f"RLIMIT_{name}", "soft": soft % 2**64, "hard": hard % 2**64}
            for name, (soft, hard) in runc.rlimits.items()
        ],
        **({"oomScoreAdj": runc.oom_score} if runc.oom_score else {}),
        "noNewPrivileges": confinement.no_new_privileges,
    }


def _working_directory(runc: RuncRequest, config: Json) -> str:
    if not runc.image:
        return "/"  # The command itself changes to the sandbox.
    sandbox = runc.settings.sandbox_directory
    if runc.working_directory:
        return str(Path(sandbox, runc.working_directory))
    return str("/" / Path(config.get("WorkingDir") or ("" if runc.image.is_docker else sandbox)))


def _named(capabilities: Sequence[str]) -> list[str]:
    return [f"CAP_{name}" for name in capabilities]


def _system_mounts(runc: RuncRequest) -> Iterator[Json]:
    if runc.image or "pid" in runc.namespaces:
        yield _mount("/proc", "proc", _SAFE)
    if runc.image:
        access = "rw" if runc.confinement.is_privileged else "ro"
        yield _tmpfs("/dev", ["nosuid", "mode=755", "size=65536k"])
        yield _mount("/dev/pts", "devpts", ["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"])
        yield _mount("/dev/mqueue", "mqueue", _SAFE)
        yield _mount("/sys", "sysfs", [*_SAFE, access])
        yield _mount("/sys/fs/cgroup", "cgroup", [*_SAFE, access])
    else:  # Given this mount, runc makes no devices.
        yield _bind("/dev", "/dev", 0)
    if runc.init:
        yield _bind(runc.init, INIT_PATH, os.ST_RDONLY)
    if runc.namespaces.get("ipc") == "":
        size = runc.shm_megabytes or DOCKER_SHM_MEGABYTES * bool(runc.image and runc.image.is_docker)
        yield _tmpfs("/dev/shm", [*_SAFE, "mode=1777", *[f"size={size}m"] * bool(size)])
    elif "ipc" not in runc.namespaces and runc.image:
        yield _bind("/dev/shm", "/dev/shm", 0)


def _mount(target: str, kind: str, options: list[str]) -> Json:
    return {"destination": target, "type": kind, "source": kind, "options": options}


def _tmpfs(target: str, options: list[str]) -> Json:
    return _mount(target, "tmpfs", options)


def _bind(source: str, target: str, flags: int) -> Json:
    options = ["rbind", *["ro"] * bool(flags & os.ST_RDONLY)]
    return {"destination": target, "type": "bind", "source": source, "options": options}
