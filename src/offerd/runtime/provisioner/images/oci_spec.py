"""The config.json that runc runs, from the task's request and the image's own configuration."""

import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from offerd.runtime.provisioner.request import ProvisionError, ProvisionRequest, RuncRequest

Json = dict[str, Any]

DEFAULT_SHM_MEGABYTES = 64
# What Docker leaves to root in a container, but for raw sockets: the network is the host's.
_FILE_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETFCAP")
_PROCESS_CAPABILITIES = ("AUDIT_WRITE", "KILL", "NET_BIND_SERVICE", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT")
_CAPABILITIES = [f"CAP_{name}" for name in sorted(_FILE_CAPABILITIES + _PROCESS_CAPABILITIES)]
_HOST_FILES = ("/etc/hosts", "/etc/resolv.conf")
_MASKED = [
    *(f"/proc/{name}" for name in ("acpi", "kcore", "keys", "latency_stats", "sched_debug", "scsi", "timer_list")),
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
]
_READ_ONLY = [f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger")]
_SAFE = ["nosuid", "noexec", "nodev"]


def spec_of(request: ProvisionRequest, runc: RuncRequest, config: Json, binds: Sequence[tuple[str, str, int]]) -> Json:
    """`binds` are the source, the target and the flags of the sandbox and of each volume, outermost first."""
    devices = [_device(path) for path in runc.devices]
    allowed = [{"allow": True, "access": "rw"} | {k: it[k] for k in ("type", "major", "minor")} for it in devices]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "hostname": runc.hostname or socket.gethostname(),
        "annotations": runc.labels,
        "process": _process(request, runc, config),
        "mounts": [*_system_mounts(runc), *(_bind(*bind) for bind in binds)],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")],
            "cgroupsPath": runc.cgroup,
            "devices": devices,
            "resources": {"devices": [{"allow": False, "access": "rwm"}, *allowed]},
            "maskedPaths": _MASKED,
            "readonlyPaths": _READ_ONLY,
        },
    }


def user_of(request: ProvisionRequest, runc: RuncRequest, config: Json) -> Json:
    """The image's user stands in for root, unless the command names root."""
    if request.user:
        return dict(zip(("uid", "gid", "additionalGids"), request.user, strict=True))
    return {"uid": 0, "gid": 0} if runc.names_user else config["ResolvedUser"]


def arguments_of(runc: RuncRequest, config: Json) -> list[str]:
    entry_point, default = config.get("Entrypoint") or [], config.get("Cmd") or []
    if runc.shell and runc.value:
        return ["/bin/sh", "-c", runc.value]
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


def _process(request: ProvisionRequest, runc: RuncRequest, config: Json) -> Json:
    from_image = dict(entry.partition("=")[::2] for entry in config.get("Env") or [])
    variables = runc.defaults | from_image | runc.environment
    user = user_of(request, runc, config)
    default_directory = "" if runc.image.is_docker else runc.settings.sandbox_directory
    held = [] if user["uid"] else _CAPABILITIES
    return {
        "user": user,
        "args": arguments_of(runc, config),
        "env": [f"{name}={value}" for name, value in variables.items()],
        "cwd": str("/" / Path(config.get("WorkingDir") or default_directory)),
        "capabilities": {"bounding": _CAPABILITIES, "effective": held, "permitted": held},
        "rlimits": [
            {"type": f"RLIMIT_{name}", "soft": soft % 2**64, "hard": hard % 2**64}
            for name, (soft, hard) in runc.rlimits.items()
        ],
        **({"oomScoreAdj": runc.oom_score} if runc.oom_score else {}),
        # Otherwise any user could become root, by bringing an image with a set-user-ID program.
        "noNewPrivileges": request.user is not None,
    }


def _system_mounts(runc: RuncRequest) -> Iterator[Json]:
    for target, kind, options in (
        ("/proc", "proc", _SAFE),
        ("/dev", "tmpfs", ["nosuid", "mode=755", "size=65536k"]),
        ("/dev/pts", "devpts", ["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"]),
        ("/dev/shm", "tmpfs", [*_SAFE, "mode=1777", f"size={runc.shm_megabytes or DEFAULT_SHM_MEGABYTES}m"]),
        ("/dev/mqueue", "mqueue", _SAFE),
        ("/sys", "sysfs", [*_SAFE, "ro"]),
    ):
        yield {"destination": target, "type": kind, "source": kind, "options": options}
    yield from (_bind(path, path, os.ST_RDONLY) for path in _HOST_FILES if Path(path).exists())


def _bind(source: str, target: str, flags: int) -> Json:
    options = ["bind", "ro"] if flags & os.ST_RDONLY else ["rbind"]
    return {"destination": target, "type": "bind", "source": source, "options": options}


def _device(path: str) -> Json:
    number = Path(path).stat().st_rdev
    return {
        "path": f"/dev/{Path(path).name}",
        "type": "c",
        "major": os.major(number),
        "minor": os.minor(number),
        "fileMode": 0o666,
    }
