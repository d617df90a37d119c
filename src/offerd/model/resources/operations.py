"""What each offer operation does to resources. Master and agent apply the same conversion, so their totals agree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from offerd.model.errors import InvalidError, UnsupportedError
from offerd.model.resources.algebra import Resources, to_thousandths
from offerd.model.resources.decoding import Entry, entry_of, from_entries
from offerd.model.resources.kinds import Kind, Source, kind_of
from offerd.wire.framing import is_repeated
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps, finish

Operation = pb.Offer.Operation
Entries: TypeAlias = defaultdict[str, list[Entry]]  # By the name of their field.

# Where the details of each type of operation hold resources.
_RESOURCE_FIELDS: dict[Any, list[tuple[str, bool]]] = {
    field: [
        (it.name, is_repeated(it))
        for it in (field.message_type.fields if field.message_type else ())
        if it.message_type is pb.Resource.DESCRIPTOR
    ]
    for field in Operation.DESCRIPTOR.fields
}


class Conversion(NamedTuple):
    consumed: Resources
    converted: Resources

    def apply(self, resources: Resources) -> Resources:
        """Raises `ShortfallError` if what is consumed is not there."""
        return resources - self.consumed + self.converted


def as_reserved(resources: Resources, role: str, principal: str, labels: Mapping[str, str] | None = None) -> Resources:
    """The resources with one more dynamic reservation, on top of those that they have."""
    info = pb.Resource.ReservationInfo
    reservation = info(type=info.DYNAMIC, role=role, principal=principal or None)
    for key, value in (labels or {}).items():
        reservation.labels.labels.add(key=key, value=value)
    return resources.map_kinds(lambda kind: kind.with_reservations([*kind.message().reservations, reservation]))


def as_volume(disk: Kind, size: int, volume_id: str, path: str, principal: str) -> Resources:
    """A persistent volume on this disk. `size` is in thousandths of a megabyte."""
    resource = disk.message()
    resource.disk.persistence.CopyFrom(pb.Resource.DiskInfo.Persistence(id=volume_id, principal=principal or None))
    resource.disk.volume.CopyFrom(pb.Volume(container_path=path, mode=pb.Volume.RW))
    return Resources.of([(kind_of(resource, size), size)])


def decode_operation(operation: Operation) -> Steps[Entries]:
    """Do the slow part of `conversion_of` in steps. The entries are in the order of `resources_in`."""
    entries: Entries = defaultdict(list)
    for name, resource in _named_resources(operation):
        entries[name].append(entry := entry_of(resource))
        if entry.kind.reserved:  # These two lookups fill the kind's caches, so that `conversion_of` is quick.
            _as_declared(entry.kind)
        if operation.reserve.source:
            _ = entry.kind.unreserved
        yield None
    return entries


def conversion_of(operation: Operation, entries: Entries | None = None) -> Conversion:
    """Raises `InvalidError` if the operation is unsound in itself, whoever asks for it and on whichever agent."""
    if entries is None:
        entries = finish(decode_operation(operation))
    match operation.type:
        case Operation.RESERVE:
            conversion = _reserve(entries)
        case Operation.UNRESERVE:
            conversion = _unreserve(from_entries(entries["resources"]))
        case Operation.CREATE:
            volumes = _volumes(operation.create.volumes, entries["volumes"])
            conversion = Conversion(volumes.map_kinds(lambda kind: kind.without_volume), volumes)
        case Operation.DESTROY:
            volumes = _volumes(operation.destroy.volumes, entries["volumes"])
            conversion = Conversion(volumes, volumes.map_kinds(lambda kind: kind.without_volume))
        case Operation.GROW_VOLUME:
            conversion = _grow(operation.grow_volume)
        case Operation.SHRINK_VOLUME:
            conversion = _shrink(operation.shrink_volume)
        case Operation.CREATE_DISK | Operation.DESTROY_DISK:
            raise UnsupportedError("CREATE_DISK and DESTROY_DISK need resource providers, which offerd does not have")
        case _:
            raise InvalidError("Unknown offer operation")
    if not conversion.consumed:
        raise InvalidError(f"The {Operation.Type.Name(operation.type)} operation names no resources")
    return conversion


def resources_in(operation: Operation) -> Iterator[pb.Resource]:
    return map(itemgetter(1), _named_resources(operation))


def _named_resources(operation: Operation) -> Iterator[tuple[str, pb.Resource]]:
    for field, details in operation.ListFields():
        for name, is_list in _RESOURCE_FIELDS[field]:
            if is_list:
                yield from zip(repeat(name), getattr(details, name)[:])
            elif details.HasField(name):
                yield name, getattr(details, name)


def needs_checkpoint(kind: Kind) -> bool:
    """Whether an operation made this kind, so that the agent must store it."""
    return kind.dynamic or kind.volume_id is not None


def apply_checkpointed(declared: Resources, checkpointed: Resources) -> Resources:
    """Return an agent's total: what its flags declare, with its dynamic reservations and volumes made again."""
    return Conversion(checkpointed.map_kinds(_as_declared), checkpointed).apply(declared) if checkpointed else declared


