"""The report as one HTML file, with no script and nothing to fetch."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from offerd.model.errors import OfferdError
from offerd.model.units import format_time
from offerd.simulator.whatif.report.plots import Axis, Curve, add, plot
from offerd.simulator.whatif.report.results import POINTS, PolicyReport, Result, RoleHistory, Series
from offerd.simulator.whatif.report.summary import (
    Cell,
    format_number,
    format_percent,
    overview,
    role_table,
)
from offerd.simulator.whatif.scenario.reader import Scenario
from offerd.store.replacing import refuse_special_file

COLOURS = ("#3b78d8", "#e8862e", "#2fa47a", "#d9506b", "#8d68cf", "#c2a323", "#35adc9", "#a06a4b", "#8b94a3")
RESOURCE_COLOURS = ("#56637a", "#b455b8", "#7fae3a", "#b98f55")
OTHERS = "(other roles)"
ARROW = " \u2192 "

_FRACTIONS = [index / 200 for index in range(201)]


def write_page(file: Path, scenario: Scenario, reports: Sequence[PolicyReport]) -> None:
    """Replace the file only once the whole page is written, so that a failure leaves it as it was."""
    target = file.resolve()
    draft = target.with_name(f".offerd-{os.getpid()}.html")
    try:
        refuse_special_file(target)
        draft.write_text(render(scenario, reports), "utf-8")
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OfferdError(f"Cannot write {file}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def render(scenario: Scenario, reports: Sequence[PolicyReport]) -> str:
    results = [report.result for report in reports]
    html = Element("html", lang="en")
    head, body = add(html, "head"), add(html, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'")
    add(head, "title", f"{scenario.title}: offerd simulation")
    add(head, "style", files(__package__).joinpath("page.css").read_text("utf-8"))
    add(body, "h1", scenario.title)
    compared = f": {ARROW.join(it.name for it in results)}" * (len(results) > 1)
    add(body, "p", f"An offerd simulation with seed {scenario.seed}{compared}.")
    for note in scenario.notes:
        add(body, "p", note)
    if differences := scenario.policies[0].differences(scenario.policies[-1]):
        changes = add(body, "ul")
        for difference in differences:
            add(changes, "li", difference.replace(" -> ", ARROW))
    cards = add(body, "dl")
    for name, cell in overview(results).items():
        add(card := add(cards, "div"), "dt", name)
        _fill(add(card, "dd"), cell)

    add(body, "h2", "Roles")
    add(body, "p", "Share and cpus are averages over time. A role includes those below it.")
    headings, rows = role_table(results)
    _table(body, ["role", *headings], ([[role], *cells] for role, cells in rows.items()), "figures")
    _never_started(body, results)
    _plots(body, reports)
    add(settings := add(body, "details"), "summary", "Settings")
    names = {name: None for it in results for name in it.settings}
    rows_of_settings = ([[name], *([it.settings.get(name, "-")] for it in results)] for name in names)
    _table(settings, ["", *(it.name for it in results)], rows_of_settings)
    return f"<!DOCTYPE html>\n{tostring(html, 'unicode', method='html')}\n"


def _fill(parent: Element, cell: Cell) -> None:
    if cell[0] != cell[-1]:
        add(parent, "span", cell[0] + ARROW, class_="before")
    add(parent, "span" if cell[0] == cell[-1] else "b", cell[-1])


def _table(parent: Element, headings: Sequence[str], rows: Iterable[Sequence[Cell]], kind: str = "") -> None:
    table = add(add(parent, "div", class_="scroll"), "table", class_=kind)
    top, body = add(add(table, "thead"), "tr"), add(table, "tbody")
    for heading in headings:
        add(top, "th", heading)
    for cells in rows:
        row = add(body, "tr")
        for cell in cells:
            _fill(add(row, "td"), cell)


def _never_started(body: Element, results: Sequence[Result]) -> None:
    rows = [
        (result.name, it.role, it.framework, f"{it.tasks:,}", format_time(it.since), it.example, it.reason)
        for result in results
        for it in result.never_started
    ]
    if rows:
        add(body, "h2", "Never started")
        headings = ["policy", "role", "framework", "tasks", "since", "such as", "why"]
        _table(body, headings, ([[text] for text in row] for row in rows))


def _plots(body: Element, reports: Sequence[PolicyReport]) -> None:
    """Add the plots, each with the policies side by side on the same axes."""
    results, groups = [report.result for report in reports], _grouped(reports)
    colours = dict(zip(groups[0], COLOURS, strict=False))
    time = Axis.of_time(max(result.seconds for result in results))
    whole = Axis(1, 0.25, format_percent)
    holder = add(body, "div", class_="plots" * (len(results) == 1))

    def section(title: str, curves: list[list[Curve]], x_axis: Axis, y_axis: Axis, stacked: bool) -> None:
        add(part := add(holder, "section"), "h2", title)
        legend = add(part, "div", class_="legend")
        for name, colour in {curve.name: curve.colour for some in curves for curve in some}.items():
            add(add(legend, "span"), "i", style=f"background:{colour}").tail = name
        row = add(part, "div", class_="plots")
        for result, some in zip(results, curves, strict=True):
            figure = add(row, "figure")
            if len(results) > 1:
                add(figure, "figcaption", result.name)
            plot(figure, f"{title}: {result.name}", x_axis, y_axis, some, stacked=stacked)

    def by_role(points: Callable[[Result, RoleHistory], Sequence[tuple[float, float]]]) -> list[list[Curve]]:
        return [
            [Curve(role, colours[role], points(result, history)) for role, history in histories.items()]
            for result, histories in zip(results, groups, strict=True)
        ]

    use_colours = dict(zip(results[-1].capacity, cycle(RESOURCE_COLOURS)))  # Added agents may bring a new resource.
    use = [_use(result, histories.values(), use_colours) for result, histories in zip(results, groups, strict=True)]
    section("Use of the cluster", use, time, whole, False)
    for name in results[-1].capacity:
        if any(result.cluster.use.get(name) for result in results):
            held = by_role(lambda result, it: _points(result, it.held[name], result.capacity.get(name, 1)))  # noqa: B023
            section(f"Who holds the {name}", held, time, whole, True)
    queues = by_role(lambda result, history: _points(result, history.queue, 1))
    longest = max(
        sum(value for _, value in row) for some in queues for row in zip(*(it.points for it in some), strict=True)
    )
    section("Tasks that wait", queues, time, Axis.of_numbers(max(longest, 5), format_number), True)
    if worst := max((result.cluster.wait.worst for result in results if result.cluster.wait), default=0):
        waits = by_role(lambda _, history: list(zip(history.wait_quantiles(_FRACTIONS), _FRACTIONS, strict=False)))
        section("Tasks that started, by their wait", waits, Axis.of_time(worst), whole, False)


def _grouped(reports: Sequence[PolicyReport]) -> list[dict[str, RoleHistory]]:
    """Colours can tell only a few roles apart, so merge roles into their ancestors, and the smallest into one."""
    histories, most = reports[0].histories, len(COLOURS) - 1
    names = {role: role for role in histories}
    for depth in range(max(role.count("/") for role in histories), 0, -1):
        coarser = {role: "/".join(role.split("/")[:depth]) for role in histories}
        if len(set(names.values())) > most and len(set(coarser.values())) > 1:
            names = coarser
    work = defaultdict[str, float](float)
    for role, history in histories.items():
        work[names[role]] += sum(history.held["cpus"].values()) + sum(history.queue.values())
    shown = sorted(sorted(work, key=work.__getitem__, reverse=True)[:most])
    groups = []
    for report in reports:
        group = {name: RoleHistory(report.result.seconds) for name in [*shown, *[OTHERS] * (len(work) > most)]}
        for role, history in report.histories.items():
            group[names[role] if names[role] in shown else OTHERS].include(history)
        groups.append(group)
    return groups


def _use(result: Result, histories: Iterable[RoleHistory], colours: Mapping[str, str]) -> list[Curve]:
    totals = defaultdict[str, Series](lambda: Series(result.seconds))
    for history in histories:
        for name, series in history.held.items():
            totals[name].include(series)
    return [
        Curve(name, colours[name], _points(result, totals[name], capacity))
        for name, capacity in result.capacity.items()
    ]


def _points(result: Result, series: Series, whole: float) -> list[tuple[float, float]]:
    values = [value / whole for value in series.values()]
    middles = [((index + 0.5) * result.seconds / POINTS, value) for index, value in enumerate(values)]
    return [(0.0, values[0]), *middles, (result.seconds, values[-1])]
