"""A task as the legacy endpoints of master and agent show it.

A few fields are each task's own. The rest are the same for many, so their JSON is remembered by their bytes.
"""

from typing import Any

import msgspec

from offerd.model.legacy_json import Json, Label, labels_of, resources_json
from offerd.model.resource_decoding import decode_entry, from_entries
from offerd.model.states import TASK_STATE_NAMES
from offerd.wire import ids
from offerd.wire.json_out import renderer
from offerd.wire.memo import Memo, total_length
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.stencils import Stencils

_OWN_FIELDS: list[Any] = [field.name for field in views.ShownTask.DESCRIPTOR.fields]
_DETAILS = [pb.Task.DESCRIPTOR.fields_by_name[name] for name in ("discovery", "container", "health_check")]
_LIMIT = pb.Task.DESCRIPTOR.fields_by_name["limits"].message_type

_encode = msgspec.json.Encoder().encode


class _Status(msgspec.Struct, omit_defaults=True, gc=False):
    state: str
    timestamp: float
    labels: list[Label] | None = None
    container_status: msgspec.Raw | None = None
    healthy: bool | None = None


class _Own(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    name: str
    slave_id: str
    statuses: list[_Status]
    labels: list[Label] | None = None


def _render(encoded: bytes) -> bytes:
    task = views.ShownTask.FromString(encoded)
    own = _Own(
        ids.text(task.task_id),
        task.name.decode("utf-8", "replace"),
        ids.text(task.agent_id),
        list(map(_status, task.statuses[:])),
        labels_of(task.labels) if task.HasField("labels") else None,
    )
    clear = task.ClearField
    for name in _OWN_FIELDS:
        clear(name)
    return _encode(own)[:-1] + _shared_members[task.SerializeToString()]


def _status(status: views.ShownTask.Status) -> _Status:
    listed = _Status(TASK_STATE_NAMES[status.state], status.timestamp)
    if labels := status.labels:
        listed.labels = labels_of(views.Labels.FromString(labels))
    if container := status.container_status:
        listed.container_status = msgspec.Raw(renderer(pb.ContainerStatus.DESCRIPTOR).render(container))
    if status.HasField("healthy"):
        listed.healthy = status.healthy
    return listed


def _render_shared(encoded: bytes) -> bytes:
    """The end of the JSON object, from a comma on."""
    task = views.Task.FromString(encoded)
    resources = _resources_members[tuple(task.resources[:])]
    task.ClearField("resources")
    return _job_members[task.SerializeToString()] + resources


def _render_job(encoded: bytes) -> bytes:
    """A port makes a task's resources new, and the rest is still that of its job."""
    task = views.Task.FromString(encoded)
    listed: Json = {
        "framework_id": ids.text(task.framework_id),
        "executor_id": ids.text(task.executor_id) if task.executor_id else "",
        "state": TASK_STATE_NAMES[task.state],
    }
    if task.limits:
        limits = map(renderer(_LIMIT).members, task.limits[:])
        listed["limits"] = {entry["key"]: msgspec.json.decode(entry["value"])["value"] for entry in limits}
    if task.HasField("user"):
        listed["user"] = task.user.decode(errors="replace")
    for field in _DETAILS:
        if detail := getattr(task, field.name):
            listed[field.name] = renderer(field.message_type).fragments[detail]
    return b",%b," % _encode(listed)[1:-1]


def _render_resources(encoded: tuple[bytes, ...]) -> bytes:
    entries = list(map(decode_entry, encoded))
    role = (entries and entries[0].allocated_to) or ""
    return _encode({"resources": resources_json(from_entries(entries)), "role": role})[1:]


_job_members = Memo(_render_job)
_resources_members = Memo(_render_resources, budget=2 << 20, size=total_length)
_shared_members = Memo(_render_shared, budget=2 << 20)
_SHARED_FIELDS = {field.number for field in pb.Task.DESCRIPTOR.fields if field.name not in _OWN_FIELDS}

# From the bytes of a `Task`.
task_json = Stencils(pb.Task.DESCRIPTOR, _render, _SHARED_FIELDS, _shared_members.__getitem__).render
