"""The legacy endpoints that scan every task: /state-summary and /tasks."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import msgspec

from offerd.master.state.master import Master
from offerd.master.state.records import TaskListing
from offerd.master.views.legacy import agent_members, framework_summary, task_list
from offerd.master.views.listings import FrameworkListing
from offerd.master.views.snapshot import take_snapshot
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire import ids
from offerd.wire.json.pieces import batches, json_list, json_object
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.steps import Pieces

SORTED_AT_ONCE = 4096

_SUMMARIZED = [
    state
    for state in TASK_STATE_NAMES
    if state not in (pb.TASK_DROPPED, pb.TASK_GONE, pb.TASK_GONE_BY_OPERATOR, pb.TASK_UNKNOWN)
]


@dataclass(frozen=True)
class TaskQuery:
    limit: int | None
    offset: int
    ascending: bool
    framework_id: str | None
    task_id: str | None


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
        slaves=json_list(with_counts(agent_members(it), it.id, "framework_ids") for it in snapshot.agents),
        frameworks=json_list(
            with_counts(framework_summary(it), it.info.id.SerializeToString(), "slave_ids")
            for it in snapshot.frameworks
        ),
    )


def tasks(master: Master, query: TaskQuery) -> Pieces:
    """Render /tasks, ordered by the time of each task's first status. A task without one counts as the oldest."""
    snapshot = yield from take_snapshot(master)
    end = None if query.limit is None else query.offset + query.limit
    wanted_id = None if query.task_id is None else ids.encode(query.task_id)
    chosen: list[tuple[float, int, TaskListing]] = []
    places = count()
    for framework in (*snapshot.frameworks, *snapshot.completed_frameworks):
        for batch in batches(_all_tasks(framework) if query.framework_id in (None, framework.info.id.value) else ()):
            for listing in batch:
                task = views.Task.FromString(listing.encoded)
                if wanted_id in (None, task.task_id):
                    first = views.TaskStatus.FromString(task.statuses[0]).timestamp if task.statuses else 0.0
                    chosen.append((first if query.ascending else -first, next(places), listing))
            if end is not None and len(chosen) > 2 * end + SORTED_AT_ONCE:
                chosen = sorted(chosen)[:end]
            yield None
    yield from json_object({}, tasks=task_list(listing for _, _, listing in sorted(chosen)[query.offset : end]))


def _all_tasks(framework: FrameworkListing) -> list[TaskListing]:
    return framework.tasks + framework.unreachable_tasks + framework.completed_tasks
