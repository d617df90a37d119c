"""Whether a change of quota may be made."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from offerd.allocator.tree import Quota
from offerd.model.errors import InvalidError
from offerd.model.resources import Quantities
from offerd.model.roles import DEFAULT_ROLE, parent_of, validate_role
from offerd.model.scalars import format_scalar

_USE_FORCE = "(use 'force' flag to bypass this check)"
MAX_NAMED = 10


def check_quotas(
    changes: Mapping[str, Quota],
    present: Mapping[str, Quota],
    capacity: Quantities,
    consumed: Callable[[str], Quantities],
    force: bool,
) -> None:
    for role, quota in changes.items():
        _check_one(role, quota)
        if not force and not _within_limits(in_use := consumed(role), quota):
            raise InvalidError(
                f"Invalid QuotaConfig: Role '{role}' is already consuming '{format_quantities(in_use)}';"
                f" this is more than the requested limits '{format_quantities(quota.limits)}' {_USE_FORCE}"
            )
    quotas = {**present, **changes}
    families: defaultdict[str | None, dict[str, Quantities]] = defaultdict(dict)
    for role, quota in quotas.items():
        if quota.guarantees:
            families[parent_of(role)][role] = quota.guarantees
    for parent, children in families.items():
        if parent is not None:
            _check_parent(parent, quotas.get(parent, Quota()).guarantees, children)
    promised, before = _sum(families[None]), _sum({it: present[it].guarantees for it in present if "/" not in it})
    # A change that promises no more must go through even on a shrunken cluster, or quota could not be lowered.
    if not force and any(amount > max(capacity.get(name, 0), before[name]) for name, amount in promised.items()):
        raise InvalidError(
            f"Invalid QuotaConfig: total quota guarantees '{format_quantities(promised)}'"
            f" exceed cluster capacity '{format_quantities(capacity)}' {_USE_FORCE}"
        )


def format_quantities(quantities: Quantities) -> str:
    return "; ".join(f"{name}:{format_scalar(amount)}" for name, amount in sorted(quantities.items())) or "{}"


def _check_one(role: str, quota: Quota) -> None:
    if validate_role(role) == DEFAULT_ROLE and quota:
        raise InvalidError("Invalid QuotaConfig: the default role '*' cannot have quota; give the frameworks a role")
    if not _within_limits(quota.guarantees, quota):
        raise InvalidError(
            f"Invalid QuotaConfig: 'QuotaConfig.guarantees' {format_quantities(quota.guarantees)} of role '{role}'"
            f" is not contained within the 'QuotaConfig.limits' {format_quantities(quota.limits)}"
        )


def _check_parent(parent: str, guarantees: Quantities, children: dict[str, Quantities]) -> None:
    needed = _sum(children)
    if any(amount > guarantees.get(name, 0) for name, amount in needed.items()):
        named = [f"'{child}' has '{format_quantities(children[child])}'" for child in sorted(children)[:MAX_NAMED]]
        raise InvalidError(
            f"Invalid QuotaConfig: role '{parent}' would be guaranteed '{format_quantities(guarantees)}', which is less"
            f" than the '{format_quantities(needed)}' of its children ({', '.join(named)}). Raise the guarantee of"
            f" '{parent}' or lower theirs, first or in the same call."
        )


def _within_limits(quantities: Quantities, quota: Quota) -> bool:
    return all(quantities.get(name, 0) <= limit for name, limit in quota.limits.items())


def _sum(by_role: Mapping[str, Quantities]) -> Counter[str]:
    total: Counter[str] = Counter()
    for quantities in by_role.values():
        total.update(quantities)
    return total
