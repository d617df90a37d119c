"""The cluster as a whole: its totals, and counts of its agents, frameworks and tasks."""

from collections import Counter
from collections.abc import Mapping

from offerd.master.state.master import Master
from offerd.master.views.paged.agents import count_by_state
from offerd.master.views.paged.frameworks import state_of, task_counts
from offerd.master.views.paged.waiting import waiting_requests
from offerd.model.legacy_json import quantities_json
from offerd.model.listings.query import Query
from offerd.wire.json.pieces import batches, json_object
from offerd.wire.steps import Pieces


def overview(master: Master, about: Mapping[str, object]) -> Pieces:
    """`about` holds what only the daemon knows. Ended tasks are counted while their framework is listed."""
    frameworks, tasks, offers = Counter[str](), Counter[str](), 0
    for batch in batches([*master.frameworks.values(), *master.completed_frameworks.values()]):
        for framework in batch:
            frameworks[state_of(framework)] += 1
            tasks.update(dict(task_counts(master, framework)))
            offers += len(framework.account.offers)
        yield None
    agents = yield from count_by_state(master)
    requests = yield from waiting_requests(master, Query())
    totals = master.allocator.totals()
    members = {
        **about,
        "hostname": master.info.hostname,
        "elected": master.started_at,
        "time": master.clock.time(),
        "total": quantities_json(totals.total),
        "used": quantities_json(totals.used),
        "offered": quantities_json(totals.offered),
        "agents": dict(agents),
        "frameworks": dict(frameworks),
        "tasks": dict(tasks),
        "offers": offers,
        "requests": len(requests),
    }
    yield from json_object(members)
