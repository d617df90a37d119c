"""`offerd deactivate`."""

import argparse
from collections.abc import Sequence

from offerd.cli.agents.changes import describe, find_agents, parser_for
from offerd.cli.operating import operate
from offerd.cli.terminal.tables import say
from offerd.client.operator.operator import Operator


def main(arguments: Sequence[str]) -> int:
    operate(parser_for("deactivate", "'offerd reactivate' undoes it.").parse_intermixed_args(arguments), _deactivate)
    return 0


async def _deactivate(operator: Operator, options: argparse.Namespace) -> None:
    for agent in await find_agents(operator, options.agent):
        await operator.deactivate(agent.id)
        say(f"Deactivated {describe([agent])}. Its tasks run on.")
