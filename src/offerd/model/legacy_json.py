"""The JSON shapes that the legacy endpoints of master and agent have in common.

Values may hold `msgspec.Raw` fragments, so encode them with msgspec.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from offerd.model.resources.algebra import Quantities, Resources, format_amount, to_float
from offerd.model.resources.decoding import decode_entry, from_entries, from_messages
from offerd.model.resources.encoding import Format, encode_resources
from offerd.model.resources.kinds import USUAL_SCALARS
from offerd.model.resources.text_forms import text_of
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire import ids
from offerd.wire.cache import BoundedCache, total_length
from offerd.wire.json.rendering import fragment, json_number, renderer
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.shortcuts import JsonTemplates

Json = dict[str, Any]

_ALWAYS_LISTED: Json = dict.fromkeys(USUAL_SCALARS, 0.0)


class Label(msgspec.Struct, omit_defaults=True, gc=False):
    key: str
    value: str | None = None


def resources_json(resources: Resources) -> Json:
    """Return the totals by name, with ranges and sets as text."""
    thousandths: dict[str, int] = {}
    for kind, amount in resources.scalars.items():
        name = f"{kind.name}_revocable" if kind.revocable else kind.name
        thousandths[name] = thousandths.get(name, 0) + (kind.unit if kind.shared else amount)
    totals = _ALWAYS_LISTED.copy()
    members: dict[str, Any] = {}
    for name, amount in thousandths.items():
        totals[name] = to_float(amount)
    for kind, held in resources.members.items():
        name = f"{kind.name}_revocable" if kind.revocable else kind.name
        members[name] = held | members[name] if isinstance(members.get(name), type(held)) else held
        totals[name] = format_amount(members[name])
    return totals


def quantities_json(quantities: Quantities) -> Json:
    return {name: to_float(amount) for name, amount in quantities.items()}


def full_resources_json(resources: Resources) -> list[msgspec.Raw]:
    fragments = renderer(pb.Resource.DESCRIPTOR).fragments
    return [fragments[data] for data in encode_resources(resources, form=Format.BOTH)]


def by_reservation(resources: Resources) -> dict[str, Resources]:
    """The reserved resources, by the role that they are reserved for."""
    entries: dict[str, list[Any]] = {}
    for entry in resources.items():
        if entry[0].reserved:
            entries.setdefault(entry[0].role, []).append(entry)
    return {role: Resources.of(listed) for role, listed in entries.items()}


def attributes_json(attributes: Iterable[pb.Attribute]) -> Json:
    return {attribute.name: _attribute_value(attribute) for attribute in attributes}


def agent_info_json(info: pb.AgentInfo) -> Json:
    listed: Json = {"id": info.id.value, "hostname": info.hostname, "port": info.port}
    listed["attributes"] = attributes_json(info.attributes)
    if info.HasField("domain"):
        listed["domain"] = fragment(info.domain)
    return listed


def labels_json(labels: bytes) -> list[Label]:
    return labels_of(views.Labels.FromString(labels))


def labels_of(labels: views.Labels) -> list[Label]:
    listed = []
    for label in labels.labels[:]:
        value = label.value.decode("utf-8", "replace")
        listed.append(Label(label.key.decode("utf-8", "replace"), value if value or label.HasField("value") else None))
    return listed


def command_json(command: pb.CommandInfo) -> Json:
    listed: Json = {name: getattr(command, name) for name in ("shell", "value") if command.HasField(name)}
    listed["argv"] = command.arguments[:]
    if command.HasField("environment"):
        listed["environment"] = fragment(command.environment)
    listed["uris"] = [{"value": uri.value, "executable": uri.executable} for uri in command.uris]
    return listed


def executor_json(info: pb.ExecutorInfo) -> Json:
    listed: Json = {
        "executor_id": info.executor_id.value,
        "name": info.name,
        "framework_id": info.framework_id.value,
        "command": command_json(info.command),
        "resources": resources_json(from_messages(info.resources)),
    }
    if info.resources:
        listed["role"] = info.resources[0].allocation_info.role
    if info.HasField("labels"):
        listed["labels"] = labels_json(info.labels.SerializeToString())
    if info.HasField("type"):
        listed["type"] = pb.ExecutorInfo.Type.Name(info.type)
    return listed


def _attribute_value(attribute: pb.Attribute) -> object:
    if attribute.type == pb.Value.SCALAR:
        return json_number(attribute.scalar.value)
    return format_amount(frozenset(attribute.set.item)) if attribute.type == pb.Value.SET else text_of(attribute)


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


class _OwnFields(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    name: str
    slave_id: str
    statuses: list[_Status]
    labels: list[Label] | None = None


def _render(encoded: bytes) -> bytes:
    """Render a task. Few fields are its own. The rest are the same for many tasks, so their JSON is cached."""
    task = views.ShownTask.FromString(encoded)
    own = _OwnFields(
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
    """Render the end of a task's JSON object, from a comma on."""
    task = views.Task.FromString(encoded)
    resources = _resources_members[tuple(task.resources[:])]
    task.ClearField("resources")
    return _job_members[task.SerializeToString()] + resources


def _render_job(encoded: bytes) -> bytes:
    """Render the shared fields but for the resources, which are cached separately since ports make them differ."""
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


_job_members = BoundedCache(_render_job)
_resources_members = BoundedCache(_render_resources, budget=2 << 20, size=total_length)
_shared_members = BoundedCache(_render_shared, budget=2 << 20)
_SHARED_FIELDS = {field.number for field in pb.Task.DESCRIPTOR.fields if field.name not in _OWN_FIELDS}

# Renders the bytes of a `Task` as the legacy endpoints show it.
task_json = JsonTemplates(pb.Task.DESCRIPTOR, _render, _SHARED_FIELDS, _shared_members.__getitem__).render
