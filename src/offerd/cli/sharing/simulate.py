"""`offerd simulate`."""

import argparse
import gc
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from offerd.cli.options import Parser, checked
from offerd.cli.terminal.formats import count
from offerd.cli.terminal.progress import ProgressBar
from offerd.cli.terminal.tables import print_json, print_table, say
from offerd.model.parsers import integer
from offerd.model.units import parse_time_limit

if TYPE_CHECKING:
    from offerd.simulator.whatif.report.results import PolicyReport, Result
    from offerd.simulator.whatif.scenario.reader import Scenario

MAX_NEVER_STARTED = 10  # Lines about tasks that never started, for each policy. --json and --html have all.
EXAMPLES = (
    "Examples: offerd simulate scenario.toml --html report.html;"
    " offerd simulate --from-master --limit 'batch=cpus:100;mem:400G'"
)

_ROLE_FLAGS = ("guarantee", "limit", "weight", "max_run_time")
_TERMS = ("time_limit", "priority", "preemptible", "spread")


def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    scenario = _read(options)
    outcomes = _simulate(scenario)
    results = [outcome.result for outcome in outcomes]
    if options.json:
        report = {"title": scenario.title, "seed": scenario.seed, "notes": scenario.notes}
        print_json(report | {"policies": results})
    else:
        _print(scenario, results)
    if options.html:
        from offerd.simulator.whatif.report.page import write_page

        write_page(options.html, scenario, outcomes)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("simulate", epilog=EXAMPLES)
    parser.add_argument("scenario", nargs="?", type=Path, metavar="SCENARIO", help="a TOML file")
    parser.add_argument(
        "--from-master", nargs="?", const="", metavar="HOST:PORT", help="take agents, policy and load from a cluster"
    )
    parser.add_master()
    parser.add_argument("--seed", type=checked(integer()), metavar="N", help="default: the scenario's, or 1")
    parser.add_argument(
        "--until", type=checked(parse_time_limit), metavar="TIME", help="stop at this virtual time, such as 8h"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with plots")
    parser.add_json()
    load = parser.add_argument_group("another load").add_mutually_exclusive_group()
    load.add_argument("--trace", type=Path, metavar="FILE", help="the jobs of a CSV or SWF file")
    load.add_argument("--full-load", action="store_true", help="every role wants the whole cluster")
    parser.add_terms("for each workload and trace that does not say otherwise")
    changes = parser.add_argument_group("a policy to compare with; each may be repeated")
    for flag, form, example in (
        ("--guarantee", "ROLE=QUANTITIES", "'web=cpus:8;mem:16G'; 'web=' clears it"),
        ("--limit", "ROLE=QUANTITIES", "batch=cpus:100"),
        ("--weight", "ROLE=WEIGHT", "web=2"),
        ("--max-run-time", "ROLE=TIME", "batch=12h"),
        ("--set", "FLAG=VALUE", "fair_share_half_life=1h, or another flag of the master's allocator"),
    ):
        changes.add_argument(flag, type=_pair(form), action="append", default=[], metavar=form, help=f"as in {example}")
    changes.add_argument("--allocator", metavar="MODULE:CLASS", help="a plug-in, as the master takes it")

    options = parser.parse_args(arguments)
    if not options.scenario and (options.from_master or "").lower().endswith(".toml"):
        options.scenario, options.from_master = Path(options.from_master), ""
    if not options.scenario and options.from_master is None:
        parser.error("name a scenario, or give --from-master")
    for key in _ROLE_FLAGS:
        if len(dict(pairs := getattr(options, key))) < len(pairs):
            parser.error(
                f"--{key.replace('_', '-')} names a role twice; resources go together, as in 'web=cpus:8;mem:16G'"
            )
    if options.html and options.html.suffix.lower() not in (".html", ".htm"):  # Never overwrite the scenario.
        parser.error(f"--html takes the name of a file to write, such as report.html, not {str(options.html)!r}")
    if options.html and not options.html.parent.is_dir():
        parser.error(f"there is no folder {str(options.html.parent)!r} for --html")
    return options


def _pair(form: str) -> Callable[[str], tuple[str, str]]:
    def parse(text: str) -> tuple[str, str]:
        name, equals, value = text.rpartition("=")
        if not (name and equals):
            raise ValueError(f"expected {form}")
        return name.strip(), value

    return checked(parse)


def _read(options: argparse.Namespace) -> "Scenario":
    import asyncio

    from offerd.simulator.whatif.scenario.live import read_live
    from offerd.simulator.whatif.scenario.reader import ScenarioOptions, read_scenario

    roles: dict[str, dict[str, str]] = {}
    for key in _ROLE_FLAGS:
        for role, value in getattr(options, key):
            roles.setdefault(role, {})[key] = value
    policy = dict(options.set) | ({"allocator": options.allocator} if options.allocator else {})
    chosen = ScenarioOptions(
        file=options.scenario,
        live=None if options.from_master is None else asyncio.run(read_live(options.from_master or options.master)),
        trace=options.trace,
        full=options.full_load,
        seed=options.seed,
        until=options.until,
        changes={"roles": roles, "policy": policy} if roles or policy else {},
        terms={key: value for key in _TERMS if (value := getattr(options, key))},
    )
    return read_scenario(chosen)


def _simulate(scenario: "Scenario") -> list["PolicyReport"]:
    import structlog

    from offerd.simulator.whatif.report.results import summarize
    from offerd.simulator.whatif.simulation.engine import Simulation

    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))  # A plug-in's failure is logged.
    gc.set_threshold(100_000, 50, 50)  # Nearly all that a run makes lives to its end.
    outcomes = []
    for policy in scenario.policies:
        simulation = Simulation(policy, scenario.workloads, scenario.seed, scenario.until)
        with ProgressBar(f"Simulating {policy.name}", simulation.tasks) as bar:
            simulation.run(bar.update)
            outcomes.append(summarize(simulation))
    return outcomes


def _print(scenario: "Scenario", results: Sequence["Result"]) -> None:
    from offerd.simulator.whatif.report.summary import joined, overview, role_table

    for note in scenario.notes:
        say(note)
    if len(results) > 1:
        say(f"{results[0].name} -> {results[1].name}")
        for difference in scenario.policies[0].differences(scenario.policies[1]):
            say(f"  {difference}")
    say(", ".join(f"{name}: {joined(cell)}" for name, cell in overview(results).items()))
    print()
    headings, rows = role_table(results)
    print_table(["ROLE", *map(str.upper, headings)], [[role, *map(joined, cells)] for role, cells in rows.items()])
    for result in results:
        if result.never_started:
            print()
            say("Never started" + f" under {result.name}" * (len(results) > 1) + ":")
        for it in result.never_started[:MAX_NEVER_STARTED]:
            whose = it.role if it.framework == it.role else f"{it.framework} in {it.role}"
            say(f"  {whose}: {count(it.tasks, 'task')} such as {it.example}. {it.reason}")
        if (more := len(result.never_started) - MAX_NEVER_STARTED) > 0:
            say(f"  {more:,} more are in --json and --html.")
