"""The state of one agent. The other modules of the core are functions over it.

Every effect waits until what was stored before it is durable, so effects also keep their order.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

from google.protobuf.message import Message

from offerd.agent.host import Entropy, Host, ProcessReport, Run, Volume
from offerd.agent.probing import Prober
from offerd.agent.state.records import (
    MAX_HISTORY_BYTES,
    Container,
    Executor,
    Framework,
    Operation,
    Task,
    Unavailable,
    Verdict,
)
from offerd.model.access.acls import Acls
from offerd.model.history import History
from offerd.model.metrics import Histogram
from offerd.model.resources.algebra import Resources
from offerd.model.resources.decoding import from_messages
from offerd.model.services import Clock, Mailer, Store, Timer, host_of
from offerd.wire.proto import mesos_pb2 as pb

MAX_COMPLETED_FRAMEWORKS = 50
DEFAULT_MASTER_SILENCE_SECONDS = 75.0


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    info: pb.AgentInfo  # Without an ID.
    pid: str
    master: str
    environment: Mapping[str, str] = field(default_factory=dict)
    default_container: pb.ContainerInfo | None = None
    boot_id: str = ""
    switch_user: bool = True
    additive: bool = True
    registration_backoff_factor: float = 1.0
    executor_registration_timeout: float = 60.0
    executor_reregistration_timeout: float = 2.0
    executor_shutdown_grace_period: float = 5.0
    recovery_timeout: float = 900.0
    max_completed_executors_per_framework: int = 150


class AgentPhase(Enum):
    RECOVERING = "recovering"  # Executors from before a restart are still expected.
    DISCONNECTED = "disconnected"
    REGISTERED = "registered"
    TERMINATING = "terminating"


@dataclass(slots=True)
class MasterLink:
    timer: Timer | None = None  # The next attempt to register or, once registered, the end of the master's silence.
    silence: float = DEFAULT_MASTER_SILENCE_SECONDS
    unanswered: int = 0
    refused: int = 0
    announced: bool = False  # The master may have been told our executors since we lost it.
    has_news: bool = False  # Our last registration is out of date, in a way that no update will put right.
    held_bytes: int = 0  # Of large messages that wait for a commit before they are sent.
    refusal: str = ""  # The last reason that a master gave for refusing our registration.
    exits_owed: list[Message] = field(default_factory=list)

    def set_timer(self, timer: Timer | None) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = timer


class Agent:
    def __init__(
        self,
        config: AgentConfig,
        clock: Clock,
        store: Store,
        mailer: Mailer,
        host: Host,
        prober: Prober,
        entropy: Entropy,
    ) -> None:
        self.config = config
        self.clock = clock
        self.store = store
        self.mailer = mailer
        self.host = host
        self.prober = prober
        self.entropy = entropy

        self.id = ""
        self.ip = host_of(config.pid)
        self.phase = AgentPhase.RECOVERING
        self.link = MasterLink()
        self.started_at = clock.time()
        self.recovered_at: float | None = None
        self.declared: Resources = from_messages(config.info.resources)
        self.total = self.declared  # With reservations and volumes.
        self.resource_version = self.new_uuid()
        self.frameworks: dict[str, Framework] = {}
        self.completed_frameworks: dict[str, Framework] = {}
        self.executors: dict[str, Executor] = {}  # By container ID.
        self.guests: dict[str, Callable[[ProcessReport], object]] = {}  # Checks and sessions, by key.
        self.containers: dict[str, Container] = {}  # Those that have not ended, by key.
        self.families: dict[str, dict[str, Container]] = {}  # Ended ones too, by their parent's name and their own.
        self.orphans: set[str] = set()  # The keys of killed processes whose resources are not known.
        self.releasing: dict[Executor, None] = {}  # Those that have `released` something.
        self.volumes_to_remove: dict[Volume, str] = {}  # Each with the error of the last attempt to destroy it, if any.
        self.unavailable: Unavailable | None = None  # Kept by `waiting`. Clear it when a process begins to die.
        self.review_timer: Timer | None = None
        self.operations: dict[bytes, Operation] = {}
        self.drain: pb.DrainConfig | None = None
        self.drain_started_at = 0.0
        self.counts: Counter[str] = Counter()  # By the name of the metric.
        self.launch_latency = Histogram()
        # What the agent as a whole waits for, and what it does then.
        self.awaited: set[Executor | Container] = set()
        self.after_awaited: Callable[[], object] | None = None
        self.register_again: Callable[[], object] = lambda: None  # Set by `registration.begin`.
        # For the daemon to replace.
        self.acls: Acls | None = None
        self.secrets_for: Callable[[Run], dict[str, str]] = lambda run: {}  # Variables for a custom executor.
        self.authenticate: Callable[[Callable[[], None]], object] = lambda then: then()
        self.on_run_ended: Callable[[Executor, Verdict, int | None], object] = lambda *_: None
        self.on_container_changed: Callable[[Container], object] = lambda _: None
        self.on_stopped: Callable[[], object] = lambda: None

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

    def is_live(self, record: Executor | Container) -> bool:
        return record.run.container_id in self.executors or record.run.container_id in self.containers

    def framework(self, framework_id: str) -> Framework:
        """Take the framework in, with its history if it has one."""
        if framework_id not in self.frameworks:
            history: History[Executor] = History(self.config.max_completed_executors_per_framework, MAX_HISTORY_BYTES)
            framework = self.completed_frameworks.pop(framework_id, None) or Framework(framework_id, history)
            framework.terminating, framework.info = False, b""
            self.frameworks[framework_id] = framework
        return self.frameworks[framework_id]

    def add(self, executor: Executor) -> Executor:
        self.executors[executor.run.container_id] = executor
        if executor.parent:
            executor.parent.children[executor.run.container_id] = executor
        else:
            executor.framework.executors[executor.run.executor_id] = executor
        return executor

    def add_container(self, container: Container) -> None:
        self.families.setdefault(container.family, {})[container.name] = container
        if not container.ended:
            self.containers[container.run.container_id] = container

    def wait_for(self, executors: Iterable[Executor | Container], then: Callable[[], object]) -> None:
        self.awaited, self.after_awaited = set(executors), then
        self.stop_waiting_for(None)

    def stop_waiting_for(self, executor: Executor | Container | None) -> None:
        if executor:
            self.awaited.discard(executor)
        if not self.awaited and (then := self.after_awaited):
            self.after_awaited = None
            then()

    def when_durable(self, effect: Callable[..., object], *arguments: Any) -> None:
        self.store.when_durable(partial(effect, *arguments))

    def send(self, message: Message, to: str = "") -> None:
        """To the master, unless another pid is given."""
        self.send_encoded(type(message), message.SerializeToString(), to)

    def send_encoded(self, kind: type[Message], body: bytes, to: str = "") -> None:
        if pid := to or self.config.master:
            self.when_durable(self.mailer.send, pid, kind.DESCRIPTOR.full_name, body)

    def new_uuid(self) -> bytes:
        """Mesos checks the version bits."""
        raw = bytearray(self.entropy.randbytes(16))
        raw[6], raw[8] = raw[6] & 0x0F | 0x40, raw[8] & 0x3F | 0x80
        return bytes(raw)

    def new_container_id(self) -> str:
        digits = self.new_uuid().hex()
        return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
