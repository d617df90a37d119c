"""What a daemon counts and times. Each sample has a name for Mesos's tools, for Prometheus, or for both."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

from offerd.model.resources.algebra import Quantities, to_float
from offerd.model.resources.kinds import USUAL_SCALARS

# In seconds. From a turn of the event loop to the pull of a large image.
BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Family(NamedTuple):
    """A Prometheus metric. A counter's name is given without `_total`."""

    name: str
    type: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...] = ()


class Sample(NamedTuple):
    key: str  # Mesos's name, if it has one.
    value: float
    family: Family | None = None
    labels: tuple[str, ...] = ()
    suffix: str = ""  # `_bucket`, `_count` or `_sum` in a histogram. A bucket's last label is its bound.


Samples: TypeAlias = Iterator[Sample | None]  # As in all long work, None is a place to pause.


def by_key(samples: Iterable[Sample | None]) -> Iterator[tuple[str, float]]:
    return ((sample.key, sample.value) for sample in samples if sample and sample.key)


def resource_samples(key: str, total: Quantities, used: Quantities, capacity: Family, use: Family) -> Samples:
    """Yield the total, the use and the used fraction of each resource. `key` has `{}` for the resource's name."""
    for name in dict.fromkeys((*USUAL_SCALARS, *total)):
        whole, part = to_float(total.get(name, 0)), to_float(used.get(name, 0))
        prefix = key.format(name) if name in USUAL_SCALARS else ""
        yield Sample(prefix and f"{prefix}_total", whole, capacity, (name,))
        yield Sample(prefix and f"{prefix}_used", part, use, (name,))
        yield Sample(prefix and f"{prefix}_percent", part / whole if whole else 0)


class Histogram:
    __slots__ = ("_counts", "_sum")

    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(BUCKETS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(BUCKETS, seconds)] += 1
        self._sum += seconds

    def samples(self, family: Family) -> list[Sample]:
        """Return a list and not a generator, so that all the samples are of one moment."""
        counts = list(accumulate(self._counts))
        bounds = [str(float(bound)) for bound in BUCKETS] + ["+Inf"]
        return [
            *(Sample("", count, family, (bound,), "_bucket") for bound, count in zip(bounds, counts, strict=True)),
            Sample("", counts[-1], family, (), "_count"),
            Sample("", self._sum, family, (), "_sum"),
        ]
