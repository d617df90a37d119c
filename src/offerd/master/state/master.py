"""`Master`: all of the master's state, and the services that it acts through. The handlers are functions of it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from google.protobuf.message import Message

from offerd.allocator import Allocator, Listener, Offer
from offerd.master.backlog import Backlog
from offerd.master.registry.removed_frameworks import RemovedFrameworks
from offerd.master.registry.tables import Registry, TaskKey
from offerd.master.registry.usage_history import UsageHistory
from offerd.master.settings import MasterSettings
from offerd.master.state.agents import Agents
from offerd.master.state.frameworks import AbsentFrameworks, CompletedFrameworks
from offerd.master.state.pings import Pinger, RemovalLimit
from offerd.master.state.records import Agent, Framework, InverseOfferState, Task, TaskListing, tally
from offerd.master.state.usage import Usage
from offerd.model.access.users import Login
from offerd.model.errors import OfferdError
from offerd.model.metrics import Histogram
from offerd.model.services import Clock, EventStream, Mailer, Store
from offerd.wire.framing import field as encode_field
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Event


@dataclass(frozen=True)
class MasterServices:
    """What the daemon, or a simulator, does for the core."""

    clock: Clock
    store: Store
    mailer: Mailer
    new_uuid: Callable[[], bytes]
    draw: Callable[[], float]  # A random number from 0 to 1.
    halt: Callable[[OfferdError], None]
    collect_young_garbage: Callable[[], object] = lambda: None  # A large snapshot picks the moment for this.
    identity_of: Callable[[str], str | None] = lambda pid: None  # The identity that the agent at a pid has proved.
    backlog_clock: Clock | None = None  # Measures the slices of long work, if `clock` should not.


class MasterCallbacks(NamedTuple):
    """The handlers that parts of the state call. They import this module, so `startup` passes them in."""

    listener: Callable[["Master"], Listener]
    on_silent_agent: Callable[["Master", Agent], None]
    continue_drain: Callable[["Master", Agent], None]


@dataclass(slots=True)
class MasterMetrics:
    counts: defaultdict[str, int] = field(default_factory=tally)  # By the name of Mesos's metric.
    calls: defaultdict[int, int] = field(default_factory=tally)  # By type.
    task_ends: defaultdict[Any, int] = field(default_factory=tally)  # By state, source and reason.
    operations: defaultdict[Any, int] = field(default_factory=tally)  # By type and state.
    offer_latency: Histogram = field(default_factory=Histogram)
    offer_held: Histogram = field(default_factory=Histogram)
    launch_latency: Histogram = field(default_factory=Histogram)


@dataclass(slots=True)
class InverseOffers:
    # Has an entry for each agent that is scheduled for maintenance, or has given notice of a drain.
    by_agent: dict[Agent, dict[Framework, InverseOfferState]] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=count)
    is_scanning: bool = False


@dataclass(slots=True)
class UnstoredKills:
    """Kills that are not in the registry: see `tasks.kills`."""

    recent: list[Task] = field(default_factory=list)
    without_agent: dict[TaskKey, bytes] = field(default_factory=dict)  # For any recovered agent that has the task.


class Subscribers:
    """The operator API's event streams. On a task's path, test `streams` before encoding an event for `publish`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.streams: dict[EventStream, Hashable] = {}  # Each stream, and who opened it.
        self._principals: dict[EventStream, str | None] = {}

    def add(self, stream: EventStream, subscriber: Hashable = None, principal: str | None = None) -> None:
        """Add a stream. Beyond the limit, the oldest stream of the subscriber with the most streams is closed."""
        self.streams[stream], self._principals[stream] = subscriber, principal
        if len(self.streams) > self._limit:
            [(busiest, _)] = Counter(self.streams.values()).most_common(1)
            oldest = next(it for it, owner in self.streams.items() if owner == busiest)
            self.remove(oldest)
            oldest.close()

    def remove(self, stream: EventStream) -> None:
        self.streams.pop(stream, None)
        self._principals.pop(stream, None)

    def close_those_of(self, principal: str) -> None:
        for stream in [it for it, reader in self._principals.items() if reader == principal]:
            self.remove(stream)
            stream.close()

    def publish(self, kind: str, head: bytes = b"", **parts: bytes) -> None:
        """Send an event of this type. Its payload is `head` followed by `parts`, which are encoded fields by name."""
        payload: Any = Event.DESCRIPTOR.fields_by_name[kind.lower()]
        fields = payload.message_type.fields_by_name
        details = head + b"".join([encode_field(fields[name].number, part) for name, part in parts.items()])
        event = Event(type=Event.Type.Value(kind)).SerializeToString() + encode_field(payload.number, details)
        for stream in self.streams:
            stream.send(event)


