"""The answers to a shell that asks what may come next on a command line. argcomplete speaks to the shell."""

import argparse
import asyncio
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import argcomplete

from offerd.cli.commands import COMMANDS, command_main
from offerd.model.errors import OfferdError

if TYPE_CHECKING:
    from offerd.client.workloads.client import JobsClient

TIMEOUT_SECONDS = 2
MAX_NAMES = 200


def answer_shell() -> None:
    """Print the completions and exit. For a command's options, this runs the command, whose parser calls `complete`."""
    line = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]
    words = argcomplete.split_line(line)[3][int(os.environ["_ARGCOMPLETE"]) :]
    parser = argparse.ArgumentParser(add_help=False)
    if not words:
        parser = argparse.ArgumentParser()
        parser.add_argument("--version", action="store_true", help="print the version")
        commands = parser.add_subparsers()
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
    elif words[0] in COMMANDS:
        os.environ["_ARGCOMPLETE"] = str(int(os.environ["_ARGCOMPLETE"]) + 1)
        command_main(words[0])(["--help"])
    complete(parser)


def complete(parser: argparse.ArgumentParser) -> None:
    argcomplete.autocomplete(parser, always_complete_options=False)


def live_names(kinds: str, prefix: str, parsed_args: argparse.Namespace, **_: object) -> dict[str, str]:
    """The cluster's names that start with `prefix`, each with a description that zsh and fish show."""
    try:
        names, is_whole = asyncio.run(_fetch_all(kinds.split(","), prefix, parsed_args.master))
    except (OfferdError, TimeoutError):
        return {}
    fitting = {name: about for name, about in names.items() if name.startswith(prefix) and (name + about).isprintable()}
    # The shell fills in what all names start with. If some are missing here, adding the prefix itself prevents that.
    return fitting if is_whole or not prefix or not fitting else {prefix: "and more"} | fitting


async def _fetch_all(kinds: Sequence[str], prefix: str, master: str | None) -> tuple[dict[str, str], bool]:
    from offerd.client.workloads.client import JobsClient

    async with asyncio.timeout(TIMEOUT_SECONDS), JobsClient(master, patience=0) as operator:
        parts = [await _fetch(operator, kind, prefix) for kind in kinds]
    return {name: about for names, _ in parts for name, about in names.items()}, all(whole for _, whole in parts)


async def _fetch_kept(client: "JobsClient", kind: str, prefix: str) -> tuple[dict[str, str], bool]:
    """The names that the jobs framework has. A cluster may run without it."""
    try:
        if kind != "job":
            return {
                it.name: kind for it in await (client.services() if kind == "service" else client.schedules())
            }, True
        page = await client.jobs(limit=MAX_NAMES)
    except OfferdError:
        return {}, True
    by_name = prefix and not prefix.isdigit()
    names = {it.name if by_name else it.id: f"{it.name}, {it.state}" for it in reversed(page.items)}
    return names, len(page) == page.total


async def _fetch(operator: "JobsClient", kind: str, prefix: str) -> tuple[dict[str, str], bool]:
    if kind in ("job", "service", "schedule"):
        return await _fetch_kept(operator, kind, prefix)
    if kind == "role":
        return {role.name: "role" for role in await operator.roles(search=prefix)}, True
    listing = getattr(operator, f"{kind}s")
    # Ask both ways: `match` omits longer names if one is exact, and `search` may fill its page with other names.
    pages = [await listing(**{how: prefix}, limit=MAX_NAMES) for how in ("match", "search")[: 1 + bool(prefix)]]
    live: dict[str, str] = {}
    ended: dict[str, str] = {}
    for row in (row for page in pages for row in page):
        name = row.hostname if kind == "agent" else row.name
        usual, other = (row.id, name) if kind == "task" else (name or row.id, row.id)
        if (word := usual if usual.startswith(prefix) else other).startswith(prefix):
            (ended if _has_ended(row) else live).setdefault(word, row.state.removeprefix("TASK_").lower())
    # Ended items are listed last, and are suggested only if no live one fits.
    return live or ended, all(len(page) == page.total or (live and _has_ended(page[-1])) for page in pages)


def _has_ended(row: Any) -> bool:
    return bool(row.state == "completed" or getattr(row, "ended", False))
