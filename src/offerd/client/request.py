"""What a job asks for: the size of one task, how many there are, and where they may run."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from offerd.model.errors import InvalidError
from offerd.model.scalars import to_float, to_thousandths
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import AttributeConstraint

Selector = AttributeConstraint.Selector

MAX_COUNT = 1_000_000
HOSTNAME, REGION, ZONE = "hostname", "domain.region", "domain.zone"  # Plain `zone` is a common attribute.
_PSEUDOATTRIBUTES = {HOSTNAME: Selector.HOSTNAME, REGION: Selector.REGION, ZONE: Selector.ZONE}


class Prefer(StrEnum):
    """Which of an agent's resources a task takes first."""

    RESERVED = "reserved"
    UNRESERVED = "unreserved"
    RESERVED_ONLY = "reserved-only"


@dataclass(frozen=True)
class Constraint:
    """An agent's attribute, or its `hostname`, `domain.region` or `domain.zone`, has this value, or has not."""

    name: str
    value: str
    equal: bool = True

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        """From `rack=r1` or `rack!=r1`."""
        left, _, value = map(str.strip, text.partition("="))
        if not (name := left.removesuffix("!").strip()) or not value or value.startswith("="):
            raise InvalidError(f"{text!r} is not a constraint. Write it as rack=r1 or rack!=r1.")
        return cls(name, value, equal=not left.endswith("!"))

    def __str__(self) -> str:
        return f"{self.name}{'=' if self.equal else '!='}{self.value}"

    def message(self) -> AttributeConstraint:
        constraint = AttributeConstraint(selector=_selector(self.name))
        (constraint.predicate.text_equals if self.equal else constraint.predicate.text_not_equals).value = self.value
        return constraint


@dataclass(frozen=True, kw_only=True)
class Request:
    """`count` tasks of one size. `mem` and `disk` are in megabytes, and `ports` is how many of any."""

    cpus: float = 1
    mem: float = 128
    disk: float = 0
    gpus: int = 0
    ports: int = 0
    count: int = 1
    constraints: Sequence[Constraint] = ()
    gang: bool = False  # All tasks start together, or none does.
    one_per: str | None = None  # No two tasks share this attribute's value.
    same: str | None = None  # All tasks share this attribute's value.
    prefer: Prefer = Prefer.RESERVED

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MAX_COUNT:
            raise InvalidError(f"A job has 1 to {MAX_COUNT:,} tasks, not {self.count:,}.")
        if "" in (self.one_per, self.same):
            raise InvalidError("The name that spreads or joins tasks is empty. Give an attribute, or hostname.")
        if not self.quantities:
            raise InvalidError("A task needs some resources: at least 0.001 cpus, say.")

    @cached_property
    def quantities(self) -> dict[str, int]:
        """What one task needs, in thousandths by name."""
        sizes = {"cpus": self.cpus, "gpus": self.gpus, "mem": self.mem, "disk": self.disk, "ports": self.ports}
        return {name: amount for name, size in sizes.items() if (amount := to_thousandths(size))}

    def message(self, name: str, count: int) -> pb.Request:
        return pb.Request(
            name=name,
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


def _selector(name: str) -> Selector:
    if name in _PSEUDOATTRIBUTES:
        return Selector(pseudoattribute_type=_PSEUDOATTRIBUTES[name])
    return Selector(attribute_name=name)
