"""The answers to the operator API's reads, as parts that can be written in either encoding."""

from collections.abc import Mapping
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

from offerd.allocator import by_role
from offerd.master.offers.sending import encode_offer
from offerd.master.state.master import Master
from offerd.master.state.records import Executor, TaskListing
from offerd.master.views.snapshot import AgentListing, FrameworkListing, Snapshot
from offerd.model.access.redaction import shown_executors
from offerd.model.resources.algebra import Resources
from offerd.model.resources.encoding import Format, encode_resources, to_messages
from offerd.model.resources.kinds import plain_kind
from offerd.wire.documents import CachedItems, MessageParts
from offerd.wire.framing import field, fields
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.master_pb2 import Response

Framework = Response.GetFrameworks.Framework
ListedExecutor = Response.GetExecutors.Executor


def get_state(snapshot: Snapshot) -> MessageParts:
    return MessageParts(
        get_tasks=get_tasks(snapshot),
        get_executors=get_executors(snapshot),
        get_frameworks=get_frameworks(snapshot),
        get_agents=get_agents(snapshot),
    )


def get_tasks(snapshot: Snapshot) -> MessageParts:
    def listed(name: str) -> CachedItems[TaskListing]:
        lists = [getattr(it, name) for it in chain(snapshot.frameworks, snapshot.completed_frameworks)]
        return CachedItems(lists, attrgetter("encoded"))

    return MessageParts(**{name: listed(name) for name in ("tasks", "unreachable_tasks", "completed_tasks")})


def get_executors(snapshot: Snapshot) -> MessageParts:
    return MessageParts(executors=(_executor(it) for framework in snapshot.frameworks for it in framework.executors))


def get_frameworks(snapshot: Snapshot) -> MessageParts:
    return MessageParts(
        frameworks=map(encode_framework, snapshot.frameworks),
        completed_frameworks=map(encode_framework, snapshot.completed_frameworks),
    )


def get_agents(snapshot: Snapshot) -> MessageParts:
    return MessageParts(agents=CachedItems([snapshot.agents], encode_agent), recovered_agents=snapshot.awaited_agents)


def get_operations(master: Master) -> MessageParts:
    operations = [operation for agent in master.agents.values() for operation in agent.operations.values()]
    return MessageParts(
        operations=(it.message.SerializeToString() for it in operations if master.sees_operation(it.message))
    )


def get_roles(master: Master) -> MessageParts:
    return MessageParts(roles=(_role(master, name).SerializeToString() for name in master.allocator.role_names()))


def encode_agent(agent: AgentListing) -> bytes:
    if agent.encoded is None:
        agent.encoded = views.ListedAgent(
            agent_info=agent.encoded_info,
            active=agent.active,
            deactivated=agent.deactivated,
            drain_info=agent.drain,
            estimated_drain_start_time=_time(agent.drain_started_at),
            version=agent.version,
            pid=agent.pid,
            registered_time=_time(agent.registered_at),
            reregistered_time=_time(agent.reregistered_at),
            capabilities=_capabilities(agent.capabilities),
            total_resources=encode_resources(agent.total, None, Format.BOTH),
            allocated_resources=_allocated(agent.used),
            offered_resources=_allocated(agent.offered),
        ).SerializeToString()
    return agent.encoded


@cache  # Agents have few distinct sets of capabilities.
def _capabilities(capabilities: frozenset[Any]) -> list[bytes]:
    return [pb.AgentInfo.Capability(type=it).SerializeToString() for it in sorted(capabilities)]


def encode_framework(framework: FrameworkListing) -> bytes:
    message = Framework(
        framework_info=framework.info,
        active=framework.active,
        connected=framework.connected,
        recovered=framework.recovered,
        registered_time=_time(framework.registered_at),
        reregistered_time=_time(framework.reregistered_at),
        unregistered_time=_time(framework.unregistered_at),
    )
    return b"".join(
        [
            message.SerializeToString(),
            fields(Framework.OFFERS_FIELD_NUMBER, [encode_offer(it, it.role, Format.STACK) for it in framework.offers]),
            fields(Framework.INVERSE_OFFERS_FIELD_NUMBER, framework.inverse_offers),
            fields(Framework.ALLOCATED_RESOURCES_FIELD_NUMBER, _allocated(framework.used)),
            fields(Framework.OFFERED_RESOURCES_FIELD_NUMBER, _allocated(by_role(framework.offers))),
            field(Framework.OFFER_CONSTRAINTS_FIELD_NUMBER, framework.offer_constraints),
        ]
    )


def _executor(executor: Executor) -> bytes:
    info = field(ListedExecutor.EXECUTOR_INFO_FIELD_NUMBER, shown_executors[executor.spec.encoded])
    return info + field(ListedExecutor.AGENT_ID_FIELD_NUMBER, executor.agent.id)


def _role(master: Master, name: str) -> pb.Role:
    role = master.allocator.role_view(name)
    held = Resources({plain_kind(name): amount for name, amount in (role.allocated + role.offered).quantities.items()})
    frameworks = [pb.FrameworkID.FromString(framework.id) for framework in role.frameworks]
    return pb.Role(name=name, weight=role.weight, frameworks=frameworks, resources=to_messages(held))


def _allocated(held: Mapping[str, Resources]) -> list[bytes]:
    return [data for role, resources in held.items() for data in encode_resources(resources, role, Format.BOTH)]


def _time(seconds: float) -> pb.TimeInfo | None:
    return pb.TimeInfo(nanoseconds=int(seconds * 1e9)) if seconds else None
