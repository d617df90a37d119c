"""The cluster as a whole: its totals, and its use over time."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import msgspec

from offerd.master.state.master import Master
from offerd.master.views.paged.agents import count_by_state
from offerd.master.views.paged.frameworks import state_of, task_counts
from offerd.master.views.paged.waiting import waiting_requests
from offerd.model.legacy_json import quantities_json
from offerd.model.listings.query import Query
from offerd.wire.json.pieces import batches, json_list, json_object
from offerd.wire.steps import Pieces

SAMPLE_SECONDS = 5
SAMPLES_KEPT = 720  # An hour of samples, and a day of their means.
SAMPLES_IN_A_MEAN = 24
MAX_RESOURCES = 16  # Agents may make up any number of names.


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


class Sample(NamedTuple):
    time: float
    tasks: float
    resources: dict[str, Sequence[float]]  # Used, offered and total.


class UsageHistory:
    """Samples the cluster's use. The samples are kept in memory, so they start anew with each leader."""

    def __init__(self, master: Master) -> None:
        self._master = master
        self._samples: deque[Sample] = deque(maxlen=SAMPLES_KEPT)
        self._means: deque[Sample] = deque(maxlen=SAMPLES_KEPT)
        self._taken = 0
        self._record()

    def since(self, seconds: float) -> Pieces:
        """Render the samples of the last `seconds`, and one of the present."""
        now, is_short = sample(self._master), seconds <= SAMPLES_KEPT * SAMPLE_SECONDS
        kept = self._samples if is_short or len(self._means) < SAMPLES_IN_A_MEAN else self._means
        samples = [*(it for it in kept if it.time >= now.time - seconds), now]
        return json_object({}, samples=json_list(msgspec.json.encode(it._asdict()) for it in samples))

    def _record(self) -> None:
        samples = self._samples
        samples.append(sample(self._master))
        self._taken += 1
        if self._taken % SAMPLES_IN_A_MEAN == 0:
            self._means.append(_mean([samples[index] for index in range(-SAMPLES_IN_A_MEAN, 0)]))
        self._master.clock.call_later(SAMPLE_SECONDS, self._record)


def sample(master: Master) -> Sample:
    """Measure the whole cluster, from sums that the allocator keeps anyway."""
    totals = master.allocator.totals()
    used, offered, total = map(quantities_json, (totals.used, totals.offered, totals.total))
    names = list(total)[:MAX_RESOURCES]
    return Sample(
        time=master.clock.time(),
        tasks=sum(map(len, map(attrgetter("tasks"), master.frameworks.values()))),
        resources={name: (used.get(name, 0), offered.get(name, 0), total[name]) for name in names},
    )


def _mean(samples: Sequence[Sample]) -> Sample:
    def mean(values: Sequence[float]) -> float:
        return round(sum(values) / len(samples), 3)

    resources: dict[str, Sequence[float]] = {
        name: tuple(map(mean, zip(*(it.resources[name] for it in samples if name in it.resources), strict=True)))
        for name in samples[-1].resources
    }
    return Sample(samples[-1].time, mean([it.tasks for it in samples]), resources)
