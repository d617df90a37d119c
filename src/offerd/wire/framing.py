"""Protobuf's framing, for building a message out of parts that are already bytes.

Two encoded messages of one type, one after the other, are read as their merger. That is what lets a part be encoded
once and sent many times.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat

CACHED_HEADS = 1 << 13

_ONE_BYTE = [bytes([number]) for number in range(0x80)]


def varint(number: int) -> bytes:
    if number < 0x80:
        return _ONE_BYTE[number]
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends. Raises `IndexError` if it does not."""
    if (byte := data[at]) < 0x80:
        return byte, at + 1
    value = 0
    for place in range(10):
        value |= ((byte := data[at + place]) & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise IndexError


@lru_cache(CACHED_HEADS)
def field_head(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a message, string or bytes field."""
    return varint(number << 3 | 2) + varint(length)


def field(number: int, payload: bytes) -> bytes:
    return field_head(number, len(payload)) + payload


def fields(number: int, payloads: Sequence[bytes]) -> bytes:
    return b"".join(field_parts(number, payloads))


def field_parts(number: int, payloads: Sequence[bytes]) -> list[bytes]:
    """Of a repeated field. No Python code runs for an item whose length has been seen."""
    parts = [b""] * (2 * len(payloads))
    parts[::2], parts[1::2] = map(field_head, repeat(number), map(len, payloads)), payloads
    return parts
