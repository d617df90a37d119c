"""Task statuses that the master itself makes, encoded as `TaskStatus`.

Such a status has no `uuid`, so it is neither retried nor acknowledged.
"""

import struct
from typing import TypeAlias

from offerd.master import events
from offerd.master.state.master import Master
from offerd.master.state.records import Capability, Framework, Task, TaskState
from offerd.model.tasks import PARTITION_AWARE_STATES
from offerd.wire.cache import BoundedCache
from offerd.wire.framing import field
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

Reason: TypeAlias = "pb.TaskStatus.Reason.ValueType"

_TASK_ID, _AGENT_ID = pb.TaskStatus.TASK_ID_FIELD_NUMBER, pb.TaskStatus.AGENT_ID_FIELD_NUMBER
_pack_double = struct.Struct("<d").pack
_TIMESTAMP_TAG = views.TaskStatus(timestamp=0).SerializeToString().removesuffix(_pack_double(0))


def master_status(
    master: Master, framework: Framework, state: TaskState, reason: Reason, message: str, subject: bytes
) -> bytes:
    """Encode a status. `subject` holds the encoded fields that name the task, as `status_subject` makes them."""
    if state in PARTITION_AWARE_STATES and Capability.PARTITION_AWARE not in framework.capabilities:
        state = pb.TASK_LOST
    return b"".join((subject, _status_tails[state, reason, message], _pack_double(master.clock.time())))


def status_subject(
    task_id: bytes, agent_id: bytes, executor_id: bytes = b"", since: pb.TimeInfo | None = None
) -> bytes:
    """Encode the fields of a status that name its task. `since` is when the agent became unreachable."""
    subject = field(_TASK_ID, task_id)
    if agent_id:
        subject += field(_AGENT_ID, agent_id)
    if executor_id:
        subject += field(pb.TaskStatus.EXECUTOR_ID_FIELD_NUMBER, executor_id)
    if since is not None:
        subject += field(pb.TaskStatus.UNREACHABLE_TIME_FIELD_NUMBER, since.SerializeToString())
    return subject


def send_status(
    master: Master, framework: Framework, state: TaskState, reason: Reason, message: str, subject: bytes
) -> None:
    """Send the framework a status, without changing any record."""
    framework.send(events.update(master_status(master, framework, state, reason, message, subject)))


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
    status = views.TaskStatus(state=state, source=pb.TaskStatus.SOURCE_MASTER, reason=reason, message=message)
    return status.SerializeToString() + _TIMESTAMP_TAG


_status_tails = BoundedCache(_encode_status_tail, size=lambda key: len(key[2]))
