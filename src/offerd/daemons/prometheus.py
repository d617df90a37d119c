"""`/metrics`, in Prometheus's text format.

prometheus-client takes a tenth of a second to import, so the first scrape does that, and off the event loop.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from types import SimpleNamespace

import offerd
from offerd.model.metrics import Family, Sample
from offerd.net.http import Response
from offerd.net.tls import Tls
from offerd.wire.json.pieces import batches
from offerd.wire.steps import Pieces

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUILD = Family("offerd_build_info", "gauge", "Always 1.", ("version",))
EXPIRY = Family(
    "offerd_certificate_expiry_timestamp_seconds",
    "gauge",
    "When the certificate in use (own), or that of the CA that issued it (ca), expires.",
    ("certificate",),
)
_HEADER_LINES = 2  # HELP and TYPE.


async def scrape(samples: Iterable[Sample | None], tls: Tls | None) -> Response:
    process = await asyncio.to_thread(_own_process)
    build = Sample("", 1, BUILD, (offerd.__version__,))
    ends = [Sample("", end, EXPIRY, (name,)) for name, end in tls.expiries.items()] if tls else []
    return Response(200, chain([process], _text(chain([build, *ends], samples))), CONTENT_TYPE)


def _own_process() -> bytes:
    """Collect the process's metrics. This lists the open files, and so is slow with many agents."""
    from prometheus_client import ProcessCollector, generate_latest

    return generate_latest(ProcessCollector(registry=None))


def _text(samples: Iterable[Sample | None]) -> Pieces:
    """A family's samples must be together, and samples come role by role, so all are gathered first."""
    families: defaultdict[Family, list[Sample]] = defaultdict(list)
    for batch in batches(samples):
        for sample in batch:
            if sample and sample.family:
                families[sample.family].append(sample)
        yield None
    for family in list(families):
        for number, some in enumerate(batches(families.pop(family))):
            lines = _lines(family, some)
            yield lines.split(b"\n", _HEADER_LINES)[-1] if number else lines


def _lines(family: Family, samples: list[Sample]) -> bytes:
    from prometheus_client import Metric, generate_latest

    metric = Metric(family.name, family.help, family.type)
    name, label_names = family.name + "_total" * (family.type == "counter"), (*family.labels, "le")
    for sample in samples:
        metric.add_sample(name + sample.suffix, dict(zip(label_names, sample.labels, strict=False)), sample.value)
    return generate_latest(SimpleNamespace(collect=lambda: [metric]))
