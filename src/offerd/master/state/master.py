"""`Master`: all of the master's state, and the services that it acts through. The handlers are functions of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from google.protobuf.message import Message

from offerd.allocator import Allocator, Listener, Offer
from offerd.master.backlog import Backlog
from offerd.master.registry.removed_frameworks import RemovedFrameworks
from offerd.master.registry.tables import Registry, TaskKey
from offerd.master.settings import MasterSettings
from offerd.master.state.agents import Agents
from offerd.master.state.frameworks import CompletedFrameworks, IdleFrameworks
from offerd.master.state.pings import Pinger, RemovalLimit
from offerd.master.state.records import Agent, Dropped, Framework, InverseOfferState, Task, TaskListing, tally
from offerd.master.state.subscribers import Subscribers
from offerd.model.errors import OfferdError
from offerd.model.metrics import Histogram
from offerd.model.services import Clock, Mailer, Store
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb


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
    backlog_clock: Clock | None = None  # Measures the slices of long work, if `clock` should not.


class MasterCallbacks(NamedTuple):
    """The handlers that parts of the state call. They import this module, so `startup` passes them in."""

    listener: Callable[["Master"], Listener]
    on_silent_agent: Callable[["Master", Agent], None]
    finish_drain: Callable[["Master", Agent], None]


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
    # Has an entry for each agent that is scheduled for maintenance.
    by_agent: dict[Agent, dict[Framework, InverseOfferState]] = field(default_factory=dict)
    outstanding: dict[bytes, InverseOfferState] = field(default_factory=dict)  # By the inverse offer's ID.
    numbers: Iterator[int] = field(default_factory=count)
    is_scanning: bool = False


@dataclass(slots=True)
class UnstoredKills:
    """Kills that are not in the registry: see `tasks.kills`."""

    recent: list[Task] = field(default_factory=list)
    without_agent: dict[TaskKey, bytes] = field(default_factory=dict)  # For any recovered agent that has the task.


class Master:
    def __init__(
        self, info: pb.MasterInfo, settings: MasterSettings, services: MasterServices, callbacks: MasterCallbacks
    ) -> None:
        self.info, self.settings, self.services, self._callbacks = info, settings, services, callbacks
        self.clock, self.store, self.mailer = clock, store, mailer = services.clock, services.store, services.mailer
        self.started_at, self.started_at_monotonic = clock.time(), clock.monotonic()
        self.metrics = MasterMetrics()
        self.registry = Registry(store)
        self.backlog = Backlog(services.backlog_clock or clock)
        self.allocator = Allocator(settings.allocator, clock, callbacks.listener(self), services.draw)

        self.agents = Agents(info.id, self.registry, mailer, self.allocator.changed_agents)
        self.pinger = Pinger(settings, clock, mailer, partial(callbacks.on_silent_agent, self))
        self.removal_limit = RemovalLimit(clock, settings.seconds_between_removals, self.metrics.counts)
        self.windows: dict[bytes, bytes] = {}  # The Unavailability of each machine in the maintenance schedule.

        self.frameworks: dict[bytes, Framework] = {}
        self.idle_frameworks = IdleFrameworks()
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
        self.clock.call_soon(partial(self._callbacks.finish_drain, self, agent))

    def framework(self, framework_id: bytes) -> Framework | None:
        """The live or completed framework with this ID."""
        return self.frameworks.get(framework_id) or self.completed_frameworks.get(framework_id)

    @property
    def dropped_frameworks(self) -> Dropped:
        return self.completed_frameworks.dropped

    @property
    def dropped_tasks(self) -> Dropped:
        return self.completed_frameworks.dropped_tasks

    def is_removed(self, framework_id: bytes) -> bool:
        """Whether the framework's removal is durable. A completed framework counts even if its ID has been pruned."""
        if framework_id in self.frameworks:
            return False
        return framework_id in self.completed_frameworks or framework_id in self.removed_frameworks
