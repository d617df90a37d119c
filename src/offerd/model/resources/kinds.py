"""A kind is all that a resource is, apart from its amount and the role that it is allocated to.

`cpus` and `cpus` reserved for `web` are two kinds. Amounts of one kind add up, and those of different kinds never mix.
"""

from collections.abc import Iterable
from functools import cached_property
from weakref import WeakValueDictionary

from offerd.model.roles import DEFAULT_ROLE, is_within
from offerd.wire.proto import mesos_pb2 as pb

Reservation = pb.Resource.ReservationInfo
Source = pb.Resource.DiskInfo.Source

USUAL_SCALARS = ("cpus", "gpus", "mem", "disk")  # Mesos lists these even where there are none.

_USUAL_ORDER = {name: place for place, name in enumerate((*USUAL_SCALARS, "ports"))}


class Kind:
    """Kinds are interned, so they hash and compare by identity. Get one from `kind_of` or `plain_kind`."""

    def __init__(self, resource: pb.Resource, template: bytes, unit: int) -> None:
        self.template = template  # A Resource without an amount, in the format with a stack of reservations.
        self.name = resource.name
        self.type = resource.type
        # A volume or a mounted disk is used whole. Its size is part of its kind, and amounts are multiples of that.
        self.unit = unit
        self.roles = tuple([reservation.role for reservation in resource.reservations[:]])
        self.role = self.roles[-1] if self.roles else DEFAULT_ROLE
        self.reserved = bool(self.roles)
        self.refined = len(self.roles) > 1
        self.dynamic = self.reserved and resource.reservations[-1].type == Reservation.DYNAMIC
        self.revocable = resource.HasField("revocable")
        self.shared = resource.HasField("shared")
        self.has_disk_info = resource.HasField("disk")
        self.volume_id = resource.disk.persistence.id if resource.disk.HasField("persistence") else None
        self.reserver = resource.reservations[-1].principal if self.dynamic else ""
        self.creator = resource.disk.persistence.principal if self.has_disk_info else ""
        # Reserved resources are listed first, since some frameworks only look at the first entry of a name.
        self.order = (not self.reserved, _USUAL_ORDER.get(self.name, len(_USUAL_ORDER)), self.name, template)

    def message(self) -> pb.Resource:
        return pb.Resource.FromString(self.template)

    def allocatable_to(self, role: str) -> bool:
        return not self.reserved or is_within(role, self.role)

    def with_reservations(self, reservations: Iterable[Reservation]) -> "Kind":
        resource = self.message()
        del resource.reservations[:]
        resource.reservations.extend(reservations)
        return kind_of(resource, self.unit)

    @cached_property
    def popped(self) -> "Kind":
        """This kind without its last reservation."""
        resource = self.message()
        del resource.reservations[-1:]
        return kind_of(resource, self.unit)

    @cached_property
    def unreserved(self) -> "Kind":
        return self.with_reservations(())

    @cached_property
    def as_revocable(self) -> "Kind":
        resource = self.message()
        resource.revocable.SetInParent()
        return kind_of(resource, self.unit)

    @cached_property
    def as_non_revocable(self) -> "Kind":
        resource = self.message()
        resource.ClearField("revocable")
        return kind_of(resource, self.unit)

    @cached_property
    def without_volume(self) -> "Kind":
        """The disk that a persistent volume is made from."""
        resource = self.message()
        resource.ClearField("shared")
        resource.disk.ClearField("persistence")
        resource.disk.ClearField("volume")
        if not resource.disk.HasField("source"):
            resource.ClearField("disk")
        return kind_of(resource, self.unit)

    @cached_property
    def flat_templates(self) -> tuple[bytes, bytes]:
        """The template with `role` and `reservation` in place of the stack, and the template with both."""
        if self.refined:  # A refinement has no flat form.
            return self.template, self.template
        resource = self.message()
        resource.role = self.role
        if self.dynamic:
            resource.reservation.CopyFrom(resource.reservations[0])
            resource.reservation.ClearField("type")
            resource.reservation.ClearField("role")
        both = resource.SerializeToString()
        del resource.reservations[:]
        return resource.SerializeToString(), both

    def resized(self, size: int) -> "Kind":
        return kind_of(self.message(), size)

    def __repr__(self) -> str:
        marks = [
            f"({','.join(self.roles)})" * self.reserved,
            f"[{self.volume_id}]" * (self.volume_id is not None),
            "{REV}" * self.revocable,
            "<SHARED>" * self.shared,
        ]
        return self.name + "".join(marks)


class _LooseKind(Kind):
    """A kind with details that are kept and shown, but that Mesos ignores when it compares resources.

    Those are the order of a reservation's labels, who made a volume, and where a task wants the volume mounted.
    """

    def __init__(self, resource: pb.Resource, template: bytes, unit: int) -> None:
        super().__init__(resource, template, unit)
        identity = self.message()
        labels = []
        for reservation in identity.reservations[:]:
            labels.append(b"".join(sorted([label.SerializeToString() for label in reservation.labels.labels[:]])))
            del reservation.labels.labels[:]
        if self.volume_id is not None:
            identity.disk.ClearField("volume")
            identity.disk.persistence.ClearField("principal")
        self._identity = (identity.SerializeToString(), unit, *labels)
        self._hash = hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LooseKind) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash


_kinds: WeakValueDictionary[tuple[bytes, int], Kind] = WeakValueDictionary()


def kind_of(resource: pb.Resource, size: int = 0) -> Kind:
    """Intern a valid Resource that has no amount and no allocation. `size` counts only for what is used whole."""
    is_volume = resource.disk.HasField("persistence")
    source = resource.disk.source
    whole = is_volume or source.type in (Source.MOUNT, Source.BLOCK) or (source.type == Source.RAW and source.id)
    key = (resource.SerializeToString(), size if whole else 0)
    if (kind := _kinds.get(key)) is None:
        loose = is_volume or any(len(reservation.labels.labels) > 1 for reservation in resource.reservations)
        kind = _kinds[key] = (_LooseKind if loose else Kind)(resource, *key)
    return kind


def plain_kind(name: str, value_type: pb.Value.Type.ValueType = pb.Value.SCALAR) -> Kind:
    """Return the unreserved kind of this name."""
    return kind_of(pb.Resource(name=name, type=value_type))


CPUS, GPUS, MEM, DISK = map(plain_kind, USUAL_SCALARS)
PORTS = plain_kind("ports", pb.Value.RANGES)
