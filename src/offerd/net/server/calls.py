"""What the v1 APIs have in common: one call in a POST, in either encoding, and a reply in the one asked for."""

from typing import Any, TypeVar

from google.protobuf.message import Message

from offerd.model.errors import InvalidError
from offerd.net.http import HttpError, Request, Response, is_accepted
from offerd.wire.cache import cached
from offerd.wire.codec import JSON, PROTOBUF, Encoding

M = TypeVar("M", bound=Message)

_EITHER = f"{JSON.value} or {PROTOBUF.value}"


def sent_encoding(request: Request) -> Encoding:
    return _encoding_named(request.headers.get(b"content-type", b""))


def accepted_encoding(request: Request) -> Encoding:
    return _encoding_allowed(request.headers.get(b"accept", b"*/*"))


def parse_call(request: Request, kind: type[M]) -> M:
    return sent_encoding(request).parse(kind, request.body)


def payload_of(call: Any) -> Any:
    """Return the required field that is named after the call's type, such as `kill` in a KILL."""
    name = type_name(call).lower()
    if not call.HasField(name):
        raise InvalidError(f"Expecting '{name}' to be present")
    return getattr(call, name)


def type_name(call: Any) -> str:
    if not call.HasField("type"):
        raise InvalidError("Expecting 'type' to be present, and to be the name of a call")
    name: str = call.DESCRIPTOR.fields_by_name["type"].enum_type.values_by_number[call.type].name
    return name


def reply(encoding: Encoding, response: Message) -> Response:
    return Response(200, encoding.encode(response), encoding.value)


def _media_type(header: bytes) -> bytes:
    return header.partition(b";")[0].strip().lower()


def _content_type(header: bytes) -> Encoding:
    if not header:
        raise InvalidError("Expecting 'Content-Type' to be present")
    for encoding in Encoding:
        if _media_type(header) == encoding.value.encode():
            return encoding
    raise HttpError(415, f"Expecting 'Content-Type' of {_EITHER}")


def _accept(header: bytes) -> Encoding:
    """As in Mesos, JSON wins if both are allowed."""
    for encoding in Encoding:
        if is_accepted(header, encoding.value.encode(), b"application/*", b"*/*"):
            return encoding
    raise HttpError(406, f"Expecting 'Accept' to allow {_EITHER}")


_encoding_named = cached(_content_type)
_encoding_allowed = cached(_accept)
