"""`offerd drain`."""

import argparse
import asyncio
from collections.abc import Sequence

from offerd.cli.agent_changes import describe, find_agents, parser_for, tasks_on
from offerd.cli.confirm import confirm
from offerd.cli.operating import operate, waiting
from offerd.cli.progress import progress
from offerd.cli.tables import note, say
from offerd.client.operator import Operator
from offerd.client.records import AgentRecord
from offerd.model.errors import ConflictError, NotFoundError

POLL_SECONDS = 0.25

_OUTCOMES = {False: "start no more there", True: "shut the agent down for good"}


def main(arguments: Sequence[str]) -> int:
    parser = parser_for(
        "drain",
        "An agent is drained once the end of each of its tasks has been acknowledged by its framework. "
        "A drain cannot be cancelled, and 'offerd reactivate' puts a drained agent back in service.",
    )
    parser.add_argument("--mark-gone", action="store_true", help="then shut it down, never to return under its ID")
    parser.add_waiting(grace="the most that a task gets from SIGTERM to SIGKILL, such as 30s (default: its own)")
    parser.add_yes()
    operate(parser.parse_intermixed_args(arguments), _drain)
    return 0


async def _drain(operator: Operator, options: argparse.Namespace) -> None:
    agents = await find_agents(operator, options.agent)
    named = describe(agents)
    confirm(options, f"kill {tasks_on(agents)} on {named}, and " + _OUTCOMES[options.mark_gone])
    for agent in agents:
        await operator.drain(agent.id, grace=options.grace, mark_gone=options.mark_gone)
        if agent.state in ("disconnected", "recovering", "unreachable"):
            note(f"{describe([agent])} is {agent.state}, so its drain waits for it. If it is lost: offerd mark-gone")
    if options.detach:
        say(f"Draining {named}. 'offerd agents --state draining' shows what is left.")
        return
    async with waiting(options, "The drain goes on: 'offerd agents --state draining' shows what is left."):
        await _watch(operator, agents, options.mark_gone)
    say(
        f"Drained {named}"
        + (", now marked gone." if options.mark_gone else ". 'offerd reactivate' puts an agent back in service.")
    )


async def _watch(operator: Operator, agents: list[AgentRecord], mark_gone: bool) -> None:
    total = sum(agent.tasks for agent in agents)
    with progress(f"Draining {describe(agents)}", total) as bar:
        while agents := [now for agent in agents if (now := await _if_draining(operator, agent, mark_gone))]:
            bar.update(max(total - sum(agent.tasks for agent in agents), 0), "tasks ended")
            await asyncio.sleep(POLL_SECONDS)


async def _if_draining(operator: Operator, agent: AgentRecord, mark_gone: bool) -> AgentRecord | None:
    try:
        now = await operator.agent(agent.id)
    except NotFoundError:
        if mark_gone:
            return None
        raise ConflictError(f"{describe([agent])} has left the cluster, before it was seen to be drained.") from None
    return None if now.state == "drained" and not mark_gone else now
