"""The JSON shapes that the legacy endpoints of master and agent have in common.

Values may hold `msgspec.Raw` fragments, so encode them with msgspec.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from offerd.model.kinds import USUAL_SCALARS
from offerd.model.resource_decoding import from_messages
from offerd.model.resource_encoding import Format, encode_resources
from offerd.model.resources import Quantities, Resources, format_amount
from offerd.model.scalars import to_float
from offerd.wire.json_out import fragment, json_number, renderer
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

Json = dict[str, Any]

_ALWAYS_LISTED: Json = dict.fromkeys(USUAL_SCALARS, 0.0)


class Label(msgspec.Struct, omit_defaults=True, gc=False):
    key: str
    value: str | None = None


def resources_json(resources: Resources) -> Json:
    """Totals by name, with ranges and sets as text."""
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
    match attribute.type:
        case pb.Value.SCALAR:
            return json_number(attribute.scalar.value)
        case pb.Value.RANGES:
            return "[" + ", ".join(f"{span.begin}-{span.end}" for span in attribute.ranges.range) + "]"
        case pb.Value.SET:
            return format_amount(frozenset(attribute.set.item))
    return attribute.text.value
