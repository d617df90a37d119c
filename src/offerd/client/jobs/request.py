"""What a job asks for: the size of one task, how many there are, and where they may run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from numbers import Real
from typing import NoReturn

from offerd.model.constraints import MAX_CONSTRAINTS
from offerd.model.errors import InvalidError
from offerd.model.parsers import MEGABYTE, byte_size
from offerd.model.resources.algebra import to_float, to_thousandths
from offerd.model.resources.text_forms import spellings
from offerd.model.slots.queues import MAX_COUNT
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import AttributeConstraint

Selector = AttributeConstraint.Selector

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


@dataclass(frozen=True)
class Constraint:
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
        constraint = AttributeConstraint(selector=_selector(self.name))
        (constraint.predicate.text_equals if self.equal else constraint.predicate.text_not_equals).value = self.value
        return constraint


@dataclass(frozen=True, kw_only=True)
class Request:
    """`count` tasks of one size. `mem` and `disk` are megabytes or text such as "2G", and `ports` is how many."""

    cpus: float = 1
    mem: float | str = 128
    disk: float | str = 0
    gpus: int = 0
    ports: int = 0
    resources: Mapping[str, float] = field(default_factory=dict, hash=False)  # Other scalars, by name.
    count: int = 1
    constraints: Sequence[Constraint] = ()
    gang: bool = False  # All tasks start together, or none does.
    one_per: str | None = None  # No two tasks share this attribute's value.
    same: str | None = None  # All tasks share this attribute's value.
    prefer: Prefer | str = Prefer.RESERVED
    role: str | None = None  # One of the scheduler's roles; by default its first.

    def __post_init__(self) -> None:
        Prefer(self.prefer)
        if not isinstance(self.count, int) or not 1 <= self.count <= MAX_COUNT:
            raise InvalidError(f"A job has 1 to {MAX_COUNT:,} tasks, not {self.count!r}.")
        if isinstance(self.constraints, Iterable):  # The caller may go on to change its list.
            object.__setattr__(self, "constraints", tuple(self.constraints))
        if not (isinstance(self.constraints, tuple) and all(isinstance(it, Constraint) for it in self.constraints)):
            raise InvalidError("Constraints are a list such as [Constraint('rack', 'r1')].")
        if self.gang not in (True, False, None):
            raise InvalidError(f"`gang` is True or False, so it cannot be {self.gang!r}.")
        if not all(isinstance(it, str | None) for it in (self.one_per, self.same)):
            raise InvalidError("`one_per` and `same` each name one attribute, such as 'rack' or 'hostname'.")
        if "" in (self.one_per, self.same):
            raise InvalidError("The name that spreads or joins tasks is empty. Give an attribute, or hostname.")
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
        ]
        return len("".join(texts).encode(errors="replace")) + _ITEM_BYTES * len(texts)

    @cached_property
    def quantities(self) -> dict[str, int]:
        """What one task needs, in thousandths by name."""
        return quantities_of(self.cpus, self.gpus, self.mem, self.disk, self.ports, self.resources)

    def message(self, name: str, role: str, count: int) -> pb.Request:
        return pb.Request(
            name=name,
            role=role,
            count=count,
            resources=[
                pb.Resource(name=resource, type=pb.Value.SCALAR, scalar=pb.Value.Scalar(value=to_float(amount)))
                for resource, amount in self.quantities.items()
            ],
            constraints=[constraint.message() for constraint in self.constraints],
            together=self.gang,
            distinct=_selector(self.one_per) if self.one_per else None,
            same=_selector(self.same) if self.same else None,
        )


def quantities_of(
    cpus: float, gpus: int, mem: float | str, disk: float | str, ports: int, others: Mapping[str, float]
) -> dict[str, int]:
    if not isinstance(ports, Real) or ports % 1:
        raise InvalidError(f"`ports` is how many ports a task needs, so it cannot be {ports!r}.")
    sizes = {"cpus": cpus, "gpus": gpus, "mem": _megabytes(mem), "disk": _megabytes(disk), "ports": ports, **others}
    for name, size in sizes.items():
        if not isinstance(size, Real):
            raise InvalidError(f"`{name}` is a number, so it cannot be {size!r}.")
    return {name: amount for name, size in sizes.items() if (amount := to_thousandths(size))}


def _megabytes(size: float | str) -> float:
    try:
        return byte_size(size.strip(), "mb") / MEGABYTE if isinstance(size, str) else size
    except ValueError as error:
        raise InvalidError(f"{size!r} is not a size: {error}.") from None


def _selector(name: str) -> Selector:
    if name in PSEUDOATTRIBUTES:
        return Selector(pseudoattribute_type=PSEUDOATTRIBUTES[name])
    return Selector(attribute_name=name)
