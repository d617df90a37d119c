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
from offerd.agent.state.footprints import Claim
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
MAX_HISTORY_BYTES = 4 << 20  # Of its completed tasks, and again of its completed executors.


class ExecutorKind(Enum):
    COMMAND = "command"
    CUSTOM = "custom"
    DEFAULT = "default"


class ExecutorPhase(Enum):
    REGISTERING = "registering"  # A custom executor that has not subscribed since it, or the agent, started.
    RUNNING = "running"
    TERMINATING = "terminating"
    TERMINATED = "terminated"


class Verdict(NamedTuple):
    """How a task ends, and why."""

    state: int
    reason: int | None
    message: str
    details: bytes = b""  # More fields of the TaskStatus.


class Cause(NamedTuple):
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
    launch: "Launch | None" = None  # While it waits for resources.
    cause: Cause | None = None

    @property
    def ended(self) -> bool:
        return self.state in TERMINAL_TASK_STATES

    def encoded(self) -> bytes:
        """As a Task. The body may be large, so it is not parsed: a later value of a field replaces an earlier one."""
        rest = pb.Task(state=self.state, statuses=map(pb.TaskStatus.FromString, self.statuses))
        if self.pending:
            rest.status_update_uuid, oldest = next(iter(self.pending.items()))
            rest.status_update_state = oldest.state
        elif rest.statuses:
            rest.status_update_uuid, rest.status_update_state = rest.statuses[-1].uuid, self.state
        return self.body + rest.SerializePartialToString()


@dataclass(eq=False, slots=True)
class Launch:
    """A task, or a group of them, that waits for resources."""

    tasks: list[Task]
    executor_id: str
    new_executor: bytes  # The ExecutorInfo of one that it will start, and that the master counts already.
    resources: Resources
    since: float  # By the monotonic clock.
    start: Callable[[], object]
    refuse: Callable[[Verdict], object]


class Release(NamedTuple):
    """Volumes, ports and GPUs of a task that has ended, which its custom executor may still be using."""

    resources: list[bytes]
    until: float


class Unavailable(NamedTuple):
    held: Claim  # By dying processes.
    free: dict[str, int]  # What no process has, of each amount of which a dying one has some.


class Delivery(NamedTuple):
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
    group: str = ""  # The same for the children of one task group.
    shares_limits: bool = False  # A child with no limits of its own, only its parent's.
    checks: bytes = b""  # A TaskInfo with nothing but a command's check and health check.
    checkers: list[Timer] = field(default_factory=list)
    kill_grace: float = 0  # A command's own time between SIGTERM and SIGKILL.
    launched: bool = False  # The supervisor has been asked to start it.
    pid: int = 0
    has_reported: bool = False  # It has sent an update, so it knows what it is for.
    verdict: Verdict | None = None  # For its tasks, if the agent is ending it.
    kill_at: float | None = None  # When SIGKILL is due.
    time_limit: float = 0  # A command's `max_completion_time`, which does not count the fetching of its files.
    expires_at: float | None = None
    timer: Timer | None = None
    released: list[Release] = field(default_factory=list)  # Oldest first.
    release_timer: Timer | None = None
    operator_signal: int = 0  # The last one that was sent through the agent's API.
    stream: ExecutorStream | None = None
    tasks: dict[str, Task] = field(default_factory=dict)  # Those that have not ended.
    queue: dict[str, Delivery] = field(default_factory=dict)  # By task ID: a group is listed under each of its tasks.

    @property
    def is_command(self) -> bool:
        return self.kind is ExecutorKind.COMMAND

    @property
    def name(self) -> str:
        """In the calls of the agent's API."""
        return self.run.container_id

    def container_id(self) -> pb.ContainerID:
        parent = pb.ContainerID(value=self.run.parent) if self.run.parent else None
        return pb.ContainerID(value=self.run.container_id, parent=parent)

    def stop_checks(self) -> None:
        while self.checkers:
            self.checkers.pop().cancel()

    def set_timer(self, timer: Timer | None) -> None:
        """An executor waits for one thing at a time."""
        if self.timer:
            self.timer.cancel()
        self.timer = timer


@dataclass(eq=False, slots=True)
class Container:
    """One that was launched through the agent's API. Its key, `run.container_id`, is the agent's own choice."""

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
    def family(self) -> str:
        """The name of its parent. Empty for a standalone container."""
        return self.run.parent and (self.run.parent if self.run.agent_id else self.run.executor_id)

    @property
    def pid(self) -> int:
        return self.report.pid if self.report and self.report.running else 0

    @property
    def ended(self) -> bool:
        return self.report is not None and not self.report.running

    def container_id(self) -> pb.ContainerID:
        return pb.ContainerID(value=self.name, parent=pb.ContainerID(value=self.family) if self.family else None)


@dataclass(eq=False, slots=True)
class Framework:
    id: str
    completed_executors: History[Executor]
    info: bytes = b""
    pid: str = ""  # Of a scheduler on the v0 driver.
    checkpoint: bool = False
    capabilities: frozenset[int] = frozenset()
    terminating: bool = False
    miscounted: bool = False  # It is terminating, so it sends no updates, and yet a master counts tasks of it.
    executors: dict[str, Executor] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    waiting: dict[str, list[Launch]] = field(default_factory=dict)  # By executor ID, oldest first.
    completed_tasks: History[Task] = field(default_factory=lambda: History(MAX_COMPLETED_TASKS, MAX_HISTORY_BYTES))
    next_check_at: float = 0  # By the monotonic clock.
    # Kept for `budgets`.
    pending_bytes: int = 0
    unsent_bytes: int = 0
    stored_until: float = 0  # When what it has stored would all be written, at the rate that it is allowed.

    def describe(self, info: pb.FrameworkInfo, pid: str) -> None:
        if not self.info:  # What is stored of a framework is all or nothing, so this is settled when it arrives.
            self.checkpoint = info.checkpoint
        self.info, self.pid = info.SerializeToString(), pid
        self.capabilities = frozenset(capability.type for capability in info.capabilities)

    def spelling_of(self, state: int) -> TaskState:
        is_unknown_to_it = state in PARTITION_AWARE_STATES and Capability.PARTITION_AWARE not in self.capabilities
        return pb.TASK_LOST if is_unknown_to_it else pb.TaskState.ValueType(state)


@dataclass(eq=False, slots=True)
class Operation:
    """One that has been applied, until its status is acknowledged."""

    body: bytes
    retry: Retry | None = None
