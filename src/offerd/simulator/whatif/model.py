"""The agents and the load of a simulation. Times are in seconds from the start, and amounts in thousandths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from offerd.client import Constraint
from offerd.model import units
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Quantities, Resources, to_float, to_thousandths
from offerd.wire.proto import mesos_pb2 as pb

MAX_AGENTS = 100_000
MAX_JOBS = 2_000_000
MAX_TASKS = 1_000_000  # The most in one job.
MAX_STARTS = 10_000_000  # Starts of tasks, where a gang counts as one.


class Terms(NamedTuple):
    """What a job says of its tasks besides their size, and where they must run."""

    time_limit: float = inf
    priority: int = 0
    preemptible: bool = False
    spread: str = ""


class Shape(NamedTuple):
    """What one task needs. Tasks of one shape can take each other's place."""

    amounts: tuple[tuple[str, int], ...]
    constraints: tuple[Constraint, ...] = ()
    gang: int = 0  # How many tasks start together.
    one_per: str = ""
    same: str = ""
    terms: Terms = Terms()

    def __str__(self) -> str:
        size = format_amounts(dict(self.amounts))
        return " ".join([f"a gang of {self.gang} x {size}" if self.gang else size, *map(str, self.constraints)])


def format_amounts(amounts: Quantities) -> str:
    return units.amounts({name: to_float(amount) for name, amount in amounts.items()}, exact=True)


def amounts_of(sizes: Mapping[str, float]) -> tuple[tuple[str, int], ...]:
    amounts = tuple(sorted((name, amount) for name, size in sizes.items() if (amount := to_thousandths(size))))
    if not amounts:
        raise InvalidError("a task needs some resources: at least 0.001 cpus, say")
    return amounts


class Job(NamedTuple):
    arrival: float
    shape: Shape
    tasks: int
    durations: Sequence[float]  # One for each task, or one for all.


@dataclass(kw_only=True)
class Workload:
    """One framework and its jobs."""

    name: str
    role: str
    jobs: list[Job] = field(default_factory=list)
    offers: bool = False  # Whether the framework takes plain offers, in place of sending requests.
    revocable: bool = False
    gpu_agents: bool = False  # Whether it is offered agents with GPUs even if it needs none.
    kill_grace: float = 0.0
    lookahead: int = 16  # How many shapes may pass the oldest job's.


class AgentSpec(NamedTuple):
    info: pb.AgentInfo
    resources: Resources


def check_load_size(jobs: int, starts: int) -> None:
    if jobs > MAX_JOBS or starts > MAX_STARTS:
        raise InvalidError(
            f"a simulation has at most {MAX_JOBS:,} jobs and {MAX_STARTS:,} tasks; simulate a shorter time"
        )


class TraceRow(NamedTuple):
    """One job of a trace. The scenario gives the defaults of the fields that are empty."""

    line: int
    submit: float
    duration: float
    sizes: Mapping[str, float]
    tasks: int = 1
    role: str = ""
    framework: str = ""
    gang: bool | None = None
    constraints: tuple[Constraint, ...] = ()
    one_per: str = ""
    same: str = ""
    terms: Mapping[str, Any] = {}  # The fields of `Terms` that the row gives.
