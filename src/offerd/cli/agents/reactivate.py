"""`offerd reactivate`."""

import argparse
from collections.abc import Sequence

from offerd.cli.agents.changes import describe, find_agents, parser_for
from offerd.cli.operating import operate
from offerd.cli.terminal.tables import say
from offerd.client.operator.operator import Operator


def main(arguments: Sequence[str]) -> int:
    parser = parser_for("reactivate", "A drain must have finished. 'offerd drain --cancel' ends one that has not.")
    operate(parser.parse_intermixed_args(arguments), _reactivate)
    return 0


async def _reactivate(operator: Operator, options: argparse.Namespace) -> None:
    for agent in await find_agents(operator, options.agent):
        if agent.state == "active":
            say(f"{describe([agent])} is active already.")
        else:
            await operator.reactivate(agent.id)
            say(f"Reactivated {describe([agent])}.")
