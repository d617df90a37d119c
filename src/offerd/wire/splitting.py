"""Takes the long lists out of a message, so that their items can be checked one at a time."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from offerd.wire.codec import PROTOBUF
from offerd.wire.errors import WireError
from offerd.wire.framing import GROUP_OR_INVALID, LENGTH_PREFIXED, read_field
from offerd.wire.steps import Steps

M = TypeVar("M", bound=Message)

Buffer: TypeAlias = bytes | bytearray | memoryview
Items: TypeAlias = Sequence[bytes | memoryview]

PARSED_AT_ONCE_BYTES = 256 << 10
FIELDS_PER_STEP = 256


def check_apart(kind: type[Message], view: type[M], data: Buffer, *names: Any) -> Steps[tuple[M, list[Items]]]:
    """Return a checked view without the named repeated fields, and their items, which the caller must check."""
    if len(data) > PARSED_AT_ONCE_BYTES:
        rest, lists = yield from split(kind, data, *names)
        return view.FromString((yield from PROTOBUF.check_in_steps(kind, rest))), lists
    message = parse_view(view, data)
    lists = [getattr(message, name)[:] for name in names]
    for name in compress(names, lists):
        message.ClearField(name)
    rest = message.SerializePartialToString() if any(lists) else bytes(data)
    checked = yield from PROTOBUF.check_in_steps(kind, rest)
    return message if checked == rest else view.FromString(checked), lists


def parse_view(view: type[M], data: Buffer) -> M:
    """Parse bytes that have not been checked against the full schema."""
    try:
        return view.FromString(bytes(data))
    except DecodeError as error:
        raise WireError(f"Failed to parse protobuf as {view.DESCRIPTOR.name}: {error}") from None


def split(kind: Any, data: Buffer, *names: str) -> Steps[tuple[bytes, list[Items]]]:
    """Return the message without the named fields, and their payloads, uncopied. Only the framing is checked."""
    lists: dict[int, list[memoryview]] = {kind.DESCRIPTOR.fields_by_name[name].number: [] for name in names}
    whole: Any = memoryview(data)
    rest, at, fields = bytearray(), 0, 0
    with suppress(IndexError):
        while at < len(whole):
            tag, start, end = read_field(whole, at)
            if tag & 7 in GROUP_OR_INVALID or end > len(whole):
                break
            if tag & 7 == LENGTH_PREFIXED and tag >> 3 in lists:
                lists[tag >> 3].append(whole[start:end])
            else:
                rest += whole[at:end]
            at, fields = end, fields + 1
            if fields % FIELDS_PER_STEP == 0:
                yield None
    if at < len(whole):
        raise WireError(f"Failed to parse protobuf as {kind.DESCRIPTOR.full_name}: the field at byte {at} is malformed")
    return bytes(rest), list(lists.values())
