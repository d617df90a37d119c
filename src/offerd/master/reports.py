"""What an agent says of itself when it registers, checked in full before any of it is believed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from offerd.master.machines import machine_of
from offerd.master.records import Listing, TaskState, roles_of, user_named
from offerd.master.validation.claims import Claim, claim_of
from offerd.master.validation.executors import ExecutorSpec, spec_of
from offerd.model.errors import InvalidError
from offerd.model.names import validate_id
from offerd.model.operations import apply_checkpointed
from offerd.model.resource_decoding import decode_entry, from_encoded, from_messages
from offerd.model.resources import Resources
from offerd.model.secrecy import shown_containers, shown_health_checks
from offerd.wire import codec, ids
from offerd.wire.framing import field as encode_field
from offerd.wire.memo import Memo, total_length
from offerd.wire.picker import Picker
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views


class ReportedTask(msgspec.Struct, gc=False):
    listing: Listing
    state: TaskState
    executor_id: bytes
    update_state: "TaskState | None"
    update_uuid: bytes
    role: str
    claim: Claim


class ReportedExecutor(NamedTuple):
    framework_id: bytes
    role: str
    spec: ExecutorSpec


@dataclass(slots=True)
class Report:
    id: bytes  # Empty until a new agent has been given one.
    pid: str
    machine: bytes
    info: pb.AgentInfo
    total: Resources
    version: str
    capabilities: frozenset[int]
    resource_version: bytes
    offerd_version: str
    is_draining: bool = False
    frameworks: dict[bytes, pb.FrameworkInfo] = field(default_factory=dict)
    tasks: dict[tuple[bytes, bytes], ReportedTask] = field(default_factory=dict)
    executors: list[ReportedExecutor] = field(default_factory=list)


def read_registration(pid: str, message: views.RegisterSlaveMessage | views.ReregisterSlaveMessage) -> Report:
    info = codec.mend_text(message.slave)
    total = apply_checkpointed(from_messages(info.resources[:]), from_encoded(message.checkpointed_resources))
    resource_version = b""
    if uuid := message.resource_version_uuid:
        resource_version = encode_field(internal.ResourceVersionUUID.UUID_FIELD_NUMBER, uuid)
    capabilities = _capability_sets[tuple(message.agent_capabilities[:])]
    version, own_version = message.version.decode(errors="replace"), message.offerd_version.decode(errors="replace")
    machine = machine_of(info.hostname, pid)
    return Report(b"", pid, machine, info, total, version, capabilities, resource_version, own_version)


def read_reregistration(pid: str, body: bytes) -> Report:
    message, tasks = codec.check_around(internal.ReregisterSlaveMessage, views.ReregisterSlaveMessage, "tasks", body)
    report = read_registration(pid, message)
    validate_id(report.info.id.value.encode())
    report.id, report.is_draining = report.info.id.SerializeToString(), message.draining
    report.frameworks = dict(map(_frameworks.__getitem__, message.frameworks[:]))
    for encoded in tasks:
        _read_task(report, encoded)
    for info in map(codec.mend_text, message.executor_infos):
        framework_id = ids.encode(info.framework_id.value)
        role = _role_of(report, framework_id, (resource.SerializeToString() for resource in info.resources))
        report.executors.append(ReportedExecutor(framework_id, role, spec_of(info, role)))
    return report


def _read_task(report: Report, unchecked: bytes) -> None:
    encoded, values = _pick_task(unchecked)
    framework_id, task_id, agent_id, executor_id, state, update_state, uuid, user, resources, container, probe = values
    if agent_id != report.id or (key := (framework_id, task_id)) in report.tasks:
        raise InvalidError(f"Task '{ids.text(task_id)}' is listed twice, or is of another agent")
    role = _role_of(report, framework_id, resources)
    claim = claim_of(role, resources)
    if resources != claim.encoded or container or probe:
        record = views.Task.FromString(encoded)
        record.resources[:] = claim.encoded
        if container:  # An agent of Mesos reports these two with their secrets.
            record.container = shown_containers[container]
        if probe:
            record.health_check = shown_health_checks[probe]
        encoded = record.SerializeToString()
    listing = Listing(encoded, user_named[user])
    report.tasks[key] = ReportedTask(listing, state, executor_id, update_state if uuid else None, uuid, role, claim)


def _role_of(report: Report, framework_id: bytes, resources: Iterable[bytes]) -> str:
    if (framework := report.frameworks.get(framework_id)) is None:
        raise InvalidError("A task or an executor is of a framework that the agent does not list")
    for resource in resources:
        if role := decode_entry(resource).allocated_to:
            return role
    return next(iter(roles_of(framework)), framework.role)


def _read_framework(encoded: bytes) -> tuple[bytes, pb.FrameworkInfo]:
    info = codec.parse(pb.FrameworkInfo, encoded)
    validate_id(info.id.value.encode())
    return info.id.SerializeToString(), info


def _read_capabilities(encoded: tuple[bytes, ...]) -> frozenset[int]:
    return frozenset(pb.AgentInfo.Capability.FromString(capability).type for capability in encoded)


_TASK_FIELDS = "framework_id task_id agent_id executor_id state status_update_state status_update_uuid user"
_pick_task = Picker(pb.Task, views.Task, *_TASK_FIELDS.split(), "resources", "container", "health_check").pick
_frameworks = Memo(_read_framework)  # After a failover, every agent reports the same few.
_capability_sets = Memo(_read_capabilities, size=total_length)
