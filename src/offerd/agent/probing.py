"""Reads a task's `check` or `health_check`: what is to be probed, and whether the agent can do it."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from offerd.model.services import Timer
from offerd.wire.proto import mesos_pb2 as pb

LAST_PORT = 65535
_SCHEMES = ("tcp", "http", "https")


class Endpoint(NamedTuple):
    """A port on the loopback of a task's network."""

    scheme: str  # "tcp", "http" or "https".
    ipv6: bool
    port: int
    path: str = ""
    container_id: str = ""  # Set once the task has a container.

    def __str__(self) -> str:
        address = f"{'[::1]' if self.ipv6 else '127.0.0.1'}:{self.port}"
        if self.scheme == "tcp":
            return f"a TCP connection to {address}"
        return f"GET {self.scheme}://{address}/{self.path.removeprefix('/')}"


class Prober(Protocol):
    def probe(self, endpoint: Endpoint, on_result: Callable[[int | str], object]) -> Timer:
        """The result is the HTTP status, 0 for a TCP connection, or an error. A cancelled probe has none."""


def target_of(spec: pb.HealthCheck | pb.CheckInfo) -> pb.CommandInfo | Endpoint | None:
    """Return what a check probes. Early frameworks set no `type`, so the field that is there decides."""
    kinds = [type(spec).Type.Name(spec.type).lower()] if spec.type else ["command", "http", "tcp"]  # type: ignore[arg-type]
    kind = next((field.name for field, _ in spec.ListFields() if field.name in kinds), None)
    if kind == "command":
        return spec.command if isinstance(spec, pb.HealthCheck) else spec.command.command
    if kind is None:
        return None
    network = spec.http if kind == "http" else spec.tcp
    ipv6 = getattr(network, "protocol", None) == pb.NetworkInfo.IPv6
    return Endpoint(getattr(network, "scheme", "") or kind, ipv6, network.port, getattr(network, "path", ""))


def unsupported_in_checks(task: pb.TaskInfo) -> Iterator[str]:
    for field, spec in task.ListFields():
        if field.name not in ("health_check", "check"):
            continue
        target = target_of(spec)
        if target is None:
            yield f"a check without the command, http or tcp that its type calls for ({field.name})"
        elif isinstance(target, Endpoint) and not (0 < target.port <= LAST_PORT and target.scheme in _SCHEMES):
            yield f"checking port {target.port} by {target.scheme} ({field.name})"
        for part, value in spec.ListFields():
            if part.name.endswith("_seconds") and not 0 <= value < math.inf:
                yield f"a time of {value} seconds ({field.name}.{part.name})"


def blank_check_status(check: pb.CheckInfo) -> pb.TaskStatus:
    """Make a status with the check's type and no result. Every update of a task with a check names that type."""
    status, target = pb.TaskStatus(), target_of(check)
    if target is not None:
        kind = target.scheme if isinstance(target, Endpoint) else "command"
        status.check_status.type = pb.CheckInfo.Type.Value(kind.upper())
        getattr(status.check_status, kind).SetInParent()
    return status
