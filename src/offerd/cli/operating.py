"""What the commands that talk to a master share: connecting, listing and waiting."""

import argparse
import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from offerd.cli.exits import TimedOutError, UsageError
from offerd.cli.options import DEFAULT_ROWS
from offerd.cli.terminal.tables import note, print_json, printable
from offerd.client.operator.lookup import short_id
from offerd.client.operator.operator import Operator
from offerd.client.records import Page
from offerd.model.errors import InvalidError
from offerd.model.units import format_time

T = TypeVar("T")
C = TypeVar("C", bound=Operator)


def operate(options: argparse.Namespace, work: Callable[[Operator, argparse.Namespace], Awaitable[T]]) -> T:
    return operate_as(Operator, options, work)


def operate_as(kind: type[C], options: argparse.Namespace, work: Callable[[C, argparse.Namespace], Awaitable[T]]) -> T:
    async def connected() -> T:
        try:
            operator = kind(options.master)
        except InvalidError as error:
            raise UsageError(str(error)) from None
        async with operator:
            await operator.is_offerd()  # Fails early if the address is silent, or is not a master's.
            return await work(operator, options)

    return asyncio.run(connected())


def shown_id(whole: str) -> str:
    """An agent's or a framework's ID as a table shows it: short on a terminal, and otherwise whole."""
    return short_id(whole) if sys.stdout.isatty() else whole


def limit_of(options: argparse.Namespace) -> int | None:
    """How many rows to ask for. A script gets all, unless it gives --limit."""
    if options.limit is None:
        return None if options.json or options.quiet else DEFAULT_ROWS
    return options.limit or None


def print_one(options: argparse.Namespace, record: Any, print_details: Callable[[Any], None]) -> None:
    if options.json:
        print_json(record)
    elif options.quiet:
        print(printable(record.id))
    else:
        print_details(record)


def print_page(
    options: argparse.Namespace, page: Page[Any], noun: str, print_rows: Callable[[Page[Any]], None]
) -> None:
    if options.json:
        print_json(page.items)
    elif options.quiet:
        print("".join(printable(row.id) + "\n" for row in page), end="")
    else:
        print_rows(page)
        if len(page) < page.total:
            option = "--search" if "search" in options else "--state"
            note(f"{len(page):,} of {page.total:,} {noun}. Narrow them with {option}, or show all with --limit 0.")
    if page.dropped:
        failed = f" {page.dropped_failures:,} of them had failed." * bool(page.dropped_failures)
        note(f"Not listed: {page.dropped:,} ended {noun}, which the master has dropped from its history.{failed}")


@asynccontextmanager
async def waiting(options: argparse.Namespace, what: str) -> AsyncIterator[None]:
    """Apply --timeout to the block. If the wait is cut short, `what` tells the user what goes on in the cluster."""
    try:
        async with asyncio.timeout(options.timeout):
            yield
    except TimeoutError:
        raise TimedOutError(f"Stopped waiting after {format_time(options.timeout)}. {what}") from None
    except asyncio.CancelledError:
        note(f"Stopped waiting. {what}")
        raise
