"""The endpoints and operator calls that master and agent answer alike."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec

import offerd
from offerd.daemons.logs import threshold
from offerd.daemons.shell import Shell
from offerd.model import MESOS_VERSION
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.model.metrics import Sample, by_key
from offerd.model.parsers import duration, integer
from offerd.net.http import OK, Request, Response, parameter
from offerd.wire.codec import JSON
from offerd.wire.json.pieces import batches
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Pieces

# Clients parse `version` as Mesos's, so ours has a key of its own.
VERSION_JSON = {
    "version": MESOS_VERSION,
    "offerd_version": offerd.__version__,
    "build_date": "",
    "build_time": 0.0,
    "build_user": "",
}

_CALLBACK = re.compile(r"[A-Za-z_$][\w$.]{0,200}", re.ASCII)


def add_common_routes(shell: Shell, daemon: str = "master") -> None:
    shell.router.add("/health", lambda request: OK)
    shell.router.add("/version", lambda request: legacy_json(request, {**VERSION_JSON, "offerd_daemon": daemon}))
    shell.router.add("/flags", lambda request: legacy_json(request, {"flags": shell.flags.as_strings()}))
    shell.router.add("/logging/toggle", _toggle_logging)


def legacy_json(request: Request, value: object) -> Response:
    """`value` is `Pieces`, or anything that msgspec encodes. As in Mesos, `?jsonp=name` wraps it in a call."""
    pieces = value if isinstance(value, Iterator) else iter([msgspec.json.encode(value)])
    if (callback := request.query.get("jsonp")) is None:
        return Response(200, pieces, JSON.value)
    if not _CALLBACK.fullmatch(callback):
        raise InvalidError("'jsonp' must be the name of a function")
    is_browser = b"mozilla" in request.headers.get(b"user-agent", b"").lower()
    if is_browser and request.headers.get(b"sec-fetch-site") not in (b"same-origin", b"none"):
        raise ForbiddenError("'jsonp' would let any web page read this; fetch the plain JSON instead")
    return Response(200, chain([f"{callback}(".encode()], pieces, [b")"]), "text/javascript")


def version_info() -> pb.VersionInfo:
    return pb.VersionInfo(version=MESOS_VERSION, build_date="", build_time=0, build_user="")


def flag_messages(shell: Shell) -> list[pb.Flag]:
    return [pb.Flag(name=name, value=value) for name, value in shell.flags.as_strings().items()]


def logging_level() -> int:
    return threshold.verbosity


def set_logging_level(level: int, lasting: pb.DurationInfo) -> None:
    threshold.set_verbosity(level, lasting.nanoseconds / 1e9)


def metrics_json(samples: Iterable[Sample | None]) -> Pieces:
    """Yield the body of /metrics/snapshot, with the machine's own metrics added."""
    yield msgspec.json.encode({name: float(value) for name, value in _system_metrics()})[:-1]
    for batch in batches(samples):
        members = msgspec.json.encode({name: float(value) for name, value in by_key(batch)})[1:-1]
        yield members and b"," + members
    yield b"}"


def metric_messages(samples: Iterable[Sample | None]) -> Iterator[pb.Metric]:
    """Yield the metrics of GET_METRICS, with the machine's own added."""
    return (pb.Metric(name=name, value=value) for name, value in chain(by_key(samples), _system_metrics()))


def _system_metrics() -> Iterator[tuple[str, float]]:
    yield "system/cpus_total", os.cpu_count() or 0
    yield from zip(("system/load_1min", "system/load_5min", "system/load_15min"), os.getloadavg(), strict=True)
    yield "system/mem_free_bytes", os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield "system/mem_total_bytes", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _toggle_logging(request: Request) -> Response:
    query = request.query
    if "level" not in query and "duration" not in query:
        return Response(200, b"%d\n" % logging_level())
    try:
        threshold.set_verbosity(integer(0, 2**31)(parameter(query, "level")), duration(parameter(query, "duration")))
    except ValueError as error:
        raise InvalidError(f"Bad 'level' or 'duration': {error}") from None
    return OK
