"""Task statuses, encoded as `TaskStatus`: those that agents send, and those that the master itself makes.

One that the master makes has no `uuid`, so it is neither retried nor acknowledged.
"""

import struct
from typing import TypeAlias

from msgspec import Struct

from offerd.master import events
from offerd.master.state.master import Master
from offerd.master.state.records import Capability, Framework, Task, TaskState
from offerd.model.tasks import PARTITION_AWARE_STATES
from offerd.wire import codec
from offerd.wire.cache import BoundedCache
from offerd.wire.framing import field
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.shortcuts import FieldExtractor

Reason: TypeAlias = "pb.TaskStatus.Reason.ValueType"

_TASK_ID, _AGENT_ID = pb.TaskStatus.TASK_ID_FIELD_NUMBER, pb.TaskStatus.AGENT_ID_FIELD_NUMBER
_EXECUTOR_ID, _UUID = pb.TaskStatus.EXECUTOR_ID_FIELD_NUMBER, pb.TaskStatus.UUID_FIELD_NUMBER
_SOURCE_MASTER = pb.TaskStatus.SOURCE_MASTER
_pack_double = struct.Struct("<d").pack
_TIMESTAMP_TAG = views.TaskStatus(timestamp=0).SerializeToString().removesuffix(_pack_double(0))


class Status(Struct, gc=False):
    """An encoded status, and those of its fields that the master acts on."""

    encoded: bytes
    state: TaskState
    source: "pb.TaskStatus.Source.ValueType"
    reason: "Reason | None"
    uuid: bytes = b""
    has_data: bool = False
    has_skipped_states: bool = False


class Update(Struct, gc=False):
    """An agent's status update."""

    framework_id: bytes
    agent_id: bytes
    task_id: bytes
    latest_state: "TaskState | None"
    status: Status


_update_fields = FieldExtractor(
    internal.StatusUpdateMessage,
    views.StatusUpdateMessage,
    codec.check,
    *(f"update.{it}" for it in ("framework_id", "slave_id", "executor_id", "uuid", "timestamp", "latest_state?")),
    *(f"update.status.{it}" for it in ("task_id", "agent_id", "executor_id", "uuid", "timestamp?")),
    *(f"update.status{it}" for it in ("", ".state", ".source", ".reason?", ".data?", ".has_skipped_states")),
).extract


def read_update(body: bytes) -> Update:
    """Read a `StatusUpdateMessage`. As in Mesos, its status is given what the update says around it.

    A field that differs is appended to the status, since protobuf takes a field's last value.
    """
    (
        framework_id, agent_id, executor_id, uuid, timestamp, latest_state,
        task_id, own_agent_id, own_executor_id, own_uuid, own_timestamp,
        encoded, state, source, reason, data, has_skipped_states,
    ) = _update_fields(body)[1]  # fmt: skip
    if agent_id != own_agent_id:
        encoded += field(_AGENT_ID, agent_id)
    if executor_id and executor_id != own_executor_id:
        encoded += field(_EXECUTOR_ID, executor_id)
    if uuid != own_uuid:
        encoded += field(_UUID, uuid)
    if timestamp != own_timestamp:
        encoded += _TIMESTAMP_TAG + _pack_double(timestamp)
    status = Status(encoded, state, source, reason, uuid, data is not None, has_skipped_states)
    return Update(framework_id, agent_id, task_id, latest_state, status)


def set_reason(status: Status, reason: Reason) -> None:
    status.reason = reason
    status.encoded += views.TaskStatus(reason=reason).SerializeToString()


def master_status(
    master: Master, framework: Framework, state: TaskState, reason: Reason, message: str, subject: bytes
) -> bytes:
    """Encode a status. `subject` holds the encoded fields that name the task, as `status_subject` makes them."""
    tail = _status_tails[_as_told(framework, state), reason, message]
    return b"".join((subject, tail, _pack_double(master.clock.time())))


def _as_told(framework: Framework, state: TaskState) -> TaskState:
    is_unknown_to_it = state in PARTITION_AWARE_STATES and Capability.PARTITION_AWARE not in framework.capabilities
    return pb.TASK_LOST if is_unknown_to_it else state


def status_subject(
    task_id: bytes, agent_id: bytes, executor_id: bytes = b"", since: pb.TimeInfo | None = None
) -> bytes:
    """Encode the fields of a status that name its task. `since` is when the agent became unreachable."""
    subject = field(_TASK_ID, task_id)
    if agent_id:
        subject += field(_AGENT_ID, agent_id)
    if executor_id:
        subject += field(_EXECUTOR_ID, executor_id)
    if since is not None:
        subject += field(pb.TaskStatus.UNREACHABLE_TIME_FIELD_NUMBER, since.SerializeToString())
    return subject


def send_status(
    master: Master, framework: Framework, state: TaskState, reason: Reason, message: str, subject: bytes
) -> Status:
    """Send the framework a status of the master's own, without changing any record."""
    framework.send(events.update(encoded := master_status(master, framework, state, reason, message, subject)))
    return Status(encoded, _as_told(framework, state), _SOURCE_MASTER, reason)


def send_task_status(master: Master, task: Task, state: TaskState, reason: Reason, message: str) -> None:
    """Send a status of a known task, repeating what its last status said of its health and its container."""
    subject = status_subject(task.id, task.agent.id, task.executor_id)
    if history := views.TaskHistory.FromString(task.listing.encoded).statuses:
        details = history[-1]
        details.DiscardUnknownFields()
        subject += details.SerializeToString()
    send_status(master, task.framework, state, reason, message, subject)


def _encode_status_tail(key: tuple[TaskState, Reason, str]) -> bytes:
    """Encode the fields that many statuses share, followed by the tag of the timestamp."""
    state, reason, message = key
    status = views.TaskStatus(state=state, source=_SOURCE_MASTER, reason=reason, message=message)
    return status.SerializeToString() + _TIMESTAMP_TAG


_status_tails = BoundedCache(_encode_status_tail, size=lambda key: len(key[2]))
