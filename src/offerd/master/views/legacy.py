"""The JSON of the legacy endpoints, such as /state. Its keys say `slave` for an agent, as Mesos's do."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain, count
from operator import attrgetter
from typing import Any

import msgspec

from offerd.allocator import Offer
from offerd.master.state.master import Master
from offerd.master.state.records import AgentListing, Capability, Executor, TaskListing, capabilities_of
from offerd.master.views.snapshot import FrameworkListing, Snapshot, take_snapshot
from offerd.model.access.redaction import shown_executor
from offerd.model.legacy_json import (
    Json,
    agent_info_json,
    by_reservation,
    executor_json,
    labels_json,
    quantities_json,
    resources_json,
    task_json,
)
from offerd.model.resources.algebra import Resources, size_of
from offerd.model.resources.encoding import Format, encode_recurring
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire import ids
from offerd.wire.json.pieces import ITEMS_PER_PIECE, JOINED_BYTES, PIECE_BYTES, batches, joined, json_list, json_object
from offerd.wire.json.rendering import fragment, renderer
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.constraints_pb2 import OfferConstraints
from offerd.wire.steps import Pieces, join_pieces

DEFAULT_TASK_LIMIT = 100
SORTED_AT_ONCE = 4096
CACHED_AGENT_SHAPES = 256

_SUMMARIZED = [
    state
    for state in TASK_STATE_NAMES
    if state not in (pb.TASK_DROPPED, pb.TASK_GONE, pb.TASK_GONE_BY_OPERATOR, pb.TASK_UNKNOWN)
]

_encode = msgspec.json.Encoder().encode
_legacy_json = attrgetter("legacy_json")


def state(master: Master, about: Mapping[str, object]) -> Pieces:
    """Render /state. `about` holds what only the daemon knows: its version, flags and cluster name."""
    snapshot = yield from take_snapshot(master)
    info, active = master.info, sum(agent.active for agent in snapshot.agents)
    leader: Json = {"id": info.id, "pid": info.pid, "port": info.port, "hostname": info.hostname}
    domain = {"domain": fragment(info.domain)} if info.HasField("domain") else {}
    members = {
        **about,
        "start_time": master.started_at,
        "elected_time": master.started_at,
        "id": info.id,
        "pid": info.pid,
        "hostname": info.hostname,
        "capabilities": pb.MasterInfo.Capability.Type.keys()[1:],
        "activated_slaves": float(active),
        "deactivated_slaves": float(len(snapshot.agents) - active),
        "unreachable_slaves": float(snapshot.unreachable_agents),
        **domain,
        "leader": info.pid,
        "leader_info": leader | domain,
        "orphan_tasks": [],
        "unregistered_frameworks": [],
    }
    yield from json_object(
        members,
        slaves=json_list(map(_agent, snapshot.agents)),
        recovered_slaves=_recovered(snapshot),
        frameworks=json_list(map(_framework, snapshot.frameworks)),
        completed_frameworks=json_list(map(_framework, snapshot.completed_frameworks)),
    )


def slaves(master: Master, only: str | None) -> Pieces:
    snapshot = yield from take_snapshot(master)
    chosen = [agent for agent in snapshot.agents if agent.id == ids.encode(only)] if only else snapshot.agents
    yield from json_object(
        {}, slaves=json_list(map(_agent_in_full, chosen)), recovered_slaves=_recovered(snapshot, only)
    )


def frameworks(master: Master, only: str | None) -> Pieces:
    snapshot = yield from take_snapshot(master)

    def chosen(listings: list[FrameworkListing]) -> Pieces:
        return json_list(_framework(it) for it in listings if only in (None, it.info.id.value))

    yield from json_object(
        {"unregistered_frameworks": []},
        frameworks=chosen(snapshot.frameworks),
        completed_frameworks=chosen(snapshot.completed_frameworks),
    )


def roles(master: Master) -> Pieces:
    return json_object({}, roles=json_list(_encode(_role(master, name)) for name in master.allocator.role_names()))


def _role(master: Master, name: str) -> Json:
    role = master.allocator.role_view(name)
    return {
        "name": name,
        "weight": role.weight,
        "quota": {
            "role": name,
            "guarantee": quantities_json(role.quota.guarantees),
            "limit": quantities_json(role.quota.limits),
            "consumed": quantities_json(role.consumed),
        },
        "resources": _amounts(role.allocated + role.offered),
        "allocated": _amounts(role.allocated),
        "offered": _amounts(role.offered),
        "reserved": quantities_json(role.reserved),
        "frameworks": [ids.text(framework.id) for framework in role.frameworks],
    }


def _amounts(resources: Resources) -> Json:
    """Render resources as numbers. A range or a set counts as its size."""
    amounts = quantities_json(resources.quantities)
    for kind, members in resources.members.items():
        amounts[kind.name] = amounts.get(kind.name, 0.0) + size_of(members)
    return amounts


def _agent_members(agent: AgentListing) -> Json:
    listed = agent_info_json(pb.AgentInfo.FromString(agent.encoded_info)) | {
        "pid": agent.pid,
        "registered_time": agent.registered_at,
        **_total_members(agent.total),
        "used_resources": resources_json(Resources.sum(agent.used.values())),
        "offered_resources": resources_json(Resources.sum(agent.offered.values())),
        "active": agent.active,
        "deactivated": agent.deactivated,
        "version": agent.version,
        "capabilities": _capability_names(agent.capabilities),
    }
    if agent.reregistered_at:
        listed["reregistered_time"] = agent.reregistered_at
    if agent.drain:
        listed["drain_info"] = fragment(agent.drain)
    if agent.drain_started_at:
        listed["estimated_drain_start_time_seconds"] = agent.drain_started_at
    return listed


@lru_cache(CACHED_AGENT_SHAPES)
def _total_members(total: Resources) -> Json:
    return {
        "resources": resources_json(total),
        "reserved_resources": {role: resources_json(it) for role, it in by_reservation(total).items()},
        "unreserved_resources": resources_json(_unreserved(total)),
    }


@lru_cache(CACHED_AGENT_SHAPES)
def _capability_names(capabilities: frozenset[int]) -> list[str]:
    return [name for name, it in pb.AgentInfo.Capability.Type.items() if it and it in capabilities]


def _agent(agent: AgentListing) -> bytes:
    agent.legacy_json = agent.legacy_json or _encode(_agent_members(agent))
    return agent.legacy_json


def _agent_in_full(agent: AgentListing) -> Pieces:
    yield _agent(agent)[:-1]
    reserved = (chain([_encode(role), b":"], _in_full({None: it})) for role, it in by_reservation(agent.total).items())
    more = json_object(
        {},
        reserved_resources_full=joined(b"{}", reserved),
        unreserved_resources_full=_in_full({None: _unreserved(agent.total)}),
        used_resources_full=_in_full(agent.used),
        offered_resources_full=_in_full(agent.offered),
    )
    yield b"," + join_pieces([next(more)])[1:]
    yield from more


def _in_full(by_role: Mapping[Any, Resources]) -> Pieces:
    inner = renderer(pb.Resource.DESCRIPTOR)
    encoded = (data for role, resources in by_role.items() for data in encode_recurring(resources, role, Format.BOTH))
    return json_list(bytes(inner.fragments[it]) if len(it) <= PIECE_BYTES else inner.pieces(it) for it in encoded)


def _unreserved(total: Resources) -> Resources:
    return total.filter(lambda kind: not kind.reserved)


def _recovered(snapshot: Snapshot, only: str | None = None) -> Pieces:
    infos = map(pb.AgentInfo.FromString, snapshot.recovered_agents)
    return json_list(_encode(agent_info_json(info)) for info in infos if only in (None, info.id.value))


def _framework_summary(framework: FrameworkListing) -> Json:
    info = framework.info
    return {
        "id": info.id.value,
        "name": info.name,
        **({"pid": framework.pid} if framework.pid else {}),
        "used_resources": resources_json(Resources.sum(framework.used.values())),
        "offered_resources": resources_json(Resources.sum(offer.resources for offer in framework.offers)),
        "capabilities": [Capability.Type.Name(it.type) for it in info.capabilities],
        "hostname": info.hostname,
        "webui_url": info.webui_url,
        "active": framework.active,
        "connected": framework.connected,
        "recovered": framework.recovered,
    }


def _framework(framework: FrameworkListing) -> Pieces:
    info = framework.info
    held = Resources.sum([*framework.used.values(), *(offer.resources for offer in framework.offers)])
    listed = _framework_summary(framework) | {
        "resources": resources_json(held),
        "user": info.user,
        "failover_timeout": info.failover_timeout,
        "checkpoint": info.checkpoint,
        "registered_time": framework.registered_at,
        "unregistered_time": framework.unregistered_at,
        "offer_constraints": renderer(OfferConstraints.DESCRIPTOR).members(framework.offer_constraints),
    }
    listed |= {"roles": info.roles[:]} if Capability.MULTI_ROLE in capabilities_of(info) else {"role": info.role}
    if info.HasField("principal"):
        listed["principal"] = info.principal
    if info.HasField("labels"):
        listed["labels"] = labels_json(info.labels.SerializeToString())
    if framework.reregistered_at != framework.registered_at:
        listed["reregistered_time"] = framework.reregistered_at
    return json_object(
        listed,
        tasks=_task_list(framework.tasks),
        unreachable_tasks=_task_list(framework.unreachable_tasks),
        completed_tasks=_task_list(framework.completed_tasks),
        offers=json_list(map(_offer, framework.offers)),
        executors=json_list(_executor(it, framework.shows_commands) for it in framework.executors),
    )


def _task_list(listings: list[TaskListing]) -> Pieces:
    starts = range(0, len(listings), ITEMS_PER_PIECE)
    return json_list(_some_tasks(listings[start : start + ITEMS_PER_PIECE]) for start in starts)


def _some_tasks(listings: list[TaskListing]) -> Pieces:
    """Yield the tasks with commas between them. If the JSON of all is cached, they are joined only as they are sent."""
    if all(known := list(map(_legacy_json, listings))) and sum(map(len, known)) <= JOINED_BYTES:
        yield b",".join(known)
    else:
        yield from joined(b"", map(_task, listings))


def _task(listing: TaskListing) -> bytes:
    listing.legacy_json = listing.legacy_json or task_json(listing.encoded)
    return listing.legacy_json


def _offer(offer: Offer) -> bytes:
    return _encode(
        {
            "id": ids.text(offer.owner),
            "framework_id": ids.text(offer.framework.id),
            "allocation_info": {"role": offer.role},
            "slave_id": ids.text(offer.agent.id),
            "resources": resources_json(offer.resources),
        }
    )


def _executor(executor: Executor, shows_command: bool) -> Pieces:
    """Render an executor. Its environment may be very large, so that is rendered first, in pieces."""
    info, environment = pb.ExecutorInfo.FromString(shown_executor(executor.spec.encoded, shows_command)), []
    if info.command.HasField("environment"):
        for piece in renderer(pb.Environment.DESCRIPTOR).pieces(info.command.environment.SerializeToString()):
            environment.append(piece)
            yield None
        info.command.environment.Clear()
    listed: Json = executor_json(info) | {"slave_id": ids.text(executor.agent.id)}
    if environment:
        listed["command"]["environment"] = msgspec.Raw(join_pieces(environment))
    yield _encode(listed)


def state_summary(master: Master, about: Mapping[str, object]) -> Pieces:
    snapshot = yield from take_snapshot(master)
    states: defaultdict[bytes, Counter[int]] = defaultdict(Counter)  # By the ID of an agent or a framework.
    partners: defaultdict[bytes, dict[bytes, None]] = defaultdict(dict)
    for framework in snapshot.frameworks:
        for batch in batches(_all_tasks(framework)):
            for task in (views.Task.FromString(listing.encoded) for listing in batch):
                agent_id, framework_id, state = task.agent_id, task.framework_id, task.state
                states[agent_id][state] += 1
                states[framework_id][state] += 1
                partners[agent_id][framework_id] = partners[framework_id][agent_id] = None
            yield None

    def with_counts(members: Mapping[str, object], key: bytes, partner_list: str) -> bytes:
        counts = {TASK_STATE_NAMES[state]: states[key][state] for state in _SUMMARIZED}
        return msgspec.json.encode({**members, **counts, partner_list: list(map(ids.text, partners[key]))})

    yield from json_object(
        about,
        slaves=json_list(with_counts(_agent_members(it), it.id, "framework_ids") for it in snapshot.agents),
        frameworks=json_list(
            with_counts(_framework_summary(it), it.info.id.SerializeToString(), "slave_ids")
            for it in snapshot.frameworks
        ),
    )


def tasks(master: Master, query: Mapping[str, str]) -> Pieces:
    """Render /tasks, ordered by the time of each task's first status. A task without one counts as the oldest."""
    snapshot = yield from take_snapshot(master)
    limit, offset = _integer(query, "limit", DEFAULT_TASK_LIMIT), max(_integer(query, "offset", 0), 0)
    end = None if limit < 0 else offset + limit
    framework_id, is_ascending = query.get("framework_id"), query.get("order") == "asc"
    wanted_id = ids.encode(query["task_id"]) if "task_id" in query else None
    chosen: list[tuple[float, int, TaskListing]] = []
    places = count()
    for framework in (*snapshot.frameworks, *snapshot.completed_frameworks):
        for batch in batches(_all_tasks(framework) if framework_id in (None, framework.info.id.value) else ()):
            for listing in batch:
                task = views.Task.FromString(listing.encoded)
                if wanted_id in (None, task.task_id):
                    first = views.TaskStatus.FromString(task.statuses[0]).timestamp if task.statuses else 0.0
                    chosen.append((first if is_ascending else -first, next(places), listing))
            if end is not None and len(chosen) > 2 * end + SORTED_AT_ONCE:
                chosen = sorted(chosen)[:end]
            yield None
    yield from json_object({}, tasks=_task_list([listing for _, _, listing in sorted(chosen)[offset:end]]))


def _integer(query: Mapping[str, str], name: str, default: int) -> int:
    """As in Mesos, a parameter that is not a number is ignored."""
    return int(query[name]) if re.fullmatch(r"-?[0-9]{1,18}", query.get(name, "")) else default


def _all_tasks(framework: FrameworkListing) -> list[TaskListing]:
    return framework.tasks + framework.unreachable_tasks + framework.completed_tasks
