"""The simulated master daemon: the real core behind thin edges, started again whenever it dies."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from offerd import allocator
from offerd.daemons.master.api.operator import COMMANDS
from offerd.master import dispatch, startup
from offerd.master.agents import removal
from offerd.master.backlog import SLICE_SECONDS
from offerd.master.frameworks import subscription
from offerd.master.operations import applying
from offerd.master.settings import MasterSettings
from offerd.master.state.master import Master, MasterServices
from offerd.master.state.records import Framework
from offerd.master.validation.frameworks import read_subscription
from offerd.model.errors import ForbiddenError, InvalidError, OfferdError
from offerd.net.server.calls import payload_of, type_name
from offerd.simulator.clock import Process, VirtualTimer
from offerd.simulator.faults.environment import Environment
from offerd.simulator.network import Pipe, VirtualMailer, VirtualStream
from offerd.simulator.store import VirtualStore
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.master_pb2 import Call as OperatorCall
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Job

MASTER_HOST = "master"
FRAMEWORKS_IN_HISTORY = 2

_OPERATORS = "operators"


class ResourceOperation(NamedTuple):
    """An operator's call to reserve or unreserve resources, or to create or destroy volumes."""

    agent_id: str
    operation: pb.Offer.Operation


class _SlowClock:
    """Makes the backlog's slices short and far apart, so that faults strike in the middle of a long call."""

    def __init__(self, env: Environment, process: Process, gap_seconds: float) -> None:
        self._env, self._process, self._gap_seconds, self._reading = env, process, gap_seconds, 0.0

    def time(self) -> float:
        return self._process.time()

    def monotonic(self) -> float:
        self._reading += self._env.random.uniform(0.3, 0.99) * SLICE_SECONDS
        return self._reading

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> VirtualTimer:
        return self._process.call_later(delay, callback, *args)

    def call_soon(self, callback: Callable[[], object]) -> None:
        self.call_later(self._env.random.expovariate(1 / self._gap_seconds) * self._env.is_injecting_faults, callback)


class SimulatedMaster:
    core: Master
    process: Process
    pid: str

    def __init__(self, env: Environment) -> None:
        self.env, self.disk, self._lives = env, env.disk(), count()
        self.is_elected = env.chance(0.4)  # If so, each life is one of three masters, which share the registry.
        self.on_elected: list[Callable[[], object]] = []
        choice = env.random.choice
        self._gap_seconds = choice([0, 0, 0.01, 0.25])  # Between slices. With 0, slices have their real size.
        self._settings = MasterSettings(
            allocator=allocator.AllocatorSettings(
                offer_timeout=choice([None, 4.0]), contested_offer_timeout=3.0, recovery_timeout=10.0
            ),
            agent_ping_timeout=choice([2.5, 6.0]),
            max_agent_ping_timeouts=2,
            agent_reregister_timeout=choice([4.0, 15.0]),
            min_recovered_timeout=choice([4.0, 30.0]),
            max_completed_frameworks=FRAMEWORKS_IN_HISTORY,
            seconds_between_removals=choice([0.0, 0.0, 3.0]),
        )
        self._start()

    def _start(self) -> None:
        env, name = self.env, f"M{next(self._lives)}"
        self.pid = f"master@10.0.0.{env.random.randint(1, 3) if self.is_elected else 1}:5050"
        env.trace.note(MASTER_HOST, "starts as", name, "at", self.pid)
        self.process = process = env.process(MASTER_HOST)
        process.on_death += [partial(env.trace.note, MASTER_HOST, "DIES"), partial(env.after_downtime, self._start)]
        mailer = VirtualMailer(env.network, process, self.pid)
        new_uuid, store = partial(env.random.randbytes, 16), VirtualStore(self.disk, process)
        slow_clock = _SlowClock(env, process, self._gap_seconds) if self._gap_seconds else None
        services = MasterServices(
            process, store, mailer, new_uuid, env.random.random, lambda error: process.die(), backlog_clock=slow_clock
        )
        self.core = startup.start(pb.MasterInfo(id=name, ip=0, port=5050, pid=self.pid), self._settings, services)
        mailer.serve(dispatch.message_handlers(self.core), partial(self._on_exit, self.core))
        process.wake()
        for callback in self.on_elected:
            callback()

    def _on_exit(self, core: Master, address: str) -> None:
        self.env.trace.note(MASTER_HOST, "loses its link to", address)
        removal.on_link_closed(core, address)

    def operate(
        self,
        client: Process,
        call: OperatorCall | ResourceOperation,
        on_received: Callable[[], object],
        on_done: Callable[[], object],
    ) -> None:
        """Send an operator's call. One that is refused or lost gets no answer."""
        network, process, core = self.env.network, self.process, self.core

        def answer() -> None:
            pipe = Pipe(network, process, client)
            pipe.send(on_done)
            pipe.close()

        def steps() -> Job:
            on_received()
            try:
                if isinstance(call, ResourceOperation):
                    yield from applying.operate(core, *call)
                else:
                    yield from COMMANDS[type_name(call)](core, payload_of(call)) or ()
            except OfferdError as refusal:
                self.env.trace.note(MASTER_HOST, "refuses:", refusal)
            else:
                core.store.when_durable(answer)

        pipe = Pipe(network, client, process)
        pipe.send(lambda: core.backlog.in_order(_OPERATORS, steps()))
        pipe.close()


