"""From `Resources` to `Resource` messages. Each is its kind's remembered bytes, followed by its amount."""

import struct
from enum import IntEnum
from functools import lru_cache

from offerd.model.kinds import Kind, Reservation
from offerd.model.ranges import Ranges
from offerd.model.resources import Amount, Resources
from offerd.model.roles import DEFAULT_ROLE
from offerd.model.scalars import UNIT
from offerd.wire.framing import field
from offerd.wire.proto import mesos_pb2 as pb

CACHED_PARTS = 1 << 16

_pack_double = struct.Struct("<d").pack
_SCALAR_HEAD = pb.Resource(scalar=pb.Value.Scalar(value=0)).SerializePartialToString()[: -len(_pack_double(0))]


class Format(IntEnum):
    """How reservations are written."""

    STACK = 0  # `reservations`: between daemons, and for frameworks with RESERVATION_REFINEMENT.
    FLAT = 1  # `role` and `reservation`: for all other frameworks.
    BOTH = 2  # For operators, whose tools may know either.


def encode_resources(resources: Resources, role: str | None = None, form: Format = Format.STACK) -> list[bytes]:
    """One encoded `Resource` for each kind, or each copy of a volume, allocated to `role` if that is given."""
    encoded = []
    for kind, amount in sorted(resources.items(), key=_order):
        if kind.unit and isinstance(amount, int):
            encoded += [encode_entry(kind, kind.unit, role, form)] * (amount // kind.unit)
        else:
            encoded.append(encode_entry(kind, amount, role, form))
    return encoded


def to_messages(resources: Resources, role: str | None = None, form: Format = Format.STACK) -> list[pb.Resource]:
    return [pb.Resource.FromString(data) for data in encode_resources(resources, role, form)]


def encode_entry(kind: Kind, amount: Amount, role: str | None = None, form: Format = Format.STACK) -> bytes:
    head = _encode_template(kind.template, role, form)
    if isinstance(amount, int):
        return head + _SCALAR_HEAD + _pack_double(amount / UNIT)
    if isinstance(amount, Ranges):
        spans = b"".join(map(_encode_span, amount.edges[::2], amount.edges[1::2]))
        return head + field(pb.Resource.RANGES_FIELD_NUMBER, spans)
    return head + field(pb.Resource.SET_FIELD_NUMBER, pb.Value.Set(item=sorted(amount)).SerializeToString())


def _order(entry: tuple[Kind, Amount]) -> tuple[object, ...]:
    return entry[0].order


@lru_cache(CACHED_PARTS)
def _encode_span(start: int, stop: int) -> bytes:
    return pb.Value.Ranges(range=[pb.Value.Range(begin=start, end=stop - 1)]).SerializeToString()


@lru_cache(CACHED_PARTS)
def _encode_template(template: bytes, role: str | None, form: Format) -> bytes:
    """Keyed by bytes and not by kind, since equal kinds may be spelled differently."""
    resource = pb.Resource.FromString(template)
    if role is not None:
        resource.allocation_info.role = role
    if form != Format.STACK and len(resource.reservations) <= 1:  # A refinement has no flat form.
        resource.role = DEFAULT_ROLE
        for reservation in resource.reservations:
            resource.role = reservation.role
            if reservation.type == Reservation.DYNAMIC:
                resource.reservation.CopyFrom(reservation)
                resource.reservation.ClearField("type")
                resource.reservation.ClearField("role")
        if form == Format.FLAT:
            del resource.reservations[:]
    return resource.SerializeToString()
