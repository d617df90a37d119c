"""Validates the resources that a task or an executor asks for, and caches the result as a `Claim`."""

from collections.abc import Callable, Sequence
from typing import Any

from offerd.master.state.records import Claim
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Resources, ShortfallError
from offerd.model.resources.decoding import Entry, decode_entry, from_entries
from offerd.model.resources.encoding import allocation_field, encode_entry
from offerd.model.resources.operations import check_unique_volumes
from offerd.wire.cache import cached, total_length
from offerd.wire.framing import field, fields
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps

SMALL_BYTES = 8 << 10
MAX_TASK_RESOURCES = 10_000  # A task is listed in one step.

_RESOURCES = pb.Task.RESOURCES_FIELD_NUMBER
_PORTS = pb.Resource(name="ports").SerializePartialToString()


def claim_of(role: str, encoded: Sequence[bytes]) -> Claim:
    """Tasks of one size often differ in their ports. If those come last, as is usual, they are not part of the key."""
    if not (encoded and encoded[-1].startswith(_PORTS)):
        return _claim((role, *encoded))
    size, (ports, data) = _claim((role, *encoded[:-1])), _part(role, encoded[-1])
    resources, is_plain = size.resources + _alone(encoded[-1]), size.is_plain and not ports.kind.revocable
    if not is_plain:
        _check_whole(resources)
    return Claim(resources, (*size.encoded, data), size.listed + field(_RESOURCES, data), is_plain)


def large_claim(role: str, encoded: Sequence[bytes]) -> Steps[Claim]:
    """Like `claim_of`, but in steps, for resources that take more than `SMALL_BYTES`."""
    parts = []
    try:
        if len(encoded) > MAX_TASK_RESOURCES:
            raise InvalidError(f"It lists {len(encoded)} resources, and the most is {MAX_TASK_RESOURCES}")
        for asked in encoded:
            if len(asked) > SMALL_BYTES:  # Decoding is half of the work, and is cached, so it gets its own step.
                decode_entry(asked)
                yield None
            parts.append(_part(role, asked))
            yield None
        return _claim_from(parts)
    except InvalidError as error:
        raise InvalidError(f"Task uses invalid resources: {error}") from None


def check_together(parts: Sequence[Resources]) -> Resources:
    """Check resources that will share a container, and return their sum."""
    try:
        total = Resources.disjoint_sum(parts)
    except ShortfallError as error:
        raise InvalidError(f"There are overlapping resources: {error}") from None
    _check_whole(total)
    return total


def _make_claim(key: tuple[Any, ...]) -> Claim:
    role, *encoded = key
    return _claim_from([_part(role, asked) for asked in encoded])


def _claim_from(parts: list[tuple[Entry, bytes]]) -> Claim:
    entries, encoded, is_plain = [], [], True
    for entry, data in parts:
        entries.append(entry)
        encoded.append(data)
        if entry.kind.unit or entry.kind.revocable:
            is_plain = False
    resources = from_entries(entries)
    if not is_plain:
        _check_whole(resources)
    return Claim(resources, tuple(encoded), fields(_RESOURCES, encoded), is_plain)


def _part(role: str, asked: bytes) -> tuple[Entry, bytes]:
    """Decode one resource, and encode it as the agent gets it."""
    entry, encoded = _recoded(asked)
    kind = entry.kind
    if entry.allocated_to not in (None, role):
        raise InvalidError(f"{kind} is allocated to role '{entry.allocated_to}', and the offer to '{role}'")
    encoded += allocation_field(role)
    if kind.reserved or kind.revocable or kind.has_disk_info:
        # Order the fields as agents do, so that a task in an agent's report need not be encoded again.
        encoded = pb.Resource.FromString(encoded).SerializeToString()
    return entry, encoded


def _recode(asked: bytes) -> tuple[Entry, bytes]:
    entry = decode_entry(asked)
    return entry, encode_entry(entry.kind, entry.amount)


_recoded = cached(_recode, budget=2 << 20)
_alone: Callable[[bytes], Resources] = cached(lambda asked: from_entries([decode_entry(asked)]))
_claim = cached(_make_claim, budget=2 << 20, size=total_length)


def _check_whole(resources: Resources) -> None:
    check_unique_volumes(resources)
    kinds = resources.kinds()
    non_revocable = {kind.name for kind in kinds if not kind.revocable}
    for kind in kinds:
        if kind.revocable and kind.name in non_revocable:
            raise InvalidError(f"Cannot use both revocable and non-revocable '{kind.name}' at the same time")
