"""What the agent knows of frameworks, executors and tasks. Messages are kept as bytes, which are far smaller.

A command task has an executor record too, as in Mesos, but the process of that executor is the task itself.
The default executor has no process at all. Each of its tasks is a command task, whose record is its child.
An executor leaves its framework when its process ends. A task leaves when its last update is acknowledged.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeAlias

from offerd.agent.allotments import Allotment
from offerd.agent.host import ExecutorStream, ProcessReport, Run, Volume
from offerd.agent.state.footprints import Footprint
from offerd.agent.state.lifecycles import (
    EXECUTOR_TRANSITIONS,
    TASK_TRANSITIONS,
    ExecutorEvent,
    ExecutorPhase,
    TaskEvent,
    TaskPhase,
    next_phase,
)
from offerd.agent.state.retries import Retry
from offerd.model.history import History
from offerd.model.resources.algebra import NOTHING, Resources
from offerd.model.services import Timer
from offerd.model.tasks import PARTITION_AWARE_STATES, TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb

TaskState: TypeAlias = pb.TaskState.ValueType
Reason: TypeAlias = pb.TaskStatus.Reason.ValueType
Capability = pb.FrameworkInfo.Capability

MAX_COMPLETED_TASKS = 1000  # For each framework.
MAX_HISTORY_BYTES = 4 << 20  # A framework's completed tasks may take this much, and so may its executors.


class ExecutorKind(Enum):
    COMMAND = "command"
    CUSTOM = "custom"
    DEFAULT = "default"


class Termination(NamedTuple):
    """The terminal state that the agent gives a task, and why."""

    state: int
    reason: int | None = None
    message: str = ""
    details: bytes = b""  # More fields of the TaskStatus.


class KillCause(NamedTuple):
    """Why a task is killed although its framework did not ask for that."""

    message: str
    reason: int | None = None  # Mesos has none for some causes.


class PendingUpdate(NamedTuple):
    number: int
    state: TaskState
    update: bytes  # A StatusUpdate.


@dataclass(eq=False, slots=True)
class Task:
    id: str
    framework: "Framework"
    executor: "Executor | None"  # None until it gets one, and if that had ended before the agent restarted.
    body: bytes  # A Task without its state. Empty for a task of which only the ID is known.
    volumes: dict[str, Volume] = field(default_factory=dict)
    state: TaskState = pb.TASK_STAGING
    statuses: list[bytes] = field(default_factory=list)
    pending: dict[bytes, PendingUpdate] = field(default_factory=dict)  # By UUID, oldest first.
    acknowledged: list[bytes] = field(default_factory=list)  # The latest UUIDs, by which a repeat is known.
    updates_made: int = 0
    received_at: float | None = None  # By the monotonic clock, until it runs. None after a restart.
    retry: Retry | None = None
    allotment: Allotment = field(default_factory=Allotment)
    resources: Resources = NOTHING
    launch: "PendingLaunch | None" = None  # Set while the task waits for resources.
    cause: KillCause | None = None
    phase: TaskPhase = TaskPhase.PENDING

    def transition(self, event: TaskEvent) -> None:
        self.phase = next_phase(TASK_TRANSITIONS, self.phase, event, self.id)

    def stop_retries(self) -> None:
        if self.retry:
            self.retry.cancel()
            self.retry = None

    @property
    def ended(self) -> bool:
        return self.state in TERMINAL_TASK_STATES

    @property
    def has_resources(self) -> bool:
        return not (self.ended or (self.executor and self.executor.awaits_turn))

    def encoded(self) -> bytes:
        """The task as a `Task` message. The body may be large, so fields are appended to it and replace its own."""
        rest = pb.Task(state=self.state, statuses=map(pb.TaskStatus.FromString, self.statuses))
        if self.pending:
            rest.status_update_uuid, oldest = next(iter(self.pending.items()))
            rest.status_update_state = oldest.state
        elif rest.statuses:
            rest.status_update_uuid, rest.status_update_state = rest.statuses[-1].uuid, self.state
        return self.body + rest.SerializePartialToString()


@dataclass(eq=False, slots=True)
class PendingLaunch:
    """A task, or a group of them, that waits for resources."""

    tasks: list[Task]
    executor_id: str
    new_executor: bytes  # The ExecutorInfo of the executor that it will start, which the master counts already.
    resources: Resources
    since: float  # By the monotonic clock.
    start: Callable[[], object]
    refuse: Callable[[Termination], object]


class ReleasedResources(NamedTuple):
    """Volumes, ports and GPUs of a task that has ended, which its custom executor may still be using."""

    resources: list[bytes]
    until: float


class DyingResources(NamedTuple):
    """What dying processes hold, and so what a launch may have to wait for."""

    held: Footprint
    free: dict[str, int]  # For each scalar in `held`, the amount that no process holds, dying or not.


class QueuedLaunch(NamedTuple):
    """A task, or a group of them, that waits for its executor to subscribe."""

    tasks: list[Task]
    event: bytes


@dataclass(eq=False, slots=True)
class Executor:
    run: Run
    framework: "Framework"
    info: bytes
    user: str | None
    kind: ExecutorKind
    phase: ExecutorPhase
    shutdown_grace: float
    volumes: dict[str, Volume] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # What the framework put in its environment.
    driver: str = ""  # The pid of a custom executor on the v0 driver.
    parent: "Executor | None" = None
    children: dict[str, "Executor"] = field(default_factory=dict)  # By container ID.
    group: str = ""  # An ID that the children of one task group share.
    shares_limits: bool = False  # A child with no limits of its own, only its parent's.
    checks: bytes = b""  # A TaskInfo with nothing but a command's check and health check.
    checkers: list[Timer] = field(default_factory=list)
    kill_grace: float = 0  # A command's own time between SIGTERM and SIGKILL.
    is_docker: bool = False  # A command in a DOCKER container.
    launched: bool = False  # The supervisor has been asked to start it.
    runs_after: "Executor | None" = None  # The one before it in its series, until this one's start or end is reported.
    pid: int = 0
    image_digest: str = ""
    has_reported: bool = False  # The executor has sent an update, and so has had a task.
    termination: Termination | None = None  # What its tasks will be given, if the agent is ending it.
    kill_at: float | None = None  # When SIGKILL is due.
    time_limit: float = 0  # A command's `max_completion_time`, which does not count the fetching of its files.
    expires_at: float | None = None
    timer: Timer | None = None
    released: list[ReleasedResources] = field(default_factory=list)  # Oldest first.
    release_timer: Timer | None = None
    operator_signal: int = 0  # The last signal that was sent through the agent's API.
    stream: ExecutorStream | None = None
    tasks: dict[str, Task] = field(default_factory=dict)  # Live tasks only.
    queue: dict[str, QueuedLaunch] = field(default_factory=dict)  # By task ID, so a group is listed for each task.

    @property
    def is_command(self) -> bool:
        return self.kind is ExecutorKind.COMMAND

    @property
    def name(self) -> str:
        """The container's name in the calls of the agent's API."""
        return self.run.container_id

    @property
    def awaits_turn(self) -> bool:
        """Whether an earlier task of its series has the slot. A task that ends without having run passes on none."""
        earlier = self.runs_after
        return earlier is not None and not (earlier.phase is ExecutorPhase.TERMINATED and earlier.pid)

    def transition(self, event: ExecutorEvent) -> None:
        self.phase = next_phase(EXECUTOR_TRANSITIONS, self.phase, event, self.run.container_id)

    def container_id(self) -> pb.ContainerID:
        parent = pb.ContainerID(value=self.run.parent) if self.run.parent else None
        return pb.ContainerID(value=self.run.container_id, parent=parent)

    def with_children(self) -> tuple["Executor", ...]:
        return self, *self.children.values()

    def stop_checks(self) -> None:
        while self.checkers:
            self.checkers.pop().cancel()

    def set_timer(self, timer: Timer | None) -> None:
        """Replace the executor's timer: it has one deadline at a time."""
        if self.timer:
            self.timer.cancel()
        self.timer = timer


