"""`offerd teardown`."""

import argparse
from collections.abc import Sequence

from offerd.cli.operating import operate
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.confirm import confirm
from offerd.cli.terminal.tables import say
from offerd.client.operator.lookup import find_framework
from offerd.client.operator.operator import Operator


def main(arguments: Sequence[str]) -> int:
    parser = Parser("teardown", epilog="It can never subscribe again under its ID. Reservations and volumes stay.")
    parser.add_name("framework", help="a framework's name or ID, or the start of either")
    parser.add_yes()
    parser.add_master()
    operate(parser.parse_args(arguments), _tear_down)
    return 0


async def _tear_down(operator: Operator, options: argparse.Namespace) -> None:
    framework = await find_framework(operator, options.framework)
    named = f"{framework.name!r} ({framework.id})"
    if framework.state == "completed":
        say(f"Framework {named} has completed already.")
        return
    confirm(options, f"end framework {named} for good, and kill its {formats.count(framework.live_tasks, 'task')}")
    await operator.teardown(framework.id)
    say(f"Tore down framework {named}.")
