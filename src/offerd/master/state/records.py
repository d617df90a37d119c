"""What the master knows of each framework, agent, task, executor and operation.

The allocator accounts for resources, so a record refers to its `account` or `allocation` there. IDs are the bytes of
their messages (see `offerd.wire.ids`).
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import msgspec

from offerd import allocator
from offerd.master.state import lifecycle
from offerd.master.state.lifecycle import CONNECTED_STATES, REMOVAL_STATES, AgentState, FrameworkChange, FrameworkState
from offerd.model.access.evaluator import Permits
from offerd.model.errors import require
from offerd.model.history import History
from offerd.model.resources.algebra import Quantities, Resources
from offerd.model.resources.encoding import Format
from offerd.model.services import EventStream, Timer
from offerd.wire.cache import BoundedCache
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.allocator_pb2 import InverseOfferStatus
from offerd.wire.proto.internal_pb2 import ShutdownExecutorMessage, UpdateFrameworkMessage

TaskState: TypeAlias = "pb.TaskState.ValueType"
Capability = pb.FrameworkInfo.Capability


interned_users: BoundedCache[bytes, bytes] = BoundedCache(bytes)  # All tasks of a user share one copy.


def tally() -> defaultdict[Any, int]:
    return defaultdict(int)


class TaskListing(msgspec.Struct, eq=False, gc=False):
    """A task at one moment, as the bytes of a `Task`. A change makes a new one, so a reader's list stays consistent."""

    encoded: bytes
    user: bytes  # Empty if the task runs as its framework's user.
    json: bytes | None = None  # The first reader of each of these two renderings fills it in.
    legacy_json: bytes | None = None


@dataclass(slots=True)
class AgentListing:
    """An agent at one moment. A change makes a new listing, so a reader's list stays consistent."""

    id: bytes
    encoded_info: bytes
    pid: str
    version: str
    capabilities: frozenset[int]
    active: bool
    deactivated: bool
    drain: pb.DrainInfo | None
    drain_started_at: float
    registered_at: float
    reregistered_at: float
    total: Resources
    used: dict[str, Resources]  # By the role that it is allocated to.
    offered: dict[str, Resources]
    # The rest are caches, each filled in by its first reader. `replace` does not copy them.
    legacy_json: bytes | None = field(default=None, init=False)
    encoded: bytes | None = field(default=None, init=False)
    json: bytes | None = field(default=None, init=False)
    restricted: tuple[Permits, AgentListing | None] | None = field(default=None, init=False)


class Claim(msgspec.Struct, gc=False):
    """The validated resources of a task or an executor. Tasks of one size share one claim, unless they have ports."""

    resources: Resources
    encoded: tuple[bytes, ...]  # Entry for entry, with the role and in the format that agents expect.
    listed: bytes  # The same, as the `resources` of a `Task`.
    is_plain: bool  # It has nothing that is revocable or used whole, so nothing in it can conflict.


class ExecutorSpec(NamedTuple):
    id: bytes
    encoded: bytes  # With its framework's ID and its role, as the agent gets it.
    claim: Claim
    user: bytes | None
    canonical: bytes  # Equal for two executors that Mesos takes to be the same, apart from their resources.

    def same_as(self, other: ExecutorSpec) -> bool:
        return self.canonical == other.canonical and self.claim.resources == other.claim.resources


class Dropped(NamedTuple):
    """How many entries a history has dropped, and how many of those had failed."""

    dropped: int = 0
    dropped_failures: int = 0

    def plus(self, dropped: int, failures: int) -> Dropped:
        return Dropped(self.dropped + dropped, self.dropped_failures + failures)


