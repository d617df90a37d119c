"""Whether every string in a message is UTF-8. The parser does not ask that of proto2, but does of proto3."""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError, Message


def is_all_utf8(message: Message) -> bool:
    try:
        _strict_parser(message.DESCRIPTOR)(message.SerializePartialToString())
    except DecodeError:
        return False
    return True


@cache
def _strict_parser(descriptor: Any) -> Callable[[bytes], object]:
    """Of a proto3 twin of the type, with only its strings and the messages that lead to them."""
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

    root, pool = declare(descriptor), descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(root)).FromString
