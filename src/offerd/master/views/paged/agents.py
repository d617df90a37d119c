"""Agents: a page of them, one in full, and a map of all."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import msgspec

from offerd.master.state.master import Master
from offerd.master.state.records import Agent, AgentListing
from offerd.master.views.paged.drains import drain_blockers
from offerd.master.views.paged.frameworks import live_frameworks
from offerd.master.views.paged.holds import holds_on
from offerd.master.views.paged.losses import loss_of
from offerd.master.views.paging import best_matches, gather, page
from offerd.master.views.restricted import RestrictedMaster
from offerd.master.views.snapshot import current_listing
from offerd.model.constraints import Facts, selector_name
from offerd.model.errors import InvalidError, NotFoundError
from offerd.model.identifiers import natural_key
from offerd.model.legacy_json import Json, attributes_json, by_reservation, quantities_json, resources_json
from offerd.model.listings.query import AGENT_STATE_WORDS, Query
from offerd.model.listings.records import DEPARTED_STATES, AgentRecord, as_json
from offerd.model.listings.reservations import reservations_of, volumes_of
from offerd.model.resources.algebra import NOTHING, Quantities, Resources, to_float
from offerd.model.services import address_of
from offerd.wire import ids
from offerd.wire.json.pieces import json_list, json_object
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.registry_pb2 import AgentLoss
from offerd.wire.steps import Pieces, Steps

# For `sort=state`: the agents that need an operator come first, and of those the latest to be lost.
_URGENCY = (
    "unreachable",
    "disconnected",
    "recovering",
    "draining",
    "gone",
    "removed",
    "drained",
    "deactivated",
    "active",
)


class _Entry(NamedTuple):
    """An agent in a list. One that has no record has its stored `info`, unless an import brought only its ID."""

    id: bytes
    hostname: str
    state: str
    record: Agent | None = None
    info: pb.AgentInfo | None = None
    loss: AgentLoss | None = None


def agents(master: Master, query: Query) -> Pieces:
    entries = yield from _select(master, query)
    if query.sort == "state":
        entries.sort(key=lambda it: (_URGENCY.index(it.state), -it.loss.timestamp.nanoseconds if it.loss else 0))
    elif query.sort not in ("", "hostname"):
        if query.sort not in (names := ["hostname", "state", "tasks", *master.allocator.totals().total]) and entries:
            raise InvalidError(f"Cannot sort by {query.sort!r}. Choose from: {', '.join(names)}")
        keyed = []
        for entry in entries:
            keyed.append((_load(master, entry, query.sort), entry))
            yield None
        entries = list(map(itemgetter(1), sorted(keyed, key=itemgetter(0), reverse=True)))
    yield from page("agents", len(entries), (_row(master, it, _listing(master, it)) for it in query.cut(entries)))


def agent(master: Master, query: Query) -> Pieces:
    if not (entries := (yield from _select(master, Query(id=query.id, left_within=query.left_within)))):
        raise NotFoundError(f"There is no agent {ids.text(query.id)!r} in the cluster now.")
    entry = entries[0]
    holds = yield from holds_on(master, filter(None, [entry.record]))
    listing = _listing(master, entry)
    row, domain = _row(master, entry, listing), _info(entry).domain.fault_domain
    total, used = (listing.total, listing.used) if listing else (NOTHING, {})
    holdings = row.id, row.hostname, total, Resources.sum(used.values())
    details = {
        "reserved": _by_role(by_reservation(total)),
        "used_by_role": _by_role(used),
        "ports": resources_json(total).get("ports"),
        "region": domain.region.name or None,
        "zone": domain.zone.name or None,
        "maintenance": _window(entry.record.window) if entry.record and entry.record.window is not None else None,
        "reservations": reservations_of(*holdings),
        "volumes": volumes_of(*holdings),
        "holds": holds,
    }
    yield from json_object(as_json(row, **details))


def agent_map(master: Master, query: Query, resource: str, group: str) -> Pieces:
    """List every matching agent briefly: its amounts of one resource, and its value of the attribute `group`."""
    entries = yield from _select(master, query)
    holds = yield from holds_on(master, [it.record for it in entries if it.record])
    attributes: dict[str, None] = {}

    def cell(entry: _Entry) -> bytes:
        listing, facts = _listing(master, entry), _attributes(entry)
        attributes.update(dict.fromkeys(facts))
        held = ([listing.total], listing.used.values(), listing.offered.values()) if listing else ([], [], [])
        amounts = [to_float(_amount(parts, resource)) for parts in held]
        return msgspec.json.encode([ids.text(entry.id), entry.hostname, entry.state, facts.get(group), *amounts])

    columns = ["id", "hostname", "state", "group", "total", "used", "offered"]
    cells, names = json_list(map(cell, entries)), json_list(map(msgspec.json.encode, _sorted_when_read(attributes)))
    members = {"columns": columns, "resources": quantities_json(master.allocator.totals().total), "holds": holds}
    yield from json_object(members, agents=cells, attributes=names)


def count_by_state(master: Master) -> Steps[Counter[str]]:
    counts = Counter((yield from gather(list(master.agents.values()), partial(map, _state))))
    return counts + Counter(recovering=len(master.agents.recovered), unreachable=len(master.registry.unreachable))


def _sorted_when_read(names: Iterable[str]) -> Iterable[str]:
    """Sort the names only when they are first read, by which time the caller has collected them all."""
    yield from sorted(names)


def _select(master: Master, query: Query) -> Steps[list[_Entry]]:
    """The agents that match the query, ordered by hostname."""
    states, users = query.states(AGENT_STATE_WORDS), {it.id for it in live_frameworks(master, query) if query.user}

    def passes(entry: _Entry) -> bool:
        return (
            entry.state in states
            and (entry.state not in DEPARTED_STATES or _lists_departed(master, entry, query))
            and (not query.user or _has_work_of(entry, users, query))
            and (not query.search or query.finds_agent(ids.text(entry.id), entry.hostname, _attributes(entry)))
        )

    registry = master.registry
    has_departed = query.left_within or (query.state and states.intersection(DEPARTED_STATES))
    departed = [*registry.gone, *registry.losses] if has_departed and not query.id else []
    keys = [query.id] if query.id else list(dict.fromkeys([*registry.agents, *registry.unreachable, *departed]))
    entries = yield from gather(keys, lambda batch: (it for key in batch if (it := _entry(master, key)) and passes(it)))
    if query.match:
        (entries,) = yield from best_matches([entries], lambda it: query.rank(ids.text(it.id), it.hostname))
    keyed = yield from gather(entries, lambda batch: [(natural_key(it.hostname), it) for it in batch])
    return list(map(itemgetter(1), sorted(keyed, key=itemgetter(0))))


def _entry(master: Master, key: bytes) -> _Entry | None:
    registry = master.registry
    loss = registry.losses.get(key)
    if key in registry.agents:
        if record := master.agents.get(key):
            return _Entry(key, record.hostname, _state(record), record, loss=loss)
        info = registry.agents[key]
        return _Entry(key, info.hostname, "recovering", None, info, loss)
    state = "unreachable" if key in registry.unreachable else "gone" if key in registry.gone else "removed"
    if loss:
        return _Entry(key, loss.info.hostname, state, None, loss.info, loss)
    return None if state == "removed" else _Entry(key, "", state)


def _lists_departed(master: Master, entry: _Entry, query: Query) -> bool:
    if not query.left_within:
        return bool(query.state)
    left = master.registry.gone.get(entry.id) or (entry.loss or AgentLoss()).timestamp
    return master.clock.time() - left.nanoseconds / 1e9 <= query.left_within


def _has_work_of(entry: _Entry, framework_ids: set[bytes], query: Query) -> bool:
    """Whether the query's user has tasks on the agent, or had when it was lost. `framework_ids` are hers."""
    if entry.record and any(framework_id in framework_ids for framework_id, _ in entry.record.tasks):
        return True
    lost_work = entry.loss.work if entry.loss else ()
    return any(query.has_user(it.framework.principal, it.framework.user) for it in lost_work)


