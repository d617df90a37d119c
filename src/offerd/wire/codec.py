"""Checks and converts the two encodings of the APIs. Inside offerd there are only protobuf bytes."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import msgspec
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError, EncodeError, Message

from offerd.wire.errors import WireError
from offerd.wire.framing import LENGTH_PREFIXED, is_map, is_repeated, read_field
from offerd.wire.json.parsing import MAX_DEPTH, convert_in_steps, from_json
from offerd.wire.json.rendering import ascii_only, renderer
from offerd.wire.shortcuts import LayoutCache, MessageLayout
from offerd.wire.steps import Steps, finish

M = TypeVar("M", bound=Message)

MAX_LISTED = 50_000
STEP_BYTES = 32 << 10  # A body of this size is checked in one step, which takes some milliseconds at worst.
# Time and memory go by the count of fields, not of bytes: a megabyte holds half a million empty messages.
MAX_CALL_FIELDS = 300_000
MAX_MESSAGE_FIELDS = 1_000_000  # This is higher, since daemons pass on what was in a call.
MAX_OPERATIONS = 10_000  # In an ACCEPT.
FIELDS_PER_STEP = 1024
FEW_BYTES = 2 * MAX_CALL_FIELDS  # A field takes at least two bytes, so a smaller message needs no count.

_AS_LARGE_AS_THE_CLUSTER = ("ReregisterSlaveMessage", "Registry", "Response")
_valid_layouts: defaultdict[type[Message], LayoutCache[bool]] = defaultdict(LayoutCache)


class Encoding(Enum):
    JSON = "application/json"
    PROTOBUF = "application/x-protobuf"

    def check(self, kind: type[Message], body: bytes) -> bytes:
        """Return the body as protobuf bytes that are valid and have no unknown fields, so that a view can read them."""
        if self is PROTOBUF:
            return check(kind, body)
        if len(body) > FEW_BYTES:
            require_few_fields(kind, body, is_json=True)
        data = _complete(from_json(kind, body))
        # JSON can be nested more deeply than protobuf will parse, and only parsing tells.
        return check(kind, data) if len(body) > 10 * MAX_DEPTH and body.count(b"{") > MAX_DEPTH else data

    def parse(self, kind: type[M], body: bytes) -> M:
        return mend_text(kind.FromString(self.check(kind, body)))

    def check_in_steps(self, kind: type[Message], body: bytes) -> Steps[bytes]:
        if len(body) <= STEP_BYTES:
            return self.check(kind, body)
        yield from count_fields(kind, body, is_json=self is JSON)
        yield None
        if self is JSON:
            body = yield from convert_in_steps(kind.DESCRIPTOR, body)
            yield None
        checked = check(kind, body, is_counted=True)
        yield None
        return checked

    def parse_in_steps(self, kind: type[M], body: bytes) -> Steps[M]:
        return (yield from mend_in_steps(kind.FromString((yield from self.check_in_steps(kind, body)))))

    def encoder(self, kind: type[Message]) -> Callable[[bytes], bytes]:
        """Return a function that turns the protobuf bytes of a `kind` into this encoding."""
        if self is PROTOBUF:
            return bytes
        render = renderer(kind.DESCRIPTOR).render
        return lambda data: ascii_only(render(data))

    def encode(self, message: Message) -> bytes:
        return self.encoder(type(message))(message.SerializeToString())


JSON, PROTOBUF = Encoding.JSON, Encoding.PROTOBUF
parse = PROTOBUF.parse


def parse_json_list(kind: type[M], body: bytes) -> list[M]:
    return finish(parse_json_list_in_steps(kind, body))


def parse_json_list_in_steps(kind: type[M], body: bytes) -> Steps[list[M]]:
    try:
        items = msgspec.json.decode(body, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise WireError(f"Failed to parse JSON as a list of {kind.DESCRIPTOR.full_name}: {error}") from None
    if len(items) > MAX_LISTED:
        raise WireError(f"The list has more than {MAX_LISTED} items; split it")
    messages = []
    for item in items:
        messages.append((yield from JSON.parse_in_steps(kind, bytes(item))))
        yield None
    return messages


def check(kind: type[Message], data: bytes, is_counted: bool = False) -> bytes:
    if (valid := _valid_layouts[kind]).find(data):
        return bytes(data)
    if len(data) > FEW_BYTES and not is_counted:
        require_few_fields(kind, data)
    try:
        message = kind.FromString(data)
    except DecodeError as error:
        raise WireError(f"Failed to parse protobuf as {kind.DESCRIPTOR.full_name}: {error}") from None
    message.DiscardUnknownFields()
    if (checked := _complete(message)) == data and valid.wants(checked):
        valid.add(MessageLayout(kind.DESCRIPTOR, checked), True)
    return checked


def _complete(message: Message) -> bytes:
    try:
        return message.SerializeToString()  # Finds missing required fields, and faster than IsInitialized does.
    except (EncodeError, ValueError) as error:
        raise WireError(str(error)) from None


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


def mend_text(message: M) -> M:
    """Turn strings that are not UTF-8 into `str`, in place. Mesos allows them, and protobuf returns them as `bytes`."""
    return message if _is_all_utf8(message) else finish(mend_in_steps(message))


def mend_in_steps(message: M) -> Steps[M]:
    if _is_all_utf8(message):
        return message
    field: Any
    for field, value in message.ListFields():
        if field.type == FieldDescriptor.TYPE_STRING:
            if not is_repeated(field):
                if isinstance(value, bytes):
                    setattr(message, field.name, _mended(value))
            elif bytes in map(type, value):
                value[:] = [_mended(item) for item in value]
        elif is_map(field):
            if bytes in map(type, value):
                raise WireError(f"A key of '{field.name}' is not UTF-8")
        elif field.message_type:
            for item in value if is_repeated(field) else (value,):
                yield None
                yield from mend_in_steps(item)
    return message


def _mended(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _is_all_utf8(message: Message) -> bool:
    """The parser checks strings only in proto3, so the message is parsed again as its proto3 twin."""
    if (data := message.SerializePartialToString()).isascii():
        return True
    try:
        _strict_parser(message.DESCRIPTOR)(data)
    except DecodeError:
        return False
    return True


@cache
def _strict_parser(descriptor: Any) -> Callable[[bytes], object]:
    """Make a parser for a proto3 twin of the type, which has only its strings and the messages that hold them."""
    file = FileDescriptorProto(name="strict.proto", syntax="proto3")
    names: dict[Any, str] = {}

    def declare(kind: Any) -> str:
        if kind not in names:
            names[kind] = f"Strict{len(names)}"
            twin = file.message_type.add(name=names[kind])
            for field in kind.fields:
                if field.type in (FieldDescriptorProto.TYPE_STRING, FieldDescriptorProto.TYPE_MESSAGE):
                    inner = field.message_type and "." + declare(field.message_type)
                    twin.field.add(name=f"f{field.number}", number=field.number, type=field.type, type_name=inner)
        return names[kind]

    root = declare(descriptor)
    return message_factory.GetMessages([file])[root].FromString
