"""What a framework's subscription says about the offers that it wants."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from offerd.allocator.settings import normalize_minimum
from offerd.model.constraints import AgentFilter, RegexLimits, check_count, read_constraint
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import UNIT, Quantities, Resources, to_thousandths
from offerd.model.resources.kinds import Kind
from offerd.model.slots.fitting import count_members
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import AttributeConstraint, OfferConstraints
from offerd.wire.steps import Steps, map_in_steps

Capability = pb.FrameworkInfo.Capability

MAX_NAMED = 100
PATTERN_MATCH_COST = 20
SMALL_MATCH_COST = 100  # Up to this, constraints add little to the cost of looking at an agent.

_PATTERNS = ("text_matches", "text_not_matches")


@dataclass(frozen=True, slots=True, kw_only=True)
class Subscription:
    name: str = ""
    roles: Collection[str] = ()
    suppressed_roles: frozenset[str] = frozenset()
    agent_filters: Mapping[str, AgentFilter] = field(default_factory=dict)  # Offer constraints, by role.
    match_costs: Mapping[str, int] = field(default_factory=dict)  # The `match_cost_of` each agent filter.
    minimums: Mapping[str, Sequence[Quantities]] = field(default_factory=dict)
    gpus: bool = False
    regions: bool = False
    revocable: bool = False
    shared: bool = False
    refinement: bool = False

    def understands(self, kind: Kind) -> bool:
        """Whether the framework's capabilities let it be offered this kind of resource."""
        return (
            (self.revocable or not kind.revocable)
            and (self.shared or not kind.shared)
            and (self.refinement or not kind.refined)
        )


NO_SUBSCRIPTION = Subscription()


def read_subscription(
    info: pb.FrameworkInfo, suppressed_roles: Collection[str], constraints: OfferConstraints | None, limits: RegexLimits
) -> Steps[Subscription]:
    capabilities = {capability.type for capability in info.capabilities}
    roles = dict.fromkeys(info.roles if Capability.MULTI_ROLE in capabilities else [info.role])
    agent_filters = (yield from read_agent_filters(constraints, limits)) if constraints else {}
    check_roles("Suppressed roles", suppressed_roles, roles)
    by_role, minimums = constraints.role_constraints.items() if constraints else (), {}
    for role, filters in info.offer_filters.items():
        if filters.HasField("min_allocatable_resources"):
            minimums[role] = yield from _read_minimum(role, filters.min_allocatable_resources)
        yield None
    return Subscription(
        name=info.name,
        roles=roles,
        suppressed_roles=frozenset(suppressed_roles),
        agent_filters=agent_filters,
        match_costs={
            role: sum(match_cost_of(group.attribute_constraints) for group in it.groups) for role, it in by_role
        },
        minimums=minimums,
        gpus=Capability.GPU_RESOURCES in capabilities,
        regions=Capability.REGION_AWARE in capabilities,
        revocable=Capability.REVOCABLE_RESOURCES in capabilities,
        shared=Capability.SHARED_RESOURCES in capabilities,
        refinement=Capability.RESERVATION_REFINEMENT in capabilities,
    )


def read_agent_filters(message: OfferConstraints, limits: RegexLimits) -> Steps[dict[str, AgentFilter]]:
    by_role, filters = message.role_constraints, {}
    check_count((yield from map_in_steps(_count_constraints, by_role.values())))
    for role, entry in by_role.items():
        filters[role] = yield from _read_filter(role, entry, limits)
    return filters


def match_cost_of(constraints: Iterable[AttributeConstraint]) -> int:
    """Return how long it may take to check one agent against the constraints, in plain comparisons."""
    return sum([PATTERN_MATCH_COST if it.predicate.WhichOneof("predicate") in _PATTERNS else 1 for it in constraints])


def read_quantities(scalars: Mapping[str, pb.Value.Scalar]) -> Steps[dict[str, int]]:
    quantities = {}
    for name in scalars:
        quantities[name] = to_thousandths(scalars[name].value)
        yield None
    return quantities


def check_roles(what: str, named: Iterable[str], roles: Collection[str]) -> None:
    if unknown := sorted({role for role in named if role not in roles}):
        raise InvalidError(
            f"{what} {{ {', '.join(unknown[:MAX_NAMED])} }} are not contained in the framework's set of roles"
        )


def meets(resources: Resources, minimum: Sequence[Quantities]) -> bool:
    """Whether there is enough to offer: all of at least one entry of `minimum`, or anything if it has none."""
    quantities = resources.quantities
    for wanted in minimum:
        for name, amount in wanted.items():
            if (quantities.get(name) or count_members(resources, name) * UNIT) < amount:
                break
        else:
            return True
    return not minimum and bool(resources)


def _count_constraints(message: OfferConstraints.RoleConstraints) -> int:
    return sum([len(group.attribute_constraints) for group in message.groups[:]])


def _read_filter(role: str, message: OfferConstraints.RoleConstraints, limits: RegexLimits) -> Steps[AgentFilter]:
    if not message.groups:
        raise InvalidError(
            f"'OfferConstraints::role_constraints' has an empty 'RoleConstraints::groups' for role {role}"
        )
    if not all(group.attribute_constraints for group in message.groups):
        raise InvalidError(
            f"'OfferConstraints::RoleConstraints::groups' for role {role} contains an empty RoleConstraints::Group"
        )
    groups, read = [], partial(read_constraint, limits=limits, exact=True)
    try:
        for group in message.groups:
            groups.append(tuple((yield from map_in_steps(read, group.attribute_constraints))))
            yield None
    except InvalidError as error:
        raise InvalidError(f"A role {role} has an invalid 'AttributeConstraint': {error}") from None
    return AgentFilter(tuple(groups))


def _read_minimum(role: str, message: pb.OfferFilters.MinAllocatableResources) -> Steps[Sequence[Quantities]]:
    minimum = []
    try:
        for entry in message.quantities:
            if not entry.quantities:
                raise InvalidError("Resource quantities must contain at least one quantity")
            minimum.append((yield from read_quantities(entry.quantities)))
    except InvalidError as error:
        raise InvalidError(f"Invalid offer filters for role '{role}': {error}") from None
    return normalize_minimum(minimum)
