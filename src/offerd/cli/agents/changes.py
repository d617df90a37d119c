"""What the commands that take agents out of service, and back, have in common."""

from collections.abc import Iterable, Sequence

from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.client.operator.lookup import find_agent
from offerd.client.operator.operator import Operator
from offerd.model.listings.records import AgentRecord, DrainBlocker


def parser_for(command: str, epilog: str) -> Parser:
    parser = Parser(command, epilog=epilog)
    parser.add_name("agent", nargs="+", help="an agent's hostname or ID, or the start of either")
    parser.add_master()
    return parser


async def find_agents(operator: Operator, texts: Iterable[str]) -> list[AgentRecord]:
    """All of them, before any is changed."""
    found = [await find_agent(operator, text) for text in texts]
    return list({agent.id: agent for agent in found}.values())


def describe(agents: Sequence[AgentRecord]) -> str:
    return formats.first_few([agent.hostname or agent.id for agent in agents])


def describe_blocker(blocker: DrainBlocker) -> str:
    if blocker.framework_id is None:
        who = "frameworks that are unknown, or that you may not view"
    else:
        who = f"framework {blocker.framework_name} ({blocker.framework_id})"
    if blocker.expires is not None:
        who += f", which is away and may return until {formats.moment(blocker.expires)}"
    counts = {"running": blocker.running, "ended and unacknowledged": blocker.unacknowledged}
    return f"{who}: " + ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)


def tasks_on(agents: Sequence[AgentRecord]) -> str:
    return formats.count(sum(agent.tasks for agent in agents), "task")
