"""Carries out the allocator's decisions: sends and rescinds offers, and preempts what runs on borrowed resources."""

from offerd import allocator
from offerd.master import events
from offerd.master.events import encode_offer
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Capability, Framework
from offerd.master.tasks.kills import preempt
from offerd.model.services import address_of
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb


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
                master.metrics.offer_latency.observe(now - max(offer.agent.freed_at, framework.asked_at))
            agent.offered_at = now
            agent.offer_fields = agent.offer_fields or _offer_fields(master, agent)
            offer.owner = ids.encode(f"{self._id_prefix}{offer.serial}")
            master.offers[offer.owner] = offer
            encoded.append(
                encode_offer(offer, offer.client.role.name if names_roles else None, framework.resource_format)
            )
        framework.offer_counts["sent"] += len(offers)
        framework.send(events.offers(encoded))

    def rescinded(self, offer: allocator.Offer) -> None:
        if offer.owner in self._master.offers:
            forget_offer(self._master, offer)
            offer.framework.owner.offer_counts["rescinded"] += 1
            offer.framework.owner.send(events.rescind(offer.owner))

    def preempt(self, allocation: allocator.Allocation) -> None:
        preempt(self._master, allocation.owner)


def forget_offer(master: Master, offer: allocator.Offer) -> None:
    del master.offers[offer.owner]
    master.metrics.offer_held.observe(master.clock.monotonic() - offer.made)


def agent_url(master: Master, agent: Agent) -> pb.URL:
    ip, _, port = address_of(agent.pid).rpartition(":")
    address = pb.Address(hostname=agent.hostname, ip=ip, port=int(port))
    return pb.URL(scheme=master.settings.agent_scheme, address=address, path="/" + agent.pid.rpartition("@")[0])


def renew_offer_fields(master: Master, agent: Agent) -> None:
    """Encode the agent's offer fields again after a change. An agent that was never offered has none yet."""
    agent.offer_fields = agent.offer_fields and _offer_fields(master, agent)


def _offer_fields(master: Master, agent: Agent) -> bytes:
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
