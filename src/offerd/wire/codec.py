"""The two encodings of the APIs. Inside offerd there are only protobuf bytes, and JSON ends here."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, EncodeError, Message

from offerd.wire import json_parts
from offerd.wire.errors import WireError
from offerd.wire.field_counts import FEW_BYTES, count_fields, require_few_fields
from offerd.wire.json_in import from_json, is_map
from offerd.wire.json_out import ascii_only, renderer
from offerd.wire.json_parts import MAX_DEPTH
from offerd.wire.skeletons import Skeletons, Survey
from offerd.wire.steps import Steps, finish
from offerd.wire.strict_text import is_all_utf8

M = TypeVar("M", bound=Message)

MAX_LISTED = 50_000
STEP_BYTES = 32 << 10  # So much is checked in one step, in some milliseconds at worst.
MAX_SKELETON_BYTES = 700  # Updates, acknowledgements and declines are smaller. What is larger is seldom alike.

_valid_skeletons: defaultdict[type[Message], Skeletons[bool]] = defaultdict(lambda: Skeletons(MAX_SKELETON_BYTES))


class Encoding(Enum):
    JSON = "application/json"
    PROTOBUF = "application/x-protobuf"

    def check(self, kind: type[Message], body: bytes) -> bytes:
        """A whole, valid `kind` as protobuf bytes without unknown fields, which a view can be trusted to read."""
        if self is PROTOBUF:
            return check(kind, body)
        if len(body) > FEW_BYTES:
            require_few_fields(kind, body, is_json=True)
        data = _serialize(from_json(kind, body))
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
            body = yield from json_parts.convert(kind.DESCRIPTOR, body)
            yield None
        message = _parse(kind, body)
        yield None
        checked = _without_unknown_fields(message)
        yield None
        return checked

    def parse_in_steps(self, kind: type[M], body: bytes) -> Steps[M]:
        return (yield from mend_in_steps(kind.FromString((yield from self.check_in_steps(kind, body)))))

    def encoder(self, kind: type[Message]) -> Callable[[bytes], bytes]:
        """A function from the protobuf bytes of a `kind` to this encoding."""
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


def check(kind: type[Message], data: bytes) -> bytes:
    """Protobuf's rules say nothing of what is in a text or a number, so one valid message vouches for its skeleton."""
    if (valid := _valid_skeletons[kind]).find(data):
        return data
    if len(data) > FEW_BYTES:
        require_few_fields(kind, data)
    checked = _without_unknown_fields(_parse(kind, data))
    if checked == data and valid.wants(data):
        valid.add(Survey(kind.DESCRIPTOR, data), True)
    return checked


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise WireError(f"Failed to parse protobuf as {kind.DESCRIPTOR.full_name}: {error}") from None


def _without_unknown_fields(message: Message) -> bytes:
    message.DiscardUnknownFields()
    return _serialize(message)


def _serialize(message: Message) -> bytes:
    try:
        return message.SerializeToString()  # Finds missing required fields, and faster than IsInitialized does.
    except (EncodeError, ValueError) as error:
        raise WireError(str(error)) from None


def mend_text(message: M) -> M:
    """Mesos lets a string field hold any bytes, and protobuf then returns `bytes`. Make each a `str`, in place."""
    return message if is_all_utf8(message) else finish(mend_in_steps(message))


def mend_in_steps(message: M) -> Steps[M]:
    if is_all_utf8(message):
        return message
    field: Any
    for field, value in message.ListFields():
        if field.type == FieldDescriptor.TYPE_STRING:
            if not field.is_repeated:
                if isinstance(value, bytes):
                    setattr(message, field.name, _mended(value))
            elif bytes in map(type, value):
                value[:] = [_mended(item) for item in value]
        elif is_map(field):
            if bytes in map(type, value):
                raise WireError(f"A key of '{field.name}' is not UTF-8")
        elif field.message_type:
            for item in value if field.is_repeated else (value,):
                yield None
                yield from mend_in_steps(item)
    return message


def _mended(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
