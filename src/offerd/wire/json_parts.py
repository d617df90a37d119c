"""A large JSON document to protobuf bytes, in steps.

It is cut into small documents that each hold some of its members, or some items of one list. Encoded messages that
follow each other are read as their merger, so the bytes of the small ones together are those of the whole.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from google.protobuf.message_factory import GetMessageClass

from offerd.wire.errors import WireError
from offerd.wire.framing import field
from offerd.wire.json_in import from_json, is_map
from offerd.wire.steps import Steps

PART_BYTES = 8 << 10
MAX_DEPTH = 100  # It is protobuf's.

_encode = msgspec.json.Encoder().encode


def convert(descriptor: Any, document: bytes | msgspec.Raw, depth: int = 0) -> Steps[bytes]:
    """Required fields are not checked here."""
    if len(document) <= PART_BYTES or not descriptor.fields:
        return _convert_part(descriptor, bytes(document))
    if depth > MAX_DEPTH:
        raise WireError("The JSON is nested too deeply")
    parts = []
    for name, value in split(descriptor, document, dict[str, msgspec.Raw]).items():
        if declared := descriptor.fields_by_name.get(name):
            yield None
            parts += yield from _convert_member(declared, value, depth + 1)
    return b"".join(parts)


def split(descriptor: Any, document: bytes | msgspec.Raw, shape: Any) -> Any:
    """Its outermost members or items, which stay unparsed."""
    try:
        return msgspec.json.decode(document, type=shape)
    except RecursionError:
        raise WireError("The JSON is nested too deeply") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise WireError(f"Failed to parse JSON as {descriptor.full_name}: {error}") from None


def _convert_member(declared: Any, value: msgspec.Raw, depth: int) -> Steps[list[bytes]]:
    opening, inner, outer = bytes(memoryview(value)[:1]), declared.message_type, declared.containing_type
    if len(value) <= PART_BYTES or not ((opening == b"{" and inner) or (opening == b"[" and declared.is_repeated)):
        return [_convert_part(outer, _encode({declared.name: value}))]
    parts = []
    if is_map(declared) and opening == b"{":
        entries = split(outer, value, dict[str, msgspec.Raw]).items()
        for run in _runs(msgspec.Raw(_encode({"key": key, "value": item})) for key, item in entries):
            for entry in run:
                parts.append(field(declared.number, (yield from convert(inner, entry, depth))))
            yield None
        return parts
    for run in _runs(split(outer, value, list[msgspec.Raw]) if opening == b"[" else [value]):
        if inner and len(run[0]) > PART_BYTES and not is_map(declared):
            parts.append(field(declared.number, (yield from convert(inner, run[0], depth))))
        else:
            parts.append(_convert_part(outer, _encode({declared.name: run})))
        yield None
    return parts


def _runs(items: Iterable[msgspec.Raw]) -> Iterator[list[msgspec.Raw]]:
    """Each fits in a part, or is one item."""
    run: list[msgspec.Raw] = []
    size = 0
    for item in items:
        if run and size + len(item) > PART_BYTES:
            yield run
            run, size = [], 0
        run.append(item)
        size += len(item)
    if run:
        yield run


def _convert_part(descriptor: Any, document: bytes) -> bytes:
    return from_json(GetMessageClass(descriptor), document).SerializePartialToString()
