"""Tasks: the live ones, newest first, and then those that have ended, latest first.

There is no index, which every launch would pay for. A framework keeps its tasks in order already, so a page is a merge
of those lists that parses only what it passes. Filters look at a task's record or its bytes before they parse it.
"""

import heapq
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from offerd.master.state.master import Master
from offerd.master.state.records import Dropped, Framework, Task, TaskListing
from offerd.master.views.paged.frameworks import sees_task_counts
from offerd.master.views.paged.losses import hostname_of
from offerd.master.views.paging import ITEMS_PER_STEP, best_matches, gather, keep, page
from offerd.master.views.restricted import RestrictedMaster
from offerd.model.errors import NotFoundError
from offerd.model.legacy_json import labels_json, quantities_json, resources_json
from offerd.model.listings.from_messages import task_detail, work_of
from offerd.model.listings.query import TASK_STATE_WORDS, Query
from offerd.model.listings.records import TaskRecord, as_json
from offerd.model.phrases import NO_TASK
from offerd.model.resources.decoding import decode_entry, from_entries
from offerd.model.services import address_of
from offerd.model.tasks import TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.wire import ids
from offerd.wire.json.pieces import json_object
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.steps import Pieces, Steps
from offerd.wire.text import mend_text


class _Group(NamedTuple):
    """Some tasks of one framework, oldest first."""

    framework: Framework
    has_ended: bool
    listings: Sequence[TaskListing]


def tasks(master: Master, query: Query) -> Pieces:
    groups = yield from _select(master, query)
    chosen = yield from _newest(groups, query.offset, query.limit)
    rows, dropped = (_row(master, *found) for found in chosen), (yield from _dropped(master, query))
    yield from page("tasks", sum(len(it.listings) for it in groups), rows, **dropped._asdict())


def task(master: Master, query: Query) -> Pieces:
    framework, listing = yield from find(master, query)
    record = _parse(listing)
    agent = master.agents.get(record.agent_id)
    detail = task_detail(
        mend_text(pb.Task.FromString(listing.encoded)),
        framework_name=framework.info.name,
        framework_user=framework.info.user,
        hostname=hostname_of(master, record.agent_id),
        agent_url=f"{master.settings.agent_scheme}://{address_of(agent.pid)}" if agent else None,
    )
    yield from json_object(as_json(detail, labels=labels_json(record.labels)))  # These omit a value that is not set.


def find(master: Master, query: Query) -> Steps[tuple[Framework, TaskListing]]:
    """Find the last task to have had the query's ID."""
    groups = yield from _select(master, Query(id=query.id, framework=query.framework))
    if not (newest := (yield from _newest(groups, 0, 1))):
        raise NotFoundError(f"{NO_TASK} {ids.text(query.id)!r}. Of those that have ended, only some are kept.")
    return newest[0]


def _frameworks(master: Master, query: Query) -> list[Framework]:
    if query.framework:
        chosen = [it] if (it := master.framework(query.framework)) else []
    else:
        chosen = [*master.frameworks.values(), *master.completed_frameworks.values()]
    return [it for it in chosen if query.has_user(it.info.principal, it.info.user)] if query.user else chosen


def _dropped(master: Master, query: Query) -> Steps[Dropped]:
    """Count the ended tasks that have been dropped. Only a query's framework, user and states narrow that down."""
    if not query.states(TASK_STATE_WORDS) & TERMINAL_TASK_STATES:
        return Dropped()
    dropped = Dropped() if query.framework or query.user else master.completed_frameworks.dropped_tasks
    for framework in (yield from keep(_frameworks(master, query), partial(sees_task_counts, master))):
        dropped = dropped.plus(framework.completed_tasks.dropped, framework.completed_tasks.dropped_failures)
    return dropped


def _select(master: Master, query: Query) -> Steps[list[_Group]]:
    states, groups = query.states(TASK_STATE_WORDS), []
    for framework in _frameworks(master, query):
        # Both are taken in one step, or a task that ends in between would be listed twice.
        records = _records(framework, query.id)
        ended = list(framework.completed_tasks) if states & TERMINAL_TASK_STATES else []
        live = yield from gather(records, partial(_live_listings, query, states))
        for test in _ended_task_filters(query, states):
            ended = yield from keep(ended, test)
        for has_ended, listings in ((False, live), (True, ended)):
            for test in _common_filters(master, framework, query):
                listings = yield from keep(listings, test)
            groups += [_Group(framework, has_ended, listings)] * bool(listings)
        yield None
    if not query.match:
        return groups
    matches = yield from best_matches([it.listings for it in groups], lambda it: query.rank(*_id_and_name(it)))
    return [group._replace(listings=listings) for group, listings in zip(groups, matches, strict=True) if listings]


