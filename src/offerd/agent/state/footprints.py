"""Resources as a process occupies them on the machine, for finding whether a launch clashes with a dying process."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import Any

from offerd.agent.host import Volume
from offerd.model.resources.algebra import Resources
from offerd.model.resources.kinds import Kind, Source
from offerd.model.resources.ranges import Ranges
from offerd.wire.proto import mesos_pb2 as pb

_NOT_WAITED_FOR = ("cpus", "disk")  # Processors are shared by weight, and a sandbox's files outlast its process.


def disk_root(kind: Kind) -> str:
    source = kind.message().disk.source
    return source.mount.root or source.path.root


def volume_of(kind: Kind) -> Volume:
    return Volume(kind.role, kind.volume_id or "", disk_root(kind), kind.message().disk.source.type == Source.MOUNT)


def volumes_in(resources: Resources) -> set[Volume]:
    return {volume_of(kind) for kind in resources.scalars if kind.volume_id is not None}


def is_exclusive(kind: Kind) -> bool:
    """Whether two processes cannot share this resource: a volume, a GPU, or ports and other ranges and sets."""
    return kind.type != pb.Value.SCALAR or kind.volume_id is not None or kind.name == "gpus"


def directory_of(volume: Volume) -> Volume:
    """A key that is equal for volumes with the same directory, as all that are ever made on one MOUNT disk have."""
    return volume._replace(role="", id="") if volume.fills_disk else volume


@dataclass(slots=True)
class Footprint:
    """Resources by name. Reservations are left out, since they may change while a process dies."""

    members: dict[tuple[str, int], Any] = field(default_factory=dict)  # Ports, and other ranges and sets.
    amounts: dict[str, int] = field(default_factory=dict)  # GPUs, memory, and the operator's own scalars.
    directories: set[Volume] = field(default_factory=set)
    shared_directories: set[Volume] = field(default_factory=set)

    @classmethod
    def of(cls, resources: Resources) -> "Footprint":
        footprint = cls()
        for kind, members in resources.members.items():
            key = kind.name, kind.type
            footprint.members[key] = footprint.members[key] | members if key in footprint.members else members
        for kind, amount in resources.scalars.items():
            if kind.volume_id is not None:
                directories = footprint.shared_directories if kind.shared else footprint.directories
                directories.add(directory_of(volume_of(kind)))
            elif kind.name not in _NOT_WAITED_FOR:
                footprint.amounts[kind.name] = footprint.amounts.get(kind.name, 0) + amount
        return footprint

    @property
    def all_directories(self) -> set[Volume]:
        return self.directories | self.shared_directories

    def overlaps(self, other: "Footprint") -> bool:
        """Whether the two share a port or a directory. Whether amounts fit depends on all that runs."""
        return not self.directories.isdisjoint(other.directories) or any(
            key in other.members and _meet(members, other.members[key]) for key, members in self.members.items()
        )


def _meet(few: Any, many: Any) -> bool:
    """Whether two sets or ranges intersect. This does not iterate over `many`, the ports of all dying processes."""
    if not isinstance(few, Ranges):
        return not few.isdisjoint(many)
    edges = many.edges
    return any(start in many or bisect_right(edges, start) < bisect_left(edges, stop) for start, stop in few.pairs())
