"""The master's state, and the services that it acts through. The modules beside this one are functions of it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from offerd.allocator import Allocator, Offer
from offerd.master.agents.pings import Pinger
from offerd.master.agents.reports import AgentReport
from offerd.master.backlog import Backlog
from offerd.master.registry.removed_frameworks import RemovedFrameworks
from offerd.master.registry.tables import Registry, TaskKey
from offerd.master.settings import MasterSettings
from offerd.master.state.frameworks import IdleFrameworks
from offerd.master.state.records import (
    Agent,
    Dropped,
    Framework,
    InverseOfferState,
    Operation,
    Task,
    TaskListing,
    tally,
)
from offerd.master.state.removal_limit import RemovalLimit
from offerd.model.errors import OfferdError
from offerd.model.history import History
from offerd.model.metrics import Histogram
from offerd.model.services import Clock, Mailer, Store, address_of
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.splitting import Buffer
from offerd.wire.steps import Job, Steps

if TYPE_CHECKING:
    from offerd.master.state.subscribers import Subscribers
    from offerd.master.views.snapshot import AgentListing, Snapshot


@dataclass(frozen=True)
class MasterServices:
    clock: Clock
    store: Store
    mailer: Mailer
    new_uuid: Callable[[], bytes]
    draw: Callable[[], float]  # A random number from 0 to 1.
    halt: Callable[[OfferdError], None]


class Master:
    """Made by `startup.start`, which also sets the parts that call back into the handlers."""

    allocator: Allocator
    pinger: Pinger
    watchers: "Subscribers"
    on_agent_emptied: Callable[[Agent], None]  # A draining agent may have nothing left to wait for.

    def __init__(self, info: pb.MasterInfo, settings: MasterSettings, services: MasterServices) -> None:
        self.info, self.settings = info, settings
        self.clock, self.store, self.mailer = services.clock, services.store, services.mailer
        self.new_uuid, self.halt = services.new_uuid, services.halt
        self.started_at, self.started_at_monotonic = self.clock.time(), self.clock.monotonic()
        self.registry, self.backlog = Registry(self.store), Backlog(self.clock)

        self.frameworks: dict[bytes, Framework] = {}
        self.completed_frameworks: dict[bytes, Framework] = {}  # Those in the history below, in its order.
        self.framework_history = History[Framework](settings.max_completed_frameworks)
        self.dropped_tasks = Dropped()  # Of the frameworks that this history has dropped.
        self.removed_frameworks = RemovedFrameworks(self.registry.removed_frameworks, info.id)
        self.idle_frameworks = IdleFrameworks()
        self.recent_kills: list[Task] = []  # Sent, and not yet stored: see `updates.send_kill`.
        self.offers: dict[bytes, Offer] = {}
        self.orphaned_operations: set[Operation] = set()  # They want feedback, for a framework that is not known.

        self.agents: dict[bytes, Agent] = {}
        self.agents_by_address: dict[str, dict[str, Agent]] = {}  # Then by pid.
        self.awaited_agents = set(self.registry.agents)  # Admitted by an earlier master, and not back yet.
        self.kills_without_agent: dict[TaskKey, bytes] = {}  # For whichever of them turns out to have the task.
        self.unreachable_tasks: dict[bytes, dict[Task, None]] = {}  # By the agent's ID.
        # IDs and pids of agents whose change in the registry is being written, or whose report is being adopted.
        self.agents_in_transit: set[bytes | str] = set()
        self.waiting_reports: dict[bytes, AgentReport] = {}  # Of those of them that are joining or returning.
        self.unread_reports: dict[str, list[Buffer]] = {}  # By pid: the last that waits for its turn, alone in a list.
        self.newcomers: list[tuple[str, str, str]] = []  # Yet to be logged: ID, pid and hostname.
        self.stale_agents: set[Agent] = set()  # Changed since a reader last looked: see `views.snapshot`.
        self.earlier_listings: dict[int, dict[Task, TaskListing]] = {}  # As they were, for each snapshot being filled.

        self.windows: dict[bytes, bytes] = {}  # The Unavailability of each machine in the maintenance schedule.
        self.notices: dict[Agent, dict[Framework, InverseOfferState]] = {}  # For each agent that has a window.
        self.inverse_offers: dict[bytes, InverseOfferState] = {}
        self.is_giving_notice = False

        # For metrics: by Mesos's name; by type of call; by state, source and reason; by type and state.
        self.counts, self.call_counts, self.task_ends, self.operation_counts = tally(), tally(), tally(), tally()
        self.offer_latency, self.offer_held, self.launch_latency = Histogram(), Histogram(), Histogram()
        self.removal_limit = RemovalLimit(self.clock, settings.seconds_between_removals, self.counts)
        self._agent_numbers, self.inverse_offer_numbers = count(), count()

    def now(self) -> pb.TimeInfo:
        return pb.TimeInfo(nanoseconds=int(self.clock.time() * 1e9))

    def new_framework_id(self) -> bytes:
        """Not one that a scheduler has chosen for itself."""
        candidates = iter(self.removed_frameworks.next_id, None)
        return next(it for it in candidates if it not in self.frameworks and it not in self.removed_frameworks)

    def is_removed(self, framework_id: bytes) -> bool:
        """A framework stays in `frameworks` until its removal is durable. The history may outlast that record."""
        if framework_id in self.frameworks:
            return False
        return framework_id in self.completed_frameworks or framework_id in self.removed_frameworks

    def new_agent_id(self) -> bytes:
        return ids.encode(f"{self.info.id}-S{next(self._agent_numbers)}")

    def agent_at(self, pid: str) -> Agent | None:
        agent = agents.get(pid) if (agents := self.agents_by_address.get(address_of(pid))) else None
        return None if agent is None or agent.removed else agent

    def move_agent(self, agent: Agent, pid: str) -> None:
        """Note where an agent is now. An empty pid is nowhere."""
        if pid == agent.pid:
            return
        neighbours = self.agents_by_address.get(address_of(agent.pid), {})
        if neighbours.get(agent.pid) is agent:
            del neighbours[agent.pid]
            if not neighbours:
                del self.agents_by_address[address_of(agent.pid)]
                self.mailer.unlink(agent.pid)
        if pid:
            self.agents_by_address.setdefault(address_of(pid), {})[pid] = agent
        agent.pid = pid

    def agent_sending(self, sender: str, agent_id: bytes) -> Agent | None:
        """The agent that a message names, if the message is from it."""
        agent = self.agents.get(agent_id)
        return agent if agent and agent.pid == sender and not agent.removed else None

    def tell(self, pid: str, message: Message) -> None:
        self.mailer.send(pid, message.DESCRIPTOR.full_name, message.SerializeToString())

    def ask_to_register(self, agent: Agent) -> None:
        """For a new report of what it has and runs. Mesos has no message for that, but this has the effect."""
        self.tell(agent.pid, internal.PingSlaveMessage(connected=False))

    @property
    def dropped_frameworks(self) -> Dropped:
        return Dropped(self.framework_history.dropped, self.framework_history.dropped_failures)

    def framework(self, framework_id: bytes) -> Framework | None:
        """Live or completed. This and the next three are where `views.restricted` differs."""
        return self.frameworks.get(framework_id) or self.completed_frameworks.get(framework_id)

    def visible_part(self, snapshot: "Snapshot") -> Steps["Snapshot"]:
        yield from ()
        return snapshot

    def visible_agent(self, agent: "AgentListing") -> "AgentListing":
        return agent

    def sees_operation(self, operation: pb.Operation) -> bool:
        return True

    def spread(self, steps: Job) -> None:
        """Do long work a slice at a time, the first of them now. Anything may change between two steps."""
        self.backlog.begin(steps)
