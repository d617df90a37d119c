"""The events that schedulers get, encoded as protobuf."""

from collections.abc import Sequence

from offerd.master.settings import HEARTBEAT_SECONDS
from offerd.wire.cache import BoundedCache, no_size
from offerd.wire.framing import field, field_head, fields
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Event

_OFFERS = Event(type=Event.OFFERS).SerializeToString()
_UPDATE = Event(type=Event.UPDATE).SerializeToString()


def subscribed(framework_id: pb.FrameworkID, master: pb.MasterInfo) -> bytes:
    details = Event.Subscribed(
        framework_id=framework_id, heartbeat_interval_seconds=HEARTBEAT_SECONDS, master_info=master
    )
    return Event(type=Event.SUBSCRIBED, subscribed=details).SerializeToString()


def offers(encoded: Sequence[bytes]) -> bytes:
    return _OFFERS + field(Event.OFFERS_FIELD_NUMBER, fields(Event.Offers.OFFERS_FIELD_NUMBER, encoded))


def rescind(offer_id: bytes) -> bytes:
    details = Event.Rescind(offer_id=pb.OfferID.FromString(offer_id))
    return Event(type=Event.RESCIND, rescind=details).SerializeToString()


def inverse_offer(encoded: bytes) -> bytes:
    details = Event.InverseOffers(inverse_offers=[pb.InverseOffer.FromString(encoded)])
    return Event(type=Event.INVERSE_OFFERS, inverse_offers=details).SerializeToString()


def rescind_inverse_offer(offer_id: bytes) -> bytes:
    details = Event.RescindInverseOffer(inverse_offer_id=pb.OfferID.FromString(offer_id))
    return Event(type=Event.RESCIND_INVERSE_OFFER, rescind_inverse_offer=details).SerializeToString()


def update(status: bytes) -> bytes:
    return _update_heads[len(status)] + status


def _update_head(length: int) -> bytes:
    inner = field_head(Event.Update.STATUS_FIELD_NUMBER, length)
    return _UPDATE + field_head(Event.UPDATE_FIELD_NUMBER, len(inner) + length) + inner


_update_heads = BoundedCache(_update_head, size=no_size)


def operation_update(status: pb.OperationStatus) -> bytes:
    details = Event.UpdateOperationStatus(status=status)
    return Event(type=Event.UPDATE_OPERATION_STATUS, update_operation_status=details).SerializeToString()


def message(agent_id: pb.AgentID, executor_id: pb.ExecutorID, data: bytes) -> bytes:
    details = Event.Message(agent_id=agent_id, executor_id=executor_id, data=data)
    return Event(type=Event.MESSAGE, message=details).SerializeToString()


def failure(agent_id: pb.AgentID, executor_id: pb.ExecutorID | None = None, status: int | None = None) -> bytes:
    """Without an executor, the event says that the agent was lost. With one, `status` is its wait status."""
    details = Event.Failure(agent_id=agent_id, executor_id=executor_id, status=status)
    return Event(type=Event.FAILURE, failure=details).SerializeToString()


def error(text: str) -> bytes:
    return Event(type=Event.ERROR, error=Event.Error(message=text)).SerializeToString()
