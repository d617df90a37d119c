"""Reading and writing the quota of roles."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from offerd.client.operator.records import Quota
from offerd.model.errors import InvalidError
from offerd.model.listings.records import Amounts
from offerd.model.resources.quantity_changes import changed, find_misspelling

if TYPE_CHECKING:
    from offerd.client.operator.operator import Operator


async def replace(operator: "Operator", quotas: Mapping[str, Quota], force: bool) -> None:
    if not force:
        await _check_names(operator, {role: [*it.guarantees, *it.limits] for role, it in quotas.items()})
    await _write(operator, quotas, force)


async def update(
    operator: "Operator",
    role: str,
    guarantees: Mapping[str, float | None],
    limits: Mapping[str, float | None],
    force: bool,
) -> None:
    if not force:
        await _check_names(operator, {role: [*guarantees, *limits]})
    present = (await operator.quotas()).get(role, Quota())
    quota = Quota(changed(present.guarantees, guarantees), changed(present.limits, limits))
    await _write(operator, {role: quota}, force)


async def _check_names(operator: "Operator", named: Mapping[str, Iterable[str]]) -> None:
    if not any(find_misspelling(names, ()) for names in named.values()):
        return
    present, of_agents = await operator.quotas(), {name for agent in await operator.agents() for name in agent.total}
    for role, names in named.items():
        quota = present.get(role, Quota())
        if fault := find_misspelling(set(names).difference(quota.guarantees, quota.limits), of_agents):
            raise InvalidError(f"{fault} Nothing was changed. For a resource of agents yet to join, use --force.")


async def _write(operator: "Operator", quotas: Mapping[str, Quota], force: bool) -> None:
    configs = [
        {"role": role, "guarantees": _scalars(quota.guarantees), "limits": _scalars(quota.limits)}
        for role, quota in quotas.items()
    ]
    await operator.call_json("UPDATE_QUOTA", force=force, quota_configs=configs)


def _scalars(numbers: Amounts) -> dict[str, dict[str, float]]:
    return {name: {"value": value} for name, value in numbers.items()}
