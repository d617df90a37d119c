"""Strings that are not UTF-8, which Mesos allows in messages."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError, Message

from offerd.wire.errors import WireError
from offerd.wire.framing import is_map, is_repeated
from offerd.wire.steps import Steps, finish

M = TypeVar("M", bound=Message)


def mend_text(message: M) -> M:
    """Turn strings that are not UTF-8 into `str`, in place. Protobuf returns them as `bytes`."""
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
                if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE):
                    inner = field.message_type and "." + declare(field.message_type)
                    twin.field.add(name=f"f{field.number}", number=field.number, type=field.type, type_name=inner)
        return names[kind]

    root = declare(descriptor)
    return message_factory.GetMessages([file])[root].FromString
