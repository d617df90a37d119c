"""A scenario: one load, and one or two policies to put it under."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any
from unicodedata import normalize

from offerd.model.errors import InvalidError
from offerd.model.parsers import integer
from offerd.model.roles import lineage
from offerd.model.units import parse_time
from offerd.simulator.whatif.model import Workload, format_amounts
from offerd.simulator.whatif.scenario import values
from offerd.simulator.whatif.scenario.files import read_text
from offerd.simulator.whatif.scenario.live import LIVE_SECONDS, LiveCluster, full_load
from offerd.simulator.whatif.scenario.policy import POLICY_KEYS, ClusterPolicy
from offerd.simulator.whatif.scenario.section import Section, suggestion
from offerd.simulator.whatif.scenario.traces import read_trace
from offerd.simulator.whatif.scenario.workloads import read_workloads


@dataclass(frozen=True, kw_only=True)
class ScenarioOptions:
    """What the command line adds to a scenario, or gives in place of one."""

    file: Path | None = None
    live: LiveCluster | None = None
    trace: Path | None = None
    full: bool = False  # Every role wants the whole cluster.
    seed: int | None = None
    until: float | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)  # A table like the scenario's [compare].
    terms: Mapping[str, Any] = field(default_factory=dict)  # Keys for each workload and trace that lacks them.


@dataclass(frozen=True, kw_only=True)
class Scenario:
    title: str
    seed: int
    until: float
    workloads: list[Workload]
    policies: list[ClusterPolicy]
    notes: list[str]


def read_scenario(options: ScenarioOptions) -> Scenario:
    file, live = options.file, options.live
    top = Section(str(file or ""), _read_toml(file) if file else {})
    top.allow("title", "seed", "until", *POLICY_KEYS, "workloads", "traces", "compare")
    seed = top.get("seed", integer(), 1) if options.seed is None else options.seed
    until = top.get("until", parse_time, inf) if options.until is None else options.until
    if not until:
        raise top.error("until", "the simulation must last longer than no time")
    notes = list(live.notes) if live else []
    policies = _policies(top, options, notes)

    traces = top.sections("traces", options.terms)
    if options.full:
        workloads = []
    elif options.trace:  # This replaces the scenario's load, with the keys of its first [[traces]].
        workloads = read_trace(traces[0] if traces else Section("", options.terms), options.trace, policies[-1], notes)
    else:
        workloads = read_workloads(top.sections("workloads", options.terms), seed, until)
        for trace in traces:
            trace.need("file", '"jobs.csv"')
            path = (file or Path()).parent / trace.parse("file", trace.table["file"], values.name)
            workloads += read_trace(trace, path, policies[-1], notes)
    if not (workloads or live or options.full):
        raise top.error("", "there is no work. Add [[workloads]] or [[traces]], or give --trace or --full-load")
    if not workloads:
        if options.terms:
            notes.append("A time limit, priority, preemptible mark or spread applies only to workloads and traces.")
        until = LIVE_SECONDS if until == inf else until
        is_limited = any(seconds < until for policy in policies for seconds in policy.max_run_times.values())
        ending = "Tasks end only at their role's maximum run time." if is_limited else "No task ends."
        if live and live.workloads and not options.full:
            workloads = live.workloads
            notes.append(f"The load is what runs and waits now, submitted at once to an empty cluster. {ending}")
        else:
            named = [role for it in top.sections("workloads") for role in it.each("role", str)]
            workloads = full_load(policies, [*named, *(live.roles if live else ())])
            notes.append(f"The load is that every role wants the whole cluster. {ending}")
    notes += _warnings(policies, workloads)
    title = top.get("title", values.name, file.name if file else policies[0].name)
    return Scenario(title=title, seed=seed, until=until, workloads=workloads, policies=policies, notes=notes)


def _read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()
        remedy = 'Text needs straight quotes, as in mem = "2G" and [roles."eng/web"], and a key is given once.'
        if not file.name.lower().endswith(".toml"):
            remedy = "A scenario is a TOML file; a trace goes after --trace."
        raise InvalidError(f"{file}: {error}: {line[:80]!r}. {remedy}") from None


def _policies(top: Section, options: ScenarioOptions, notes: list[str]) -> list[ClusterPolicy]:
    live, compare = options.live, top.section("compare").allow("name", *POLICY_KEYS)
    described = (live.policy if live else ClusterPolicy(name="baseline")).changed_by(top)
    baseline = live.policy if live else described
    changed = described.changed_by(compare).changed_by(Section("the command line", options.changes))
    if live and live.plug_in:  # Code is never loaded on a master's word alone.
        if changed.flags.get("allocator") == live.plug_in:
            baseline = replace(baseline, flags={**baseline.flags, "allocator": live.plug_in})
        else:
            notes.append(f"The master's plug-in is left out. If you trust it, add --allocator {live.plug_in!r}.")
    if not baseline.agents:
        if live:
            raise InvalidError("The cluster has no active agents, so there is nothing to simulate.")
        raise top.error("", 'there are no agents. Add [[agents]] with resources = "cpus:16;mem:64G", or --from-master')
    if baseline.differences(changed):
        return [baseline, replace(changed, name=compare.get("name", values.name, "changed"))]
    if options.changes or compare.table:
        notes.append("The policy to compare with is the same as the baseline.")
    return [baseline]


def _warnings(policies: list[ClusterPolicy], workloads: list[Workload]) -> list[str]:
    """Warn of what is allowed but is likely a mistake, such as a misspelled role."""
    first, policy = policies[0], policies[-1]
    capacity, warnings = policy.capacity(), []
    busy = sorted({role for workload in workloads for role in lineage(workload.role)})
    for role in sorted({*policy.weights, *policy.quotas}.difference(busy)):
        if (first.weights.get(role), first.quotas.get(role)) != (policy.weights.get(role), policy.quotas.get(role)):
            warnings.append(f"Role {role!r} is changed, but has no work. {suggestion(role, busy[:20])}")
    spellings: dict[str, str] = {}
    for role in sorted({*busy, *policy.weights, *policy.quotas}):
        if (other := spellings.setdefault(normalize("NFKC", role).casefold().rstrip("."), role)) != role:
            warnings.append(f"{other!r} and {role!r} are spelled differently, so they are two roles.")
    named = {name for quota in policy.quotas.values() for name in (*quota.guarantees, *quota.limits)}
    for name in sorted(named - {*capacity}):
        warnings.append(f"Quota names {name!r}, which no agent has. {suggestion(name, capacity)}")
    for name, total in capacity.items():
        guaranteed = sum(quota.guarantees.get(name, 0) for role, quota in policy.quotas.items() if "/" not in role)
        if guaranteed > total:
            amounts = format_amounts({name: guaranteed})
            warnings.append(f"The guarantees come to {amounts}, more than the cluster has. A master needs --force.")
    return warnings
