"""`offerd deactivate`, `reactivate` and `mark-gone`, and what they share with `offerd drain`."""

import argparse
from collections.abc import Iterable, Sequence

from offerd.cli.confirm import confirm
from offerd.cli.operating import operate
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import say
from offerd.client.operator.lookup import find_agent
from offerd.client.operator.operator import Operator
from offerd.model.listings.records import AgentRecord


def deactivate(arguments: Sequence[str]) -> None:
    operate(parser_for("deactivate", "'offerd reactivate' undoes it.").parse_intermixed_args(arguments), _deactivate)


async def _deactivate(operator: Operator, options: argparse.Namespace) -> None:
    for agent in await find_agents(operator, options.agent):
        await operator.deactivate(agent.id)
        say(f"Deactivated {describe([agent])}. Its tasks run on.")


def reactivate(arguments: Sequence[str]) -> None:
    parser = parser_for("reactivate", "A drain must have finished. 'offerd drain --cancel' ends one that has not.")
    operate(parser.parse_intermixed_args(arguments), _reactivate)


async def _reactivate(operator: Operator, options: argparse.Namespace) -> None:
    for agent in await find_agents(operator, options.agent):
        if agent.state == "active":
            say(f"{describe([agent])} is active already.")
        else:
            await operator.reactivate(agent.id)
            say(f"Reactivated {describe([agent])}.")


def mark_gone(arguments: Sequence[str]) -> None:
    parser = parser_for(
        "mark-gone", "Frameworks are told that the agent's tasks are gone. An agent that still runs is shut down."
    )
    parser.add_yes()
    operate(parser.parse_intermixed_args(arguments), _mark_gone)


async def _mark_gone(operator: Operator, options: argparse.Namespace) -> None:
    agents = await find_agents(operator, options.agent, or_lost=True)
    confirm(options, f"remove {describe(agents)} for good, with {tasks_on(agents)} and any reservations and volumes")
    for agent in agents:
        await operator.mark_gone(agent.id)
        say(f"Marked {describe([agent])} gone.")


def parser_for(command: str, epilog: str) -> Parser:
    parser = Parser(command, epilog=epilog)
    parser.add_name("agent", nargs="+", help="an agent's hostname or ID, or the start of either")
    parser.add_master()
    return parser


async def find_agents(operator: Operator, texts: Iterable[str], *, or_lost: bool = False) -> list[AgentRecord]:
    """Find all the agents before any is changed, so that one wrong name changes nothing."""
    found = [await find_agent(operator, text, or_lost=or_lost) for text in texts]
    return list({agent.id: agent for agent in found}.values())


def describe(agents: Sequence[AgentRecord]) -> str:
    return formats.first_few([agent.hostname or agent.id for agent in agents])


def tasks_on(agents: Sequence[AgentRecord]) -> str:
    return formats.count(sum(it.tasks or (it.loss and it.loss.task_count) or 0 for it in agents), "task")
