"""The work that is simulated. Times are in seconds from the start, and amounts in thousandths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from offerd.client import Constraint
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Resources
from offerd.model.resources.scalars import UNIT, format_scalar, to_thousandths
from offerd.wire.proto import mesos_pb2 as pb

MAX_AGENTS = 100_000
MAX_JOBS = 2_000_000
MAX_TASKS = 1_000_000  # In one job.
MAX_STARTS = 10_000_000  # Of tasks, where a gang counts as one.
LOOKAHEAD = 16
SIZED = ("mem", "disk")  # In megabytes.


class Shape(NamedTuple):
    """What one task needs. Tasks of one shape can take each other's place."""

    amounts: tuple[tuple[str, int], ...]
    constraints: tuple[Constraint, ...] = ()
    gang: int = 0  # How many tasks start together.
    one_per: str = ""
    same: str = ""

    def __str__(self) -> str:
        size = in_words(dict(self.amounts))
        return " ".join([f"a gang of {self.gang} x {size}" if self.gang else size, *map(str, self.constraints)])


def in_words(amounts: Mapping[str, int]) -> str:
    """As a user would type them."""

    def word(name: str, amount: int) -> str:
        gigabytes, rest = divmod(amount, 1024 * UNIT)
        return f"{gigabytes}G" if name in SIZED and gigabytes and not rest else format_scalar(amount)

    return ";".join(f"{name}:{word(name, amount)}" for name, amount in sorted(amounts.items()))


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
    offers: bool = False  # It takes plain offers, and sends no requests.
    revocable: bool = False
    gpu_agents: bool = False  # It is offered agents with GPUs even if it needs none.
    kill_grace: float = 0.0
    lookahead: int = LOOKAHEAD


class Machine(NamedTuple):
    info: pb.AgentInfo
    resources: Resources


def require_little_work(jobs: int, starts: int) -> None:
    if jobs > MAX_JOBS or starts > MAX_STARTS:
        raise InvalidError(
            f"a simulation has at most {MAX_JOBS:,} jobs and {MAX_STARTS:,} tasks; simulate a shorter time"
        )


class Row(NamedTuple):
    """A job as a trace has it. What it leaves empty is up to the scenario."""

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
