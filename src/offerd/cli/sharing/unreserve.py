"""`offerd unreserve`."""

import argparse
from collections.abc import Sequence

from offerd.cli.operating import operate
from offerd.cli.options import Parser
from offerd.cli.sharing.reserve import print_reservations
from offerd.cli.terminal.confirm import confirm
from offerd.client.operator.lookup import find_agent
from offerd.client.operator.operator import Operator


def main(arguments: Sequence[str]) -> int:
    parser = Parser("unreserve", epilog="What a task uses or a volume holds cannot be given back.")
    parser.add_name("agent", help="an agent's hostname or ID, or the start of either")
    parser.add_name("role", help="whose reservation")
    parser.add_resources("to give back (default: all)")
    parser.add_yes()
    parser.add_master()
    parser.add_json()
    operate(parser.parse_intermixed_args(arguments), _unreserve)
    return 0


async def _unreserve(operator: Operator, options: argparse.Namespace) -> None:
    agent, resources = await find_agent(operator, options.agent), ";".join(options.resources)
    confirm(
        options, f"let any role take {resources or 'all'} of what {options.role!r} has reserved on {agent.hostname}"
    )
    await operator.unreserve(agent.id, options.role, resources or None)
    await print_reservations(operator, agent.id, options)
