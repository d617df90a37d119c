"""What a job asks for: the size of one task, how many there are, and where they may run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from enum import StrEnum
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn, TypeAlias

from msgspec import Struct

from offerd.client.jobs.container import MAX_PORT
from offerd.model.constraints import MAX_CONSTRAINTS
from offerd.model.errors import InvalidError
from offerd.model.parsers import MEGABYTE, NANOSECONDS, byte_size
from offerd.model.resources.algebra import Resources, to_thousandths
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.kinds import PORTS, plain_kind
from offerd.model.resources.ranges import Ranges
from offerd.model.resources.text_forms import spellings
from offerd.model.slots.queues import MAX_COUNT
from offerd.model.units import MAX_PRIORITY, parse_time, parse_time_limit
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import AttributeConstraint

Selector = AttributeConstraint.Selector
Time: TypeAlias = float | str | timedelta  # Seconds, or text such as "1h30m".

MAX_REQUEST_BYTES = 500_000  # Leaves room in a call for the request's name and role.
_ITEM_BYTES = 32  # The most that a resource or a constraint takes beyond its texts.
HOSTNAME, REGION, ZONE = "hostname", "domain.region", "domain.zone"  # Prefixed, since `zone` is a common attribute.
PSEUDOATTRIBUTES = {HOSTNAME: Selector.HOSTNAME, REGION: Selector.REGION, ZONE: Selector.ZONE}


class Prefer(StrEnum):
    """Which of an agent's resources a task takes first."""

    RESERVED = "reserved"
    UNRESERVED = "unreserved"
    RESERVED_ONLY = "reserved-only"
    UNRESERVED_ONLY = "unreserved-only"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise InvalidError(f"{value!r} is not a strategy. Choose from {', '.join(cls)}.")


class Constraint(Struct, frozen=True, dict=True):
    """Requires that an agent's attribute, or its `hostname`, `domain.region` or `domain.zone`, has or lacks a value."""

    name: str
    value: str
    equal: bool = True

    def __post_init__(self) -> None:
        if not (self.name and isinstance(self.name, str) and isinstance(self.value, str)):
            raise InvalidError(f"{self!r} needs a name and a value as text, as in Constraint('level', '2').")

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        """Parse `rack=r1` or `rack!=r1`."""
        left, _, value = map(str.strip, text.partition("="))
        if not (name := left.removesuffix("!").strip()) or not value or value.startswith("="):
            raise InvalidError(f"{text!r} is not a constraint. Write it as rack=r1 or rack!=r1.")
        return cls(name, value, equal=not left.endswith("!"))

    def __str__(self) -> str:
        return f"{self.name}{'=' if self.equal else '!='}{self.value}"

    def holds(self, attributes: Mapping[str, str]) -> bool:
        return (attributes.get(self.name) in self._passing) == self.equal

    @cached_property
    def _passing(self) -> frozenset[str]:
        return frozenset({self.value}) if self.name in PSEUDOATTRIBUTES else spellings(self.value)

    def message(self) -> AttributeConstraint:
        constraint = AttributeConstraint(selector=selector_of(self.name))
        (constraint.predicate.text_equals if self.equal else constraint.predicate.text_not_equals).value = self.value
        return constraint


