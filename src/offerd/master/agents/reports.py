"""Reads an agent's report: the message with which it registers or re-registers.

A report is checked in full before the master acts on any of it. It lists all that runs on the agent, so it is read in
steps.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from math import inf
from typing import TypeAlias

from offerd.master.registry.tables import machine_key
from offerd.master.state.agents import AgentReport, AlikeTasks, ReportedExecutor, ReportedTask
from offerd.master.state.records import Claim, TaskListing, interned_users, roles_of
from offerd.master.tasks.size_limits import MAX_STATUSES, kept_status
from offerd.master.tasks.time_limits import read_time_limit
from offerd.master.validation.claims import claim_of, large_claim
from offerd.master.validation.executors import spec_of
from offerd.model.access.redaction import shown_containers, shown_health_checks
from offerd.model.errors import InvalidError
from offerd.model.identifiers import validate_id
from offerd.model.resources.decoding import decode_entry, from_entries, from_messages
from offerd.model.resources.operations import apply_checkpointed
from offerd.model.services import host_of
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire import codec, ids
from offerd.wire.cache import BoundedCache, cached, total_length
from offerd.wire.codec import STEP_BYTES
from offerd.wire.framing import field as encode_field
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.shortcuts import FieldExtractor, Values
from offerd.wire.splitting import Buffer, Items, check_apart, parse_view, split
from offerd.wire.steps import LIGHT_ITEMS_PER_STEP, Steps
from offerd.wire.text import mend_text

TASKS_PER_STEP = 64

_InRole: TypeAlias = tuple[str, Claim]


def read_registration(pid: str, body: Buffer) -> Steps[AgentReport]:
    kinds = internal.RegisterSlaveMessage, views.RegisterSlaveMessage
    message, [reserved] = yield from check_apart(*kinds, body, "checkpointed_resources")
    return (yield from _read_agent(pid, message, reserved))


def read_reregistration(pid: str, body: Buffer) -> Steps[AgentReport]:
    """Read a `ReregisterSlaveMessage`, but for the completed frameworks that an agent of Mesos lists in it."""
    kinds = internal.ReregisterSlaveMessage, views.ReregisterSlaveMessage
    message, [reserved, frameworks, tasks, executors, _] = yield from check_apart(*kinds, body, *_LISTS)
    report = yield from _read_agent(pid, message, reserved)
    agent_id = report.info.id
    validate_id(agent_id.value.encode())
    report.id, report.is_draining = agent_id.SerializeToString(), message.draining
    report.encoded_info = report.info.SerializeToString()
    report.frameworks_need_steps = len(frameworks) > LIGHT_ITEMS_PER_STEP or sum(map(len, frameworks)) > STEP_BYTES
    for item in frameworks:
        if len(item) > STEP_BYTES:
            key, info = _with_id((yield from codec.PROTOBUF.parse_in_steps(pb.FrameworkInfo, bytes(item))))
        else:
            key, info = _frameworks[bytes(item)]
        report.frameworks[key] = info
        if report.frameworks_need_steps:
            yield None
    for batch in _batches(tasks):
        if report.batches:
            yield None
        if len(batch[0]) > STEP_BYTES:
            yield from _read_large_task(report, batch[0])
        else:
            _add_batch(report, map(_pick_task, map(bytes, batch)))
    for item in executors:
        executor = yield from codec.PROTOBUF.parse_in_steps(pb.ExecutorInfo, bytes(item))
        framework_id = ids.encode(executor.framework_id.value)
        role = _role_of(report, framework_id, (resource.SerializeToString() for resource in executor.resources))
        report.executors.append(ReportedExecutor(framework_id, role, spec_of(executor, role)))
        yield None
    return report


def read_operations(body: Buffer) -> Steps[tuple[internal.UpdateSlaveMessage, Sequence[pb.Operation]]]:
    """Read the `UpdateSlaveMessage` that follows each registration, and the operations that it lists."""
    kind = internal.UpdateSlaveMessage
    if len(body) <= STEP_BYTES:
        return (message := codec.parse(kind, bytes(body))), message.operations.operations
    rest, [lists] = yield from split(kind, body, "operations")
    operations = []
    for listed in lists:
        _, [items] = yield from split(kind.Operations, listed, "operations")
        for item in items:
            operations.append((yield from codec.PROTOBUF.parse_in_steps(pb.Operation, bytes(item))))
            yield None
    return (yield from codec.PROTOBUF.parse_in_steps(kind, rest)), operations


def _read_agent(
    pid: str, message: views.RegisterSlaveMessage | views.ReregisterSlaveMessage, reserved: Items
) -> Steps[AgentReport]:
    info = mend_text(message.slave)
    total = from_messages(info.resources[:])
    if reserved:
        entries = []
        for item in reserved:
            entries.append(entry := decode_entry((yield from codec.PROTOBUF.check_in_steps(pb.Resource, bytes(item)))))
            _ = entry.kind.flat_templates  # Cached here, in steps, ahead of the next offer.
            _ = entry.kind.without_volume.popped if entry.kind.reserved else None  # Slow, and then cached in the kind.
            yield None
        total = apply_checkpointed(total, from_entries(entries))
        yield None
    resource_version = b""
    if uuid := message.resource_version_uuid:
        resource_version = encode_field(internal.ResourceVersionUUID.UUID_FIELD_NUMBER, uuid)
    capabilities = _capability_sets[tuple(message.agent_capabilities[:])]
    version, own_version = message.version.decode(errors="replace"), message.offerd_version.decode(errors="replace")
    machine = machine_key(info.hostname, host_of(pid))
    return AgentReport(b"", pid, machine, info, total, version, capabilities, resource_version, own_version)


def _batches(tasks: Items) -> Iterator[Items]:
    """Cut the list into runs of at most `STEP_BYTES` and `TASKS_PER_STEP`. A larger task is alone in its run."""
    start = 0
    while run := tasks[start : start + TASKS_PER_STEP]:
        count = bisect(list(accumulate(map(len, run))), STEP_BYTES) or 1
        yield run[:count]
        start += count


def _read_large_task(report: AgentReport, unchecked: Buffer) -> Steps[None]:
    """Add a large task to the report. Executors can make statuses of any size, so those are trimmed first."""
    record, [statuses] = yield from check_apart(pb.Task, views.Task, unchecked, "statuses")
    times = []
    for encoded in statuses[-MAX_STATUSES:]:
        record.statuses.append(codec.check(pb.TaskStatus, kept_status(status := parse_view(views.TaskStatus, encoded))))
        if status.HasField("timestamp"):
            times.append(status.timestamp)
        yield None
    values = (*(getattr(record, name) for name in _TASK_FIELDS), tuple(record.resources), times)
    role = _role_of(report, record.framework_id, record.resources)
    claim = yield from large_claim(role, record.resources)
    _add_batch(report, [(record.SerializeToString(), values)], (role, claim))
    yield None


def _add_batch(report: AgentReport, tasks: Iterable[tuple[bytes, Values]], large: _InRole | None = None) -> None:
    """Add checked tasks to the report, each given with its fields. A large task comes alone, and with its claim."""
    groups: list[AlikeTasks] = []
    likenesses: list[object] = []  # Of each group. They hold dictionaries, so they cannot be keys.
    last_likeness = None
    for encoded, values in tasks:
        (
            framework_id, task_id, agent_id, executor_id, state, update_state, uuid, user, container, probe, time_limit,
            resources, times,
        ) = values  # fmt: skip
        if agent_id != report.id:
            raise InvalidError(f"Task '{ids.text(task_id)}' is of another agent")
        if (key := (framework_id, task_id)) in report.tasks:
            # An agent of Mesos may list an ended task beside a live one with its ID. The live one counts.
            if report.tasks[key].state not in TERMINAL_TASK_STATES:
                continue
            del report.tasks[key].members[key]
        role, claim = large or _allocated_claim(resources) or _unallocated_claim(report, framework_id, resources)
        if resources != claim.encoded or container or probe:
            encoded = _as_shown(encoded, claim)
        ended_at = times[-1] if state in TERMINAL_TASK_STATES and times else inf
        likeness = framework_id, executor_id, role, claim.resources.scalars, state, update_state, time_limit, ended_at
        if likeness != last_likeness:
            if likeness not in likenesses:
                _listed_framework(report, framework_id)  # This raises if there is none.
                size, seconds = claim.resources, read_time_limit(time_limit) if time_limit else inf
                groups.append(AlikeTasks(framework_id, executor_id, role, size, state, update_state, seconds, ended_at))
                likenesses.append(likeness)
            alike, last_likeness = groups[likenesses.index(likeness)], likeness
        listing = TaskListing(encoded, user and interned_users[user])
        alike.members[key] = ReportedTask(listing, uuid, claim, times[0] if times else inf)
        report.tasks[key] = alike
    report.batches.append(groups)


def _as_shown(encoded: bytes, claim: Claim) -> bytes:
    """The task with its resources in their usual form, and without the secrets that an agent of Mesos reports."""
    record = views.Task.FromString(encoded)
    record.resources[:] = claim.encoded
    if record.container:
        record.container = shown_containers[record.container]
    if record.health_check:
        record.health_check = shown_health_checks[record.health_check]
    return record.SerializeToString()


def _claim_if_allocated(resources: tuple[bytes, ...]) -> _InRole | None:
    return (role, claim_of(role, resources)) if (role := _allocated_to(resources)) else None


def _unallocated_claim(report: AgentReport, framework_id: bytes, resources: tuple[bytes, ...]) -> _InRole:
    role = _role_of(report, framework_id, ())
    return role, claim_of(role, resources)


def _role_of(report: AgentReport, framework_id: bytes, resources: Iterable[bytes]) -> str:
    """Resources that name no role are in their framework's first."""
    framework = _listed_framework(report, framework_id)
    return _allocated_to(resources) or next(iter(roles_of(framework)), framework.role)


