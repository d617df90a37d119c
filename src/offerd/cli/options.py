"""Argument parsing that the client commands share."""

import argparse
import os
from collections.abc import Callable
from typing import NoReturn, TypeVar

from offerd.cli import COMMANDS, EXIT_USAGE
from offerd.daemons.client_config import read_config
from offerd.daemons.flag_values import integer
from offerd.model.errors import OfferdError

T = TypeVar("T")

DEFAULT_MASTER = "127.0.0.1:5050"
MAX_LOCAL_AGENTS = 64


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str | None = None, epilog: str | None = None) -> None:
        super().__init__(f"offerd {command}", usage, COMMANDS[command], epilog, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"{self.prog}: {message.rstrip('.')}. See '{self.prog} --help'.\n")

    def add_master(self) -> None:
        self.add_argument(
            "--master",
            metavar="HOST:PORT",
            default=os.environ.get("OFFERD_MASTER") or next(iter(read_config().masters), DEFAULT_MASTER),
            help=f"any master of the cluster, or a zk:// URL (default: $OFFERD_MASTER, config.toml, {DEFAULT_MASTER})",
        )

    def add_task(self) -> None:
        self.add_argument("task", metavar="TASK", help="a task's ID, the start of it, or its name")
        self.add_argument("--framework", default="", metavar="ID", help="whose task, if several have its ID")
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

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_local_cluster(self) -> None:
        group = self.add_argument_group("the local cluster")
        group.add_argument("--agents", type=checked(integer(1, MAX_LOCAL_AGENTS)), metavar="N", help="default: 1")
        group.add_argument("--resources", help="of each agent, such as 'cpus:8;mem:4096' (default: this machine's)")
        group.add_argument("--attributes", help="of each agent, such as 'rack:r1'")


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not name or not (has_value or name in os.environ):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, or the name of a variable that is set, not {text!r}")
    value = value if has_value else os.environ[name]
    if value.encode(errors="replace").decode() != value:
        raise argparse.ArgumentTypeError(f"the value of {name} is not UTF-8 text")
    return name, value


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """A `type` for argparse that keeps the parser's own words."""

    def convert(text: str) -> T:
        try:
            return parse(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None
        except OfferdError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
