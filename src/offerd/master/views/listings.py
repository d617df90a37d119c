"""Listings: agents and frameworks as they were at one moment, and a `Snapshot` of them all."""

from collections.abc import Generator
from dataclasses import dataclass, field

from offerd.allocator import Offer
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, AgentListing, Executor, Framework, TaskListing
from offerd.model.resources.algebra import Resources
from offerd.wire.proto import mesos_pb2 as pb


@dataclass(slots=True)
class FrameworkListing:
    info: pb.FrameworkInfo
    pid: str
    offer_constraints: bytes
    active: bool
    connected: bool
    recovered: bool
    registered_at: float
    reregistered_at: float
    unregistered_at: float
    used: dict[str, Resources]
    offers: list[Offer]
    inverse_offers: list[bytes]
    executors: list[Executor] = field(default_factory=list)
    tasks: list[TaskListing] = field(default_factory=list)
    unreachable_tasks: list[TaskListing] = field(default_factory=list)
    completed_tasks: list[TaskListing] = field(default_factory=list)


@dataclass(slots=True)
class Snapshot:
    agents: list[AgentListing]
    recovered_agents: list[bytes]  # Each is an encoded AgentInfo.
    unreachable_agents: int
    frameworks: list[FrameworkListing]
    completed_frameworks: list[FrameworkListing]
    filling: Generator[None, None, None]  # The frameworks' lists of tasks are complete once this job has ended.


def current_listing(master: Master, agent: Agent) -> AgentListing:
    """The agent's cached listing, which is made anew if the agent has changed."""
    if agent.listing is None or agent.account in master.agents.changed:
        agent.listing = list_agent(agent)
        master.agents.changed.discard(agent.account)
    return agent.listing


def list_agent(agent: Agent) -> AgentListing:
    account = agent.account
    return AgentListing(
        id=agent.id,
        encoded_info=agent.encoded_info,
        pid=agent.pid,
        version=agent.version,
        capabilities=agent.capabilities,
        active=account.active,
        deactivated=agent.deactivated,
        drain=agent.drain,
        drain_started_at=agent.drain_started_at,
        registered_at=agent.registered_at,
        reregistered_at=agent.reregistered_at,
        total=account.total,
        used=account.used_by_role(),
        offered=account.offered_by_role(),
    )


def list_framework(framework: Framework) -> FrameworkListing:
    """List a framework without its tasks and executors, which a snapshot adds."""
    return FrameworkListing(
        info=framework.info,
        pid=framework.pid,
        offer_constraints=framework.offer_constraints,
        active=framework.account.active,
        connected=framework.stream is not None,
        recovered=framework.recovered,
        registered_at=framework.registered_at,
        reregistered_at=framework.reregistered_at,
        unregistered_at=framework.unregistered_at,
        used=framework.account.used_by_role(),
        offers=list(framework.account.offers),
        inverse_offers=[state.encoded for state in framework.inverse_offers.values()],
    )
