"""Agents: a page of them, one in full, and a map of all."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import NamedTuple

import msgspec

from offerd.master.state.master import Master
from offerd.master.state.records import Agent, AgentListing, Framework
from offerd.master.views.paged.frameworks import state_of
from offerd.master.views.paging import best_matches, gather, page
from offerd.master.views.restricted import RestrictedMaster
from offerd.master.views.snapshot import current_listing
from offerd.model.constraints import selector_name
from offerd.model.errors import InvalidError, NotFoundError
from offerd.model.legacy_json import Json, attributes_json, by_reservation, quantities_json, resources_json
from offerd.model.listings.query import AGENT_STATE_WORDS, Query
from offerd.model.listings.records import AgentRecord, DrainBlocker, as_json
from offerd.model.resources.algebra import Quantities, Resources, to_float
from offerd.model.services import address_of
from offerd.wire import ids
from offerd.wire.json.pieces import json_list, json_object
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Pieces, Steps


class _Entry(NamedTuple):
    """An agent in a list. A recovering or unreachable agent has no record, and an unreachable one no hostname."""

    id: bytes
    hostname: str
    state: str
    record: Agent | None = None


def agents(master: Master, query: Query) -> Pieces:
    entries = yield from _select(master, query)
    if query.sort not in ("", "hostname"):
        if query.sort not in (names := ["hostname", "tasks", *master.allocator.totals().total]) and entries:
            raise InvalidError(f"Cannot sort by {query.sort!r}. Choose from: {', '.join(names)}")
        keyed = []
        for entry in entries:
            keyed.append((_load(master, entry, query.sort), entry))
            yield None
        entries = list(map(itemgetter(1), sorted(keyed, key=itemgetter(0), reverse=True)))
    yield from page("agents", len(entries), (_row(master, it, _listing(master, it)) for it in query.cut(entries)))


def agent(master: Master, query: Query) -> Pieces:
    if not (entries := (yield from _entries(master, query.id))):
        raise NotFoundError(f"There is no agent {ids.text(query.id)!r} in the cluster now.")
    entry, listing = entries[0], _listing(master, entries[0])
    details: Json = {"reserved": {}, "used_by_role": {}} | dict.fromkeys(("ports", "region", "zone", "maintenance"))
    if entry.record and listing:
        domain = pb.AgentInfo.FromString(listing.encoded_info).domain.fault_domain
        details = {
            "reserved": _by_role(by_reservation(listing.total)),
            "used_by_role": _by_role(listing.used),
            "ports": resources_json(listing.total).get("ports"),
            "region": domain.region.name or None,
            "zone": domain.zone.name or None,
            "maintenance": None if entry.record.window is None else _window(entry.record.window),
        }
    yield from json_object(as_json(_row(master, entry, listing), **details))


def agent_map(master: Master, query: Query, resource: str, group: str) -> Pieces:
    """List every matching agent briefly: its amounts of one resource, and its value of the attribute `group`."""
    entries = yield from _select(master, query)
    attributes: dict[str, None] = {}

    def cell(entry: _Entry) -> bytes:
        listing, facts = _listing(master, entry), _attributes(entry)
        attributes.update(dict.fromkeys(facts))
        held = ([listing.total], listing.used.values(), listing.offered.values()) if listing else ([], [], [])
        amounts = [to_float(_amount(parts, resource)) for parts in held]
        return msgspec.json.encode([ids.text(entry.id), entry.hostname, entry.state, facts.get(group), *amounts])

    columns = ["id", "hostname", "state", "group", "total", "used", "offered"]
    cells, names = json_list(map(cell, entries)), json_list(map(msgspec.json.encode, _sorted_when_read(attributes)))
    resources = quantities_json(master.allocator.totals().total)
    yield from json_object({"columns": columns, "resources": resources}, agents=cells, attributes=names)


def count_by_state(master: Master) -> Steps[Counter[str]]:
    counts = Counter((yield from gather(list(master.agents.values()), partial(map, _state))))
    return counts + Counter(recovering=len(master.agents.recovered), unreachable=len(master.registry.unreachable))


def _sorted_when_read(names: Iterable[str]) -> Iterable[str]:
    """Sort the names only when they are first read, by which time the caller has collected them all."""
    yield from sorted(names)


def _select(master: Master, query: Query) -> Steps[list[_Entry]]:
    """The agents that match the query, ordered by hostname."""
    states = query.states(AGENT_STATE_WORDS)

    def passes(entry: _Entry) -> bool:
        if entry.state not in states:
            return False
        if not query.search:
            return True
        return query.finds(ids.text(entry.id), entry.hostname, *map(":".join, _attributes(entry).items()))

    entries = yield from gather((yield from _entries(master, query.id)), partial(filter, passes))
    if query.match:
        (entries,) = yield from best_matches([entries], lambda it: query.rank(ids.text(it.id), it.hostname))
    return sorted(entries, key=attrgetter("hostname"))


def _entries(master: Master, only: bytes) -> Steps[list[_Entry]]:
    registry, records = master.registry, master.agents
    unreachable = registry.unreachable.encoded

    def describe(keys: Sequence[bytes]) -> Iterable[_Entry]:
        for key in keys:
            if key in unreachable:
                yield _Entry(key, "", "unreachable")
            elif record := records.get(key):
                yield _Entry(key, record.hostname, _state(record), record)
            elif key in registry.agents:
                yield _Entry(key, registry.agents[key].hostname, "recovering")

    return gather([only] if only else [*registry.agents.encoded, *unreachable], describe)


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


def _attributes(entry: _Entry) -> dict[str, str]:
    if (record := entry.record) is None or record.removed:
        return {}
    facts = {selector_name(name): value for name, value in record.account.facts.values.items()}
    del facts["hostname"]
    return facts


def _load(master: Master, entry: _Entry, name: str) -> float:
    if name == "tasks":
        return len(entry.record.tasks) if entry.record else 0
    listing = _listing(master, entry)
    return _amount(listing.used.values(), name) / (_amount([listing.total], name) or 1) if listing else 0


def _amount(parts: Iterable[Resources], name: str) -> int:
    return sum([part.quantities.get(name, 0) for part in parts])


def _row(master: Master, entry: _Entry, listing: AgentListing | None) -> AgentRecord:
    row = partial(AgentRecord, id=ids.text(entry.id), hostname=entry.hostname, state=entry.state)
    if entry.record is None or listing is None:
        return row(url=None, version=None, attributes={}, total={}, used={}, offered={}, tasks=0, registered=None)
    return row(
        url=f"{master.settings.agent_scheme}://{address_of(listing.pid)}",
        version=listing.version,
        attributes=attributes_json(pb.AgentInfo.FromString(listing.encoded_info).attributes),
        total=quantities_json(listing.total.quantities),
        used=quantities_json(_sum(listing.used)),
        offered=quantities_json(_sum(listing.offered)),
        tasks=len(entry.record.tasks),
        registered=listing.registered_at,
        waiting_for=_waiting_for(master, entry.record),
    )


def _waiting_for(master: Master, record: Agent) -> list[DrainBlocker]:
    """The frameworks that hold up the agent's drain. Hidden and unknown ones share one entry, without an ID."""
    if record.drain is None or record.drain.state != pb.DRAINING:
        return []
    if record.id in master.registry.drain_notices and (moving := _with_notice(master, record)):
        return moving
    work = Counter((task.framework.id, task.allocation is None) for task in record.tasks.values())
    work.update((it.message.framework_id.SerializePartialToString(), True) for it in record.operations.values())
    counts: defaultdict[bytes | None, Counter[bool]] = defaultdict(Counter)
    for (framework_id, has_ended), count in work.items():
        if not (has_ended and record.drain.config.force):
            counts[framework_id if master.framework(framework_id) else None][has_ended] += count
    return [_blocker(None if key is None else master.framework(key), it[False], it[True]) for key, it in counts.items()]


