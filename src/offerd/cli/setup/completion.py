"""`offerd completion`, and the answers that a shell then asks for. argcomplete speaks to the shell."""

import argparse
import asyncio
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import argcomplete

from offerd.cli import COMMANDS, command_main
from offerd.cli.options import Parser
from offerd.model.errors import OfferdError

if TYPE_CHECKING:
    from offerd.client.operator.operator import Operator

PATIENCE_SECONDS = 2
MAX_NAMES = 200

_EPILOG = """For bash or zsh, add to its startup file: eval "$(offerd completion bash)", with zsh in place of bash
and after compinit. For fish, run once: offerd completion fish > ~/.config/fish/completions/offerd.fish"""


def main(arguments: Sequence[str]) -> int:
    parser = Parser("completion", epilog=_EPILOG)
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    print(argcomplete.shellcode(["offerd"], shell=parser.parse_args(arguments).shell))
    return 0


def answer_shell() -> None:
    """This does not return. A command's parser calls `complete` in place of parsing."""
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
    """Each with a description, which zsh and fish show."""
    try:
        names, is_whole = asyncio.run(_fetch_all(kinds.split(","), prefix, parsed_args.master))
    except (OfferdError, TimeoutError):
        return {}
    fitting = {name: about for name, about in names.items() if name.startswith(prefix) and (name + about).isprintable()}
    # Of a part, the shell would fill in a common start that the others do not have.
    return fitting if is_whole or not prefix or not fitting else {prefix: "and more"} | fitting


async def _fetch_all(kinds: Sequence[str], prefix: str, master: str | None) -> tuple[dict[str, str], bool]:
    from offerd.client.operator.operator import Operator

    async with asyncio.timeout(PATIENCE_SECONDS), Operator(master) as operator:
        parts = [await _fetch(operator, kind, prefix) for kind in kinds]
    return {name: about for names, _ in parts for name, about in names.items()}, all(whole for _, whole in parts)


async def _fetch(operator: "Operator", kind: str, prefix: str) -> tuple[dict[str, str], bool]:
    if kind == "role":
        return {role.name: "role" for role in await operator.roles(search=prefix)}, True
    listing = getattr(operator, f"{kind}s")
    # The first has no name that goes on from a whole one, and the second may be full of those that start otherwise.
    pages = [await listing(**{how: prefix}, limit=MAX_NAMES) for how in ("match", "search")[: 1 + bool(prefix)]]
    live: dict[str, str] = {}
    ended: dict[str, str] = {}
    for row in (row for page in pages for row in page):
        name = row.hostname if kind == "agent" else row.name
        usual, other = (row.id, name) if kind == "task" else (name or row.id, row.id)
        if (word := usual if usual.startswith(prefix) else other).startswith(prefix):
            (ended if _has_ended(row) else live).setdefault(word, row.state.removeprefix("TASK_").lower())
    # Those that have ended come last, and are offered only where no live one fits.
    return live or ended, all(len(page) == page.total or (live and _has_ended(page[-1])) for page in pages)


def _has_ended(row: Any) -> bool:
    return bool(row.state == "completed" or getattr(row, "ended", False))
