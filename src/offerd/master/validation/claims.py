"""Validates the resources that a task or an executor asks for, and caches the result as a `Claim`."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from offerd.master.state.records import Claim
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Resources, ShortfallError
from offerd.model.resources.decoding import Entry, decode_entry, from_entries
from offerd.model.resources.encoding import encode_entry
from offerd.model.resources.operations import check_unique_volumes
from offerd.wire.cache import cached, total_length
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps

SMALL_BYTES = 8 << 10
MAX_TASK_RESOURCES = 10_000  # A task is listed in one step.


def claim_of(role: str, encoded: Iterable[bytes]) -> Claim:
    return _claim((role, *encoded))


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
            parts.append(_part((role, asked)))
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
    return _claim_from(map(_part, zip(repeat(key[0]), key[1:])))


def _claim_from(parts: Iterable[tuple[Entry, bytes]]) -> Claim:
    entries, encoded, is_plain = [], [], True
    for entry, data in parts:
        entries.append(entry)
        encoded.append(data)
        if entry.kind.unit or entry.kind.revocable:
            is_plain = False
    resources = from_entries(entries)
    if not is_plain:
        _check_whole(resources)
    return Claim(resources, tuple(encoded))


def _make_part(key: tuple[str, bytes]) -> tuple[Entry, bytes]:
    role, entry = key[0], decode_entry(key[1])
    if entry.allocated_to not in (None, role):
        raise InvalidError(f"{entry.kind} is allocated to role '{entry.allocated_to}', and the offer to '{role}'")
    kind = entry.kind
    encoded = encode_entry(kind, entry.amount, role)
    if kind.reserved or kind.revocable or kind.has_disk_info:
        # Order the fields as agents do, so that a task in an agent's report need not be encoded again.
        encoded = pb.Resource.FromString(encoded).SerializeToString()
    return entry, encoded


_part = cached(_make_part, budget=2 << 20, size=total_length)  # Claims that differ in a port share the rest.
_claim = cached(_make_claim, budget=2 << 20, size=total_length)


def _check_whole(resources: Resources) -> None:
    check_unique_volumes(resources)
    kinds = resources.kinds()
    non_revocable = {kind.name for kind in kinds if not kind.revocable}
    for kind in kinds:
        if kind.revocable and kind.name in non_revocable:
            raise InvalidError(f"Cannot use both revocable and non-revocable '{kind.name}' at the same time")