def _state(record: Agent) -> str:
    if not record.connected:
        return "disconnected"
    if record.drain:
        return "draining" if record.drain.state == pb.DRAINING else "drained"
    return "deactivated" if record.deactivated else "active"


def _listing(master: Master, entry: _Entry) -> AgentListing | None:
    if (record := entry.record) is None or record.removed:
        return None
    listing = current_listing(master, record)
    return master.visible_agent(listing) if isinstance(master, RestrictedMaster) else listing


def _info(entry: _Entry) -> pb.AgentInfo:
    """Its resources may be those of hidden roles, so they are not to be shown."""
    return pb.AgentInfo.FromString(entry.record.encoded_info) if entry.record else entry.info or pb.AgentInfo()


def _attributes(entry: _Entry) -> dict[str, str]:
    facts = record.account.facts if (record := entry.record) and not record.removed else Facts.of(_info(entry))
    attributes = {selector_name(name): value for name, value in facts.values.items()}
    del attributes["hostname"]
    return attributes


def _load(master: Master, entry: _Entry, name: str) -> float:
    if name == "tasks":
        return len(entry.record.tasks) if entry.record else 0
    listing = _listing(master, entry)
    return _amount(listing.used.values(), name) / (_amount([listing.total], name) or 1) if listing else 0


def _amount(parts: Iterable[Resources], name: str) -> int:
    return sum([part.quantities.get(name, 0) for part in parts])


def _row(master: Master, entry: _Entry, listing: AgentListing | None) -> AgentRecord:
    row = partial(
        AgentRecord,
        id=ids.text(entry.id),
        hostname=entry.hostname,
        state=entry.state,
        offerd_version=(entry.record or entry.loss or AgentLoss()).offerd_version or None,
        attributes=attributes_json(_info(entry).attributes),
        loss=loss_of(master, entry.id, entry.loss),
    )
    if entry.record is None or listing is None:
        return row(url=None, version=None, total={}, used={}, offered={}, tasks=0, registered=None)
    return row(
        url=f"{master.settings.agent_scheme}://{address_of(listing.pid)}",
        version=listing.version,
        total=quantities_json(listing.total.quantities),
        used=quantities_json(_sum(listing.used)),
        offered=quantities_json(_sum(listing.offered)),
        tasks=len(entry.record.tasks),
        registered=listing.registered_at,
        waiting_for=drain_blockers(master, entry.record),
    )


def _sum(by_role: Mapping[str, Resources]) -> Quantities:
    return Resources.sum(by_role.values()).quantities


def _by_role(held: Mapping[str, Resources]) -> Json:
    return {role: quantities_json(held[role].quantities) for role in sorted(held)}


def _window(encoded: bytes) -> Json:
    window = pb.Unavailability.FromString(encoded)
    seconds = window.duration.nanoseconds / 1e9 if window.HasField("duration") else None
    return {"start": window.start.nanoseconds / 1e9, "seconds": seconds}
