"""`offerd usage`."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from offerd.cli.exits import UsageError
from offerd.cli.operating import operate
from offerd.cli.options import Parser, checked
from offerd.cli.terminal.tables import note, print_json, print_table
from offerd.client.operator.operator import Operator
from offerd.model import parsers
from offerd.model.listings.records import USAGE_GROUPS
from offerd.model.units import parse_time
from offerd.model.usage_table import UsageTable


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
    table = UsageTable(rows.items, options.by)
    if options.json:
        print_json(rows.items)
    elif options.csv:
        sys.stdout.writelines(table.csv_lines())
    else:
        totals: defaultdict[str, float] = defaultdict(float)
        for name, hours in (it for row in rows for it in row.hours.items()):
            totals[name] += hours
        named = [(table.names(row), row.hours) for row in rows]
        named += [(["total", *[""] * (len(options.by) - 1)], totals)] * (len(rows) > 1)
        cells = ([*names, *map(_rounded, table.amounts(hours))] for names, hours in named)
        print_table([it.upper().replace("_", " ") for it in table.headings], cells)
        if not rows:
            note("Nothing that you may view ran in that time.")


def _rounded(hours: float) -> str:
    """Two decimals, or as many more as three digits of a small amount need."""
    return f"{hours:,.2f}" if hours >= 1 else f"{float(f'{hours:.3g}'):.9f}".rstrip("0").rstrip(".")
