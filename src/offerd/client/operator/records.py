"""What the operator client returns. Times are Unix seconds, and states of tasks are Mesos's names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

from msgspec import Struct, field

T = TypeVar("T")

Amounts: TypeAlias = Mapping[str, float]  # Of scalar resources, by name. Those of mem and disk are megabytes.

# `model.states` has these as numbers, at the price of importing protobuf.
LIVE_STATES = ("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING", "TASK_UNREACHABLE", "TASK_UNKNOWN")


class Page(Struct, Generic[T], frozen=True):
    """Some of a listing. `total` counts all that matches."""

    items: list[T]
    total: int
    dropped: int = 0  # Ended ones that the master has forgotten, and that may have matched.
    dropped_failures: int = 0  # The tasks among those that had failed.

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> T:
        return self.items[index]


class TaskRecord(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    state: str
    framework_id: str
    framework_name: str
    agent_id: str
    hostname: str | None  # None once the agent has left.
    role: str
    user: str
    resources: Amounts
    started: float | None  # Its first status.
    updated: float | None
    healthy: bool | None
    message: str | None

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


class Label(Struct, frozen=True):
    key: str
    value: str = ""


class TaskDetail(TaskRecord, frozen=True, kw_only=True):
    executor_id: str | None
    labels: list[Label]
    image: str | None
    ports: str | None  # Such as `[31000-31001]`.
    statuses: list[StatusRecord]  # The oldest is first.
    agent_url: str | None
    sandbox: str  # The path under which its agent serves its files.
    container_id: ContainerId | None  # Its updates name it, so None before the first.


class DrainBlocker(Struct, frozen=True, kw_only=True):
    """A framework for which a drain waits."""

    framework_id: str | None  # None for all those that you may not view.
    framework_name: str | None
    state: str | None  # The framework's.
    running: int  # Tasks that have yet to end.
    unacknowledged: int  # Ends of tasks, and operations, that it has yet to acknowledge.
    expires: float | None  # When its failover timeout ends, if it is away.


class AgentRecord(Struct, frozen=True, kw_only=True):
    id: str
    hostname: str
    state: str  # active, deactivated, draining, drained, disconnected, unreachable or recovering
    url: str | None
    version: str | None
    attributes: Mapping[str, str | float]
    total: Amounts
    used: Amounts
    offered: Amounts
    tasks: int  # How many it has, until the end of each is acknowledged.
    registered: float | None
    waiting_for: Sequence[DrainBlocker] = ()  # Only while it drains.


class AgentDetail(AgentRecord, frozen=True, kw_only=True):
    reserved: Mapping[str, Amounts]  # By role.
    used_by_role: Mapping[str, Amounts]
    ports: str | None
    region: str | None
    zone: str | None


class FrameworkRecord(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    state: str  # active, inactive, disconnected, recovered or completed
    user: str
    principal: str | None
    hostname: str | None
    webui_url: str | None
    roles: list[str]
    used: Amounts
    offered: Amounts
    share: float  # The largest fraction that it holds of any resource of the cluster.
    offers: int
    requests: int  # That wait.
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


class RoleRecord(Struct, frozen=True, kw_only=True):
    """Amounts include those of the roles below it."""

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


class Quota(Struct, frozen=True):
    """With neither guarantees nor limits, a role has no quota."""

    guarantees: Amounts = field(default_factory=dict)
    limits: Amounts = field(default_factory=dict)


class Reservation(Struct, frozen=True, kw_only=True):
    agent_id: str
    hostname: str
    role: str
    dynamic: bool  # Otherwise it is from the agent's --resources, and cannot be undone here.
    principal: str
    resources: Mapping[str, float | str]  # With those of volumes. Ranges and sets are text.


class Volume(Struct, frozen=True, kw_only=True):
    agent_id: str
    hostname: str
    role: str
    id: str
    size: float  # Megabytes.
    path: str  # Where in a sandbox it appears.
    shared: bool


class Machine(Struct, frozen=True, omit_defaults=True):
    """An agent is on it if both its hostname and its IP address are these."""

    hostname: str = ""
    ip: str = ""


class Maintenance(Struct, frozen=True):
    machine: Machine
    start: float
    seconds: float | None  # None has no end.
    down: bool = False
