"""Results as text and table rows, for both the terminal and the HTML page."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from offerd.model.units import format_time
from offerd.simulator.whatif.report.results import Figures, Result

CLUSTER = "(all)"

Cell: TypeAlias = list[str]  # One text for each policy.


def format_percent(fraction: float) -> str:
    return f"{fraction:.1%}".replace(".0%", "%")


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1):g}"


def joined(cell: Cell) -> str:
    return " -> ".join(dict.fromkeys(cell))


def overview(results: Sequence[Result]) -> dict[str, Cell]:
    cells = {
        "agents": [it.settings["agents"] for it in results],
        "time": [format_time(it.seconds) for it in results],
    }
    for name in results[-1].capacity:
        if any(use := [it.cluster.use.get(name, 0) for it in results]):
            cells[f"use of {name}"] = list(map(format_percent, use))
    if any(it.cluster.preempted for it in results):
        cells["cpu-hours lost to preemption"] = [format_number(it.cluster.lost_cpu_seconds / 3600) for it in results]
    return cells


def role_table(results: Sequence[Result]) -> tuple[list[str], dict[str, list[Cell]]]:
    """Return the headings, and the cells of each role."""
    columns: dict[str, Callable[[Figures], str]] = {
        "tasks": lambda it: f"{it.tasks:,}",
        "share": lambda it: format_percent(it.share),
        "cpus": lambda it: format_number(it.held.get("cpus", 0)),
        "median wait": lambda it: format_time(it.wait.median) if it.wait else "-",
        "p95 wait": lambda it: format_time(it.wait.p95) if it.wait else "-",
        "worst wait": lambda it: format_time(it.wait.worst) if it.wait else "-",
    }
    if any(it.cluster.never_started for it in results):
        columns["never started"] = lambda it: f"{it.never_started:,}"
    if any(it.cluster.preempted for it in results):
        columns["preempted"] = lambda it: f"{it.preempted:,}"
    if any(it.cluster.timed_out for it in results):
        columns["timed out"] = lambda it: f"{it.timed_out:,}"
    figures = {role: [it.roles[role] for it in results] for role in results[0].roles}
    figures[CLUSTER] = [it.cluster for it in results]
    rows = {role: [list(map(show, both)) for show in columns.values()] for role, both in figures.items()}
    return list(columns), rows
