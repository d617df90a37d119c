"""The operator API's event stream: who subscribes, and what they are told."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from offerd.master.state.records import Agent, Framework, Task
from offerd.master.views.operator import encode_agent, encode_framework
from offerd.master.views.snapshot import list_agent, list_framework
from offerd.model.services import EventStream
from offerd.wire.framing import field
from offerd.wire.proto.master_pb2 import Event, Response

# In an event, Mesos gives a framework all of its times, with zero for what has not happened.
_ZERO_TIMES = Response.GetFrameworks.Framework(
    **{f"{name}_time": {"nanoseconds": 0} for name in ("registered", "reregistered", "unregistered")}  # type: ignore[arg-type]
).SerializePartialToString()


class Subscribers:
    """Nothing is encoded while nobody listens. On a task's path, test `streams` before calling."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.streams: dict[EventStream, Hashable] = {}  # With who subscribed.

    def add(self, stream: EventStream, subscriber: Hashable = None) -> None:
        """One too many puts out the oldest of the subscriber who has the most."""
        self.streams[stream] = subscriber
        if len(self.streams) > self._most:
            [(greediest, _)] = Counter(self.streams.values()).most_common(1)
            oldest = next(it for it, owner in self.streams.items() if owner == greediest)
            self.remove(oldest)
            oldest.close()

    def remove(self, stream: EventStream) -> None:
        self.streams.pop(stream, None)

    def task_added(self, task: Task) -> None:
        self._publish("TASK_ADDED", task=task.listing.encoded)

    def task_updated(self, task: Task, status: bytes) -> None:
        state = Event.TaskUpdated(state=task.state).SerializePartialToString()
        self._publish("TASK_UPDATED", state, framework_id=task.framework.id, status=status)

    def agent_added(self, agent: Agent) -> None:
        if self.streams:
            self._publish("AGENT_ADDED", agent=encode_agent(list_agent(agent)))

    def agent_removed(self, agent_id: bytes) -> None:
        self._publish("AGENT_REMOVED", agent_id=agent_id)

    def framework_changed(self, framework: Framework, is_new: bool) -> None:
        if self.streams:
            listed = _ZERO_TIMES + encode_framework(list_framework(framework))
            self._publish("FRAMEWORK_ADDED" if is_new else "FRAMEWORK_UPDATED", framework=listed)

    def framework_removed(self, framework: Framework) -> None:
        self._publish("FRAMEWORK_REMOVED", framework_info=framework.encoded_info)

    def _publish(self, kind: str, head: bytes = b"", **parts: bytes) -> None:
        payload: Any = Event.DESCRIPTOR.fields_by_name[kind.lower()]
        fields = payload.message_type.fields_by_name
        details = head + b"".join([field(fields[name].number, part) for name, part in parts.items()])
        event = Event(type=Event.Type.Value(kind)).SerializeToString() + field(payload.number, details)
        for stream in self.streams:
            stream.send(event)