def _allocated_to(resources: Iterable[bytes]) -> str | None:
    for resource in resources:
        if role := decode_entry(resource).allocated_to:
            return role
    return None


def _listed_framework(report: AgentReport, framework_id: bytes) -> pb.FrameworkInfo:
    if (framework := report.frameworks.get(framework_id)) is None:
        raise InvalidError("A task or an executor is of a framework that the agent does not list")
    return framework


def _with_id(info: pb.FrameworkInfo) -> tuple[bytes, pb.FrameworkInfo]:
    validate_id(info.id.value.encode())
    return info.id.SerializeToString(), info


def _read_capabilities(encoded: tuple[bytes, ...]) -> frozenset[int]:
    return frozenset(pb.AgentInfo.Capability.FromString(capability).type for capability in encoded)


_LISTS = ("checkpointed_resources", "frameworks", "tasks", "executor_infos", "completed_frameworks")
_TASK_FIELDS = (
    *("framework_id", "task_id", "agent_id", "executor_id", "state", "status_update_state", "status_update_uuid"),
    *("user", "container", "health_check", "max_completion_time"),
)
_pick_task = FieldExtractor(pb.Task, views.Task, codec.check, *_TASK_FIELDS, "resources", "statuses.timestamp").extract
# After a failover, every agent reports the same few frameworks.
_frameworks: BoundedCache[bytes, tuple[bytes, pb.FrameworkInfo]] = BoundedCache(
    lambda it: _with_id(codec.parse(pb.FrameworkInfo, it))
)
# They report the same sizes and ports too, and tasks that share a claim take less memory.
_allocated_claim = cached(_claim_if_allocated, budget=2 << 20, size=total_length)
_capability_sets = BoundedCache(_read_capabilities, size=total_length)
