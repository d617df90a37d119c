"""`/metrics`, in Prometheus's text format.

prometheus-client takes a tenth of a second to import, so the first scrape does that, and off the event loop.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import offerd
from offerd.model.figures import Family, Figure
from offerd.net.http import Response
from offerd.wire.documents import Pieces, batches

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUILD = Family("offerd_build_info", "gauge", "Always 1.", ("version",))
_HEADER_LINES = 2  # HELP and TYPE.


class _OneMetric(NamedTuple):
    metric: "Metric"

    def collect(self) -> list["Metric"]:
        return [self.metric]


async def scrape(figures: Iterable[Figure]) -> Response:
    process = await asyncio.to_thread(_own_process)
    build = Figure("", 1, BUILD, (offerd.__version__,))
    return Response(200, chain([process], _text(chain([build], figures))), CONTENT_TYPE)


def _own_process() -> bytes:
    """Slow with many agents, since it lists the open files."""
    from prometheus_client import ProcessCollector, generate_latest

    return generate_latest(ProcessCollector(registry=None))


def _text(figures: Iterable[Figure]) -> Pieces:
    """A family's samples must be together, and figures come role by role, so all are gathered first."""
    families: defaultdict[Family, list[Figure]] = defaultdict(list)
    for batch in batches(figures):
        for figure in batch:
            if figure.family:
                families[figure.family].append(figure)
        yield b""
    for family in list(families):
        for number, batch in enumerate(batches(families.pop(family))):
            lines = _lines(family, batch)
            yield lines.split(b"\n", _HEADER_LINES)[-1] if number else lines


def _lines(family: Family, figures: list[Figure]) -> bytes:
    from prometheus_client import Metric, generate_latest

    metric = Metric(family.name, family.help, family.type)
    name, label_names = family.name + "_total" * (family.type == "counter"), (*family.labels, "le")
    for figure in figures:
        metric.add_sample(name + figure.suffix, dict(zip(label_names, figure.labels, strict=False)), figure.value)
    return generate_latest(_OneMetric(metric))
