"""Encoded protobuf messages to JSON, in the form that Mesos writes.

A message is read one level at a time, with its sub-messages left as bytes. Their JSON is cached by those bytes,
so the IDs, resources and addresses that recur in every event are rendered once.
"""

import codecs
import json
import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import msgspec
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import Message

from offerd.wire.cache import BoundedCache
from offerd.wire.framing import is_map, is_repeated
from offerd.wire.json.pieces import PIECE_BYTES, joined, json_list, json_object
from offerd.wire.shortcuts import JsonTemplates
from offerd.wire.steps import Pieces

Convert = Callable[[Any], Any]

_encode = msgspec.json.Encoder().encode
_SHALLOW_TYPES = {
    FieldDescriptor.TYPE_MESSAGE: FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_STRING: FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_ENUM: FieldDescriptor.TYPE_INT32,
}


class Renderer:
    """Renders one type of message. `fragments[data]` is cached JSON that can be put in any value for msgspec."""

    def __init__(self, descriptor: Any) -> None:
        shallow = shallow_class(descriptor)
        self._parse = shallow.FromString
        # Holding these keys also saves protobuf from making and freeing an object for each field that it lists.
        self._fields: dict[Any, tuple[str, Convert | None]] = {}
        # Mesos writes an unset field if the schema gives it a default.
        self._defaults = {
            field.name: _default(field)
            for field in descriptor.fields
            if field.has_default_value and not field.GetOptions().deprecated
        }
        self._descriptor = descriptor
        self.render = JsonTemplates(descriptor, lambda data: _encode(self.members(data))).render
        self.fragments: BoundedCache[bytes, msgspec.Raw] = BoundedCache(lambda data: msgspec.Raw(self.render(data)))

    def members(self, data: bytes) -> dict[str, Any]:
        members, fields = self._defaults.copy(), self._fields
        for field, value in self._parse(data).ListFields():
            try:
                name, convert = fields[field]
            except KeyError:
                name, convert = self._add_field(field)
            members[name] = convert(value) if convert else value
        return members

    def pieces(self, data: bytes) -> Pieces:
        """Render a message of any size, in pieces that each take little time."""
        if len(data) <= PIECE_BYTES:
            yield self.render(data)
            return
        members, large = self._defaults.copy(), {}
        for field, value in self._parse(data).ListFields():
            name, convert = self._fields.get(field) or self._add_field(field)
            if (declared := self._descriptor.fields_by_name[name]).message_type:
                large[name] = _member_pieces(declared, value)
            else:
                members[name] = convert(value) if convert else value
        yield from json_object(members, **large)

    def list_pieces(self, items: Iterable[bytes]) -> Pieces:
        return json_list(self.render(item) if len(item) <= PIECE_BYTES else self.pieces(item) for item in items)

    def _add_field(self, field: Any) -> tuple[str, Convert | None]:
        """A field is prepared when it is first seen, since a response's type leads to some two hundred others."""
        declared = self._descriptor.fields_by_number[field.number]
        self._fields[field] = declared.name, _converter(declared)
        return self._fields[field]


def _member_pieces(declared: Any, value: Any) -> Pieces:
    inner = renderer(declared.message_type)
    if not is_repeated(declared):
        return inner.pieces(value)
    if not is_map(declared):
        return inner.list_pieces(value)
    return joined(b"{}", (_entry(declared.message_type, data) for data in value))


def _entry(descriptor: Any, data: bytes) -> Pieces:
    """Render one entry of a map, whose key is a string and whose value is a string or a message."""
    entry, inner = renderer(descriptor)._parse(data), descriptor.fields_by_name["value"].message_type
    yield _encode(_text(entry.key)) + b":"
    yield from renderer(inner).pieces(entry.value) if inner else [_encode(_text(entry.value))]


@cache
def renderer(descriptor: Any) -> Renderer:
    return Renderer(descriptor)


def fragment(message: Message) -> msgspec.Raw:
    return renderer(message.DESCRIPTOR).fragments[message.SerializeToString()]


def ascii_only(document: bytes) -> bytes:
    """Escape all that is not ASCII. Some clients cut a stream's decoded text by its counts of bytes."""
    return document if document.isascii() else document.decode().encode("ascii", "json-escape")


def _escape(error: Any) -> tuple[str, int]:
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error("json-escape", _escape)


@cache
def shallow_class(descriptor: Any) -> Any:
    """Make a message class that parses one level of the type, and leaves inner messages as bytes."""
    file = FileDescriptorProto(name="shallow.proto")
    fields = file.message_type.add(name="Shallow").field
    for field in descriptor.fields:
        label = FieldDescriptorProto.LABEL_REPEATED if is_repeated(field) else FieldDescriptorProto.LABEL_OPTIONAL
        fields.add(name=field.name, number=field.number, label=label, type=_SHALLOW_TYPES.get(field.type, field.type))
    return message_factory.GetMessages([file])["Shallow"]


def _default(field: Any) -> object:
    return field.enum_type.values_by_number[field.default_value].name if field.enum_type else field.default_value


def _converter(field: Any) -> Convert | None:
    if is_map(field):
        members = renderer(field.message_type).members
        return lambda entries: {entry.get("key", ""): entry.get("value", {}) for entry in map(members, entries)}
    convert = _item_converter(field)
    if not is_repeated(field):
        return convert
    return (lambda items: list(map(convert, items[:]))) if convert else list


def _item_converter(field: Any) -> Convert | None:
    if (inner := field.message_type) is not None:
        return renderer(inner).members if _is_one_off(inner) else renderer(inner).fragments.__getitem__
    if field.enum_type:
        return {value.number: value.name for value in field.enum_type.values}.get
    if field.type == FieldDescriptor.TYPE_STRING:
        return _text
    return json_number if field.type == FieldDescriptor.TYPE_DOUBLE else None


@cache
def _is_one_off(descriptor: Any) -> bool:
    """A status or an offer never repeats, and nor does a message that holds one, so its JSON is not cached."""
    inner = {field.message_type for field in descriptor.fields} - {None, descriptor}
    return descriptor.name in ("TaskStatus", "OfferID") or any(map(_is_one_off, inner))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def json_number(number: float) -> float | str:
    """JSON has no infinity, which a task's limit may be. Mesos writes it as the string "Infinity"."""
    return number if math.isfinite(number) else json.dumps(number)
