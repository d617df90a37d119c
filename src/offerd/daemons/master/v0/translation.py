"""Translates v1's events into v0's messages, and the messages from before `Call`, which drivers send, into calls."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from offerd.master.state.master import Master
from offerd.wire import codec
from offerd.wire.framing import field
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import v0_pb2 as v0
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call, Event
from offerd.wire.steps import Steps, map_in_steps
from offerd.wire.text import mend_text

_OFFERS = internal.ResourceOffersMessage.DESCRIPTOR.full_name
_UPDATE = internal.StatusUpdateMessage.DESCRIPTOR.full_name


class DriverStream:
    """The `EventStream` of a v0 scheduler. `resuming` says that the same scheduler was subscribed before."""

    def __init__(
        self, master: Master, pid: str, token_field: bytes, resuming: bool, on_close: Callable[["DriverStream"], None]
    ) -> None:
        self.pid, self.framework_id, self._token_field = pid, b"", token_field
        self.returns_token = False  # Whether the driver has sent its token back yet.
        self._master, self._resuming, self._on_close = master, resuming, on_close

    def send(self, event: bytes) -> None:
        view = v0.Event.FromString(event)
        if view.type == Event.UPDATE:
            self._master.mailer.send(self.pid, _UPDATE, self._update(view.update.status))
        elif view.type == Event.OFFERS:
            self._master.mailer.send(self.pid, _OFFERS, self._offers(view.offers))
        elif message := self._translate(Event.FromString(event)):
            self._master.tell(self.pid, message)

    def close(self) -> None:
        self._on_close(self)

    def registered_message(self, is_reregistration: bool = False) -> Message:
        kind = internal.FrameworkReregisteredMessage if is_reregistration else internal.FrameworkRegisteredMessage
        message = kind(master_info=self._master.info)
        message.framework_id.MergeFromString(self.framework_id + self._token_field)
        return message

    def _update(self, encoded_status: bytes) -> bytes:
        status = views.TaskStatus.FromString(encoded_status)
        agent_id, uuid = status.agent_id, status.uuid
        update = v0.StatusUpdate(
            framework_id=self.framework_id,
            executor_id=status.executor_id or None,
            slave_id=agent_id or None,
            status=encoded_status,
            timestamp=status.timestamp,
            uuid=uuid or None,
        )
        message = field(internal.StatusUpdateMessage.UPDATE_FIELD_NUMBER, update.SerializeToString())
        if uuid:  # A driver acknowledges each update that has a pid, so the master's own updates have none.
            message += field(internal.StatusUpdateMessage.PID_FIELD_NUMBER, self._master.agents[agent_id].pid.encode())
        return message

    def _offers(self, encoded_offers: bytes) -> bytes:
        agents = self._master.agents
        pids = [agents[offer.agent_id].pid for offer in v0.Offers.FromString(encoded_offers).offers]
        return encoded_offers + internal.ResourceOffersMessage(pids=pids).SerializeToString()

    def _translate(self, event: Event) -> Message | None:
        """The message for an event. v0 has none for heartbeats, or for feedback on operations."""
        match event.type:
            case Event.SUBSCRIBED:
                self.framework_id = event.subscribed.framework_id.SerializeToString()
                return self.registered_message(self._resuming)
            case Event.RESCIND:
                return internal.RescindResourceOfferMessage(offer_id=event.rescind.offer_id)
            case Event.INVERSE_OFFERS:
                offers = event.inverse_offers.inverse_offers
                pids = [self._master.agents[offer.agent_id.SerializeToString()].pid for offer in offers]
                return internal.InverseOffersMessage(inverse_offers=offers, pids=pids)
            case Event.RESCIND_INVERSE_OFFER:
                offer_id = event.rescind_inverse_offer.inverse_offer_id
                return internal.RescindInverseOfferMessage(inverse_offer_id=offer_id)
            case Event.MESSAGE:
                return internal.ExecutorToFrameworkMessage(**self._source(event.message), data=event.message.data)
            case Event.FAILURE if event.failure.HasField("executor_id"):
                return internal.ExitedExecutorMessage(**self._source(event.failure), status=event.failure.status)
            case Event.FAILURE:
                return internal.LostSlaveMessage(slave_id=event.failure.agent_id)
            case Event.ERROR:
                return internal.FrameworkErrorMessage(message=event.error.message)
        return None

    def _source(self, details: Event.Message | Event.Failure) -> dict[str, Any]:
        framework_id = pb.FrameworkID.FromString(self.framework_id)
        return {"slave_id": details.agent_id, "framework_id": framework_id, "executor_id": details.executor_id}


def as_call(kind: type[Message], body: bytes) -> Steps[bytes]:
    message: Any = kind.FromString((yield from codec.PROTOBUF.check_in_steps(kind, body)))
    call = OLD_MESSAGES[kind](message)
    if isinstance(message, internal.ReconcileTasksMessage):
        call.reconcile.tasks.extend((yield from map_in_steps(_reconciled_task, message.statuses)))
    call.framework_id.CopyFrom(message.framework_id)
    return call.SerializeToString()


def _launch(message: internal.LaunchTasksMessage) -> Call:
    if not message.tasks:
        return Call(type=Call.DECLINE, decline=Call.Decline(offer_ids=message.offer_ids, filters=message.filters))
    call = Call(type=Call.ACCEPT, accept=Call.Accept(offer_ids=message.offer_ids, filters=message.filters))
    call.accept.operations.add(type=pb.Offer.Operation.LAUNCH).launch.task_infos.extend(message.tasks)
    return call


def _kill(message: internal.KillTaskMessage) -> Call:
    policy = message.kill_policy if message.HasField("kill_policy") else None
    return Call(type=Call.KILL, kill=Call.Kill(task_id=message.task_id, kill_policy=policy))


def _acknowledge(message: internal.StatusUpdateAcknowledgementMessage) -> Call:
    details = Call.Acknowledge(agent_id=message.slave_id, task_id=message.task_id, uuid=message.uuid)
    return Call(type=Call.ACKNOWLEDGE, acknowledge=details)


def _reconciled_task(status: pb.TaskStatus) -> Call.Reconcile.Task:
    return Call.Reconcile.Task(
        task_id=status.task_id, agent_id=status.agent_id if status.HasField("agent_id") else None
    )


def _revive(message: internal.ReviveOffersMessage) -> Call:
    return Call(type=Call.REVIVE, revive=Call.Revive(roles=mend_text(message).roles))


def _request(message: internal.ResourceRequestMessage) -> Call:
    return Call(type=Call.REQUEST, request=Call.Request(requests=message.requests))


def _message(message: internal.FrameworkToExecutorMessage) -> Call:
    details = Call.Message(agent_id=message.slave_id, executor_id=message.executor_id, data=message.data)
    return Call(type=Call.MESSAGE, message=details)


OLD_MESSAGES: dict[type[Message], Callable[[Any], Call]] = {
    internal.LaunchTasksMessage: _launch,
    internal.KillTaskMessage: _kill,
    internal.StatusUpdateAcknowledgementMessage: _acknowledge,
    internal.ReconcileTasksMessage: lambda message: Call(type=Call.RECONCILE, reconcile=Call.Reconcile()),
    internal.ReviveOffersMessage: _revive,
    internal.ResourceRequestMessage: _request,
    internal.FrameworkToExecutorMessage: _message,
    internal.UnregisterFrameworkMessage: lambda message: Call(type=Call.TEARDOWN),
}
