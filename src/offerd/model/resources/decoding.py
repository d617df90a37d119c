"""Decodes `Resource` messages, in either reservation format. All that Mesos refuses is refused here."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Literal, NamedTuple, TypeVar

from offerd.model.errors import InvalidError
from offerd.model.identifiers import validate_id
from offerd.model.resources.algebra import UNIT, Amount, Resources, to_thousandths
from offerd.model.resources.kinds import Kind, Reservation, Source, kind_of
from offerd.model.resources.ranges import Ranges
from offerd.model.roles import DEFAULT_ROLE, is_within, validate_role
from offerd.wire.cache import BoundedCache, cached, total_length
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.text import mend_text

MAX_PARTS = 65_536  # Ranges or items in one resource. Ports cannot fall into more than half as many.
MAX_RESOURCES = 1000  # In one executor or request, which is read in one step.

T = TypeVar("T")

_VALUE_FIELDS: dict[int, Literal["scalar", "ranges", "set"]] = {
    pb.Value.SCALAR: "scalar",
    pb.Value.RANGES: "ranges",
    pb.Value.SET: "set",
}
_kind_and_amount = itemgetter(0, 1)


class Entry(NamedTuple):
    kind: Kind
    amount: Amount
    allocated_to: str | None


def from_messages(messages: Iterable[pb.Resource]) -> Resources:
    return from_encoded(map(pb.Resource.SerializeToString, messages))


def from_encoded(encoded: Iterable[bytes]) -> Resources:
    return _lists[tuple(encoded)]


def from_entries(entries: Iterable[Entry]) -> Resources:
    return Resources.of(map(_kind_and_amount, entries))


def require_few_resources(messages: Sequence[pb.Resource]) -> None:
    if len(messages) > MAX_RESOURCES:
        raise InvalidError(f"It lists {len(messages)} resources, and the most is {MAX_RESOURCES}")


def entry_of(message: pb.Resource) -> Entry:
    return decode_entry(message.SerializeToString())


def _decode(data: bytes) -> Entry:
    """Amounts seldom repeat and the rest of a resource does, so the rest is cached separately."""
    resource = pb.Resource.FromString(data)
    if not resource.name:
        raise InvalidError("Empty resource name")
    try:
        amount = _take_amount(resource)
        kind, allocated_to = _kinds[resource.SerializeToString()]
    except InvalidError as error:
        raise InvalidError(f"Resource {mend_text(resource).name!r}: {error}") from None
    return Entry(kind.resized(amount) if kind.unit and isinstance(amount, int) else kind, amount, allocated_to)


def _decode_kind(data: bytes) -> tuple[Kind, str | None]:
    """A kind that is used whole gets a size of 1 here, and its real size from `_decode`."""
    resource = mend_text(pb.Resource.FromString(data))
    if any(map(resource.HasField, _VALUE_FIELDS.values())):
        raise _wrong_value(resource)
    allocated_to = resource.allocation_info.role if resource.HasField("allocation_info") else None
    resource.ClearField("allocation_info")
    _stack_reservations(resource)
    _check_reservations(resource)
    _check_disk(resource)
    return kind_of(resource, 1), allocated_to


decode_entry = cached(_decode, budget=2 << 20)
_kinds = BoundedCache(_decode_kind)
# Most agents are alike.
_lists: BoundedCache[tuple[bytes, ...], Resources] = BoundedCache(
    lambda key: from_entries(map(decode_entry, key)), size=total_length
)


def _take_amount(resource: pb.Resource) -> Amount:
    """Return the amount, and clear it in the message."""
    wanted = _VALUE_FIELDS.get(resource.type)
    if wanted is None:
        raise InvalidError("Unsupported resource type: use SCALAR, RANGES or SET")
    if not resource.HasField(wanted):
        raise _wrong_value(resource)
    amount = _scalar(resource) if wanted == "scalar" else _ranges(resource) if wanted == "ranges" else _set(resource)
    resource.ClearField(wanted)
    return amount


def _wrong_value(resource: pb.Resource) -> InvalidError:
    wanted = _VALUE_FIELDS[resource.type]
    return InvalidError(f"Invalid {wanted} resource: it must have '{wanted}', and no other value")


def _scalar(resource: pb.Resource) -> int:
    amount = to_thousandths(value := resource.scalar.value)
    if value and not amount:
        raise InvalidError(f"Invalid scalar resource: {value} is less than the precision of 0.001")
    if amount % UNIT and resource.name == "gpus":
        raise InvalidError("The 'gpus' resource must be an unsigned integer")
    return amount


def _ranges(resource: pb.Resource) -> Ranges:
    spans, size = [], 0
    for span in _limited(resource.ranges.range):
        first, last = span.begin, span.end
        if first > last:
            raise InvalidError("Invalid ranges resource: begin > end")
        spans.append((first, last))
        size += last - first + 1
    if (ranges := Ranges.of(spans)).size != size:
        raise InvalidError("Invalid ranges resource: overlapping ranges")
    return ranges


def _set(resource: pb.Resource) -> frozenset[str]:
    listed = _limited(mend_text(resource.set).item)
    if len(items := frozenset(listed)) != len(listed):
        raise InvalidError("Invalid set resource: duplicated elements")
    return items


def _limited(parts: Sequence[T]) -> Sequence[T]:
    if len(parts) > MAX_PARTS:
        raise InvalidError(f"A resource may have at most {MAX_PARTS} ranges or items")
    return parts[:]


def _stack_reservations(resource: pb.Resource) -> None:
    """Turn `role` and `reservation` into `reservations`. Where both formats are given, they must agree."""
    flat = _flat_reservation(resource)
    if not resource.reservations:
        resource.reservations.extend(flat)
    elif resource.HasField("role") and list(resource.reservations) != flat:
        raise InvalidError("Invalid resource format: 'role' and 'reservation' do not match 'reservations'")
    resource.ClearField("role")
    resource.ClearField("reservation")


def _flat_reservation(resource: pb.Resource) -> list[Reservation]:
    if not resource.HasField("reservation"):
        return [] if resource.role == DEFAULT_ROLE else [Reservation(type=Reservation.STATIC, role=resource.role)]
    if resource.reservation.HasField("type") or resource.reservation.HasField("role"):
        raise InvalidError("'type' and 'role' must not be set in the 'reservation' field")
    if resource.role == DEFAULT_ROLE:
        raise InvalidError('Invalid reservation: role "*" cannot be dynamically reserved')
    reservation = Reservation(type=Reservation.DYNAMIC, role=resource.role)
    reservation.MergeFrom(resource.reservation)
    return [reservation]


def _check_reservations(resource: pb.Resource) -> None:
    for reservation in resource.reservations:
        if reservation.type == Reservation.UNKNOWN or not reservation.HasField("role"):
            raise InvalidError("Invalid reservation: each needs a 'role', and the 'type' STATIC or DYNAMIC")
        if validate_role(reservation.role) == DEFAULT_ROLE:
            raise InvalidError('Invalid reservation: role "*" cannot be reserved')
    for outer, inner in pairwise(resource.reservations):
        if inner.type == Reservation.STATIC:
            raise InvalidError("Invalid refined reservation: A refined reservation cannot be STATIC")
        if inner.role == outer.role or not is_within(inner.role, outer.role):
            raise InvalidError(f"Invalid refined reservation: role '{inner.role}' is not below '{outer.role}'")
    if resource.HasField("revocable") and any(it.type == Reservation.DYNAMIC for it in resource.reservations):
        raise InvalidError("Revocable resources cannot be dynamically reserved")


def _check_disk(resource: pb.Resource) -> None:
    disk = resource.disk
    if resource.HasField("shared") and not disk.HasField("persistence"):
        raise InvalidError("Only persistent volumes can be shared")
    if not resource.HasField("disk"):
        return
    if resource.name != "disk" or resource.type != pb.Value.SCALAR:
        raise InvalidError("DiskInfo should only be set for the scalar resource 'disk'")
    if disk.HasField("source") and disk.source.type == Source.UNKNOWN:
        raise InvalidError("Unsupported 'DiskInfo.Source.Type'")
    if disk.source.type in (Source.BLOCK, Source.RAW) and (
        disk.source.HasField("path") or disk.source.HasField("mount")
    ):
        raise InvalidError("A BLOCK or RAW disk source has no 'path' or 'mount'")
    if disk.HasField("persistence"):
        _check_volume(resource)
    elif disk.HasField("volume"):
        raise InvalidError("Non-persistent volume not supported")
    elif not disk.HasField("source"):
        raise InvalidError("DiskInfo is set but empty")


def _check_volume(resource: pb.Resource) -> None:
    if resource.HasField("revocable") or not resource.reservations:
        raise InvalidError("Persistent volumes cannot be created from revocable or unreserved resources")
    if not resource.disk.HasField("volume"):
        raise InvalidError("Expecting 'volume' to be set for persistent volume")
    if resource.disk.volume.HasField("host_path"):
        raise InvalidError("Expecting 'host_path' to be unset for persistent volume")
    validate_id(resource.disk.persistence.id.encode())