@dataclass(slots=True, eq=False)
class Framework:
    id: bytes
    account: allocator.Framework
    completed_tasks: History[TaskListing]
    info: pb.FrameworkInfo = field(init=False)
    encoded_info: bytes = b""
    principal: str = ""  # That of `info`, which would decode it for every call.
    update_message: bytes = b""  # The UpdateFrameworkMessage for its agents.
    capabilities: frozenset[int] = frozenset()
    roles: tuple[str, ...] = ()
    resource_format: Format = Format.FLAT
    offer_constraints: bytes = b""

    state: FrameworkState = FrameworkState.RECOVERED  # Changed only by `advance`.
    stream: EventStream | None = None  # None while it is not connected.
    stream_id: bytes = b""
    pid: str = ""  # Only for a v0 driver.
    scheduler_id: str = ""  # Of the last scheduler to subscribe, if it gave one.
    failover_timer: Timer | None = None
    expires_at: float | None = None  # When the failover timer is due.
    registered_at: float = 0.0
    reregistered_at: float = 0.0
    unregistered_at: float = 0.0
    asked_at: float = 0.0  # When it last subscribed, revived or requested, by the monotonic clock.
    tasks_to_reconcile: int = 0  # Named in calls that are not yet answered in full.
    kills_of_unknown_tasks: int = 0  # How many have been kept for agents that were away.

    tasks: dict[bytes, Task] = field(default_factory=dict)
    # Tasks that came back with their agent after their ID had been given to another.
    shadowed_tasks: dict[Task, None] = field(default_factory=dict)
    unreachable_tasks: dict[bytes, Task] = field(default_factory=dict)
    executors: dict[Executor, None] = field(default_factory=dict)
    operations: dict[bytes, Operation] = field(default_factory=dict)  # Those that have an ID, by that ID.
    inverse_offers: dict[bytes, InverseOfferState] = field(default_factory=dict)  # The outstanding ones, by ID.

    # For metrics, by type. A task counts under its present state, and stays counted once that is terminal.
    task_counts: defaultdict[int, int] = field(default_factory=tally)
    call_counts: defaultdict[int, int] = field(default_factory=tally)
    event_counts: defaultdict[int, int] = field(default_factory=tally)
    operation_counts: defaultdict[int, int] = field(default_factory=tally)
    offer_counts: defaultdict[str, int] = field(default_factory=tally)

    def advance(self, change: FrameworkChange) -> None:
        transitions = lifecycle.FRAMEWORK_TRANSITIONS
        require((self.state, change) in transitions, "impossible change", state=self.state, change=change)
        self.state = transitions[self.state, change]

    @property
    def recovered(self) -> bool:
        """Whether the framework is known only from agents' reports. Mesos still says so after its removal."""
        return self.state is FrameworkState.RECOVERED or (self.removed and not self.registered_at)

    @property
    def removed(self) -> bool:
        return self.state is FrameworkState.REMOVED

    def set_info(self, info: pb.FrameworkInfo) -> None:
        """Set the framework's info and what follows from it. Call this after a change of `pid` too."""
        self.encoded_info = info.SerializeToString()
        update_message = UpdateFrameworkMessage(framework_id=info.id, framework_info=info, pid=self.pid)
        self.update_message = update_message.SerializeToString()
        self.info = pb.FrameworkInfo.FromString(self.encoded_info)  # A copy, so that the call can be freed.
        self.principal, self.capabilities = info.principal, capabilities_of(info)
        self.roles = roles_of(info)
        self.resource_format = Format.STACK if Capability.RESERVATION_REFINEMENT in self.capabilities else Format.FLAT

    def send(self, event: bytes) -> None:
        if self.stream:
            self.event_counts[event[1]] += 1  # An event starts with its type: one byte of tag, and one of value.
            self.stream.send(event)

    @property
    def has_work(self) -> bool:
        return bool(self.tasks or self.shadowed_tasks or self.executors or self.unreachable_tasks)

    def agents(self) -> list[Agent]:
        """The agents where the framework has a task or an executor."""
        work = chain(self.tasks.values(), self.shadowed_tasks, self.executors)
        return list(dict.fromkeys(map(attrgetter("agent"), work)))


@dataclass(slots=True, eq=False)
class Agent:
    id: bytes
    account: allocator.Agent = field(init=False)
    pid: str = ""
    hostname: str = ""
    encoded_info: bytes = b""
    version: str = ""
    offerd_version: str = ""  # Empty for an agent of Mesos, or of offerd 0.1.0.
    capabilities: frozenset[int] = frozenset()
    resource_version: bytes = b""  # A ResourceVersionUUID, if the agent has one.
    offer_fields: bytes = b""  # The fields that all its offers have in common.
    machine: bytes = b""  # See `registry.tables.machine_key`.
    window: bytes | None = None  # The Unavailability of its planned maintenance.
    deactivated: bool = False
    awaits_confirmation: bool = False  # No offers until it confirms stored operations: see `operations.pending`.
    missed_an_operation: bool = False  # An operation failed, and the master's totals are wrong until the next report.
    drain: pb.DrainInfo | None = None
    drain_started_at: float = 0.0
    drain_timer: Timer | None = None  # Ends the notice, or shuts down the executors that outlast a forced drain.
    notices: dict[Task, float] = field(default_factory=dict)  # When each ends: see `agents.drain_notices`.
    is_partly_reported: bool = False  # Its link broke while its report was applied, so it may have unknown tasks.
    may_be_draining: bool = False  # The agent may think that it is draining, until it is told otherwise.

    state: AgentState = AgentState.ADMITTING  # Changed only by `Agents.advance`.
    unanswered_pings: int = 0
    return_timer: Timer | None = None
    registered_at: float = 0.0
    reregistered_at: float = 0.0
    offered_at: float = 0.0  # When it was last offered, or else joined, by the monotonic clock.
    listing: AgentListing | None = None  # May be out of date: read it through `views.snapshot.current_listing`.

    tasks: dict[tuple[bytes, bytes], Task] = field(default_factory=dict)  # By framework's ID and task's ID.
    executors: dict[bytes, dict[bytes, Executor]] = field(default_factory=dict)  # By framework's ID, then its own.
    operations: dict[bytes, Operation] = field(default_factory=dict)  # By UUID.
    operation_bytes: dict[bytes, int] = field(default_factory=dict)  # Unacknowledged bytes by framework's ID.
    acknowledged_operations: tuple[bytes, ...] = ()  # The UUIDs of the last few that were acknowledged.

    @property
    def connected(self) -> bool:
        return self.state in CONNECTED_STATES

    @property
    def removed(self) -> bool:
        """Whether its removal has begun. A record stays removed, and an agent that returns gets a new one."""
        return self.state in REMOVAL_STATES

    def executor(self, framework_id: bytes, executor_id: bytes) -> Executor | None:
        return executors.get(executor_id) if (executors := self.executors.get(framework_id)) else None

    def all_executors(self) -> list[Executor]:
        return [executor for executors in self.executors.values() for executor in executors.values()]


