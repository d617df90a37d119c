"""What resources become when they are reserved, or made a volume. A framework and an operator ask for the same."""

from collections.abc import Mapping

from offerd.model.resources.algebra import Resources
from offerd.model.resources.kinds import Kind, Reservation, kind_of
from offerd.wire.proto import mesos_pb2 as pb


def as_reserved(resources: Resources, role: str, principal: str, labels: Mapping[str, str] | None = None) -> Resources:
    """On top of the reservations that they have."""
    reservation = Reservation(type=Reservation.DYNAMIC, role=role, principal=principal or None)
    for key, value in (labels or {}).items():
        reservation.labels.labels.add(key=key, value=value)
    return resources.map_kinds(lambda kind: kind.with_reservations([*kind.message().reservations, reservation]))


def as_volume(disk: Kind, size: int, volume_id: str, path: str, principal: str) -> Resources:
    """`size` is in thousandths of a megabyte."""
    resource = disk.message()
    resource.disk.persistence.CopyFrom(pb.Resource.DiskInfo.Persistence(id=volume_id, principal=principal or None))
    resource.disk.volume.CopyFrom(pb.Volume(container_path=path, mode=pb.Volume.RW))
    return Resources.of([(kind_of(resource, size), size)])
