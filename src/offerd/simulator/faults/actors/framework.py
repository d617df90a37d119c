"""A framework that does all that the scheduler API allows, as a careful author would."""

from itertools import count

from offerd.model.errors import require
from offerd.model.phrases import FAILED_OVER
from offerd.model.resources.decoding import from_messages
from offerd.model.tasks import TERMINAL_OPERATION_STATES, TERMINAL_TASK_STATES
from offerd.simulator.faults.actors.launches import OfferUse, gang_request
from offerd.simulator.faults.actors.master import SchedulerConnection, SimulatedMaster
from offerd.simulator.faults.actors.reservations import ResourceChange, choose_change
from offerd.simulator.faults.environment import FOREVER, ROLES, Environment
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

Capability = pb.FrameworkInfo.Capability

RECONNECT_SECONDS = 1.5
REFUSE_SECONDS = 6.0
_USUAL = (Capability.MULTI_ROLE, Capability.RESERVATION_REFINEMENT, Capability.GPU_RESOURCES)
_OPTIONAL = (Capability.PARTITION_AWARE, Capability.REVOCABLE_RESOURCES, Capability.TASK_KILLING_STATE)


class SimulatedFramework:
    def __init__(self, env: Environment, master: SimulatedMaster, name: str) -> None:
        self._env, self._master, self.name = env, master, name
        self._process = env.process(name)
        optional = [kind for kind in _OPTIONAL if env.chance(0.6)]
        self.info = pb.FrameworkInfo(
            user="user",
            name=name,
            roles=[env.random.choice(ROLES)],
            checkpoint=env.chance(0.75),
            failover_timeout=env.random.choice([2, 30, FOREVER, FOREVER]),
            capabilities=[Capability(type=kind) for kind in (*_USUAL, *optional)],
        )
        self.is_subscribed = self.has_left = False
        self.tasks: dict[str, pb.AgentID] = {}  # The tasks that the framework believes to be alive.
        self.probes: list[str] = []  # The hosts on which a last task must yet run, to show that they work.
        self._operations: dict[str, ResourceChange] = {}
        self._numbers = count()
        self._connections: list[SchedulerConnection] = []  # Those of earlier schedulers may still be open.
        self._wanted = env.random.randint(1, 3)
        self._changes_share = env.random.choice([0, 0.5, 0.75])
        self._subscribe()
        env.repeat(2.5, self._act)

    def fail_over(self) -> None:
        """Subscribe from a new scheduler. Sometimes the old one keeps its connection until the master drops it."""
        if self.is_subscribed:
            self.is_subscribed = False
            if self._env.chance(0.5):
                self._connection.drop()
            self._subscribe()

    def tear_down(self) -> None:
        self._call(Call(type=Call.TEARDOWN))

    def vanish(self) -> None:
        """The scheduler dies without telling the master, and another starts as a new framework."""
        self._env.trace.note(self.name, "vanishes")
        self._drop_connections()
        self._forget_identity()
        self._subscribe()

    def leave(self) -> None:
        """Leave for good, with a teardown if the failover timeout would outlast the run."""
        self.has_left = True
        if self.info.failover_timeout == FOREVER:
            self.tear_down()
        else:
            self.is_subscribed = False
            self._drop_connections()

    def kill_all(self) -> None:
        """Kill every task. A KILL may be lost, so the run repeats this until no task is left."""
        for task_id in self.tasks:
            self._kill(task_id)

    def reconcile(self) -> None:
        listed = [Call.Reconcile.Task(task_id=pb.TaskID(value=it), agent_id=at) for it, at in self.tasks.items()]
        if listed:
            self._call(Call(type=Call.RECONCILE, reconcile=Call.Reconcile(tasks=listed)))
        self._call(Call(type=Call.RECONCILE, reconcile=Call.Reconcile()))

    def probe(self, hostname: str) -> None:
        self.probes.append(hostname)
        self._call(Call(type=Call.REVIVE))

    def _forget_identity(self) -> None:
        self.is_subscribed = False
        self.info.ClearField("id")
        self.tasks.clear()

    def _subscribe(self) -> None:
        def on_event(encoded: bytes) -> None:
            if connection is self._connection:
                self._on_event(Event.FromString(encoded))

        def on_end() -> None:
            if connection is self._connection:
                self.is_subscribed = False
                self._process.call_later(self._env.random.uniform(0, RECONNECT_SECONDS), reconnect)

        def reconnect() -> None:
            if connection is self._connection and not self.has_left:
                self._subscribe()

        self._connection: SchedulerConnection = SchedulerConnection(self._master, self._process, on_event, on_end)
        self._connections.append(self._connection)
        connection, framework_id = self._connection, self.info.id if self.info.HasField("id") else None
        request = Call.Subscribe(framework_info=self.info)
        connection.call(Call(type=Call.SUBSCRIBE, framework_id=framework_id, subscribe=request))

    def _drop_connections(self) -> None:
        while self._connections:
            self._connections.pop().drop()

    def _call(self, call: Call) -> None:
        """Send a call, and now and then repeat it, as a scheduler does after losing the response."""
        if self.is_subscribed:
            call.framework_id.value = self.info.id.value
            self._connection.call(call)
            if self._env.fault_chance(0.04):
                self._process.call_later(self._env.random.expovariate(2), self._connection.call, call)

    def _act(self) -> None:
        env = self._env
        if not env.is_injecting_faults:
            return
        if self.tasks and env.chance(0.3):
            self._kill(env.random.choice(list(self.tasks)))
        elif env.chance(0.2):
            self.reconcile()
        elif env.chance(0.2):
            self._call(Call(type=Call.REQUEST, request=Call.Request(requests=[gang_request(env)])))
        elif len(self.tasks) < self._wanted:
            self._call(Call(type=Call.REVIVE))

    def _kill(self, task_id: str) -> None:
        self._call(Call(type=Call.KILL, kill=Call.Kill(task_id=pb.TaskID(value=task_id), agent_id=self.tasks[task_id])))

    def _on_event(self, event: Event) -> None:
        self._env.trace.note(self.name, "gets", event)
        match event.type:
            case Event.SUBSCRIBED:
                self.is_subscribed, self.info.id.value = True, event.subscribed.framework_id.value
                self.reconcile()
            case Event.OFFERS:
                for offer in event.offers.offers:
                    pause = self._env.random.uniform(0, 6) if self._env.fault_chance(0.1) else 0
                    self._process.call_later(pause, self._answer, self._connection, offer)
            case Event.UPDATE:
                self._on_update(event.update.status)
            case Event.UPDATE_OPERATION_STATUS:
                self._on_operation_update(event.update_operation_status.status)
            case Event.INVERSE_OFFERS:
                named = [offer.id for offer in event.inverse_offers.inverse_offers]
                answer = Call.AcceptInverseOffers(inverse_offer_ids=named, filters=pb.Filters(refuse_seconds=30))
                self._call(Call(type=Call.ACCEPT_INVERSE_OFFERS, accept_inverse_offers=answer))
            case Event.ERROR if FAILED_OVER not in event.error.message:
                was_removed = self.info.id.value in self._env.oracle.removed_frameworks
                require(was_removed, "a framework was refused for no reason", error=event.error.message)
                self._forget_identity()

    def _answer(self, connection: SchedulerConnection, offer: pb.Offer) -> None:
        env = self._env
        if connection is not self._connection or not self.is_subscribed:
            return
        use = OfferUse(env, self.info, offer, from_messages(offer.resources), self._new_name)
        if offer.hostname in self.probes and use.launch_probe():
            self.probes.remove(offer.hostname)
        while env.fault_chance(self._changes_share):
            self._change(use, offer)
        if env.is_injecting_faults and (offer.request_name or len(self.tasks) < self._wanted):
            for _ in range(env.random.randint(1, 2)):
                use.launch_something()
        self.tasks |= dict.fromkeys(use.task_ids, offer.agent_id)
        filters = pb.Filters(refuse_seconds=REFUSE_SECONDS)
        if use.operations:
            accept = Call.Accept(offer_ids=[offer.id], operations=use.operations, filters=filters)
            self._call(Call(type=Call.ACCEPT, accept=accept))
            return
        if not self.probes and (len(self.tasks) >= self._wanted or not env.is_injecting_faults):
            self._call(Call(type=Call.SUPPRESS))
        self._call(Call(type=Call.DECLINE, decline=Call.Decline(offer_ids=[offer.id], filters=filters)))

    def _change(self, use: OfferUse, offer: pb.Offer) -> None:
        if change := choose_change(self._env, use.left, self.info.roles[0], offer.hostname, offer.agent_id.value):
            if self._env.chance(0.7):
                change.operation.id.value = self._new_name()
                self._operations[change.operation.id.value] = change
            use.left = change.apply(use.left)
            use.operations.append(change.operation)

    def _new_name(self) -> str:
        return f"{self.name}.{next(self._numbers)}"

    def _on_update(self, status: pb.TaskStatus) -> None:
        self._env.oracle.on_update_received(status)
        if status.state in TERMINAL_TASK_STATES or status.state == pb.TASK_UNKNOWN:
            self.tasks.pop(status.task_id.value, None)
        else:
            self.tasks[status.task_id.value] = status.agent_id
        if status.uuid and not self._env.fault_chance(0.05):
            acknowledge = Call.Acknowledge(agent_id=status.agent_id, task_id=status.task_id, uuid=status.uuid)
            self._call(Call(type=Call.ACKNOWLEDGE, acknowledge=acknowledge))

    def _on_operation_update(self, status: pb.OperationStatus) -> None:
        if status.state == pb.OPERATION_FINISHED:
            self._operations[status.operation_id.value].on_acknowledged()
        if status.HasField("uuid") and status.state in TERMINAL_OPERATION_STATES:
            acknowledge = Call.AcknowledgeOperationStatus(
                agent_id=status.agent_id, uuid=status.uuid.value, operation_id=status.operation_id
            )
            self._call(Call(type=Call.ACKNOWLEDGE_OPERATION_STATUS, acknowledge_operation_status=acknowledge))


def subscribe_and_tear_down(env: Environment, master: SimulatedMaster) -> None:
    """Run a framework that leaves at once, and so pushes an older one out of the master's history."""

    def on_event(encoded: bytes) -> None:
        if (event := Event.FromString(encoded)).type == Event.SUBSCRIBED:
            connection.call(Call(type=Call.TEARDOWN, framework_id=event.subscribed.framework_id))

    connection = SchedulerConnection(master, env.process("visitor"), on_event, on_end=lambda: None)
    request = Call.Subscribe(framework_info=pb.FrameworkInfo(user="user", name="visitor"))
    connection.call(Call(type=Call.SUBSCRIBE, subscribe=request))
