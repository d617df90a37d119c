"""The limits on how many fields a message may have, and counting them before it is parsed."""

from contextlib import suppress
from typing import Any

from offerd.wire.errors import WireError
from offerd.wire.framing import LENGTH_PREFIXED, read_field
from offerd.wire.steps import Steps, finish

# Time and memory go by the count of fields, not of bytes: a megabyte holds half a million empty messages.
MAX_CALL_FIELDS = 300_000
MAX_MESSAGE_FIELDS = 1_000_000  # This is higher, since daemons pass on what was in a call.
MAX_OPERATIONS = 10_000  # In an ACCEPT.
FIELDS_PER_STEP = 1024
FEW_BYTES = 2 * MAX_CALL_FIELDS  # A field takes at least two bytes, so a smaller message needs no count.

_AS_LARGE_AS_THE_CLUSTER = ("ReregisterSlaveMessage", "Registry", "Response")


def require_few_fields(kind: Any, data: bytes, is_json: bool = False) -> None:
    finish(count_fields(kind, data, is_json))


def count_fields(kind: Any, data: bytes, is_json: bool = False) -> Steps[None]:
    """Raise `WireError` if the message has too many fields to be parsed."""
    name = kind.DESCRIPTOR.name
    limit = MAX_CALL_FIELDS if name == "Call" else MAX_MESSAGE_FIELDS
    if len(data) < 2 * limit or name in _AS_LARGE_AS_THE_CLUSTER:
        return
    count = (
        data.count(b"{") + data.count(b",") if is_json else (yield from _count_protobuf(kind.DESCRIPTOR, data, limit))
    )
    if count > limit:
        raise WireError(f"This {name} has more than {limit} fields; split it")


def _count_protobuf(descriptor: Any, data: bytes, limit: int) -> Steps[int]:
    """Stop past the limit, or where the bytes end too soon. The parser refuses such bytes later."""
    count, at, open_messages = 0, 0, [(descriptor.fields_by_number, len(data))]
    with suppress(IndexError):
        while at < len(data) and count <= limit:
            while at >= open_messages[-1][1]:
                open_messages.pop()
            count += 1
            if count % FIELDS_PER_STEP == 0:
                yield None
            tag, start, at = read_field(data, at)
            if tag & 7 == LENGTH_PREFIXED and (field := open_messages[-1][0].get(tag >> 3)) and field.message_type:
                open_messages.append((field.message_type.fields_by_number, at))
                at = start
    return count
