"""`offerd mark-gone`."""

import argparse
from collections.abc import Sequence

from offerd.cli.agents.changes import describe, find_agents, parser_for, tasks_on
from offerd.cli.operating import operate
from offerd.cli.terminal.confirm import confirm
from offerd.cli.terminal.tables import say
from offerd.client.operator.operator import Operator


def main(arguments: Sequence[str]) -> int:
    parser = parser_for("mark-gone", "Its frameworks are told that its tasks are gone. If it runs, it is shut down.")
    parser.add_yes()
    operate(parser.parse_intermixed_args(arguments), _mark_gone)
    return 0


async def _mark_gone(operator: Operator, options: argparse.Namespace) -> None:
    agents = await find_agents(operator, options.agent)
    confirm(options, f"remove {describe(agents)} for good, with {tasks_on(agents)} and any reservations and volumes")
    for agent in agents:
        await operator.mark_gone(agent.id)
        say(f"Marked {describe([agent])} gone.")