def check_unique_volumes(resources: Resources) -> None:
    """A volume's ID is unique within its role, and only a shared volume can be held twice."""
    seen = set()
    for kind, amount in resources.scalars.items():
        if kind.volume_id is not None:
            if (kind.role, kind.volume_id) in seen or (amount > kind.unit and not kind.shared):
                raise InvalidError(f"Persistence ID '{kind.volume_id}' is not unique")
            seen.add((kind.role, kind.volume_id))


def _as_declared(kind: Kind) -> Kind:
    if kind.volume_id is not None:
        kind = kind.without_volume
    while kind.dynamic:
        kind = kind.popped
    return kind


def _check_dynamic(resources: Resources) -> None:
    for kind in resources.kinds():
        if not kind.dynamic:
            raise InvalidError(f"Resource {kind} is not dynamically reserved")


def _reserve(entries: Entries) -> Conversion:
    target = from_entries(entries["resources"])
    _check_dynamic(target)
    if not entries["source"]:
        return Conversion(target.map_kinds(lambda kind: kind.popped), target)
    source = from_entries(entries["source"])
    if any(len({kind.roles for kind in side.kinds()}) > 1 for side in (source, target)):
        raise InvalidError("Mixed reservations are not supported in 'source' or 'resources'")
    if source.map_kinds(lambda kind: kind.unreserved) != target.map_kinds(lambda kind: kind.unreserved):
        raise InvalidError(f"Source and target resources should refer to identical quantities: {source} vs. {target}")
    if source.map_kinds(_as_declared) != target.map_kinds(_as_declared):
        raise InvalidError(f"A static reservation cannot be changed: {source} vs. {target}")
    return Conversion(source, target)


def _unreserve(resources: Resources) -> Conversion:
    _check_dynamic(resources)
    for kind in resources.scalars:
        if kind.volume_id is not None:
            raise InvalidError(f"The persistent volume {kind} cannot be unreserved; destroy it first")
    return Conversion(resources, resources.map_kinds(lambda kind: kind.popped))


def _check_writable_volume(message: pb.Resource) -> None:
    if not message.disk.HasField("persistence"):
        raise InvalidError(f"Not a persistent volume: resource '{message.name}' has no 'disk.persistence'")
    if message.disk.volume.mode == pb.Volume.RO:
        raise InvalidError("Read-only persistent volume not supported")


def _volumes(messages: Iterable[pb.Resource], entries: list[Entry]) -> Resources:
    for message in messages:
        _check_writable_volume(message)
    volumes = from_entries(entries)
    if any(amount > kind.unit for kind, amount in volumes.scalars.items()):
        raise InvalidError("A persistent volume is listed twice")
    return volumes


def _resizable(message: pb.Resource) -> Kind:
    _check_writable_volume(message)
    kind = entry_of(message).kind
    if kind.shared or message.disk.source.type == Source.MOUNT:
        raise InvalidError("A shared volume, or one on a MOUNT disk, cannot be resized")
    return kind


def _grow(grow: Operation.GrowVolume) -> Conversion:
    volume = _resizable(grow.volume)
    disk, added, _ = entry_of(grow.addition)
    if disk != volume.without_volume or not isinstance(added, int):
        raise InvalidError("Incompatible resources in the 'GrowVolume.volume' and 'GrowVolume.addition' fields")
    if not added:
        raise InvalidError("The size of 'GrowVolume.addition' field must be greater than zero")
    size = volume.unit + added
    return Conversion(Resources.of([(volume, volume.unit), (disk, added)]), Resources({volume.resized(size): size}))


def _shrink(shrink: Operation.ShrinkVolume) -> Conversion:
    volume = _resizable(shrink.volume)
    freed = to_thousandths(shrink.subtract.value)
    if not 0 < freed < volume.unit:
        raise InvalidError("'ShrinkVolume.subtract' must be greater than zero, and smaller than the volume")
    size = volume.unit - freed
    return Conversion(
        Resources({volume: volume.unit}), Resources({volume.resized(size): size, volume.without_volume: freed})
    )
