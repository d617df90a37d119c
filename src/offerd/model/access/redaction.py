"""Removes the secrets that frameworks put in variables, volumes, URIs and logins, before the state is shown."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from google.protobuf.message import Message

from offerd.wire.cache import BoundedCache
from offerd.wire.framing import is_repeated
from offerd.wire.proto import mesos_pb2 as pb

_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?.*", re.DOTALL)  # A signed URL has its secret there.


def hide_secrets(message: object) -> None:
    """Remove what nobody is shown."""
    match message:
        case pb.Secret.Value():
            message.data = b""
        case pb.Credential():
            message.ClearField("secret")
        case pb.CommandInfo.URI():
            message.value = _QUERY.sub("", _without_logins(message.value))
        case pb.Parameter():
            text = _without_logins(message.value)
            message.value = text.partition("=")[0] if message.key in ("env", "e") else text
        case pb.HealthCheck() if message.HasField("command"):
            _hide_variables(message.command)
            hide_secrets(message.command)
        case Message():
            if isinstance(message, pb.CommandInfo):
                _hide_logins(message)
            for field, value in message.ListFields():
                if field.message_type and field.name != "resources":  # Resources hold no secrets, and are many.
                    parts = value.values() if isinstance(value, Mapping) else value if is_repeated(field) else [value]
                    for part in parts:
                        hide_secrets(part)


def shown_executor(encoded: bytes, with_command: bool) -> bytes:
    return (_executors if with_command else _executors_without_commands)[encoded]


def _hide_command(executor: pb.ExecutorInfo) -> None:
    executor.ClearField("data")
    if executor.HasField("command"):
        executor.command.ClearField("value")
        executor.command.ClearField("arguments")
        _hide_variables(executor.command)
    hide_secrets(executor)


def _hide_variables(command: pb.CommandInfo) -> None:
    for variable in command.environment.variables:
        variable.ClearField("value")


def _hide_logins(command: pb.CommandInfo) -> None:
    if command.value:
        command.value = _without_logins(command.value)
    command.arguments[:] = map(_without_logins, command.arguments)


def _without_logins(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return _LOGIN.sub("", text.decode(errors="replace") if isinstance(text, bytes) else text)


def _shown(kind: type[Message], hide: Callable[[Any], None], encoded: bytes) -> bytes:
    hide(message := kind.FromString(encoded))
    return message.SerializePartialToString()


# Each maps the bytes of a message to the bytes that may be shown.
shown_containers: BoundedCache[bytes, bytes] = BoundedCache(partial(_shown, pb.ContainerInfo, hide_secrets))
shown_health_checks: BoundedCache[bytes, bytes] = BoundedCache(partial(_shown, pb.HealthCheck, hide_secrets))
_executors: BoundedCache[bytes, bytes] = BoundedCache(partial(_shown, pb.ExecutorInfo, hide_secrets))
_executors_without_commands: BoundedCache[bytes, bytes] = BoundedCache(partial(_shown, pb.ExecutorInfo, _hide_command))
