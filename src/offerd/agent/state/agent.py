"""The state of one agent. The other modules of the core are functions over it.

Every effect waits until what was stored before it is durable, so effects also keep their order.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from google.protobuf.message import Message

from offerd.agent.host import Entropy, Host, ProcessReport, ProcessSpec, Run, Volume
from offerd.agent.probing import Prober
from offerd.agent.state.lifecycles import AGENT_TRANSITIONS, AgentEvent, AgentPhase, next_phase
from offerd.agent.state.records import (
    MAX_HISTORY_BYTES,
    ApiContainer,
    AppliedOperation,
    DyingResources,
    Executor,
    Framework,
    Task,
    Termination,
)
from offerd.model.access.acls import Acls
from offerd.model.history import History
from offerd.model.metrics import Histogram
from offerd.model.resources.algebra import Resources
from offerd.model.resources.decoding import from_messages
from offerd.model.services import Clock, Mailer, Store, Timer, host_of
from offerd.wire.proto import mesos_pb2 as pb

MAX_COMPLETED_FRAMEWORKS = 50
DEFAULT_PING_TIMEOUT_SECONDS = 75.0


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    info: pb.AgentInfo  # Without an ID.
    pid: str
    master: str
    interface: str = ""  # The network interface that has the address in `pid`, if any does.
    environment: Mapping[str, str] = field(default_factory=dict)
    default_container: pb.ContainerInfo | None = None
    acls: Acls | None = None
    boot_id: str = ""
    switch_user: bool = True
    additive: bool = True
    registration_backoff_factor: float = 1.0
    executor_registration_timeout: float = 60.0
    executor_reregistration_timeout: float = 2.0
    executor_shutdown_grace_period: float = 5.0
    docker_stop_timeout: float = 0.0
    recovery_timeout: float = 900.0
    max_completed_executors_per_framework: int = 150


@dataclass(frozen=True, kw_only=True)
class DaemonHooks:
    """What the core asks of the daemon around it, or tells it. The defaults suit a core that has no daemon."""

    # Given the master's pid and a callback, which it calls once the agent has authenticated to that master.
    authenticate: Callable[[str, Callable[[], None]], object] = lambda master, then: then()
    secrets_for: Callable[[Run], dict[str, str]] = lambda run: {}  # More variables for a custom executor.
    on_executor_terminated: Callable[[Executor, Termination, int | None], object] = lambda *_: None
    on_container_changed: Callable[[ApiContainer], object] = lambda _: None
    on_stopped: Callable[[], object] = lambda: None


@dataclass(slots=True)
class LinkState:
    timer: Timer | None = None  # The next attempt to register or, once registered, the ping timeout.
    ping_timeout: float = DEFAULT_PING_TIMEOUT_SECONDS
    unanswered: int = 0  # How many requests to register in a row have had no answer.
    refused: int = 0  # How many connections in a row have failed.
    has_reported: bool = False  # Since the link was lost, a list of the executors may have reached the master.
    is_report_stale: bool = False  # The last registration is out of date, in a way that no update will put right.
    held_bytes: int = 0  # The size of the large messages that wait for a commit before they are sent.
    refusal: str = ""  # The last reason that a master gave for refusing to register this agent.
    unsent_exits: list[Message] = field(default_factory=list)

    def set_timer(self, timer: Timer | None) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = timer


@dataclass(eq=False, repr=False)
class Agent:
    config: AgentConfig
    clock: Clock
    store: Store
    mailer: Mailer
    host: Host
    prober: Prober
    entropy: Entropy
    hooks: DaemonHooks

    def __post_init__(self) -> None:
        self.id = ""
        self.ip = host_of(self.config.pid)
        self.phase = AgentPhase.RECOVERING
        self.link = LinkState()
        self.started_at = self.clock.time()
        self.recovered_at: float | None = None
        self.declared: Resources = from_messages(self.config.info.resources)
        self.total = self.declared  # With reservations and volumes.
        self.resource_version = self.new_uuid()
        self.frameworks: dict[str, Framework] = {}
        self.completed_frameworks: dict[str, Framework] = {}
        self.executors: dict[str, Executor] = {}  # By container ID.
        self.execs: dict[str, Callable[[ProcessReport], object]] = {}  # Command checks and sessions, by key.
        self.containers: dict[str, ApiContainer] = {}  # The live ones, by key.
        self.containers_by_parent: dict[str, dict[str, ApiContainer]] = {}  # Inner keys are names. Has ended ones too.
        self.orphans: set[str] = set()  # The keys of processes that are being killed, and whose resources are unknown.
        self.releasing: dict[Executor, None] = {}  # The executors whose `released` is not empty.
        self.volumes_to_remove: dict[Volume, str] = {}  # Destroyed volumes, each with its last error or "".
        self.dying_resources: DyingResources | None = None  # A cache that `pending_launches` fills.
        self.review_timer: Timer | None = None
        self.operations: dict[bytes, AppliedOperation] = {}
        self.drain: pb.DrainConfig | None = None
        self.drain_started_at = 0.0
        self.counts: Counter[str] = Counter()  # By the name of the metric.
        self.launch_latency = Histogram()
        self._awaited: set[Executor | ApiContainer] = set()  # RECOVERING and TERMINATING last until these arrive.
        self._on_all_arrived: Callable[[], object] = lambda: None

    def transition(self, event: AgentEvent) -> None:
        self.phase = next_phase(AGENT_TRANSITIONS, self.phase, event, "the agent")

    def accepts(self, event: AgentEvent) -> bool:
        return (self.phase, event) in AGENT_TRANSITIONS

    @property
    def registered(self) -> bool:
        return self.phase is AgentPhase.REGISTERED

    def info(self) -> pb.AgentInfo:
        info = pb.AgentInfo()
        info.CopyFrom(self.config.info)
        if self.id:
            info.id.value = self.id
        return info

    def tasks(self) -> Iterator[Task]:
        return (task for framework in self.frameworks.values() for task in framework.tasks.values())

    def is_live(self, record: Executor | ApiContainer) -> bool:
        return record.run.container_id in self.executors or record.run.container_id in self.containers

    def add_framework(self, framework_id: str) -> Framework:
        """Return the active framework of this ID: a known one, a completed one with its history, or a new one."""
        if framework_id not in self.frameworks:
            history: History[Executor] = History(self.config.max_completed_executors_per_framework, MAX_HISTORY_BYTES)
            framework = self.completed_frameworks.pop(framework_id, None) or Framework(framework_id, history)
            framework.terminating, framework.info = False, b""
            self.frameworks[framework_id] = framework
        return self.frameworks[framework_id]

    def add_executor(self, executor: Executor) -> Executor:
        self.executors[executor.run.container_id] = executor
        if executor.parent:
            executor.parent.children[executor.run.container_id] = executor
        else:
            executor.framework.executors[executor.run.executor_id] = executor
        return executor

    def add_container(self, container: ApiContainer) -> None:
        self.containers_by_parent.setdefault(container.parent_name, {})[container.name] = container
        if not container.ended:
            self.containers[container.run.container_id] = container

    def wait_for(self, awaited: Iterable[Executor | ApiContainer], then: Callable[[], object]) -> None:
        """Call `then` once all have subscribed or ended. A stop during recovery replaces the earlier wait."""
        self._awaited, self._on_all_arrived = set(awaited), then
        if not self._awaited:
            then()

    def on_arrived(self, record: Executor | ApiContainer) -> None:
        if record in self._awaited:
            self._awaited.remove(record)
            if not self._awaited:
                self._on_all_arrived()

    def invalidate_dying_resources(self) -> None:
        """Call this when a process begins to hold resources that the master may offer again."""
        self.dying_resources = None

    def when_durable(self, effect: Callable[..., object], *arguments: Any) -> None:
        self.store.when_durable(partial(effect, *arguments))

    def launch(self, record: Executor | ApiContainer, command: ProcessSpec) -> None:
        """Start the container's process once its record is durable. Recovery starts none, so it runs at most once."""

        def start() -> None:
            record.launched = True
            self.host.launch(record.run, command)

        self.when_durable(start)
        if not record.launched:
            self.host.prepare(record.run, command)

    def signal(self, key: str, number: int) -> None:
        self.when_durable(self.host.signal, key, int(number))

    def send(self, message: Message, to: str = "") -> None:
        """Send to the master, or to the pid `to`, once all that has been stored is durable."""
        self.send_encoded(type(message), message.SerializeToString(), to)

    def send_encoded(self, kind: type[Message], body: bytes, to: str = "") -> None:
        if pid := to or self.config.master:
            self.when_durable(self.mailer.send, pid, kind.DESCRIPTOR.full_name, body)

    def new_uuid(self) -> bytes:
        """A version 4 UUID, since Mesos checks the version bits."""
        raw = bytearray(self.entropy.randbytes(16))
        raw[6], raw[8] = raw[6] & 0x0F | 0x40, raw[8] & 0x3F | 0x80
        return bytes(raw)

    def new_container_id(self) -> str:
        digits = self.new_uuid().hex()
        return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
