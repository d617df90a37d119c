"""A container's devices, and what its GPUs need by the Container Device Interface (CDI).

NVIDIA's toolkit writes a CDI specification, which lists the devices, the driver's libraries and the hooks that make the
image's loader find those. It is read at each launch, since an upgrade of the driver changes it.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from offerd.runtime.provisioner.request import Device, ProvisionError, RuncRequest

Json = dict[str, Any]

GPU_KIND = "nvidia.com/gpu"
_DECODERS = {".json": msgspec.json.decode, ".yaml": msgspec.yaml.decode}
_MADE_BY_RUNC = ("pts", "shm", "mqueue", "console", "ptmx")


def add(spec: Json, runc: RuncRequest) -> None:
    """Give the container its devices. Without an image it sees all of the host's, and may open only these."""
    devices = [Device(path, f"/dev/{Path(path).name}", "rw") for path in runc.devices] + runc.confinement.devices
    if runc.confinement.is_privileged:
        devices += [Device(it, it, "rwm") for it in map(str, _devices_below(Path("/dev"), _MADE_BY_RUNC))]
    for edits in _gpu_edits(runc) if runc.image and runc.gpus else ():
        devices += _apply(edits, spec)
    nodes = {node["path"]: (node, device.access) for device in devices for node in _nodes(device)}
    rules = [{"allow": not runc.confinement.limits_devices, "access": "rwm"}]
    if runc.confinement.limits_devices:
        numbers = ("type", "major", "minor")
        rules += [
            {"allow": True, "access": access} | {it: node[it] for it in numbers} for node, access in nodes.values()
        ]
    spec["linux"]["resources"] = {"devices": rules}
    spec["linux"]["devices"] = [node for node, _ in nodes.values()] if runc.image else []


def _nodes(device: Device) -> list[Json]:
    """As in Docker, a directory stands for the devices in it."""
    source = Path(device.source)
    paths = list(_devices_below(source)) if source.is_dir() else [source] * _is_device(source)
    if not paths:
        raise ProvisionError(f"there is no device at {source}")
    return [_node(path, Path(device.target, path.relative_to(source))) for path in paths]


def _node(source: Path, target: Path) -> Json:
    status = source.stat()
    kind = "b" if stat.S_ISBLK(status.st_mode) else "c"
    number = {"type": kind, "major": os.major(status.st_rdev), "minor": os.minor(status.st_rdev)}
    return number | {
        "path": str(target),
        "fileMode": status.st_mode & 0o777,
        "uid": status.st_uid,
        "gid": status.st_gid,
    }


def _is_device(path: Path) -> bool:
    return path.is_char_device() or path.is_block_device()


def _devices_below(directory: Path, skipped: Sequence[str] = ()) -> Iterator[Path]:
    for path in directory.iterdir():
        if path.name not in skipped and not path.is_symlink():
            yield from _devices_below(path) if path.is_dir() else [path] * _is_device(path)


def _gpu_edits(runc: RuncRequest) -> list[Json]:
    """The edits for the container's GPUs, each after those that its specification has for all of them."""
    known: dict[str, list[Json]] = {}
    for path in (path for directory in runc.cdi_dirs for path in sorted(Path(directory).glob("*"))):
        try:
            found = _DECODERS[path.suffix](path.read_bytes()) if path.suffix in _DECODERS else {}
            for device in found["devices"] if found.get("kind") == GPU_KIND else ():  # A later directory wins.
                known[str(device["name"])] = [found.get("containerEdits") or {}, device["containerEdits"]]
        except (msgspec.DecodeError, AttributeError, KeyError, TypeError) as error:
            raise ProvisionError(f"{path} is not a CDI specification: {error}") from None
    if not known:
        remedy = "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` on the agent"
        os.write(2, f"offerd: This container has its GPUs but not their driver's libraries; {remedy}.\n".encode())
        return []
    edits: list[Json] = []
    for names in runc.gpus:
        if not (name := next(filter(known.__contains__, names), None)):
            raise ProvisionError(f"the CDI specifications in {', '.join(runc.cdi_dirs)} lack the GPU {names[0]}")
        edits += [it for it in known[name] if it not in edits]
    return edits


def _apply(edits: Json, spec: Json) -> list[Device]:
    """Apply all but the devices, and return those."""
    process = spec["process"]
    try:
        replaced = {entry.partition("=")[0] for entry in edits.get("env", ())}
        process["env"] = [it for it in process["env"] if it.partition("=")[0] not in replaced] + edits.get("env", [])
        process["user"]["additionalGids"] += edits.get("additionalGids", ())
        for it in edits.get("mounts", ()):
            mount = {"source": it["hostPath"], "destination": it["containerPath"], "options": it.get("options")}
            spec["mounts"].append(mount | {"type": it.get("type", "bind")})
        for hook in edits.get("hooks", ()):
            spec.setdefault("hooks", {}).setdefault(hook["hookName"], []).append(hook)
        nodes = edits.get("deviceNodes", ())
        return [Device(it.get("hostPath", it["path"]), it["path"], it.get("permissions", "rwm")) for it in nodes]
    except (AttributeError, KeyError, TypeError) as error:
        raise ProvisionError(f"the CDI specification of {GPU_KIND} has bad containerEdits: {error!r}") from None