@dataclass(frozen=True, kw_only=True)
class Request:
    """`count` tasks of one size. `mem` and `disk` are megabytes or text such as "2G", and `ports` is how many.

    `ports` may also list the numbers of the ports, if those matter.
    """

    cpus: float = 1
    mem: float | str = 128
    disk: float | str = 0
    gpus: int = 0
    ports: int | Sequence[int] = 0
    resources: Mapping[str, float] = field(default_factory=dict, hash=False)  # Other scalars, by name.
    count: int = 1
    constraints: Sequence[Constraint] = ()
    gang: bool = False  # All tasks start together, or none does.
    torch: bool = False  # A gang's tasks get the variables of `torch.distributed`, and one more port for it.
    one_per: str | None = None  # No two tasks share this attribute's value.
    same: str | None = None  # All tasks share this attribute's value.
    prefer: Prefer | str = Prefer.RESERVED
    role: str | None = None  # One of the scheduler's roles; by default its first.
    spread: str | None = None  # Tasks differ in this attribute's value as far as there is room.
    time_limit: Time | None = None  # A task is killed after so long. One with a short limit may start sooner.
    priority: int = 0  # Within the role, the highest goes first.
    preemptible: bool = False  # Tasks may use what others have a right to. One that is killed for them starts again.

    def __post_init__(self) -> None:
        Prefer(self.prefer)
        if not isinstance(self.count, int) or not 1 <= self.count <= MAX_COUNT:
            raise InvalidError(f"A job has 1 to {MAX_COUNT:,} tasks, not {self.count!r}.")
        if isinstance(self.constraints, Iterable):  # The caller may go on to change its list.
            object.__setattr__(self, "constraints", tuple(self.constraints))
        if not (isinstance(self.constraints, tuple) and all(isinstance(it, Constraint) for it in self.constraints)):
            raise InvalidError("Constraints are a list such as [Constraint('rack', 'r1')].")
        for name in ("gang", "torch", "preemptible"):
            if getattr(self, name) not in (True, False, None):
                raise InvalidError(f"`{name}` is True or False, so it cannot be {getattr(self, name)!r}.")
        if self.torch and not self.gang:
            raise InvalidError("With `torch`, all tasks must start together. Set `gang` too.")
        if not all(isinstance(it, str | None) for it in (self.one_per, self.same, self.spread)):
            raise InvalidError("`one_per`, `same` and `spread` each name one attribute, such as 'rack' or 'hostname'.")
        if "" in (self.one_per, self.same, self.spread):
            raise InvalidError("The name that spreads or joins tasks is empty. Give an attribute, or hostname.")
        if self.spread and self.spread == self.same:
            raise InvalidError(f"Tasks cannot be spread over {self.spread!r} and all have the same. Leave one out.")
        if type(self.priority) is not int or abs(self.priority) > MAX_PRIORITY:
            bounds = f"from {-MAX_PRIORITY} to {MAX_PRIORITY}"
            raise InvalidError(f"A priority is a whole number {bounds}, so it cannot be {self.priority!r}.")
        if self.time_limit is not None:
            seconds_of("time_limit", self.time_limit, parse_time_limit)
        if isinstance(self.ports, list | tuple):
            if not all(type(it) is int and 0 < it <= MAX_PORT for it in self.ports):
                raise InvalidError(f"A list of ports has numbers from 1 to {MAX_PORT}, unlike {self.ports!r}.")
            object.__setattr__(self, "ports", tuple(self.ports))
        if not self.quantities:
            raise InvalidError("A task needs some resources: at least 0.001 cpus, say.")
        if len(self.constraints) > MAX_CONSTRAINTS or self.size > MAX_REQUEST_BYTES:
            raise InvalidError(
                f"A request has at most {MAX_CONSTRAINTS:,} constraints and {MAX_REQUEST_BYTES:,} bytes, "
                f"and this one has {len(self.constraints):,} and {self.size:,}. "
                "Give the agents an attribute that one constraint can name."
            )

    @cached_property
    def size(self) -> int:
        """An upper bound on the bytes of the request's message, without its name and role."""
        texts = [
            *self.quantities,
            *(it.name + it.value for it in self.constraints),
            self.one_per or "",
            self.same or "",
            self.spread or "",
            *(map(str, self.ports) if isinstance(self.ports, Sequence) else ()),
        ]
        return len("".join(texts).encode(errors="replace")) + _ITEM_BYTES * len(texts)

    @cached_property
    def quantities(self) -> dict[str, int]:
        """What one task needs, in thousandths by name, without the `listed_ports`."""
        ports = 0 if isinstance(self.ports, tuple) else self.ports
        quantities = quantities_of(self.cpus, self.gpus, self.mem, self.disk, ports, self.resources)
        if self.torch and not self.listed_ports:
            quantities[PORTS.name] = quantities.get(PORTS.name, 0) + to_thousandths(1)
        return quantities

    @cached_property
    def listed_ports(self) -> Resources:
        numbers = self.ports if isinstance(self.ports, tuple) else ()
        return Resources.of([(PORTS, Ranges.of((it, it) for it in numbers))])

    @cached_property
    def slot(self) -> Resources:
        """All that one task needs."""
        return Resources.of((plain_kind(name), it) for name, it in self.quantities.items()) + self.listed_ports

    @cached_property
    def nanoseconds(self) -> int | None:
        """The time limit."""
        return None if self.time_limit is None else round(seconds_of("time_limit", self.time_limit) * NANOSECONDS)

    def message(self, name: str, role: str, count: int) -> pb.Request:
        return pb.Request(
            name=name,
            role=role,
            count=count,
            resources=to_messages(self.slot),
            constraints=[constraint.message() for constraint in self.constraints],
            together=self.gang,
            distinct=selector_of(self.one_per),
            same=selector_of(self.same),
            spread=selector_of(self.spread),
            time_limit=pb.DurationInfo(nanoseconds=self.nanoseconds) if self.nanoseconds else None,
            priority=self.priority or None,
            preemptible=self.preemptible or None,
        )


def quantities_of(
    cpus: float, gpus: int, mem: float | str, disk: float | str, ports: Any, others: Mapping[str, float]
) -> dict[str, int]:
    if not isinstance(ports, Real) or ports % 1:
        raise InvalidError(f"`ports` is how many ports a task needs, so it cannot be {ports!r}.")
    sizes = {
        "cpus": cpus,
        "gpus": gpus,
        "mem": megabytes_of(mem),
        "disk": megabytes_of(disk),
        "ports": float(ports),
        **others,
    }
    for name, size in sizes.items():
        if not isinstance(size, Real):
            raise InvalidError(f"`{name}` is a number, so it cannot be {size!r}.")
    return {name: amount for name, size in sizes.items() if (amount := to_thousandths(size))}


def megabytes_of(size: float | str) -> float:
    try:
        return byte_size(size.strip(), "mb") / MEGABYTE if isinstance(size, str) else size
    except ValueError as error:
        raise InvalidError(f"{size!r} is not a size: {error}.") from None


def seconds_of(setting: str, time: Time, parse: Callable[[str], float] = parse_time) -> float:
    try:
        return parse(str(time.total_seconds() if isinstance(time, timedelta) else time).strip())
    except ValueError as error:
        raise InvalidError(f"`{setting}` cannot be {time!r}: {error}.") from None


def selector_of(name: str | None) -> Selector | None:
    if not name:
        return None
    if name in PSEUDOATTRIBUTES:
        return Selector(pseudoattribute_type=PSEUDOATTRIBUTES[name])
    return Selector(attribute_name=name)
