"""What an agent says of itself when it registers, checked in full before any of it is believed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from offerd.master.records import roles_of
from offerd.master.validation.claims import Claim, claim_of
from offerd.master.validation.executors import ExecutorSpec, spec_of
from offerd.model.errors import InvalidError
from offerd.model.names import validate_id
from offerd.model.operations import apply_checkpointed
from offerd.model.resource_decoding import decode_entry, from_messages
from offerd.model.resources import Resources
from offerd.wire import codec, ids
from offerd.wire.memo import Memo
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

CACHED_CAPABILITY_SETS = 64


class ReportedTask(NamedTuple):
    record: views.Task
    role: str
    claim: Claim


class ReportedExecutor(NamedTuple):
    framework_id: bytes
    role: str
    spec: ExecutorSpec


@dataclass(slots=True)
class Report:
    pid: str
    info: pb.AgentInfo
    total: Resources
    version: str
    capabilities: frozenset[int]
    resource_version: bytes
    frameworks: dict[bytes, pb.FrameworkInfo] = field(default_factory=dict)
    tasks: dict[tuple[bytes, bytes], ReportedTask] = field(default_factory=dict)
    executors: list[ReportedExecutor] = field(default_factory=list)


def read_registration(pid: str, message: internal.RegisterSlaveMessage | views.ReregisterSlaveMessage) -> Report:
    info = codec.mend_text(message.slave)
    total = apply_checkpointed(from_messages(info.resources), from_messages(message.checkpointed_resources))
    resource_version = b""
    if message.HasField("resource_version_uuid"):
        resource_version = internal.ResourceVersionUUID(uuid=message.resource_version_uuid).SerializeToString()
    capabilities = _shared_set(tuple(capability.type for capability in message.agent_capabilities))
    version = message.version.decode(errors="replace") if isinstance(message.version, bytes) else message.version
    return Report(pid, info, total, version, capabilities, resource_version)


def read_reregistration(pid: str, message: views.ReregisterSlaveMessage) -> Report:
    report = read_registration(pid, message)
    validate_id(report.info.id.value.encode())
    agent_id = report.info.id.SerializeToString()
    report.frameworks = dict(map(_frameworks.__getitem__, message.frameworks[:]))
    for record in message.tasks:
        key = (record.framework_id, record.task_id)
        if record.agent_id != agent_id or key in report.tasks:
            raise InvalidError(f"Task '{ids.text(record.task_id)}' is listed twice, or is of another agent")
        role = _role_of(report, record.framework_id, resources := record.resources[:])
        claim = claim_of(role, resources)
        record.resources[:] = claim.encoded
        report.tasks[key] = ReportedTask(record, role, claim)
    for info in map(codec.mend_text, message.executor_infos):
        framework_id = ids.encode(info.framework_id.value)
        role = _role_of(report, framework_id, (resource.SerializeToString() for resource in info.resources))
        report.executors.append(ReportedExecutor(framework_id, role, spec_of(info, role)))
    return report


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


_frameworks = Memo(_read_framework)  # After a failover, every agent reports the same few.
_shared_set = lru_cache(CACHED_CAPABILITY_SETS)(frozenset[int])
