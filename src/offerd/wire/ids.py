"""Every kind of ID is a message with one string, and is kept as the bytes of that message.

Views read and write an ID in that form without a conversion, and it serves as a dictionary key. Parsed messages give
it with `task_id.SerializeToString()`.
"""

from offerd.wire.framing import field


def encode(value: str) -> bytes:
    return field(1, value.encode())


def raw(encoded: bytes) -> bytes:
    """The ID's own bytes, without the tag and the length."""
    start = 1
    while encoded[start] & 0x80:
        start += 1
    return encoded[start + 1 :]


def text(encoded: bytes) -> str:
    return raw(encoded).decode("utf-8", "replace")
