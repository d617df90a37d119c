"""Encodes `Resources` as `Resource` messages. Each message is its kind's cached bytes, followed by its amount."""

import struct
from enum import IntEnum
from operator import attrgetter
from typing import Any

from offerd.model.resources.algebra import UNIT, Amount, Members, Resources
from offerd.model.resources.kinds import Kind
from offerd.model.resources.ranges import Ranges
from offerd.wire.cache import cached, no_size
from offerd.wire.framing import field, varint
from offerd.wire.proto import mesos_pb2 as pb

MANY_SPANS = 2000  # More would only push each other out of the cache.

_RANGES, _RANGE = pb.Resource.RANGES_FIELD_NUMBER, pb.Value.Ranges.RANGE_FIELD_NUMBER
_BEGIN, _END = (it.SerializePartialToString()[:-1] for it in (pb.Value.Range(begin=0), pb.Value.Range(end=0)))
_SCALAR_HEAD = pb.Resource(scalar=pb.Value.Scalar(value=0)).SerializePartialToString()[: -struct.calcsize("d")]
_pack_scalar = struct.Struct(f"<{len(_SCALAR_HEAD)}sd").pack
_order = attrgetter("order")


class Format(IntEnum):
    """How reservations are written."""

    STACK = 0  # `reservations`: between daemons, and for frameworks with RESERVATION_REFINEMENT.
    FLAT = 1  # `role` and `reservation`: for all other frameworks.
    BOTH = 2  # For operators, whose tools may know either.


def encode_resources(resources: Resources, role: str | None = None, form: Format = Format.STACK) -> list[bytes]:
    """Encode one `Resource` for each kind, or each copy of a volume, allocated to `role` if that is given."""
    encoded, allocation, scalars, members = [], allocation_field(role), resources.scalars, resources.members
    for kind in sorted([*scalars, *members], key=_order):
        head = kind.flat_templates[form - 1] if form else kind.template
        if kind in members:
            encoded.append(head + _encode_members(members[kind]) + allocation)
        elif kind.unit:
            encoded += [head + _pack_scalar(_SCALAR_HEAD, kind.unit / UNIT) + allocation] * (scalars[kind] // kind.unit)
        else:
            encoded.append(head + _pack_scalar(_SCALAR_HEAD, scalars[kind] / UNIT) + allocation)
    return encoded


def encode_recurring(resources: Resources, role: str | None, form: Format) -> list[bytes]:
    """Like `encode_resources`, for what is encoded again and again: a declined offer, or the total of many agents."""
    if resources.encoded is None or resources.encoded[0] is not form:
        resources.encoded = form, encode_resources(resources, None, form)
    entries, allocation = resources.encoded[1], allocation_field(role)
    return [entry + allocation for entry in entries] if allocation else entries.copy()


def to_messages(resources: Resources, role: str | None = None, form: Format = Format.STACK) -> list[pb.Resource]:
    return [pb.Resource.FromString(data) for data in encode_resources(resources, role, form)]


def encode_entry(kind: Kind, amount: Amount, role: str | None = None) -> bytes:
    value = _pack_scalar(_SCALAR_HEAD, amount / UNIT) if isinstance(amount, int) else _encode_members(amount)
    return kind.template + value + allocation_field(role)


def _encode_members(members: Members) -> bytes:
    if not isinstance(members, Ranges):
        return field(pb.Resource.SET_FIELD_NUMBER, pb.Value.Set(item=sorted(members)).SerializeToString())
    if len(members.edges) > 2 * MANY_SPANS:
        spans: list[Any] = [{"begin": start, "end": stop - 1} for start, stop in members.pairs()]
        return field(_RANGES, pb.Value.Ranges(range=spans).SerializeToString())
    return field(_RANGES, b"".join(map(_span, members.pairs())))


def _encode_span(edges: tuple[int, int]) -> bytes:
    return field(_RANGE, b"".join((_BEGIN, _varint(edges[0]), _END, _varint(edges[1] - 1))))


_varint = cached(varint, size=no_size)  # There are far fewer ports than spans between two of them.
_span = cached(_encode_span, budget=2 << 20)


def _encode_allocation(role: str | None) -> bytes:
    if role is None:
        return b""
    return pb.Resource(allocation_info=pb.Resource.AllocationInfo(role=role)).SerializePartialToString()


allocation_field = cached(_encode_allocation, size=lambda role: len(role or ""))
