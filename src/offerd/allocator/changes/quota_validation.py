"""Whether a change of quota may be made."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping
from itertools import islice
from typing import cast

from offerd.allocator.state.quotas import GuaranteeSums, add_guarantees
from offerd.allocator.state.roles import NO_QUOTA, Quota
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Quantities, format_scalar
from offerd.model.roles import DEFAULT_ROLE, parent_of, validate_role
from offerd.wire.steps import Steps, finish

_USE_FORCE = "(use 'force' flag to bypass this check)"
MAX_NAMED = 10
MAX_SHOWN = 100


def check_quotas(
    changes: Mapping[str, Quota],
    present: Mapping[str, Quota],
    capacity: Quantities,
    consumed: Callable[[str], Quantities],
    force: bool,
) -> None:
    """Raise `InvalidError` unless the changes may be made. This needs no allocator, and sums the guarantees itself."""
    guarantee_sums: GuaranteeSums = defaultdict(dict)
    for role, quota in present.items():
        add_guarantees(guarantee_sums[parent_of(role)], quota, 1)
    finish(check_quotas_in_steps(changes, present, guarantee_sums, capacity, consumed, force))


def check_quotas_in_steps(
    changes: Mapping[str, Quota],
    present: Mapping[str, Quota],
    guarantee_sums: GuaranteeSums,
    capacity: Quantities,
    consumed: Callable[[str], Quantities],
    force: bool,
) -> Steps[None]:
    """Check only the roles that change and their parents, so that the cost follows the size of the call."""
    added: GuaranteeSums = defaultdict(dict)
    for role, quota in changes.items():
        _check_one(role, quota)
        if not force and quota.limits and not _within_limits(in_use := consumed(role), quota):
            raise InvalidError(
                f"Invalid QuotaConfig: Role '{role}' is already consuming '{format_quantities(in_use)}';"
                f" this is more than the requested limits '{format_quantities(quota.limits)}' {_USE_FORCE}"
            )
        add_guarantees(added[parent_of(role)], present.get(role, NO_QUOTA), -1)
        add_guarantees(added[parent_of(role)], quota, 1)
        yield None
    quotas = ChainMap(dict(changes), cast("dict[str, Quota]", present))
    for parent in (*changes, *added):
        if parent is not None:
            _check_parent(parent, quotas, _plus(guarantee_sums.get(parent, {}), added.get(parent, {})))
        yield None
    # A change that promises no more must go through even on a shrunken cluster, or quota could not be lowered.
    before, more = guarantee_sums.get(None, {}), added[None]
    if not force and any(it > 0 and before.get(name, 0) + it > capacity.get(name, 0) for name, it in more.items()):
        raise InvalidError(
            f"Invalid QuotaConfig: total quota guarantees '{format_quantities(_plus(before, more))}'"
            f" exceed cluster capacity '{format_quantities(capacity)}' {_USE_FORCE}"
        )


def format_quantities(quantities: Quantities) -> str:
    shown = [f"{name}:{format_scalar(amount)}" for name, amount in sorted(islice(quantities.items(), MAX_SHOWN))]
    return "; ".join(shown + ["..."] * (len(quantities) > MAX_SHOWN)) or "{}"


def _check_one(role: str, quota: Quota) -> None:
    if validate_role(role) == DEFAULT_ROLE and quota:
        raise InvalidError("Invalid QuotaConfig: the default role '*' cannot have quota; give the frameworks a role")
    if not _within_limits(quota.guarantees, quota):
        raise InvalidError(
            f"Invalid QuotaConfig: 'QuotaConfig.guarantees' {format_quantities(quota.guarantees)} of role '{role}'"
            f" is not contained within the 'QuotaConfig.limits' {format_quantities(quota.limits)}"
        )


def _check_parent(parent: str, quotas: Mapping[str, Quota], needed: Quantities) -> None:
    guarantees = quotas.get(parent, NO_QUOTA).guarantees
    if any(amount > guarantees.get(name, 0) for name, amount in needed.items()):
        children = {it: quotas[it].guarantees for it in quotas if parent_of(it) == parent and quotas[it].guarantees}
        named = [f"'{child}' has '{format_quantities(children[child])}'" for child in sorted(children)[:MAX_NAMED]]
        raise InvalidError(
            f"Invalid QuotaConfig: role '{parent}' would be guaranteed '{format_quantities(guarantees)}', which is less"
            f" than the '{format_quantities(needed)}' of its children ({', '.join(named)}). Raise the guarantee of"
            f" '{parent}' or lower theirs, first or in the same call."
        )


def _within_limits(quantities: Quantities, quota: Quota) -> bool:
    return all(quantities.get(name, 0) <= limit for name, limit in quota.limits.items())


def _plus(one: Quantities, other: Quantities) -> Quantities:
    return {name: total for name in {**one, **other} if (total := one.get(name, 0) + other.get(name, 0))}