def _with_notice(master: Master, record: Agent) -> list[DrainBlocker]:
    ends: defaultdict[Framework | None, list[float]] = defaultdict(list)
    for task, end in record.notices.items():
        if task.allocation and end > master.clock.time():
            ends[master.framework(task.framework.id)].append(end)
    return [_blocker(framework, len(it), 0, max(it)) for framework, it in ends.items()]


def _blocker(
    framework: Framework | None, running: int, unacknowledged: int, notice_ends: float | None = None
) -> DrainBlocker:
    return DrainBlocker(
        framework_id=ids.text(framework.id) if framework else None,
        framework_name=framework.info.name if framework else None,
        state=state_of(framework) if framework else None,
        running=running,
        unacknowledged=unacknowledged,
        expires=framework.expires_at if framework else None,
        notice_ends=notice_ends,
    )


def _sum(by_role: Mapping[str, Resources]) -> Quantities:
    return Resources.sum(by_role.values()).quantities


def _by_role(held: Mapping[str, Resources]) -> Json:
    return {role: quantities_json(held[role].quantities) for role in sorted(held)}


def _window(encoded: bytes) -> Json:
    window = pb.Unavailability.FromString(encoded)
    seconds = window.duration.nanoseconds / 1e9 if window.HasField("duration") else None
    return {"start": window.start.nanoseconds / 1e9, "seconds": seconds}
