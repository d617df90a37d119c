"""What a container may use of the machine, from the resources and limits of its executor and its tasks."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from offerd.wire.proto import mesos_pb2 as pb

_AMOUNTS = ("cpus", "mem", "disk", "gpus")


class VolumeShare(NamedTuple):
    place: str  # The volume's path in the sandbox.
    size: float
    read_only: bool


class Allotment(NamedTuple):
    """Sizes are in megabytes. A limit is None where none was given, and may be infinite."""

    cpus: float = 0
    mem: float = 0
    disk: float = 0  # For the sandbox, without its volumes.
    gpus: float = 0
    cpus_limit: float | None = None
    mem_limit: float | None = None
    volumes: tuple[VolumeShare, ...] = ()
    role: str = ""  # The role that the resources are allocated to.
    is_disk_nominal: bool = False  # All of `disk` is a default executor's, for which Mesos demands some.


def allotment_of(resources: Iterable[pb.Resource], limits: Mapping[str, pb.Value.Scalar] | None = None) -> Allotment:
    amounts = dict.fromkeys(_AMOUNTS, 0.0)
    volumes, role = [], ""
    for resource in resources:
        role = role or resource.allocation_info.role
        if resource.name == "disk" and resource.disk.HasField("persistence"):
            volume = resource.disk.volume
            volumes.append(VolumeShare(volume.container_path, resource.scalar.value, volume.mode == pb.Volume.RO))
        elif resource.name in amounts:
            amounts[resource.name] += resource.scalar.value
    cpus_limit, mem_limit = (limits[name].value if limits and name in limits else None for name in ("cpus", "mem"))
    cpus, mem, disk, gpus = amounts.values()
    return Allotment(cpus, mem, disk, gpus, cpus_limit, mem_limit, tuple(volumes), role)


def combined(parts: Iterable[Allotment]) -> Allotment:
    """Add up an executor and its tasks. As in Mesos, a part without a limit adds its request to the joint limit."""
    parts = list(parts)
    return Allotment(
        cpus=math.fsum(part.cpus for part in parts),
        mem=math.fsum(part.mem for part in parts),
        disk=math.fsum(part.disk for part in parts),
        gpus=math.fsum(part.gpus for part in parts),
        cpus_limit=_joint_limit([(part.cpus, part.cpus_limit) for part in parts]),
        mem_limit=_joint_limit([(part.mem, part.mem_limit) for part in parts]),
        volumes=tuple(dict.fromkeys(volume for part in parts for volume in part.volumes)),
        role=next((part.role for part in parts if part.role), ""),
    )


def _joint_limit(parts: list[tuple[float, float | None]]) -> float | None:
    if all(limit is None for _, limit in parts):
        return None
    return sum(request if limit is None else limit for request, limit in parts)
