"""Makes the classes of the `_pb2` modules, in a descriptor pool of offerd's own.

The messages have Mesos's full names, since libprocess sends those. Protobuf's default pool takes each name once, so a
program could not import both offerd and Mesos's own bindings if the messages were in it.
"""

from typing import Any

from google.protobuf import duration_pb2
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message import Message

POOL: Any = DescriptorPool()
POOL.AddSerializedFile(duration_pb2.DESCRIPTOR.serialized_pb)
_make_class: Any = type(duration_pb2.Duration)  # The metaclass of messages.


def define(module: dict[str, Any], serialized_file: bytes) -> None:
    """Put the enums and messages of one .proto file among the module's globals."""
    module["DESCRIPTOR"] = file = POOL.AddSerializedFile(serialized_file)
    for name, enum in file.enum_types_by_name.items():
        module[name] = EnumTypeWrapper(enum)
        module.update((value.name, value.number) for value in enum.values)
    for name, descriptor in file.message_types_by_name.items():
        module[name] = _message_class(descriptor, module["__name__"], name)


def _message_class(descriptor: Any, module: str, qualname: str) -> Any:
    members = {"DESCRIPTOR": descriptor, "__module__": module, "__qualname__": qualname, "__reduce__": _reduce}
    for name, nested in descriptor.nested_types_by_name.items():
        members[name] = _message_class(nested, module, f"{qualname}.{name}")
    return _make_class(descriptor.name, (Message,), members)


def _reduce(message: Message) -> tuple[object, ...]:
    """Pickle by class. Protobuf would look a nested message up in the default pool."""
    return type(message), (), message.__getstate__()
