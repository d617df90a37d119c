"""What the master knows of each framework, agent, task, executor and operation.

Amounts of resources are not here: the allocator keeps those books, and each record has its `account` or `holding`
there. IDs are the bytes of their messages (see `offerd.wire.ids`).
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import msgspec

from offerd import allocator
from offerd.model.history import History
from offerd.model.resources.encoding import Format
from offerd.model.services import EventStream, Timer
from offerd.wire.cache import BoundedCache
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.allocator_pb2 import InverseOfferStatus
from offerd.wire.proto.internal_pb2 import ShutdownExecutorMessage, UpdateFrameworkMessage

if TYPE_CHECKING:
    from offerd.master.validation.executors import ExecutorSpec
    from offerd.master.views.snapshot import AgentListing

TaskState: TypeAlias = "pb.TaskState.ValueType"
Capability = pb.FrameworkInfo.Capability


user_named: BoundedCache[bytes, bytes] = BoundedCache(bytes)  # One copy of a name for all its tasks.


def tally() -> defaultdict[Any, int]:
    return defaultdict(int)


class TaskListing(msgspec.Struct, eq=False, gc=False):
    """A task at one moment, as the bytes of a `Task`. A change makes a new one, so a reader's list stays consistent."""

    encoded: bytes
    user: bytes  # Empty if it is its framework's.
    json: bytes | None = None  # These two are filled in by the first reader of each.
    legacy_json: bytes | None = None


class Dropped(NamedTuple):
    """How many a history has forgotten, and how many of those had failed."""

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
    introduction: bytes = b""  # The UpdateFrameworkMessage for its agents.
    capabilities: frozenset[int] = frozenset()
    roles: tuple[str, ...] = ()
    resource_format: Format = Format.FLAT
    offer_constraints: bytes = b""

    stream: EventStream | None = None  # None while it is not connected.
    stream_id: bytes = b""
    pid: str = ""  # Only for a v0 driver.
    recovered: bool = True  # Known only from agents' reports, so far.
    removed: bool = False
    failover_timer: Timer | None = None
    expires_at: float | None = None  # When that timer is due.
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
    operations: dict[bytes, Operation] = field(default_factory=dict)  # Those with an ID, by it.
    inverse_offers: dict[bytes, InverseOfferState] = field(default_factory=dict)

    # For metrics, by type. A task counts under its present state, and stays counted once that is terminal.
    task_counts: defaultdict[int, int] = field(default_factory=tally)
    call_counts: defaultdict[int, int] = field(default_factory=tally)
    event_counts: defaultdict[int, int] = field(default_factory=tally)
    operation_counts: defaultdict[int, int] = field(default_factory=tally)
    offer_counts: defaultdict[str, int] = field(default_factory=tally)

    def describe(self, info: pb.FrameworkInfo) -> None:
        """Call it after a change of `pid` too."""
        self.encoded_info = info.SerializeToString()
        introduction = UpdateFrameworkMessage(framework_id=info.id, framework_info=info, pid=self.pid)
        self.introduction = introduction.SerializeToString()
        self.info = pb.FrameworkInfo.FromString(self.encoded_info)  # A part of a call would keep all the call alive.
        self.capabilities = capabilities_of(info)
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
        """Where it has something running."""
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
    offer_part: bytes = b""  # The fields that all its offers have in common.
    machine: bytes = b""  # See `machines.machine_key`.
    window: bytes | None = None  # The Unavailability of its planned maintenance.
    deactivated: bool = False
    awaits_pledges: bool = False  # See `pledges`.
    missed_an_operation: bool = False  # The books have its result, until the agent registers again.
    drain: pb.DrainInfo | None = None
    drain_started_at: float = 0.0
    drain_timer: Timer | None = None  # For the executors that outlast a forced drain's kills.
    may_be_draining: bool = False  # By its own account, until it is told that the drain is over.

    connected: bool = True
    removed: bool = False
    unanswered_pings: int = 0
    return_timer: Timer | None = None
    registered_at: float = 0.0
    reregistered_at: float = 0.0
    offered_at: float = 0.0  # Its last offer, or else its joining, by the monotonic clock.
    listing: AgentListing | None = None  # Out of date while the agent is in `Master.stale_agents`.

    tasks: dict[tuple[bytes, bytes], Task] = field(default_factory=dict)  # By framework's ID and task's ID.
    executors: dict[bytes, dict[bytes, Executor]] = field(default_factory=dict)  # By framework's ID, then its own.
    operations: dict[bytes, Operation] = field(default_factory=dict)  # By UUID.
    operation_bytes: dict[bytes, int] = field(default_factory=dict)  # Of the unacknowledged, by framework's ID.
    settled_operations: tuple[bytes, ...] = ()  # The UUIDs of the last few that were acknowledged.

    def executor(self, framework_id: bytes, executor_id: bytes) -> Executor | None:
        return executors.get(executor_id) if (executors := self.executors.get(framework_id)) else None

    def all_executors(self) -> list[Executor]:
        return [executor for executors in self.executors.values() for executor in executors.values()]


class Task(msgspec.Struct, eq=False):
    id: bytes
    framework: Framework
    agent: Agent
    executor_id: bytes  # Empty for a command task.
    listing: TaskListing
    state: TaskState  # The latest that the agent knows of.
    # The update on its way to the framework. It is behind `state` while earlier ones wait to be acknowledged.
    update_state: TaskState | None = None
    update_uuid: bytes = b""
    history: bytes | None = None  # The state of each status in its listing. None until someone has looked.
    accepted_at: float | None = None  # By the monotonic clock, until it runs. None if an earlier master launched it.
    holding: allocator.Allocation | None = None  # None once its resources are free.
    kill: bytes = b""  # The last KillTaskMessage, which is sent again whenever its agent returns.
    preempted: bool = False


@dataclass(slots=True, eq=False)
class Executor:
    spec: ExecutorSpec
    framework: Framework
    agent: Agent
    holding: allocator.Allocation = field(init=False)
    shutdown: ShutdownExecutorMessage | None = None  # It is sent again whenever its agent returns.


@dataclass(slots=True, eq=False)
class Operation:
    agent: Agent
    message: pb.Operation
    size: int = 0  # As counted in `Agent.operation_bytes`.
    is_fresh: bool = True  # Sent since its agent last returned, which set the books back to the agent's word.
    crossed_a_return: bool = False  # See `admission._crosses_an_operation`.


@dataclass(slots=True, eq=False)
class InverseOfferState:
    """What one framework has been asked, and has answered, about one agent's maintenance."""

    agent: Agent
    framework: Framework
    status: InverseOfferStatus
    quiet_until: float = 0.0
    # The inverse offer that is out, if there is one.
    offer_id: bytes = b""
    encoded: bytes = b""
    made_at: float = 0.0
    stream: EventStream | None = None


def capabilities_of(info: pb.FrameworkInfo) -> frozenset[int]:
    return frozenset(capability.type for capability in info.capabilities)


def tenant_of(info: pb.FrameworkInfo) -> str:
    """Whose framework it is, where a bound is shared out."""
    return info.principal or info.user


def roles_of(info: pb.FrameworkInfo) -> tuple[str, ...]:
    return tuple(info.roles) if Capability.MULTI_ROLE in capabilities_of(info) else (info.role,)
