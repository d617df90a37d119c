"""Argument parsing that the client commands share."""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from offerd.cli.commands import COMMANDS, is_completing
from offerd.cli.exits import Exit
from offerd.client.connection.config import DEFAULT_MASTER, default_master
from offerd.local import MAX_AGENTS
from offerd.model import parsers
from offerd.model.errors import OfferdError
from offerd.model.roles import validate_role
from offerd.model.units import parse_priority, parse_time_limit

T = TypeVar("T")

DEFAULT_ROWS = 100
TASK_HELP = "a task's ID or name, or the start of either; or JOB:INDEX or SERVICE:INDEX"


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str | None = None, epilog: str | None = None) -> None:
        # Each new argument makes a formatter. One without a width would import `shutil`, and with it all compressors.
        formatter = partial(argparse.HelpFormatter, width=80)
        super().__init__(
            f"offerd {command}", usage, COMMANDS[command], epilog, formatter_class=formatter, allow_abbrev=False
        )

    def format_help(self) -> str:
        self.formatter_class = argparse.HelpFormatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        self.exit(Exit.USAGE, f"{self.prog}: {message.rstrip('.')}. See '{self.prog} --help'.\n")

    def parse_args(self, args: Sequence[str]) -> argparse.Namespace:  # type: ignore[override]
        self._complete()
        return super().parse_args(args)

    def parse_intermixed_args(self, args: Sequence[str]) -> argparse.Namespace:  # type: ignore[override]
        self._complete()
        return super().parse_intermixed_args(args)

    def add_master(self) -> None:
        self.add_argument(
            "--master",
            metavar="HOST:PORT",
            default=default_master(),
            help=f"any master of the cluster, or a zk:// URL (default: $OFFERD_MASTER, config.toml, {DEFAULT_MASTER})",
        )

    def add_name(self, argument: str, kind: str = "", **options: Any) -> None:
        """Add an argument that names something in the cluster, such as a task or a job, which a shell can complete.

        `kind` says what it names, and defaults to the argument's own name.
        """
        kind = kind or argument.removeprefix("--")
        usual: dict[str, Any] = {"type": checked(validate_role) if kind == "role" else _name, "metavar": kind.upper()}
        action = self.add_argument(argument, **usual | options)
        action.completer = partial(_live_names, kind)  # type: ignore[attr-defined]

    def add_task(self) -> None:
        self.add_name("task", help=TASK_HELP)
        self.add_name("--framework", help="the task's framework, if several tasks have the same ID")
        self.add_master()

    def add_variables(self) -> None:
        self.add_argument(
            *("-e", "--env"),
            type=_variable,
            action="append",
            default=[],
            metavar="NAME[=VALUE]",
            help="a variable for the command; without a value, your own",
        )

    def add_terms(self, title: str) -> None:
        add = self.add_argument_group(title).add_argument
        add(
            "--time-limit",
            type=checked(parse_time_limit),
            metavar="TIME",
            help="kill a task after so long, such as 90s or 1h30m; a job with a short limit may start sooner",
        )
        add(
            "--priority",
            type=checked(parse_priority),
            metavar="N",
            help="within the role, higher goes first (default: 0)",
        )
        add(
            "--preemptible",
            action="store_true",
            help="also use what is kept for others; a task that is killed for them starts again later",
        )
        add("--spread", metavar="NAME", help="prefer to differ in hostname, or in the value of an attribute")

    def add_local_cluster(self) -> None:
        add = self.add_argument_group("the local cluster").add_argument
        agents = checked(parsers.integer(1, MAX_AGENTS))
        add("--agents", type=agents, metavar="N", help="how many agents to start (default: 1)")
        add("--resources", help="each agent's, such as 'cpus:8;mem:4G' (default: this machine's)")
        add("--attributes", help="each agent's, such as 'rack:r1'")
        add("--secrets-dir", type=os.path.abspath, metavar="DIR", help="has tasks' secrets, as shared/NAME")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_states(self, states: Sequence[str], all_means: str = "") -> None:
        if all_means:
            self.add_argument("-a", "--all", action="store_true", help=all_means)
        words = f"only in these states, with commas between: {', '.join(states)}"
        action = self.add_argument("--state", type=checked(partial(_states, states)), default="", help=words)
        action.completer = lambda **_: states  # type: ignore[attr-defined]

    def add_listing(self, searched: str = "") -> None:
        if searched:
            self.add_argument("-s", "--search", default="", metavar="TEXT", help=f"any part of {searched}")
        self.add_argument(
            *("-n", "--limit"),
            type=checked(parsers.integer(0, 10**9)),
            metavar="N",
            help=f"at most N rows, or 0 for all (default: {DEFAULT_ROWS} in a table, else all)",
        )
        self.add_argument("-q", "--quiet", action="store_true", help="print only IDs")
        self.add_json()
        self.add_master()

    def add_resources(self, purpose: str) -> None:
        words = f"{purpose}, such as cpus:2, mem:1G or 'ports:[80-80]'"
        self.add_argument("resources", nargs="*", default=[], type=checked(_resources), metavar="RESOURCE", help=words)

    def add_yes(self) -> None:
        self.add_argument("-y", "--yes", action="store_true", help="do not ask first")

    def add_waiting(self, grace: str) -> None:
        self.add_argument("--grace", type=checked(_seconds), metavar="TIME", help=grace)
        self.add_detach()

    def add_detach(self) -> None:
        self.add_argument("-d", "--detach", action="store_true", help="do not wait for the end")
        self.add_timeout()

    def add_wait(self, until: str) -> None:
        self.add_argument("--wait", action="store_true", help=f"wait {until}")
        self.add_timeout()

    def add_timeout(self) -> None:
        self.add_argument("--timeout", type=checked(_seconds), metavar="TIME", help="wait no longer, such as 5m")

    def _complete(self) -> None:
        if is_completing():
            from offerd.cli.completion import complete

            complete(self)


def megabytes(text: str) -> float:
    return parsers.byte_size(text, default_unit="mb") / parsers.MEGABYTE


def _seconds(text: str) -> float:
    return parsers.duration(text + "s" * text[-1:].isdigit())


def _name(text: str) -> str:
    if not text:  # An empty name, as from an unset variable, would match everything.
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _states(allowed: Sequence[str], text: str) -> str:
    words = parsers.names(text.lower().replace("task_", ""))
    return ",".join(map(parsers.choice(*allowed), words))


def _resources(text: str) -> str:
    from offerd.client.operator.reservations import parse_plain

    parse_plain(text)
    return text


def _live_names(kind: str, **context: Any) -> dict[str, str]:
    from offerd.cli.completion import live_names

    return live_names(kind, **context)


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not name or not (has_value or name in os.environ):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, or the name of a variable that is set, not {text!r}")
    value = value if has_value else os.environ[name]
    if value.encode(errors="replace").decode() != value:
        raise argparse.ArgumentTypeError(f"the value of {name} is not UTF-8 text")
    return name, value


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make `parse` a `type` for argparse that shows its error message, which argparse would replace."""

    def convert(text: str) -> T:
        try:
            return parse(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None
        except OfferdError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