@dataclass(slots=True, eq=False)
class Meter:
    """Counts the tasks and executors of one framework, role and size: see `state.usage`."""

    framework: Framework
    role: str
    quantities: Quantities
    count: int = 0
    seconds: float = 0.0  # Their run time since the last reading is this, plus `count` times the time since then.


class Task(msgspec.Struct, eq=False):
    id: bytes
    framework: Framework
    agent: Agent
    executor_id: bytes  # Empty for a command task.
    listing: TaskListing
    state: TaskState  # The latest that the agent knows of.
    # The update on its way to the framework. It is behind `state` while earlier ones wait to be acknowledged.
    update_state: TaskState | None = None
    update_uuid: bytes = b""  # Needed only if that update is terminal: its acknowledgement completes the task.
    status_count: int | None = None  # In its listing. None for a reported task, until its next update.
    listed_state: TaskState | None = None  # Of the last of those statuses.
    accepted_at: float | None = None  # By the monotonic clock, until it runs. None if an earlier master launched it.
    allocation: allocator.Allocation | None = None  # None once its resources are free.
    kill: bytes = b""  # The last KillTaskMessage, which is sent again whenever its agent returns.
    eviction: pb.TaskStatus.Reason.ValueType | None = None  # Why the master is ending it, unasked.
    running_since: float | None = None  # By the monotonic clock. Only a task with a `timer` has it.
    timer: Timer | None = None  # See `tasks.time_limits`.
    meter: Meter | None = None  # While it has an allocation. In a series, only the first live task has it.
    series: list[Task] | None = None  # The live tasks that share its allocation, in order. See `model.slots.series`.


@dataclass(slots=True, eq=False)
class Executor:
    spec: ExecutorSpec
    framework: Framework
    agent: Agent
    allocation: allocator.Allocation = field(init=False)
    meter: Meter = field(init=False)
    shutdown: ShutdownExecutorMessage | None = None  # Sent again whenever the agent returns.


@dataclass(slots=True, eq=False)
class Operation:
    agent: Agent
    message: pb.Operation
    size: int = 0  # As counted in `Agent.operation_bytes`.
    is_fresh: bool = True  # Whether the master sent it after applying the agent's last report, which does not show it.
    crossed_a_report: bool = False  # See `agents.reregistration._crosses_an_operation`.


@dataclass(slots=True, eq=False)
class InverseOfferState:
    """What one framework has been asked, and has answered, about one agent's maintenance or drain."""

    agent: Agent
    framework: Framework
    status: InverseOfferStatus
    quiet_until: float = 0.0
    # The outstanding inverse offer, if there is one.
    offer_id: bytes = b""
    encoded: bytes = b""
    made_at: float = 0.0
    stream: EventStream | None = None


def capabilities_of(info: pb.FrameworkInfo) -> frozenset[int]:
    return frozenset(capability.type for capability in info.capabilities)


def tenant_of(info: pb.FrameworkInfo) -> str:
    """Who the framework counts against, where a limit is shared fairly."""
    return info.principal or info.user


def roles_of(info: pb.FrameworkInfo) -> tuple[str, ...]:
    return tuple(info.roles) if Capability.MULTI_ROLE in capabilities_of(info) else (info.role,)
