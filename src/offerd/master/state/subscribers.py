"""The subscribers of the operator API's event stream. `views.operator` encodes agents and frameworks for them."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from offerd.master.state.records import Framework, Task
from offerd.model.services import EventStream
from offerd.wire.framing import field
from offerd.wire.proto.master_pb2 import Event


class Subscribers:
    """On a task's path, test `streams` before calling, so that nothing is encoded while nobody listens."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.streams: dict[EventStream, Hashable] = {}  # Each stream, and who opened it.

    def add(self, stream: EventStream, subscriber: Hashable = None) -> None:
        """Add a stream. Beyond the limit, the oldest stream of the subscriber with the most streams is closed."""
        self.streams[stream] = subscriber
        if len(self.streams) > self._limit:
            [(busiest, _)] = Counter(self.streams.values()).most_common(1)
            oldest = next(it for it, owner in self.streams.items() if owner == busiest)
            self.remove(oldest)
            oldest.close()

    def remove(self, stream: EventStream) -> None:
        self.streams.pop(stream, None)

    def task_added(self, task: Task) -> None:
        self.publish("TASK_ADDED", task=task.listing.encoded)

    def task_updated(self, task: Task, status: bytes) -> None:
        state = Event.TaskUpdated(state=task.state).SerializePartialToString()
        self.publish("TASK_UPDATED", state, framework_id=task.framework.id, status=status)

    def agent_removed(self, agent_id: bytes) -> None:
        self.publish("AGENT_REMOVED", agent_id=agent_id)

    def framework_removed(self, framework: Framework) -> None:
        self.publish("FRAMEWORK_REMOVED", framework_info=framework.encoded_info)

    def publish(self, kind: str, head: bytes = b"", **parts: bytes) -> None:
        """Send an event of this type. Its payload is `head` followed by `parts`, which are encoded fields by name."""
        payload: Any = Event.DESCRIPTOR.fields_by_name[kind.lower()]
        fields = payload.message_type.fields_by_name
        details = head + b"".join([field(fields[name].number, part) for name, part in parts.items()])
        event = Event(type=Event.Type.Value(kind)).SerializeToString() + field(payload.number, details)
        for stream in self.streams:
            stream.send(event)
