"""The record of what happened in a run. Entries are formatted only when somebody reads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import structlog
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from structlog.typing import EventDict

from offerd.model.resources.decoding import from_messages
from offerd.simulator.clock import Timeline
from offerd.wire.framing import is_repeated
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.pool import POOL

_HIDDEN_FIELDS = frozenset(
    (
        *("agent_capabilities", "attributes", "capabilities", "command", "connection", "container_status", "filters"),
        *("framework", "framework_info", "frameworks", "hostname", "master_info", "name", "pid", "port", "source"),
        *("statuses", "timestamp", "type", "url", "version"),
    )
)
_SHOWN_BYTES = 3


class Trace:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._entries: list[tuple[float, str, tuple[object, ...]]] = []

    def note(self, who: str, *what: object) -> None:
        self._entries.append((self._timeline.now, who, what))

    def note_message(self, sender: str, receiver: str, name: str, body: bytes) -> None:
        self.note(receiver.partition("@")[0], "gets from", sender.partition("@")[0], _EncodedMessage(name, body))

    def lines(self) -> list[str]:
        return [f"{when:9.3f} {who:<9} {' '.join(map(_format, what))}" for when, who, what in self._entries]

    @contextmanager
    def capturing_logs(self) -> Iterator[None]:
        def capture(logger: object, level: str, event: EventDict) -> EventDict:
            self.note("log", event.pop("event"), event)
            raise structlog.DropEvent

        before = structlog.get_config()["processors"]
        structlog.configure(processors=[capture])
        try:
            yield
        finally:
            structlog.configure(processors=before)


class _EncodedMessage(NamedTuple):
    name: str
    body: bytes


def _format(thing: object) -> str:
    if isinstance(thing, _EncodedMessage):
        thing = GetMessageClass(POOL.FindMessageTypeByName(thing.name)).FromString(thing.body)
    if not isinstance(thing, Message):
        return str(thing)
    kind = thing.DESCRIPTOR.fields_by_name.get("type")
    name = _value(kind, getattr(thing, kind.name)) if kind else thing.DESCRIPTOR.name.removesuffix("Message")
    return f"{name} {_fields(thing)}"


def _fields(message: Message) -> str:
    shown = []
    for field, value in message.ListFields():
        if field.name in _HIDDEN_FIELDS:
            continue
        if field.message_type is pb.Resource.DESCRIPTOR and is_repeated(field):
            text = f"<{from_messages(value)}>"
        elif is_repeated(field):
            text = f"[{', '.join(_value(field, item) for item in value)}]"
        else:
            text = _value(field, value)
        shown.append(text if field.name == "value" else f"{field.name}={text}")
    return " ".join(shown)


def _value(field: Any, value: Any) -> str:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        text = _fields(value)
        return f"({text})" if "=" in text else text
    if field.type == FieldDescriptor.TYPE_ENUM:
        return str(field.enum_type.values_by_number[value].name)
    return value[:_SHOWN_BYTES].hex() if isinstance(value, bytes) else str(value)
