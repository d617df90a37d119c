"""The events that schedulers get, encoded as protobuf."""

from collections.abc import Callable, Sequence

from offerd import allocator
from offerd.master.settings import HEARTBEAT_SECONDS
from offerd.master.state.records import Agent
from offerd.model.resources.encoding import Format, encode_recurring
from offerd.wire.cache import cached, no_size
from offerd.wire.framing import field, field_head, fields, writer
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Event

_RESOURCES = pb.Offer.RESOURCES_FIELD_NUMBER
_own_part = writer(pb.Offer, "id", "framework_id", "allocation_info")
_allocation_info: Callable[[str], bytes] = cached(
    lambda role: pb.Resource.AllocationInfo(role=role).SerializeToString()
)
_OFFERS = Event(type=Event.OFFERS).SerializeToString()
_UPDATE = Event(type=Event.UPDATE).SerializeToString()
_TAKES_SERIES = pb.Offer(takes_series=True).SerializePartialToString()


def subscribed(framework_id: pb.FrameworkID, master: pb.MasterInfo) -> bytes:
    details = Event.Subscribed(
        framework_id=framework_id, heartbeat_interval_seconds=HEARTBEAT_SECONDS, master_info=master
    )
    return Event(type=Event.SUBSCRIBED, subscribed=details).SerializeToString()


def offers(encoded: Sequence[bytes]) -> bytes:
    return _OFFERS + field(Event.OFFERS_FIELD_NUMBER, fields(Event.Offers.OFFERS_FIELD_NUMBER, encoded))


def encode_offer(offer: allocator.Offer, role: str | None, form: Format) -> bytes:
    agent: Agent = offer.agent.owner  # A removed agent keeps this link, since a snapshot may hold its offers.
    framework_id, allocation = offer.client.framework.id, b"" if role is None else _allocation_info(role)
    encoded = _own_part(offer.owner, framework_id, allocation)
    encoded += fields(_RESOURCES, encode_recurring(offer.resources, role, form))
    if framework_id in agent.executors:
        encoded += fields(pb.Offer.EXECUTOR_IDS_FIELD_NUMBER, list(agent.executors[framework_id]))
    if (request_name := offer.request_name) is not None:
        encoded += field(pb.Offer.REQUEST_NAME_FIELD_NUMBER, request_name.encode())
        encoded += _TAKES_SERIES if agent.offerd_version else b""
    return encoded + agent.offer_fields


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
    return _update_head(len(status)) + status


def _encode_update_head(length: int) -> bytes:
    inner = field_head(Event.Update.STATUS_FIELD_NUMBER, length)
    return _UPDATE + field_head(Event.UPDATE_FIELD_NUMBER, len(inner) + length) + inner


_update_head = cached(_encode_update_head, size=no_size)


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
