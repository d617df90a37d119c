"""The answers to the operator API's reads, as parts that can be written in either encoding."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from offerd.allocator import by_role
from offerd.master.events import encode_offer
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, AgentListing, Executor, Framework, TaskListing
from offerd.master.views.restricted import RestrictedMaster
from offerd.master.views.snapshot import FrameworkListing, Snapshot, list_agent, list_framework
from offerd.model.access.redaction import shown_executor
from offerd.model.access.role_visibility import sees_resources
from offerd.model.resources.algebra import Resources
from offerd.model.resources.encoding import Format, encode_recurring, encode_resources, to_messages
from offerd.model.resources.kinds import plain_kind
from offerd.wire.cache import cached
from offerd.wire.documents import CachedItems, MessageParts
from offerd.wire.framing import field, fields
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.master_pb2 import Response

ListedFramework = Response.GetFrameworks.Framework
ListedExecutor = Response.GetExecutors.Executor

_BOTH = Format.BOTH

# In an event, Mesos gives a framework all of its times, with zero for what has not happened.
_ZERO_TIMES = ListedFramework(
    **{f"{name}_time": {"nanoseconds": 0} for name in ("registered", "reregistered", "unregistered")}  # type: ignore[arg-type]
).SerializePartialToString()


def publish_agent_added(master: Master, agent: Agent) -> None:
    if master.subscribers.streams:
        master.subscribers.publish("AGENT_ADDED", agent=encode_agent(list_agent(agent)))


def publish_framework(master: Master, framework: Framework, is_new: bool) -> None:
    if master.subscribers.streams:
        listed = _ZERO_TIMES + encode_framework(list_framework(framework))
        master.subscribers.publish("FRAMEWORK_ADDED" if is_new else "FRAMEWORK_UPDATED", framework=listed)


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
        return CachedItems(lists)

    return MessageParts(**{name: listed(name) for name in ("tasks", "unreachable_tasks", "completed_tasks")})


def get_executors(snapshot: Snapshot) -> MessageParts:
    frameworks = snapshot.frameworks
    return MessageParts(executors=(_executor(each, it.shows_commands) for it in frameworks for each in it.executors))


def get_frameworks(snapshot: Snapshot) -> MessageParts:
    return MessageParts(
        frameworks=map(encode_framework, snapshot.frameworks),
        completed_frameworks=map(encode_framework, snapshot.completed_frameworks),
    )


def get_agents(snapshot: Snapshot) -> MessageParts:
    return MessageParts(agents=CachedItems([snapshot.agents], encode_agent), recovered_agents=snapshot.recovered_agents)


def get_operations(master: Master) -> MessageParts:
    operations = [operation for agent in master.agents.values() for operation in agent.operations.values()]
    messages: Iterable[pb.Operation] = (it.message for it in operations)
    if isinstance(master, RestrictedMaster):
        messages = (it for it in messages if sees_resources(master.permits, it.info))
    return MessageParts(operations=(it.SerializeToString() for it in messages))


def get_roles(master: Master) -> MessageParts:
    return MessageParts(roles=(_role(master, name).SerializeToString() for name in master.allocator.role_names()))


def encode_agent(agent: AgentListing) -> bytes:
    if agent.encoded is None:
        own = views.ListedAgent(
            agent_info=agent.encoded_info,
            drain_info=agent.drain,
            estimated_drain_start_time=_time(agent.drain_started_at),
            pid=agent.pid,
            registered_time=_time(agent.registered_at),
            reregistered_time=_time(agent.reregistered_at),
            total_resources=encode_recurring(agent.total, None, _BOTH),
            allocated_resources=_allocated(agent.used),
            offered_resources=_allocated(agent.offered) or None,
        )
        common = _common_part((agent.version, agent.capabilities, agent.active, agent.deactivated))
        agent.encoded = own.SerializeToString() + common
    return agent.encoded


def _encode_common_part(key: tuple[str, frozenset[Any], bool, bool]) -> bytes:
    """Encode the fields of a listed agent that many agents have in common."""
    version, capabilities, active, deactivated = key
    listed = [pb.AgentInfo.Capability(type=it).SerializeToString() for it in sorted(capabilities)]
    common = views.ListedAgent(version=version, capabilities=listed, active=active, deactivated=deactivated)
    return common.SerializeToString()


_common_part = cached(_encode_common_part, size=lambda key: len(key[0]))


def encode_framework(framework: FrameworkListing) -> bytes:
    message = ListedFramework(
        framework_info=framework.info,
        active=framework.active,
        connected=framework.connected,
        recovered=framework.recovered,
        registered_time=_time(framework.registered_at),
        reregistered_time=_time(framework.reregistered_at),
        unregistered_time=_time(framework.unregistered_at),
    )
    offers = [encode_offer(it, it.role, Format.STACK) for it in framework.offers]
    return b"".join(
        [
            message.SerializeToString(),
            fields(ListedFramework.OFFERS_FIELD_NUMBER, offers),
            fields(ListedFramework.INVERSE_OFFERS_FIELD_NUMBER, framework.inverse_offers),
            fields(ListedFramework.ALLOCATED_RESOURCES_FIELD_NUMBER, _allocated(framework.used)),
            fields(ListedFramework.OFFERED_RESOURCES_FIELD_NUMBER, _allocated(by_role(framework.offers))),
            field(ListedFramework.OFFER_CONSTRAINTS_FIELD_NUMBER, framework.offer_constraints),
        ]
    )


def _executor(executor: Executor, shows_command: bool) -> bytes:
    info = field(ListedExecutor.EXECUTOR_INFO_FIELD_NUMBER, shown_executor(executor.spec.encoded, shows_command))
    return info + field(ListedExecutor.AGENT_ID_FIELD_NUMBER, executor.agent.id)


def _role(master: Master, name: str) -> pb.Role:
    role = master.allocator.role_view(name)
    held = Resources({plain_kind(name): amount for name, amount in (role.allocated + role.offered).quantities.items()})
    frameworks = [pb.FrameworkID.FromString(framework.id) for framework in role.frameworks]
    return pb.Role(name=name, weight=role.weight, frameworks=frameworks, resources=to_messages(held))


def _allocated(held: Mapping[str, Resources]) -> list[bytes]:
    encoded: list[bytes] = []
    for role, resources in held.items():
        encoded += encode_resources(resources, role, _BOTH)
    return encoded


def _time(seconds: float) -> Any:
    """A `TimeInfo`, as a constructor takes it. A message would be made only to be copied."""
    return {"nanoseconds": int(seconds * 1e9)} if seconds else None
