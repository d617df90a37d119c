"""The resources that a task or an executor asks for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from offerd.model.errors import InvalidError
from offerd.model.operations import check_unique_volumes
from offerd.model.resource_decoding import decode_entry, from_entries
from offerd.model.resource_encoding import encode_entry
from offerd.model.resources import Resources
from offerd.wire.memo import Memo, total_length


class Claim(NamedTuple):
    """Tasks that ask for the same share one of these."""

    resources: Resources
    encoded: list[bytes]  # Entry for entry, with the role and in the format that agents expect.
    has_volumes: bool

    def spelled_as(self, owned: Resources) -> Resources:
        """Where one task mounts a volume must not show in later offers of the volume."""
        return self.resources.spelled_as(owned) if self.has_volumes else self.resources


def claim_of(role: str, encoded: list[bytes]) -> Claim:
    return _claims[(role, *encoded)]


def check_together(parts: Iterable[Resources]) -> Resources:
    """The sum of what will share a container."""
    total = Resources({})
    for part in parts:
        _check_disjoint(total, part)
        total += part
    _check_whole(total)
    return total


def _make_claim(key: tuple[Any, ...]) -> Claim:
    role, *encoded = key
    entries = [decode_entry(data) for data in encoded]
    for entry in entries:
        if entry.allocated_to not in (None, role):
            raise InvalidError(f"{entry.kind} is allocated to role '{entry.allocated_to}', and the offer to '{role}'")
    resources = from_entries(entries)
    has_volumes = any(kind.unit for kind in resources.scalars)
    if has_volumes or any(entry.kind.revocable for entry in entries):
        _check_whole(resources)
    return Claim(resources, [encode_entry(kind, amount, role) for kind, amount, _ in entries], has_volumes)


_claims = Memo(_make_claim, budget=4 << 20, size=total_length)


def _check_disjoint(one: Resources, other: Resources) -> None:
    if overlap := (one & other).members:
        raise InvalidError(f"There are overlapping resources: {Resources({}, overlap)} is asked for twice")


def _check_whole(resources: Resources) -> None:
    check_unique_volumes(resources)
    kinds = resources.kinds()
    firm = {kind.name for kind in kinds if not kind.revocable}
    for kind in kinds:
        if kind.revocable and kind.name in firm:
            raise InvalidError(f"Cannot use both revocable and non-revocable '{kind.name}' at the same time")
