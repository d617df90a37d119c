"""The rows of the listings. Times are Unix seconds, and the states of tasks have Mesos's names.

A `Record` is a row of a list, and a `Detail` is one item in full.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from msgspec import Struct, structs

Amounts: TypeAlias = Mapping[str, float]  # Scalar resources by name. Mem and disk are in megabytes.

# `model.tasks` has the states of tasks as numbers, but imports protobuf.
LIVE_STATES = ("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING", "TASK_UNREACHABLE", "TASK_UNKNOWN")
USAGE_GROUPS = ("role", "user", "framework", "day")
AGENT_STATES = ("active", "deactivated", "draining", "drained", "disconnected", "recovering", "unreachable")
DEPARTED_STATES = ("gone", "removed")  # Of agents that are listed only on request.
RECENTLY = 86400  # For so many seconds, the command line lists agents that have left.
FRAMEWORK_STATES = ("active", "inactive", "disconnected", "recovered", "completed")


class TaskRecord(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    state: str
    framework_id: str
    framework_name: str
    agent_id: str
    hostname: str | None  # None once the master has forgotten the agent.
    role: str
    user: str
    resources: Amounts
    started: float | None  # The time of its first status.
    updated: float | None
    healthy: bool | None
    message: str | None
    ports: str | None = None  # Such as `[31000-31001]`.
    job: str | None = None  # The ID of the job that it belongs to.
    service: str | None = None  # The name of its service.

    @property
    def ended(self) -> bool:
        return self.state not in LIVE_STATES


class StatusRecord(Struct, frozen=True, kw_only=True):
    state: str
    time: float | None
    source: str | None
    reason: str | None
    message: str | None
    healthy: bool | None


class ContainerId(Struct, frozen=True, omit_defaults=True):
    value: str
    parent: "ContainerId | None" = None


class Label(Struct, frozen=True, order=True):
    key: str
    value: str = ""


class TaskDetail(TaskRecord, frozen=True, kw_only=True):
    executor_id: str | None
    labels: list[Label]
    image: str | None
    statuses: list[StatusRecord]  # The oldest is first.
    agent_url: str | None
    sandbox: str  # The path under which its agent serves its files.
    container_id: ContainerId | None  # None until the task's first status update.


class UsageRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one group has used. A field by which the usage was not grouped is None."""

    role: str | None = None
    user: str | None = None  # The framework's principal or, without one, its Unix account.
    framework: str | None = None  # Its name.
    day: str | None = None  # In UTC, such as `2027-01-31`.
    hours: Amounts  # Each amount times the hours for which it was held. `mem` and `disk` are in megabyte-hours.


class DrainBlocker(Struct, frozen=True, kw_only=True):
    """A framework for which a drain waits."""

    framework_id: str | None  # None in the entry for all frameworks that the reader may not view.
    framework_name: str | None
    state: str | None  # The framework's state.
    running: int  # Tasks that have yet to end.
    unacknowledged: int  # Terminal updates, and operations, that the framework has yet to acknowledge.
    expires: float | None  # When the framework's failover timeout ends, if it is disconnected.
    notice_ends: float | None = None  # Set while the drain kills nothing yet, and waits for these tasks to move.


class LostTask(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    framework_id: str
    framework_name: str
    job: str | None = None
    service: str | None = None


class Loss(Struct, frozen=True, kw_only=True):
    """When the master first missed an agent, and what ran there at that time."""

    time: float
    cause: str
    task_count: int | None  # None if the agent had not reported to the master that missed it.
    tasks: list[LostTask]  # The first 100, without those that the reader may not view.


class Reservation(Struct, frozen=True, kw_only=True):
    agent_id: str
    hostname: str
    role: str
    dynamic: bool  # A static reservation comes from the agent's --resources, and cannot be undone here.
    principal: str
    resources: Mapping[str, float | str]  # Includes the disk of volumes. Ranges and sets are text.
    used: Mapping[str, float | str]  # The part that tasks have.
    labels: list[Label]


class Volume(Struct, frozen=True, kw_only=True):
    agent_id: str
    hostname: str
    role: str
    id: str
    size: float  # Megabytes.
    path: str  # Where in a sandbox it appears.
    shared: bool
    in_use: bool  # Whether a task has it.
    labels: list[Label]  # Those of its reservation.


class AgentRecord(Struct, frozen=True, kw_only=True):
    id: str
    hostname: str
    state: str  # One of `AGENT_STATES` and `DEPARTED_STATES`.
    url: str | None
    version: str | None  # Of Mesos's protocol.
    offerd_version: str | None = None  # None for an agent of Mesos, or of offerd 0.1.0.
    attributes: Mapping[str, str | float]
    total: Amounts
    used: Amounts
    offered: Amounts
    tasks: int  # A task counts until its terminal update is acknowledged.
    registered: float | None
    waiting_for: Sequence[DrainBlocker] = ()  # Empty unless the agent is draining.
    loss: Loss | None = None


class AgentDetail(AgentRecord, frozen=True, kw_only=True):
    reserved: Mapping[str, Amounts]  # By role.
    used_by_role: Mapping[str, Amounts]
    ports: str | None
    region: str | None
    zone: str | None


class FrameworkRecord(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    state: str  # One of `FRAMEWORK_STATES`.
    user: str
    principal: str | None
    hostname: str | None
    webui_url: str | None
    roles: list[str]
    used: Amounts
    offered: Amounts
    share: float  # The largest fraction that it holds of any resource of the cluster.
    offers: int
    requests: int  # Those that are not met yet.
    tasks: Mapping[str, int]  # By state.
    registered: float | None
    unregistered: float | None

    @property
    def live_tasks(self) -> int:
        return sum(self.tasks.get(state, 0) for state in LIVE_STATES)


class FrameworkDetail(FrameworkRecord, frozen=True, kw_only=True):
    capabilities: list[str]
    checkpoint: bool
    failover_timeout: float


class HoldingLimit(Struct, frozen=True):
    """A limit that leaves a role too little for its next task."""

    role: str  # Whose limit it is: the role's own, or that of one above it.
    resource: str
    limit: float
    consumed: float  # By that role.


class RoleRecord(Struct, frozen=True, kw_only=True):
    """A role. Its amounts include those of the roles below it."""

    name: str
    weight: float
    guarantee: Amounts
    limit: Amounts
    consumed: Amounts  # What counts against its quota.
    used: Amounts
    offered: Amounts
    reserved: Amounts
    share: float  # The largest fraction that it holds of any resource of the cluster.
    frameworks: int
    max_run_time: float | None = None  # Its own, in seconds. Those of the roles above it hold too.
    held_by: Sequence[HoldingLimit] = ()


def as_json(record: Struct, **more: object) -> dict[str, Any]:
    """The record's fields, with more that only the dashboard reads."""
    return structs.asdict(record) | more
