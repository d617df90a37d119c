"""Removes the secrets that frameworks put in variables, volumes and registry logins, before the state is shown."""

from collections.abc import Mapping
from functools import partial

from google.protobuf.message import Message

from offerd.wire.cache import BoundedCache
from offerd.wire.framing import is_repeated
from offerd.wire.proto import mesos_pb2 as pb


def hide_secrets(message: object) -> None:
    if isinstance(message, pb.Secret.Value):
        message.data = b""
    elif isinstance(message, pb.Credential):
        message.ClearField("secret")
    elif isinstance(message, Message):
        for field, value in message.ListFields():
            if field.message_type and field.name != "resources":  # Resources hold no secrets, and are many.
                parts = value.values() if isinstance(value, Mapping) else value if is_repeated(field) else [value]
                for part in parts:
                    hide_secrets(part)


def _without_secrets(kind: type[Message], encoded: bytes) -> bytes:
    hide_secrets(message := kind.FromString(encoded))
    return message.SerializePartialToString()


# Each maps the bytes of a message to the bytes that may be shown.
shown_containers: BoundedCache[bytes, bytes] = BoundedCache(partial(_without_secrets, pb.ContainerInfo))
shown_health_checks: BoundedCache[bytes, bytes] = BoundedCache(partial(_without_secrets, pb.HealthCheck))
shown_executors: BoundedCache[bytes, bytes] = BoundedCache(partial(_without_secrets, pb.ExecutorInfo))