class SchedulerConnection:
    """A scheduler's two connections to one life of the master: its calls, and its events."""

    def __init__(
        self,
        master: SimulatedMaster,
        client: Process,
        on_event: Callable[[bytes], object],
        on_end: Callable[[], object],
        on_refusal: Callable[[InvalidError], object] | None = None,
    ) -> None:
        """Without `on_refusal`, a call that the master finds invalid fails the run."""
        self._on_refusal = on_refusal
        self._env, self._core, self._on_event, self._on_end = master.env, master.core, on_event, on_end
        self._calls = Pipe(self._env.network, client, master.process, on_lost=self._end)
        self._events: Pipe | None = None
        self._stream: VirtualStream | None = None
        self._framework: Framework | None = None
        self._is_open = True

    def call(self, call: Call) -> None:
        self._calls.send(lambda: self._core.backlog.in_order(self, self._handle(call)))

    def drop(self) -> None:
        self._is_open = False
        self._calls.cut()
        if self._events:
            self._events.cut()

    def _end(self) -> None:
        if self._is_open:
            self.drop()
            self._on_end()

    def _receive(self, event: bytes) -> None:
        if self._is_open:
            self._on_event(event)

    def _handle(self, message: Call) -> Job:
        self._env.trace.note(MASTER_HOST, "gets from", self._calls.source.host, message)
        call = views.SchedulerCall.FromString(message.SerializeToString())
        dispatch.check_call(call)
        if call.type == Call.SUBSCRIBE:
            checked = yield from read_subscription(self._core.allocator, call.subscribe)
            self._events = Pipe(self._env.network, self._calls.target, self._calls.source, self._on_lost, self._end)
            self._stream = VirtualStream(self._events, self._receive)
            self._framework = subscription.subscribe(self._core, call.subscribe, self._stream, parsed=checked)
            if not self._is_open:
                self._events.cut()
        elif self._framework and self._framework.stream is self._stream:
            try:
                yield from dispatch.begin_call(self._core, self._framework, call) or ()
            except ForbiddenError:
                pass  # The stream has closed meanwhile.
            except InvalidError as error:
                if not (self._on_refusal and self._events):
                    raise
                self._events.send(self._on_refusal, error)

    def _on_lost(self) -> None:
        if self._framework and self._framework.stream is self._stream:
            subscription.disconnect(self._core, self._framework)
