"""Checks and converts the two encodings of the APIs. Inside offerd there are only protobuf bytes."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from typing import TypeVar

import msgspec
from google.protobuf.message import DecodeError, EncodeError, Message

from offerd.wire.counting import FEW_BYTES, count_fields, require_few_fields
from offerd.wire.errors import WireError
from offerd.wire.json.parsing import MAX_DEPTH, convert_in_steps, from_json
from offerd.wire.json.rendering import ascii_only, renderer
from offerd.wire.shortcuts import LayoutCache, MessageLayout
from offerd.wire.steps import Steps, finish
from offerd.wire.text import mend_in_steps, mend_text

M = TypeVar("M", bound=Message)

MAX_LISTED = 50_000
STEP_BYTES = 32 << 10  # A body of this size is checked in one step, which takes some milliseconds at worst.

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
        return data if type(data) is bytes else bytes(data)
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
