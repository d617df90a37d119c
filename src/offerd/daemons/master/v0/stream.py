"""The core's v1 events, as the messages that a v0 scheduler expects."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from offerd.master.state.master import Master
from offerd.wire.framing import field
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import v0_pb2 as v0
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Event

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

    def welcome(self, is_back: bool = False) -> Message:
        kind = internal.FrameworkReregisteredMessage if is_back else internal.FrameworkRegisteredMessage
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
        if uuid:  # A driver acknowledges an update that has a pid, and those of the master must not be.
            message += field(internal.StatusUpdateMessage.PID_FIELD_NUMBER, self._master.agents[agent_id].pid.encode())
        return message

    def _offers(self, encoded_offers: bytes) -> bytes:
        agents = self._master.agents
        pids = [agents[offer.agent_id].pid for offer in v0.Offers.FromString(encoded_offers).offers]
        return encoded_offers + internal.ResourceOffersMessage(pids=pids).SerializeToString()

    def _translate(self, event: Event) -> Message | None:
        """v0 has no heartbeats, and no feedback on operations."""
        match event.type:
            case Event.SUBSCRIBED:
                self.framework_id = event.subscribed.framework_id.SerializeToString()
                return self.welcome(self._resuming)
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
