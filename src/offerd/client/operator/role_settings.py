"""Reading and writing the weights, the quota and the maximum run times of roles."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import Any

from offerd.client.operator.listings import Listings
from offerd.client.records import Quota
from offerd.model.errors import InvalidError
from offerd.model.listings.records import Amounts
from offerd.model.parsers import NANOSECONDS


class RoleCalls(Listings):
    """The part of `Operator` that configures roles."""

    async def weights(self) -> dict[str, float]:
        return {it["role"]: it["weight"] for it in (await self.call_json("GET_WEIGHTS")).get("weight_infos", ())}

    async def set_weights(self, weights: Mapping[str, float]) -> None:
        """Set the weights of these roles, and keep those of the others."""
        infos = ({"role": role, "weight": weight} for role, weight in weights.items())
        await self._call_in_batches("UPDATE_WEIGHTS", "weight_infos", infos)

    async def quotas(self) -> dict[str, Quota]:
        configs = (await self.call_json("GET_QUOTA"))["status"].get("configs", ())
        quotas = {it["role"]: Quota(_numbers(it, "guarantees"), _numbers(it, "limits")) for it in configs}
        return {role: quota for role, quota in quotas.items() if quota != Quota()}  # Mesos may list an empty quota.

    async def max_run_times(self) -> dict[str, float]:
        """The seconds for which a task may run, for each role that has a maximum. It holds for the roles below too."""
        configs = (await self.call_json("GET_QUOTA"))["status"].get("configs", ())
        return {
            it["role"]: int(it["max_run_time"]["nanoseconds"]) / NANOSECONDS for it in configs if "max_run_time" in it
        }

    async def update_quota(
        self,
        role: str,
        *,
        guarantees: Mapping[str, float | None] | None = None,
        limits: Mapping[str, float | None] | None = None,
        max_run_time: float | None = None,
        force: bool = False,
    ) -> None:
        """Change the amounts that are named, and keep the others. None removes one. `force` is as in `set_quotas`.

        `max_run_time` is in seconds, and applies to tasks that start from now on. `math.inf` removes it.
        """
        from offerd.model.resources.text_forms import changed

        guarantees, limits, more = guarantees or {}, limits or {}, {}
        if max_run_time is not None:
            if not (isinstance(max_run_time, int | float) and max_run_time >= 0.001):
                raise InvalidError(f"A maximum run time is seconds above zero, or math.inf, not {max_run_time!r}.")
            await self.require_offerd("has no maximum run times.")
            more["max_run_time"] = {"nanoseconds": round(max_run_time * NANOSECONDS) if max_run_time < inf else 0}
        if not force:
            await self._check_resource_names({role: [*guarantees, *limits]})
        present = (await self.quotas()).get(role, Quota())
        quota = Quota(changed(present.guarantees, guarantees), changed(present.limits, limits))
        await self._write_quotas({role: quota}, force or not (guarantees or limits), **more)

    async def set_quotas(self, quotas: Mapping[str, Quota], *, force: bool = False) -> None:
        """Replace the whole quota of these roles, all or nothing.

        `force` allows a resource that no agent has, and skips the checks against capacity and use.
        """
        if not force:
            await self._check_resource_names({role: [*it.guarantees, *it.limits] for role, it in quotas.items()})
        await self._write_quotas(quotas, force)

    async def _check_resource_names(self, named: Mapping[str, Iterable[str]]) -> None:
        from offerd.model.resources.text_forms import find_misspelling

        if not any(find_misspelling(names, ()) for names in named.values()):
            return
        present, of_agents = await self.quotas(), {name for agent in await self.agents() for name in agent.total}
        for role, names in named.items():
            quota = present.get(role, Quota())
            if fault := find_misspelling(set(names).difference(quota.guarantees, quota.limits), of_agents):
                raise InvalidError(f"{fault} Nothing was changed. For a resource of agents yet to join, use --force.")

    async def _write_quotas(self, quotas: Mapping[str, Quota], force: bool, **more: object) -> None:
        configs = [
            {"role": role, "guarantees": _scalars(quota.guarantees), "limits": _scalars(quota.limits), **more}
            for role, quota in quotas.items()
        ]
        await self.call_json("UPDATE_QUOTA", force=force, quota_configs=configs)


def _scalars(numbers: Amounts) -> dict[str, dict[str, float]]:
    return {name: {"value": value} for name, value in numbers.items()}


def _numbers(config: Mapping[str, Any], part: str) -> dict[str, float]:
    return {name: scalar["value"] for name, scalar in sorted(config.get(part, {}).items())}
