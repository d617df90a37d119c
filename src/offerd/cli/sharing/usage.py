"""`offerd usage`."""

import argparse
import csv
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from offerd.cli.exits import UsageError
from offerd.cli.operating import operate
from offerd.cli.options import Parser, checked
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_json, print_table, printable
from offerd.client.operator.operator import Operator
from offerd.model import parsers
from offerd.model.listings.records import USAGE_GROUPS, UsageRecord
from offerd.model.units import IN_MEGABYTES, parse_time

_ALWAYS_SHOWN = ("cpus", "gpus", "mem", "disk")
_HEADINGS = {"cpus": "cpu", "gpus": "gpu", "mem": "mem_gb", "disk": "disk_gb"}
_FORMULA_STARTS = ("=", "+", "-", "@")


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        "usage",
        epilog="Usage is what tasks and executors were given, times how long they held it, whether or not they kept it "
        "busy. It is kept for 400 days. Days are in UTC, as is a date or a time without an offset.",
    )
    moment = checked(_moment)
    since = "a time ago, such as 7d or 90m, or a date, such as 2027-01-31 or 2027-01-31T08:00+01:00 (default: 7d)"
    parser.add_argument("--since", type=moment, default="7d", metavar="TIME", help=since)
    parser.add_argument("--until", type=moment, metavar="TIME", help="the end, in the same forms (default: now)")
    by = f"a row for each {', '.join(USAGE_GROUPS)}, or for several of these (default: role,user)"
    parser.add_argument("--by", type=checked(_groups), default="role,user", metavar="NAMES", help=by)
    parser.add_argument("--csv", action="store_true", help="print CSV, for a spreadsheet")
    parser.add_master()
    parser.add_json()
    options = parser.parse_args(arguments)
    if options.csv and options.json:
        raise UsageError("Give --csv or --json, and not both.")
    now = datetime.now(UTC)
    start, end = (now - it if isinstance(it, timedelta) else it for it in (options.since, options.until or now))
    if start >= end:
        raise UsageError("--since must be earlier than --until, which is now unless it is given.")
    operate(options, _show)


def _moment(text: str) -> datetime | timedelta:
    try:
        if text[4:5] != "-":
            return timedelta(seconds=parse_time(text))
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise ValueError("expected a time ago, such as 7d or 90m, or a date, such as 2027-01-31") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _groups(text: str) -> list[str]:
    return list(dict.fromkeys(map(parsers.choice(*USAGE_GROUPS), parsers.names(text.lower()))))


async def _show(operator: Operator, options: argparse.Namespace) -> None:
    rows = await operator.usage(since=options.since, until=options.until, by=options.by)
    totals = Counter(dict.fromkeys(_ALWAYS_SHOWN, 0))
    for row in rows:
        totals.update(row.hours)
    resources = formats.in_order(totals)
    headings = [*options.by, *(f"{_HEADINGS.get(name, name)}_hours" for name in resources)]
    if options.json:
        print_json(rows.items)
    elif options.csv:
        lines = csv.writer(sys.stdout, lineterminator="\n")
        lines.writerow(map(_as_text, headings))
        for row in rows:
            amounts = (f"{it:.9f}".rstrip("0").rstrip(".") for it in _amounts(row.hours, resources))
            lines.writerow([*map(_as_text, _names(row, options.by)), *amounts])
    else:
        named = [(_names(row, options.by), row.hours) for row in rows]
        named += [(["total", *[""] * (len(options.by) - 1)], dict(totals))] * (len(rows) > 1)
        cells = ([*names, *map(_rounded, _amounts(hours, resources))] for names, hours in named)
        print_table([it.upper().replace("_", " ") for it in headings], cells)
        if not rows:
            note("Nothing that you may view ran in that time.")


def _names(row: UsageRecord, by: Sequence[str]) -> list[str]:
    return [getattr(row, name) for name in by]


def _amounts(hours: Mapping[str, float], resources: Sequence[str]) -> list[float]:
    return [hours.get(name, 0.0) / (1024 if name in IN_MEGABYTES else 1) for name in resources]


def _rounded(hours: float) -> str:
    """Two decimals, or as many more as three digits of a small amount need."""
    return f"{hours:,.2f}" if hours >= 1 else f"{float(f'{hours:.3g}'):.9f}".rstrip("0").rstrip(".")


def _as_text(text: str) -> str:
    """A spreadsheet takes a cell for a formula by its first letter, unless an apostrophe comes first."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
