"""Conditions on an agent's attributes, hostname, region and zone, and the facts that they are matched against."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from msgspec import Struct

from offerd.model.errors import InvalidError
from offerd.model.resources.text_forms import spellings, text_of
from offerd.wire.cache import BoundedCache
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import AttributeConstraint

MAX_CONSTRAINTS = 10_000  # In one call.
VERDICT_BUDGET = 1 << 16  # Bytes of remembered matches for each pattern.

Selector: TypeAlias = str | int  # An attribute's name, or the number of a pseudoattribute.

HOSTNAME = AttributeConstraint.Selector.HOSTNAME
REGION = AttributeConstraint.Selector.REGION
ZONE = AttributeConstraint.Selector.ZONE
_PSEUDOATTRIBUTES: dict[Selector, str] = {HOSTNAME: "hostname", REGION: "region", ZONE: "zone"}
_NEGATED = ("not_exists", "text_not_equals", "text_not_matches")


class RegexLimits(Struct, frozen=True):
    max_mem: int = 4096
    max_program_size: int = 100


class Facts(Struct, frozen=True):
    """What an agent says of itself, as text. Where a name repeats, the first counts, as in Mesos."""

    values: dict[Selector, str]
    not_text: tuple[Selector, ...] = ()

    @classmethod
    def of(cls, info: pb.AgentInfo | pb.Offer) -> "Facts":
        values: dict[Selector, str] = {HOSTNAME: info.hostname}
        if info.domain.HasField("fault_domain"):
            values[REGION] = info.domain.fault_domain.region.name
            values[ZONE] = info.domain.fault_domain.zone.name
        not_text = []
        for attribute in info.attributes:
            if attribute.name not in values:
                values[attribute.name] = text_of(attribute)
                if attribute.type != pb.Value.TEXT:
                    not_text.append(attribute.name)
        return cls(values, tuple(not_text))


class Constraint(Struct, frozen=True):
    selector: Selector
    test: Callable[[str], bool] | None  # None asks only whether there is a value.
    negated: bool
    equals: str | None  # The one value that passes, if there is just one.
    text: str

    def holds(self, facts: Facts) -> bool:
        value = facts.values.get(self.selector)
        return (value is not None and (self.test is None or self.test(value))) != self.negated

    def may_hold(self, facts: Facts) -> bool:
        """As Mesos filters offers: a test of text lets a number or a range through, for the scheduler to judge."""
        return (self.test is not None and self.selector in facts.not_text) or self.holds(facts)


class AgentFilter(Struct, frozen=True):
    """One role's offer constraints: an agent passes if it meets all of at least one group."""

    groups: tuple[tuple[Constraint, ...], ...]

    def admits(self, facts: Facts) -> bool:
        return any(all(constraint.may_hold(facts) for constraint in group) for group in self.groups)

    def __str__(self) -> str:
        return " or ".join(" and ".join(constraint.text for constraint in group) for group in self.groups)


def check_count(counts: Iterable[int]) -> None:
    if (count := sum(counts)) > MAX_CONSTRAINTS:
        raise InvalidError(f"The call has {count} attribute constraints, and the most is {MAX_CONSTRAINTS}")


def read_constraint(message: AttributeConstraint, limits: RegexLimits, exact: bool = False) -> Constraint:
    """Mesos's offer constraints are `exact`. In a request, a value also stands for its other spelling."""
    selector, predicate = read_selector(message.selector), message.predicate
    name, which = selector_name(selector), predicate.WhichOneof("predicate")
    negated = which in _NEGATED
    match which:
        case "exists" | "not_exists":
            return Constraint(selector, None, negated, None, f"{'no' if negated else 'any'} {name}")
        case "text_equals" | "text_not_equals":
            value: str = getattr(predicate, which).value
            text = f"{name}{'!=' if negated else '='}{value}"
            passing = spellings(value) if isinstance(selector, str) and not exact else frozenset({value})
            return Constraint(
                selector, passing.__contains__, negated, None if negated or len(passing) > 1 else value, text
            )
        case "text_matches" | "text_not_matches":
            pattern: str = getattr(predicate, which).regex
            text = f"{name}{'!~' if negated else '~'}{pattern}"
            return Constraint(selector, _matcher(pattern, limits), negated, None, text)
    raise InvalidError("Unknown predicate type")


def read_selector(message: AttributeConstraint.Selector) -> Selector:
    if message.HasField("attribute_name"):
        return message.attribute_name
    if not message.HasField("pseudoattribute_type"):
        raise InvalidError(
            "Exactly one of 'AttributeConstraint::Selector::name' or"
            " 'AttributeConstraint::Selector::pseudoattribute_type' must be set"
        )
    if message.pseudoattribute_type not in _PSEUDOATTRIBUTES:
        raise InvalidError("Unknown pseudoattribute type")
    return message.pseudoattribute_type


def selector_name(selector: Selector) -> str:
    return _PSEUDOATTRIBUTES.get(selector, str(selector))


def _matcher(pattern: str, limits: RegexLimits) -> Callable[[str], bool]:
    import re2

    options = re2.Options()
    options.max_mem, options.log_errors, options.never_capture = limits.max_mem, False, True
    try:
        regex = re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidError(f"Failed to construct regex from pattern '{pattern}': {error.args[0].decode()}") from None
    if regex.programsize > limits.max_program_size:
        raise InvalidError(
            f"Regex '{pattern}' is too complex: program size of {regex.programsize} is larger than maximum of"
            f" {limits.max_program_size} allowed"
        )
    verdicts: BoundedCache[str, bool] = BoundedCache(lambda value: regex.fullmatch(value) is not None, VERDICT_BUDGET)
    return verdicts.__getitem__
