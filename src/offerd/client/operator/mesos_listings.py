"""The listings that offerd's master serves under /offerd/, made from the whole state of an Apache Mesos master."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from offerd.client.connection.master import MasterConnection
from offerd.client.operator.state_records import StateRecords
from offerd.model.errors import NotFoundError
from offerd.model.identifiers import natural_key
from offerd.model.listings.query import AGENT_STATE_WORDS, FRAMEWORK_STATE_WORDS, TASK_STATE_WORDS, Query, depth_first
from offerd.model.listings.records import AgentDetail, Amounts, FrameworkDetail, RoleRecord, TaskDetail
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire import ids
from offerd.wire.proto.master_pb2 import Call
from offerd.wire.text import mend_text

T = TypeVar("T")


async def read(master: MasterConnection, name: str, fields: Mapping[str, str | int]) -> object:
    query = Query.of({key: str(value) for key, value in fields.items()})
    state = mend_text((await master.call(Call(type=Call.GET_STATE))).get_state)
    if not state.HasField("get_agents"):  # An agent answers the same call.
        raise NotFoundError(f"The state of {(await master.leader.url()).authority} has no list of agents")
    records = StateRecords(state, master.login.scheme)
    if name == "roles":
        roles = _roles((await master.get("/master/roles"))["roles"], records, query)
        return {"total": len(roles), name: query.cut(roles)}
    rows = _LISTS[name.removesuffix("s")](records, query)
    if name.endswith("s"):
        return {"total": len(rows), name: query.cut(rows)}
    if found := next((row for row in rows if ids.encode(row.id) == query.id), None):
        return found
    raise NotFoundError(f"There is no {name} {fields['id']!r}.")


def _tasks(records: StateRecords, query: Query) -> list[TaskDetail]:
    states = {TASK_STATE_NAMES[state] for state in query.states(TASK_STATE_WORDS)}
    rows = (
        it
        for it in records.take_tasks()
        if it.state in states
        and query.framework in (b"", ids.encode(it.framework_id))
        and query.agent in (b"", ids.encode(it.agent_id))
        and query.has_role(it.role)
        and query.finds(it.id, it.name)
    )
    return _best(rows, query, lambda it: (it.id, it.name))


def _agents(records: StateRecords, query: Query) -> list[AgentDetail]:
    states = query.states(AGENT_STATE_WORDS)
    rows = (
        it
        for it in sorted(records.agents.values(), key=lambda it: natural_key(it.hostname))
        if it.state in states and query.finds_agent(it.id, it.hostname, it.attributes)
    )
    return _best(rows, query, lambda it: (it.id, it.hostname))


def _frameworks(records: StateRecords, query: Query) -> list[FrameworkDetail]:
    states = query.states(FRAMEWORK_STATE_WORDS)
    rows = (
        it
        for it in sorted(records.frameworks.values(), key=lambda it: (it.state == "completed", -(it.registered or 0)))
        if it.state in states and (not query.role or any(map(query.has_role, it.roles))) and query.finds(it.id, it.name)
    )
    return _best(rows, query, lambda it: (it.id, it.name))


def _roles(listed: list[dict[str, Any]], records: StateRecords, query: Query) -> list[RoleRecord]:
    return [
        RoleRecord(
            name=role["name"],
            weight=role["weight"],
            guarantee=role["quota"].get("guarantee", {}),
            limit=role["quota"].get("limit", {}),
            consumed=_scalars(role["quota"].get("consumed", {}), records),
            used=_scalars(role["allocated"], records),
            offered=_scalars(role["offered"], records),
            reserved=_scalars(role["reserved"], records),
            share=records.share_of(_scalars(role["resources"], records)),
            frameworks=len(role["frameworks"]),
        )
        for role in sorted(listed, key=lambda role: depth_first(role["name"]))
        if query.has_role(role["name"]) and query.finds(role["name"])
    ]


def _scalars(amounts: Mapping[str, Any], records: StateRecords) -> Amounts:
    """Keep only the cluster's scalar resources, since Mesos also counts ports in a role's amounts."""
    return {name: amount for name, amount in amounts.items() if amount and name in records.cluster}


def _best(rows: Iterable[T], query: Query, names: Callable[[T], tuple[str, str]]) -> list[T]:
    if not query.match:
        return list(rows)
    ranked = [(query.rank(*names(row)), row) for row in rows]
    best = max([1, *(rank for rank, _ in ranked)])
    return [row for rank, row in ranked if rank == best]


_LISTS: dict[str, Callable[[StateRecords, Query], list[Any]]] = {
    "task": _tasks,
    "agent": _agents,
    "framework": _frameworks,
}
