"""How much of the cluster was in use over the last day, for the dashboard's charts."""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import msgspec

from offerd.master.state.master import Master
from offerd.model.legacy_json import quantities_json
from offerd.wire.json.pieces import json_list, json_object
from offerd.wire.steps import Pieces

SAMPLE_SECONDS = 5
SAMPLES_KEPT = 720  # An hour of samples, and a day of their means.
SAMPLES_IN_A_MEAN = 24
MAX_RESOURCES = 16  # Agents may make up any number of names.


class _Sample(NamedTuple):
    time: float
    tasks: float
    resources: dict[str, Sequence[float]]  # Used, offered and total.


class Timeline:
    """Samples the cluster's use. The samples are kept in memory, so they start anew with each leader."""

    def __init__(self, master: Master) -> None:
        self._master = master
        self._samples: deque[_Sample] = deque(maxlen=SAMPLES_KEPT)
        self._means: deque[_Sample] = deque(maxlen=SAMPLES_KEPT)
        self._taken = 0
        self._record()

    def since(self, seconds: float) -> Pieces:
        """Render the samples of the last `seconds`, and one of the present."""
        now, is_short = _sample(self._master), seconds <= SAMPLES_KEPT * SAMPLE_SECONDS
        kept = self._samples if is_short or len(self._means) < SAMPLES_IN_A_MEAN else self._means
        samples = [*(it for it in kept if it.time >= now.time - seconds), now]
        return json_object({}, samples=json_list(msgspec.json.encode(it._asdict()) for it in samples))

    def _record(self) -> None:
        samples = self._samples
        samples.append(_sample(self._master))
        self._taken += 1
        if self._taken % SAMPLES_IN_A_MEAN == 0:
            self._means.append(_mean([samples[index] for index in range(-SAMPLES_IN_A_MEAN, 0)]))
        self._master.clock.call_later(SAMPLE_SECONDS, self._record)


def _sample(master: Master) -> _Sample:
    """Measure the whole cluster, from sums that the allocator keeps anyway."""
    totals = master.allocator.totals()
    used, offered, total = map(quantities_json, (totals.used, totals.offered, totals.total))
    names = list(total)[:MAX_RESOURCES]
    return _Sample(
        time=master.clock.time(),
        tasks=sum(map(len, map(attrgetter("tasks"), master.frameworks.values()))),
        resources={name: (used.get(name, 0), offered.get(name, 0), total[name]) for name in names},
    )


def _mean(samples: Sequence[_Sample]) -> _Sample:
    def mean(values: Sequence[float]) -> float:
        return round(sum(values) / len(samples), 3)

    resources: dict[str, Sequence[float]] = {
        name: tuple(map(mean, zip(*(it.resources[name] for it in samples if name in it.resources), strict=True)))
        for name in samples[-1].resources
    }
    return _Sample(samples[-1].time, mean([it.tasks for it in samples]), resources)
