"""Protobuf's framing, for building a message out of parts that are already bytes.

A parser reads two encoded messages of one type, one after the other, as one merged message. So a part can be encoded
once and sent many times.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from offerd.wire.cache import cached, no_size

HEAD_BYTES_PER_NUMBER = 1 << 18

# Protobuf's wire types, which are the low three bits of a tag.
VARINT, LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
GROUP_OR_INVALID = (3, 4, 6, 7)

_ONE_BYTE = [bytes([number]) for number in range(0x100)]


def is_repeated(declared: Any) -> bool:
    """Protobuf has only `label` before version 6, and only `is_repeated` from version 7."""
    return bool(declared.is_repeated if hasattr(declared, "is_repeated") else declared.label == declared.LABEL_REPEATED)


def is_required(declared: Any) -> bool:
    return bool(declared.is_required if hasattr(declared, "is_required") else declared.label == declared.LABEL_REQUIRED)


def is_map(declared: Any) -> bool:
    return declared.message_type is not None and declared.message_type.GetOptions().map_entry


def varint(number: int) -> bytes:
    if number < 0x80:
        return _ONE_BYTE[number]
    return _ONE_BYTE[number & 0x7F | 0x80] + varint(number >> 7)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the value of the varint at `at`, and the offset after it. Raise `IndexError` if it has no end."""
    if (byte := data[at]) < 0x80:
        return byte, at + 1
    value = 0
    for place in range(10):
        value |= ((byte := data[at + place]) & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise IndexError


def read_field(data: bytes, at: int) -> tuple[int, int, int]:
    """Return the tag of the field at `at`, and the offsets at which its value starts and should end."""
    tag, start = (byte, at + 1) if (byte := data[at]) < 0x80 else read_varint(data, at)
    if tag & 7 == LENGTH_PREFIXED:
        length, start = read_varint(data, start)
        return tag, start, start + length
    return tag, start, read_varint(data, start)[1] if tag & 7 == VARINT else start + _FIXED_BYTES.get(tag & 7, 0)


def field_head(number: int, length: int) -> bytes:
    """Return the tag and the length that precede the payload of a message, string or bytes field."""
    return varint(number << 3 | LENGTH_PREFIXED) + varint(length)


# `heads(number)(length)` is `field_head(number, length)`, without running Python code.
heads: Callable[[int], Callable[[int], bytes]] = cached(
    lambda number: cached(partial(field_head, number), HEAD_BYTES_PER_NUMBER, no_size), size=no_size
)


def field(number: int, payload: bytes) -> bytes:
    return heads(number)(len(payload)) + payload


def writer(kind: Any, *names: str) -> Callable[..., bytes]:
    """Return a function that joins the payloads of the named fields into a message, without the empty ones."""
    numbers = [kind.DESCRIPTOR.fields_by_name[name].number for name in names]

    def template(lengths: tuple[int, ...]) -> bytes:
        made = (field_head(number, length) if length else b"" for number, length in zip(numbers, lengths, strict=True))
        return b"".join(head.replace(b"%", b"%%") + b"%b" for head in made)

    template_for = cached(template)
    return lambda *payloads: template_for((*map(len, payloads),)) % payloads


def fields(number: int, payloads: Sequence[bytes]) -> bytes:
    """Encode a repeated field."""
    return b"".join(field_parts(number, payloads))


def field_parts(number: int, payloads: Sequence[bytes]) -> list[bytes]:
    """Put its head before each payload. No Python code runs for an item whose length has been seen before."""
    parts = [b""] * (2 * len(payloads))
    parts[::2], parts[1::2] = map(heads(number), map(len, payloads)), payloads
    return parts