@dataclass(eq=False, slots=True)
class ApiContainer:
    """A container launched through the agent's API. It is stored as it is, so its fields keep their names."""

    run: Run
    user: str | None
    allotment: Allotment
    environment: dict[str, str]
    is_stored: bool = True
    launched: bool = False
    report: ProcessReport | None = None
    environment_bytes: int = 0

    @property
    def name(self) -> str:
        return self.run.name or self.run.executor_id

    @property
    def parent_name(self) -> str:
        """The name of its parent. Empty for a standalone container."""
        return self.run.parent and (self.run.parent if self.run.agent_id else self.run.executor_id)

    @property
    def pid(self) -> int:
        return self.report.pid if self.report and self.report.running else 0

    @property
    def ended(self) -> bool:
        return self.report is not None and not self.report.running

    def container_id(self) -> pb.ContainerID:
        parent = pb.ContainerID(value=self.parent_name) if self.parent_name else None
        return pb.ContainerID(value=self.name, parent=parent)


@dataclass(eq=False, slots=True)
class Framework:
    id: str
    completed_executors: History[Executor]
    info: bytes = b""
    pid: str = ""  # The scheduler's, if it is on the v0 driver.
    principal: str = ""
    checkpoint: bool = False
    capabilities: frozenset[int] = frozenset()
    terminating: bool = False
    is_stale_at_master: bool = False  # A master counts tasks of this terminating framework, which sends no updates.
    executors: dict[str, Executor] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    pending_launches: dict[str, list[PendingLaunch]] = field(default_factory=dict)  # By executor ID, oldest first.
    completed_tasks: History[Task] = field(default_factory=lambda: History(MAX_COMPLETED_TASKS, MAX_HISTORY_BYTES))
    next_check_at: float = 0  # By the monotonic clock.
    # Kept for `budgets`.
    pending_bytes: int = 0
    unsent_bytes: int = 0
    stored_until: float = 0  # When what it has stored would all be written, at the rate that it is allowed.

    def set_info(self, info: pb.FrameworkInfo, pid: str) -> None:
        if not self.info:  # A framework is stored wholly or not at all, so `checkpoint` cannot change later.
            self.checkpoint = info.checkpoint
        self.info, self.pid, self.principal = info.SerializeToString(), pid, info.principal
        self.capabilities = frozenset(capability.type for capability in info.capabilities)

    def compatible_state(self, state: int) -> TaskState:
        """The state, or TASK_LOST in its place if only partition-aware frameworks know it."""
        is_unknown = state in PARTITION_AWARE_STATES and Capability.PARTITION_AWARE not in self.capabilities
        return pb.TASK_LOST if is_unknown else pb.TaskState.ValueType(state)


@dataclass(eq=False, slots=True)
class AppliedOperation:
    """An operation that has been applied, and is kept until its status is acknowledged."""

    body: bytes
    retry: Retry | None = None

    def stop_retries(self) -> None:
        if self.retry:
            self.retry.cancel()
            self.retry = None