def _records(framework: Framework, only: bytes) -> list[Task]:
    if only:
        return [table[only] for table in (framework.unreachable_tasks, framework.tasks) if only in table]
    return [*framework.unreachable_tasks.values(), *framework.shadowed_tasks, *framework.tasks.values()]


def _live_listings(query: Query, states: frozenset[int], records: Sequence[Task]) -> list[TaskListing]:
    if agent_id := query.agent:
        records = [it for it in records if it.agent.id == agent_id]
    if query.role:
        records = [
            it for it in records if query.has_role(it.allocation.role if it.allocation else _role(_parse(it.listing)))
        ]
    return [it.listing for it in records if it.state in states]


def _ended_task_filters(query: Query, states: frozenset[int]) -> list[Callable[[TaskListing], bool]]:
    """The filters of `_records` and `_live_listings`, for ended tasks, of which only the listing is left."""
    tests: list[Callable[[TaskListing], bool]] = []
    if query.id:
        tests.append(lambda it: it.encoded.find(query.id) >= 0 and _parse(it).task_id == query.id)
    if query.agent:
        tests.append(lambda it: it.encoded.find(query.agent) >= 0 and _parse(it).agent_id == query.agent)
    if not states >= TERMINAL_TASK_STATES:
        tests.append(lambda it: _parse(it).state in states)
    if query.role:
        tests.append(lambda it: query.has_role(_role(_parse(it))))
    return tests


def _common_filters(master: Master, framework: Framework, query: Query) -> list[Callable[[TaskListing], bool]]:
    tests: list[Callable[[TaskListing], bool]] = []
    match, search = query.match.encode(), query.search.encode()
    if match:
        tests.append(lambda it: it.encoded.find(match) >= 0)  # Several times as fast as `in`.
    if search and search.isascii():  # `bytes.lower` handles only ASCII.
        tests.append(lambda it: it.encoded.lower().find(search) >= 0)
    if search:
        tests.append(lambda it: query.finds(*_id_and_name(it)))
    if isinstance(master, RestrictedMaster) and not master.permits.allow_all("view_tasks"):
        tests.append(lambda it: master.sees_tasks_of(framework.info, it.user))
    return tests


def _newest(groups: Sequence[_Group], skipped: int, count: int) -> Steps[list[tuple[Framework, TaskListing]]]:
    def entry(number: int, index: int) -> tuple[bool, float, int, int]:
        group = groups[number]
        statuses = _parse(group.listings[index]).statuses
        time = views.TaskStatus.FromString(statuses[-1 if group.has_ended else 0]).timestamp if statuses else inf
        return group.has_ended, -time, -number, index

    heap = yield from gather(range(len(groups)), lambda batch: [entry(n, len(groups[n].listings) - 1) for n in batch])
    heapq.heapify(heap)
    chosen: list[tuple[Framework, TaskListing]] = []
    while heap and len(chosen) < count:
        _, _, negated, index = heapq.heappop(heap)
        if (skipped := skipped - 1) < 0:
            chosen.append((groups[-negated].framework, groups[-negated].listings[index]))
        if index:
            heapq.heappush(heap, entry(-negated, index - 1))
        if skipped % ITEMS_PER_STEP == 0:
            yield None
    return chosen


def _row(master: Master, framework: Framework, listing: TaskListing) -> TaskRecord:
    record = _parse(listing)
    task_id, name = _id_and_name(listing)
    statuses, resources = record.statuses, from_entries(map(decode_entry, record.resources))
    first, last = (views.TaskStatus.FromString(statuses[it] if statuses else b"") for it in (0, -1))
    return TaskRecord(
        id=task_id,
        name=name,
        state=TASK_STATE_NAMES[record.state],
        framework_id=ids.text(framework.id),
        framework_name=framework.info.name,
        agent_id=ids.text(record.agent_id),
        hostname=hostname_of(master, record.agent_id),
        role=_role(record),
        user=record.user.decode(errors="replace") or framework.info.user,
        resources=quantities_json(resources.quantities),
        started=first.timestamp or None,
        updated=last.timestamp or None,
        healthy=last.healthy if last.HasField("healthy") else None,
        message=mend_text(last).message,
        ports=resources_json(resources).get("ports") if resources.members else None,
        **work_of(ids.text(framework.id), task_id, name),
    )


def _parse(listing: TaskListing) -> views.Task:
    return views.Task.FromString(listing.encoded)


def _id_and_name(listing: TaskListing) -> tuple[str, str]:
    record = _parse(listing)
    return ids.text(record.task_id), record.name.decode(errors="replace")


def _role(record: views.Task) -> str:
    return (decode_entry(record.resources[0]).allocated_to or "") if record.resources else ""
