"""Reading and writing the quota of roles."""

from collections.abc import Iterable, Mapping

from offerd.client.operator.listings import Listings
from offerd.client.operator.records import Quota
from offerd.model.errors import InvalidError
from offerd.model.listings.records import Amounts
from offerd.model.resources.text_forms import changed, find_misspelling


async def read(master: Listings) -> dict[str, Quota]:
    configs = (await master.call_json("GET_QUOTA"))["status"].get("configs", ())
    quotas = {it["role"]: Quota(*(_numbers(it.get(part, {})) for part in ("guarantees", "limits"))) for it in configs}
    return {role: quota for role, quota in quotas.items() if quota != Quota()}  # Mesos may list an empty quota.


async def replace(master: Listings, quotas: Mapping[str, Quota], force: bool) -> None:
    if not force:
        await _check_names(master, {role: [*it.guarantees, *it.limits] for role, it in quotas.items()})
    await _write(master, quotas, force)


async def update(
    master: Listings,
    role: str,
    guarantees: Mapping[str, float | None],
    limits: Mapping[str, float | None],
    force: bool,
) -> None:
    if not force:
        await _check_names(master, {role: [*guarantees, *limits]})
    present = (await read(master)).get(role, Quota())
    quota = Quota(changed(present.guarantees, guarantees), changed(present.limits, limits))
    await _write(master, {role: quota}, force)


async def _check_names(master: Listings, named: Mapping[str, Iterable[str]]) -> None:
    if not any(find_misspelling(names, ()) for names in named.values()):
        return
    present, of_agents = await read(master), {name for agent in await master.agents() for name in agent.total}
    for role, names in named.items():
        quota = present.get(role, Quota())
        if fault := find_misspelling(set(names).difference(quota.guarantees, quota.limits), of_agents):
            raise InvalidError(f"{fault} Nothing was changed. For a resource of agents yet to join, use --force.")


async def _write(master: Listings, quotas: Mapping[str, Quota], force: bool) -> None:
    configs = [
        {"role": role, "guarantees": _scalars(quota.guarantees), "limits": _scalars(quota.limits)}
        for role, quota in quotas.items()
    ]
    await master.call_json("UPDATE_QUOTA", force=force, quota_configs=configs)


def _scalars(numbers: Amounts) -> dict[str, dict[str, float]]:
    return {name: {"value": value} for name, value in numbers.items()}


def _numbers(scalars: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {name: scalars[name]["value"] for name in sorted(scalars)}
