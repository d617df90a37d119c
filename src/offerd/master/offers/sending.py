"""Carries out the allocator's decisions: sends and rescinds offers, and preempts what runs on borrowed resources."""

from offerd import allocator
from offerd.master import events
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Capability, Framework
from offerd.master.tasks.preemption import preempt
from offerd.model.resources.encoding import Format, encode_resources
from offerd.model.services import address_of
from offerd.wire import ids
from offerd.wire.cache import BoundedCache
from offerd.wire.framing import field, fields, writer
from offerd.wire.proto import mesos_pb2 as pb

_RESOURCES = pb.Offer.RESOURCES_FIELD_NUMBER
_own_part = writer(pb.Offer, "id", "framework_id", "allocation_info")


class AllocatorListener:
    """The allocator's `Listener`. It keeps each offer's ID in the offer's `owner`."""

    def __init__(self, master: Master) -> None:
        self._master = master
        self._id_prefix = f"{master.info.id}-O"

    def offered(self, account: allocator.Framework, offers: list[allocator.Offer]) -> None:
        master = self._master
        framework: Framework = account.owner
        names_roles = Capability.MULTI_ROLE in framework.capabilities
        encoded, now = [], master.clock.monotonic()
        for offer in offers:
            agent: Agent = offer.agent.owner
            if offer.agent.freed_at > agent.offered_at or framework.asked_at > agent.offered_at:
                master.offer_latency.observe(now - max(offer.agent.freed_at, framework.asked_at))
            agent.offered_at = now
            agent.offer_part = agent.offer_part or _offer_part(master, agent)
            offer.owner = ids.encode(f"{self._id_prefix}{offer.serial}")
            master.offers[offer.owner] = offer
            master.stale_agents.add(agent)
            encoded.append(encode_offer(offer, offer.role if names_roles else None, framework.resource_format))
        framework.offer_counts["sent"] += len(offers)
        framework.send(events.offers(encoded))

    def rescinded(self, offer: allocator.Offer) -> None:
        if offer.owner in self._master.offers:
            forget_offer(self._master, offer)
            offer.framework.owner.offer_counts["rescinded"] += 1
            offer.framework.owner.send(events.rescind(offer.owner))

    def preempt(self, holding: allocator.Allocation) -> None:
        preempt(self._master, holding.owner)


def forget_offer(master: Master, offer: allocator.Offer) -> None:
    del master.offers[offer.owner]
    master.offer_held.observe(master.clock.monotonic() - offer.made)
    master.stale_agents.add(offer.agent.owner)


def encode_offer(offer: allocator.Offer, role: str | None, form: Format) -> bytes:
    agent: Agent = offer.agent.owner  # A removed agent keeps this link, since a snapshot may hold its offers.
    framework_id, allocation = offer.client.framework.id, b"" if role is None else _allocation_infos[role]
    encoded = _own_part(offer.owner, framework_id, allocation)
    encoded += fields(_RESOURCES, encode_resources(offer.resources, role, form))
    if framework_id in agent.executors:
        encoded += fields(pb.Offer.EXECUTOR_IDS_FIELD_NUMBER, list(agent.executors[framework_id]))
    if (request_name := offer.request_name) is not None:
        encoded += field(pb.Offer.REQUEST_NAME_FIELD_NUMBER, request_name.encode())
    return encoded + agent.offer_part


def agent_url(master: Master, agent: Agent) -> pb.URL:
    ip, _, port = address_of(agent.pid).rpartition(":")
    address = pb.Address(hostname=agent.hostname, ip=ip, port=int(port))
    return pb.URL(scheme=master.settings.agent_scheme, address=address, path="/" + agent.pid.rpartition("@")[0])


def renew_offer_part(master: Master, agent: Agent) -> None:
    """Encode the agent's offer fields again after a change. An agent that was never offered has none yet."""
    agent.offer_part = agent.offer_part and _offer_part(master, agent)


def _offer_part(master: Master, agent: Agent) -> bytes:
    """Encode the fields that all offers of this agent have in common."""
    info = pb.AgentInfo.FromString(agent.encoded_info)
    return pb.Offer(
        agent_id=info.id,
        hostname=info.hostname,
        url=agent_url(master, agent),
        unavailability=None if agent.window is None else pb.Unavailability.FromString(agent.window),
        attributes=info.attributes,
        domain=info.domain if info.HasField("domain") else None,
    ).SerializePartialToString()


_allocation_infos: BoundedCache[str, bytes] = BoundedCache(
    lambda role: pb.Resource.AllocationInfo(role=role).SerializeToString()
)
