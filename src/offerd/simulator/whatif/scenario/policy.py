"""What is varied between two runs: weights, quota, the master's flags, and the agents."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

from offerd.allocator import AllocatorSettings, Quota, check_quotas
from offerd.daemons.master.flags import MasterFlags
from offerd.model.parsers import integer, number, with_megabytes
from offerd.model.resources.algebra import Quantities, Resources
from offerd.model.resources.text_forms import (
    changed,
    parse_attributes,
    parse_quantity_changes,
    parse_resources,
    validate_weight,
)
from offerd.model.roles import validate_role
from offerd.model.units import format_time
from offerd.simulator.whatif.model import MAX_AGENTS, AgentSpec, format_amounts
from offerd.simulator.whatif.scenario import values
from offerd.simulator.whatif.scenario.section import Section
from offerd.wire.proto import mesos_pb2 as pb

FLAGS = {  # The master's flags that count here, and the allocator's names for them.
    "allocator": "policy",
    "allocation_interval": "allocation_interval",
    "fair_share_half_life": "fair_share_half_life",
    "fair_sharing_excluded_resource_names": "excluded_names",
    "filter_gpu_resources": "filter_gpu_resources",
    "framework_sorter": "framework_sorter",
    "min_allocatable_resources": "min_allocatable",
    "role_sorter": "role_sorter",
    "set_aside_timeout": "set_aside_timeout",
}
POLICY_KEYS = ("agents", "roles", "policy")

_ROLE_KEYS = ("weight", "guarantee", "limit", "max_run_time")
_DECLARED = MasterFlags.declared()


@dataclass(frozen=True, kw_only=True)
class ClusterPolicy:
    name: str
    agents: Sequence[AgentSpec] = ()
    weights: Mapping[str, float] = field(default_factory=dict)
    quotas: Mapping[str, Quota] = field(default_factory=dict)
    max_run_times: Mapping[str, float] = field(default_factory=dict)
    flags: Mapping[str, str] = field(default_factory=dict)  # Unparsed. An empty value stands for the default.
    region: str | None = None

    def capacity(self) -> Quantities:
        return Resources.sum(agent.resources for agent in self.agents).quantities

    def settings(self) -> AllocatorSettings:
        given: dict[str, Any] = {FLAGS[flag]: _DECLARED[flag].parse(text) for flag, text in self.flags.items() if text}
        given["excluded_names"] = frozenset(given.get("excluded_names", ()))
        return AllocatorSettings(**given, region=self.region, prompt=True)

    def changed_by(self, section: Section) -> "ClusterPolicy":
        """Return this policy with the section's agents added, and with the roles and flags that it names changed."""
        agents, weights, quotas = list(self.agents), dict(self.weights), dict[str, Quota]()
        longest = dict(self.max_run_times)
        for group in section.sections("agents"):
            agents += _agents(group, len(agents))
        for role, table in _roles(section.section("roles")):
            if "weight" in table:
                weights[role] = table.get("weight", partial(_weight, role), 1.0)
            if "max_run_time" in table:
                longest[role] = table.get("max_run_time", values.time_limit, inf)
            quota = self.quotas.get(role, Quota())
            guarantees = table.pairs("guarantee", partial(_changed, quota.guarantees))
            limits = table.pairs("limit", partial(_changed, quota.limits))
            given = {"guarantees": guarantees, "limits": limits}
            if changes := {name: amounts for name, amounts in given.items() if amounts is not None}:
                quotas[role] = replace(quota, **changes)
        table = section.section("policy").allow(*FLAGS)
        flags = dict(self.flags)
        for flag in table.table:
            flags[flag] = table.parse(flag, ",".join(table.each(flag, str)), partial(_checked, flag))
        with section.errors_at("roles"):
            check_quotas(quotas, self.quotas)
        quotas, longest = {**self.quotas, **quotas}, {role: time for role, time in longest.items() if time < inf}
        return replace(self, agents=agents, weights=weights, quotas=quotas, max_run_times=longest, flags=flags)

    def describe(self) -> dict[str, str]:
        """Return the text of each setting that is not the default, by name."""
        texts = {"agents": f"{len(self.agents):,}"}
        texts |= {f"weight of {role}": f"{weight:g}" for role, weight in self.weights.items() if weight != 1}
        for role, quota in self.quotas.items():
            parts = {f"guarantee of {role}": quota.guarantees, f"limit of {role}": quota.limits}
            texts |= {name: format_amounts(amounts) for name, amounts in parts.items() if amounts}
        texts |= {f"maximum run time of {role}": format_time(time) for role, time in self.max_run_times.items()}
        return texts | {flag: text for flag, text in self.flags.items() if text not in ("", _DECLARED[flag].default)}

    def differences(self, other: "ClusterPolicy") -> list[str]:
        before, after = self.describe(), other.describe()

        def value(texts: dict[str, str], name: str) -> str:
            default = _DECLARED[name].default if name in FLAGS else "1" if name.startswith("weight") else None
            return texts.get(name) or default or "none"

        differing = [name for name in before | after if before.get(name) != after.get(name)]
        return [f"{name}: {value(before, name)} -> {value(after, name)}" for name in differing]


def _roles(section: Section) -> Iterator[tuple[str, Section]]:
    for name in section.table:
        table = section.section(name)
        for child, value in table.table.items():
            if isinstance(value, dict) and child not in _ROLE_KEYS:
                raise table.error("", f'unknown key {child!r}. For a role below it, write [roles."{name}/{child}"]')
        yield section.parse(name, name, validate_role), table.allow(*_ROLE_KEYS)


def _weight(role: str, text: str) -> float:
    return validate_weight(role, number()(text))


def _changed(present: Quantities, text: str) -> Quantities:
    """Apply changes such as `cpus:8;mem:none`, as `offerd quota` does."""
    changes = parse_quantity_changes(with_megabytes(text))
    return changed(present, changes) if changes else {}


def _agents(group: Section, before: int) -> Iterator[AgentSpec]:
    group.allow("name", "count", "resources", "attributes").need("resources", '"cpus:16;mem:64G"')
    name, count = group.get("name", values.name, "agent"), group.get("count", integer(0, MAX_AGENTS), 1)
    if before + count > MAX_AGENTS:
        raise group.error("count", f"a simulation has at most {MAX_AGENTS:,} agents")
    total = group.pairs("resources", lambda text: parse_resources(with_megabytes(text)))
    if total is None or not total.scalars:
        raise group.error("resources", 'an agent needs some, such as "cpus:16;mem:64G"')
    if isinstance(group.table.get("attributes"), dict):
        table = group.section("attributes")
        alternatives = [table.each(key, partial(_attribute, key)) or [[]] for key in table.table]
    else:
        alternatives = [[group.get("attributes", parse_attributes) or []]]
    scalars = Resources(total.scalars)
    for index in range(count):
        attributes = [attribute for choices in alternatives for attribute in choices[index % len(choices)]]
        yield AgentSpec(pb.AgentInfo(hostname=f"{name}{before + index + 1}", attributes=attributes), scalars)


def _attribute(name: str, value: str) -> list[pb.Attribute]:
    return parse_attributes(f"{name}:{value}")


def _checked(flag: str, text: str) -> str:
    if text:
        _DECLARED[flag].parse(text)
    return text
