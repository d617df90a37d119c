"""The JSON shapes that the legacy endpoints of master and agent have in common.

Values may hold `msgspec.Raw` fragments, so encode them with msgspec.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from offerd.model.resource_decoding import decode_entry, from_entries, from_messages
from offerd.model.resource_encoding import Format, encode_resources
from offerd.model.resources import Quantities, Resources, format_amount
from offerd.model.scalars import to_float
from offerd.model.states import TASK_STATE_NAMES
from offerd.wire import ids
from offerd.wire.json_out import fragment, json_number, renderer
from offerd.wire.memo import Memo, total_length
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

Json = dict[str, Any]

_ALWAYS_LISTED = ("cpus", "gpus", "mem", "disk")
_TASK_DETAILS = [pb.Task.DESCRIPTOR.fields_by_name[name] for name in ("discovery", "container", "health_check")]
_LIMIT = pb.Task.DESCRIPTOR.fields_by_name["limits"].message_type


def resources_json(resources: Resources) -> Json:
    """Totals by name, with ranges and sets as text."""
    totals: Json = dict.fromkeys(_ALWAYS_LISTED, 0)
    for kind, amount in resources.items():
        name = f"{kind.name}_revocable" if kind.revocable else kind.name
        earlier = totals.get(name)
        if isinstance(amount, int):
            totals[name] = (kind.unit if kind.shared else amount) + (earlier if isinstance(earlier, int) else 0)
        else:
            totals[name] = amount | earlier if isinstance(earlier, type(amount)) else amount  # type: ignore[operator]
    return {name: to_float(it) if isinstance(it, int) else format_amount(it) for name, it in totals.items()}


def quantities_json(quantities: Quantities) -> Json:
    return {name: to_float(amount) for name, amount in quantities.items()}


def full_resources_json(resources: Resources, role: str | None = None) -> list[msgspec.Raw]:
    fragments = renderer(pb.Resource.DESCRIPTOR).fragments
    return [fragments[data] for data in encode_resources(resources, role, Format.BOTH)]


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


def labels_json(labels: bytes) -> Any:
    return renderer(pb.Labels.DESCRIPTOR).members(labels).get("labels", [])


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


def task_json(encoded: bytes) -> Json:
    """From the bytes of a `Task`."""
    task = views.Task.FromString(encoded)
    resources, role = _task_resources[tuple(task.resources[:])]
    listed: Json = {
        "id": ids.text(task.task_id),
        "name": task.name.decode(errors="replace"),
        "framework_id": _id_texts[task.framework_id],
        "executor_id": _id_texts[task.executor_id],
        "slave_id": _id_texts[task.agent_id],
        "state": TASK_STATE_NAMES[task.state],
        "resources": resources,
        "role": role,
        "statuses": [_status_json(status) for status in task.statuses[:]],
    }
    if task.limits:
        entries = map(renderer(_LIMIT).members, task.limits[:])
        listed["limits"] = {entry["key"]: msgspec.json.decode(entry["value"])["value"] for entry in entries}
    if task.HasField("user"):
        listed["user"] = task.user.decode(errors="replace")
    if task.HasField("labels"):
        listed["labels"] = labels_json(task.labels)
    for field in _TASK_DETAILS:
        if detail := getattr(task, field.name):
            listed[field.name] = renderer(field.message_type).fragments[detail]
    return listed


def _status_json(encoded: bytes) -> Json:
    status = views.TaskStatus.FromString(encoded)
    listed: Json = {"state": TASK_STATE_NAMES[status.state], "timestamp": status.timestamp}
    if status.labels:
        listed["labels"] = labels_json(status.labels)
    if status.container_status:
        listed["container_status"] = renderer(pb.ContainerStatus.DESCRIPTOR).fragments[status.container_status]
    if status.HasField("healthy"):
        listed["healthy"] = status.healthy
    return listed


def _attribute_value(attribute: pb.Attribute) -> object:
    match attribute.type:
        case pb.Value.SCALAR:
            return json_number(attribute.scalar.value)
        case pb.Value.RANGES:
            return "[" + ", ".join(f"{span.begin}-{span.end}" for span in attribute.ranges.range) + "]"
        case pb.Value.SET:
            return format_amount(frozenset(attribute.set.item))
    return attribute.text.value


def _resources_and_role(encoded: tuple[bytes, ...]) -> tuple[msgspec.Raw, str]:
    entries = [decode_entry(data) for data in encoded]
    totals = msgspec.Raw(msgspec.json.encode(resources_json(from_entries(entries))))
    return totals, (entries and entries[0].allocated_to) or ""


_task_resources = Memo(_resources_and_role, size=total_length)
_id_texts: Memo[bytes, str] = Memo(lambda encoded: ids.text(encoded) if encoded else "")