class Master:
    def __init__(
        self, info: pb.MasterInfo, settings: MasterSettings, services: MasterServices, callbacks: MasterCallbacks
    ) -> None:
        self.info, self.settings, self.services, self._callbacks = info, settings, services, callbacks
        self.clock, self.store, self.mailer = clock, store, mailer = services.clock, services.store, services.mailer
        self.started_at, self.started_at_monotonic = clock.time(), clock.monotonic()
        self.metrics = MasterMetrics()
        self.registry = Registry(store)
        self.evaluator = settings.evaluator
        self.user_watchers: list[Callable[[Login], object]] = []  # Each is told of a user's change once it is durable.
        self.backlog = Backlog(services.backlog_clock or clock)
        self.usage = Usage(UsageHistory(store), clock, self.backlog)
        self.allocator = Allocator(settings.allocator, clock, callbacks.listener(self), services.draw)

        self.agents = Agents(info.id, self.registry, mailer, self.allocator.changed_agents)
        self.pinger = Pinger(settings, clock, mailer, partial(callbacks.on_silent_agent, self))
        self.removal_limit = RemovalLimit(clock, settings.seconds_between_removals, self.metrics.counts)
        self.windows: dict[bytes, bytes] = {}  # The Unavailability of each machine in the maintenance schedule.

        self.frameworks: dict[bytes, Framework] = {}
        self.absent_frameworks = AbsentFrameworks()
        self.completed_frameworks = CompletedFrameworks(settings.max_completed_frameworks)
        self.removed_frameworks = RemovedFrameworks(self.registry.removed_frameworks, info.id)

        self.offers: dict[bytes, Offer] = {}
        self.inverse_offers = InverseOffers()
        self.kills = UnstoredKills()

        self.subscribers = Subscribers(settings.max_operator_event_stream_subscribers)
        # For each snapshot that is being filled, the listings that tasks had when it was taken.
        self.earlier_listings: dict[int, dict[Task, TaskListing]] = {}

    def now(self) -> pb.TimeInfo:
        return pb.TimeInfo(nanoseconds=int(self.clock.time() * 1e9))

    def tell(self, pid: str, message: Message) -> None:
        self.mailer.send(pid, message.DESCRIPTOR.full_name, message.SerializeToString())

    def ask_to_register(self, agent: Agent) -> None:
        """Make the agent send a new report. Mesos has no message for that, but this ping has the effect."""
        self.tell(agent.pid, internal.PingSlaveMessage(connected=False))

    def check_drain_soon(self, agent: Agent) -> None:
        """Call this when a draining agent may have nothing left to wait for."""
        self.clock.call_soon(partial(self._callbacks.continue_drain, self, agent))

    def framework(self, framework_id: bytes) -> Framework | None:
        """The live or completed framework with this ID."""
        return self.frameworks.get(framework_id) or self.completed_frameworks.get(framework_id)

    def is_removed(self, framework_id: bytes) -> bool:
        """Whether the framework's removal is durable. A completed framework counts even if its ID has been pruned."""
        if framework_id in self.frameworks:
            return False
        return framework_id in self.completed_frameworks or framework_id in self.removed_frameworks
