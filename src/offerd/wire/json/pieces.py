"""Builds JSON that is too large to build at once, in pieces that each take little time to make."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import msgspec

from offerd.wire.steps import Pieces, Slice

ITEMS_PER_PIECE = 64
LIGHT_ITEMS_PER_PIECE = 1024
PIECE_BYTES = 16 << 10  # A message of this size is rendered in one step.
PIECE_SECONDS = 0.003
JOINED_BYTES = 1 << 20  # Copying more for one piece would take too long.

T = TypeVar("T")


def json_object(members: Mapping[str, object], /, **large: Pieces) -> Pieces:
    """Yield an object with the small `members`, and then each `large` member from its own pieces."""
    yield msgspec.json.encode(members)[:-1]
    for number, (name, pieces) in enumerate(large.items(), len(members)):
        yield b'%b"%b":' % (b"," * (number > 0), name.encode())
        yield from pieces
    yield b"}"


def json_list(items: Iterable[bytes | Pieces]) -> Pieces:
    """Each item is JSON, whole or in pieces."""
    return joined(b"[]", items)


def joined(brackets: bytes, items: Iterable[bytes | Pieces]) -> Pieces:
    yield brackets[:1]
    comma = b""
    for batch in batches(items):
        whole = [item for item in batch if type(item) is bytes]
        if len(whole) == len(batch) and sum(map(len, whole)) <= JOINED_BYTES:
            batch = [b",".join(whole)]
        for item in batch:
            yield comma
            yield from [item] if isinstance(item, bytes) else item
            comma = b","
    yield brackets[1:]


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Group items that are computed on demand. A batch ends early if its items are slow to come."""
    batch: list[T] = []
    filling = map(batch.append, items)  # Each item is a step.
    while not Slice(time.monotonic, PIECE_SECONDS, ITEMS_PER_PIECE).run(filling):
        yield batch.copy()
        batch.clear()
    if batch:
        yield batch


def light_batches(items: list[T]) -> Iterator[list[T]]:
    """Group items that take less time than a look at the clock would."""
    return (items[start : start + LIGHT_ITEMS_PER_PIECE] for start in range(0, len(items), LIGHT_ITEMS_PER_PIECE))
