"""JSON to protobuf messages, as leniently as Mesos reads it.

msgspec decodes against types made from the descriptors, which drops unknown fields and converts bytes and quoted
numbers, and protobuf builds the message from the result. No Python code runs for each field.
"""

import math
import string
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypedDict, TypeVar

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from offerd.wire.errors import WireError
from offerd.wire.framing import field, is_map, is_repeated, is_required
from offerd.wire.steps import Steps

M = TypeVar("M", bound=Message)

PART_BYTES = 8 << 10  # So many bytes of JSON are converted in one step.
MAX_DEPTH = 100  # Protobuf's own limit on nesting.

_encode = msgspec.json.Encoder().encode
_SIMPLE_TYPES = {
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_BYTES: bytes,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_STRING: str,
}
_WITHOUT_SPACE = str.maketrans("", "", string.whitespace)
_message_types: dict[str, Any] = {}


def from_json(kind: type[M], document: bytes) -> M:
    """Required fields are not checked here: `codec` does that for both encodings."""
    decoder = _decoder(kind.DESCRIPTOR)
    try:
        try:
            fields = decoder.decode(document)
        except msgspec.ValidationError:
            fields = decoder.decode(msgspec.json.encode(_tidy(kind.DESCRIPTOR, msgspec.json.decode(document))))
        return kind(**fields)
    except RecursionError:
        raise WireError("The JSON is nested too deeply") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise WireError(f"Failed to parse JSON as {kind.DESCRIPTOR.full_name}: {error}") from None


@cache
def _decoder(descriptor: Any) -> "msgspec.json.Decoder[dict[str, Any]]":
    return msgspec.json.Decoder(_message_type(descriptor), strict=False, dec_hook=_map_value)


def _map_value(kind: type[M], members: object) -> M:
    """Older versions of protobuf take a dict for any message but the value in a map."""
    return kind(**msgspec.convert(members, _message_type(kind.DESCRIPTOR), strict=False, dec_hook=_map_value))


def _message_type(descriptor: Any) -> Any:
    if descriptor.full_name not in _message_types:
        # The type is listed before its fields are made, since a ContainerID holds a ContainerID.
        made = _message_types[descriptor.full_name] = TypedDict(descriptor.name, {}, total=False)  # type: ignore[operator]
        made.__annotations__ = {field.name: _field_type(field) for field in descriptor.fields}
    return _message_types[descriptor.full_name]


def _field_type(field: Any) -> Any:
    item: Any
    if is_map(field):
        value = field.message_type.fields_by_name["value"]
        item = GetMessageClass(value.message_type) if value.message_type else _field_type(value)
        return dict[str, item]
    if field.message_type:
        item = _message_type(field.message_type)
    elif field.enum_type:
        item = Literal[tuple(field.enum_type.values_by_name)]
    else:
        item = _SIMPLE_TYPES.get(field.type, int)
    return list[item] if is_repeated(field) else item


def _tidy(descriptor: Any, document: object) -> object:
    """Rewrite what Mesos tolerates and the types do not: nulls, lone items, unknown enums, loose base64, floats."""
    if not isinstance(document, dict):
        return document
    tidied = {}
    for name, value in document.items():
        if value is not None and (field := descriptor.fields_by_name.get(name)):
            if is_map(field) and value == []:  # PHP and Lua write an empty map as `[]`.
                continue
            if is_map(field) and isinstance(value, dict):
                item_field = field.message_type.fields_by_name["value"]
                value = {key: _tidy_item(item_field, item) for key, item in value.items()}
            elif is_repeated(field):
                items = (_tidy_item(field, item) for item in (value if isinstance(value, list) else [value]))
                value = [item for item in items if item is not None]
            else:
                value = _tidy_item(field, value)
            if value is not None:
                tidied[name] = value
    return tidied


def _tidy_item(field: Any, value: object) -> object:
    if field.message_type:
        return _tidy(field.message_type, value)
    if not field.enum_type and field.type not in _SIMPLE_TYPES:
        return _integer(value)
    if isinstance(value, str):
        if field.enum_type and not is_required(field) and value not in field.enum_type.values_by_name:
            return None
        if field.type == FieldDescriptor.TYPE_BYTES:
            digits = value.translate(_WITHOUT_SPACE).rstrip("=")
            return digits + "=" * (-len(digits) % 4)
    return value


def _integer(value: object) -> object:
    """JavaScript, jq and Go write a large integer as a float, such as 1.7987616e+18. Mesos drops any fraction."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError):
            value = msgspec.json.decode(value, type=int | float)
    return int(value) if isinstance(value, float) and math.isfinite(value) else value


def convert_in_steps(descriptor: Any, document: bytes | msgspec.Raw, depth: int = 0) -> Steps[bytes]:
    """Turn a large JSON document into protobuf bytes, without checking required fields.

    The document is cut into small ones that each hold some members, or some items of one list. Protobuf merges
    messages that follow each other, so the bytes of the small documents together are those of the whole.
    """
    if len(document) <= PART_BYTES or not descriptor.fields:
        return _convert_part(descriptor, bytes(document))
    if depth > MAX_DEPTH:
        raise WireError("The JSON is nested too deeply")
    parts = []
    for name, value in _split(descriptor, document, dict[str, msgspec.Raw]).items():
        if declared := descriptor.fields_by_name.get(name):
            yield None
            parts += yield from _convert_member(declared, value, depth + 1)
    return b"".join(parts)


def _split(descriptor: Any, document: bytes | msgspec.Raw, shape: Any) -> Any:
    """Decode only the outermost members or items of the document, and leave their values unparsed."""
    try:
        return msgspec.json.decode(document, type=shape)
    except RecursionError:
        raise WireError("The JSON is nested too deeply") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise WireError(f"Failed to parse JSON as {descriptor.full_name}: {error}") from None


def _convert_member(declared: Any, value: msgspec.Raw, depth: int) -> Steps[list[bytes]]:
    opening, inner, outer = bytes(memoryview(value)[:1]), declared.message_type, declared.containing_type
    if len(value) <= PART_BYTES or not ((opening == b"{" and inner) or (opening == b"[" and is_repeated(declared))):
        return [_convert_part(outer, _encode({declared.name: value}))]
    parts = []
    if is_map(declared) and opening == b"{":
        entries = _split(outer, value, dict[str, msgspec.Raw]).items()
        for run in _runs(msgspec.Raw(_encode({"key": key, "value": item})) for key, item in entries):
            for entry in run:
                parts.append(field(declared.number, (yield from convert_in_steps(inner, entry, depth))))
            yield None
        return parts
    for run in _runs(_split(outer, value, list[msgspec.Raw]) if opening == b"[" else [value]):
        if inner and len(run[0]) > PART_BYTES and not is_map(declared):
            parts.append(field(declared.number, (yield from convert_in_steps(inner, run[0], depth))))
        else:
            parts.append(_convert_part(outer, _encode({declared.name: run})))
        yield None
    return parts


def _runs(items: Iterable[msgspec.Raw]) -> Iterator[list[msgspec.Raw]]:
    """Group the items so that each group fits in `PART_BYTES`, or is a single item."""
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
