"""`offerd drain`."""

import argparse
import asyncio
import time
from collections.abc import Sequence
from typing import TypeAlias

from offerd.cli.agents.lifecycle import describe, find_agents, parser_for, tasks_on
from offerd.cli.agents.listing import describe_blocker
from offerd.cli.confirm import confirm
from offerd.cli.exits import UsageError
from offerd.cli.operating import operate, waiting
from offerd.cli.terminal.progress import ProgressBar
from offerd.cli.terminal.tables import note, say
from offerd.client.operator.operator import Operator
from offerd.model.errors import ConflictError, NotFoundError
from offerd.model.listings.records import AgentRecord

POLL_SECONDS = 0.25
NAME_BLOCKERS_SECONDS = 5  # A connected framework whose tasks are being killed is named only after this long.

_Named: TypeAlias = tuple[str | None, bool]  # A framework's ID, and whether the drain waits for its tasks to move.

_FORCE = "'offerd drain --force' does not wait for frameworks, and 'offerd drain --cancel' gives up."


def main(arguments: Sequence[str]) -> None:
    parser = parser_for(
        "drain",
        "Tasks that ask for notice, as the instances of services do, first get that long to move, and at most 10 "
        "minutes. An agent is drained once the end of each of its tasks has been acknowledged by its framework. "
        "'offerd reactivate' puts a drained agent back in service.",
    )
    parser.add_argument("--mark-gone", action="store_true", help="then shut the agent down and mark it gone for good")
    parser.add_argument("--force", action="store_true", help="give no notice, and wait only for the tasks to end")
    parser.add_argument("--cancel", action="store_true", help="cancel the drain; tasks being killed still end")
    parser.add_waiting(
        grace="the most that a task gets as notice, and again from SIGTERM to SIGKILL, such as 30s (default: its own)"
    )
    parser.add_yes()
    options = parser.parse_intermixed_args(arguments)
    if options.cancel and (options.force or options.mark_gone or options.grace is not None):
        raise UsageError("--cancel ends a drain, so it does not go with --force, --mark-gone or --grace.")
    operate(options, _cancel if options.cancel else _drain)


async def _cancel(operator: Operator, options: argparse.Namespace) -> None:
    for agent in await find_agents(operator, options.agent):
        if agent.state in ("active", "deactivated"):
            say(f"{describe([agent])} is {agent.state}, and has no drain to cancel.")
        else:
            await operator.reactivate(agent.id, cancel_drain=True)
            say(f"Cancelled the drain of {describe([agent])}. Tasks that it was killing still end.")


async def _drain(operator: Operator, options: argparse.Namespace) -> None:
    agents = await find_agents(operator, options.agent)
    named = describe(agents)
    outcome = "shut the agent down for good" if options.mark_gone else "start no more there"
    confirm(options, f"kill {tasks_on(agents)} on {named}, and {outcome}")
    for agent in agents:
        await operator.drain(agent.id, grace=options.grace, mark_gone=options.mark_gone, force=options.force)
        if agent.state in ("disconnected", "recovering", "unreachable"):
            note(f"{describe([agent])} is {agent.state}, so its drain waits for it. If it is lost: offerd mark-gone")
    if options.detach:
        say(f"Draining {named}. 'offerd agents --state draining' shows what is left.")
        return
    async with waiting(options, "The drain goes on: 'offerd agents --state draining' shows what is left."):
        await _watch(operator, agents, options.mark_gone)
    ending = ", now marked gone." if options.mark_gone else ". 'offerd reactivate' puts an agent back in service."
    say(f"Drained {named}{ending}")


async def _watch(operator: Operator, agents: list[AgentRecord], mark_gone: bool) -> None:
    total, quiet_until = sum(agent.tasks for agent in agents), time.monotonic() + NAME_BLOCKERS_SECONDS
    named: set[_Named] = set()
    with ProgressBar(f"Draining {describe(agents)}", total) as bar:
        while agents := [now for agent in agents if (now := await _if_draining(operator, agent, mark_gone))]:
            bar.update(max(total - sum(agent.tasks for agent in agents), 0), "tasks ended")
            _name_blockers(bar, agents, named, time.monotonic() < quiet_until)
            await asyncio.sleep(POLL_SECONDS)


def _name_blockers(bar: ProgressBar, agents: list[AgentRecord], named: set[_Named], only_absent: bool) -> None:
    """Tell the user which frameworks the drain waits for. `named` holds those that have been named already."""
    for agent in agents:
        for blocker in agent.waiting_for:
            is_stuck = blocker.expires is not None and blocker.unacknowledged > 0
            has_notice = blocker.notice_ends is not None
            if (blocker.framework_id, has_notice) not in named and (is_stuck or has_notice or not only_absent):
                named.add((blocker.framework_id, has_notice))
                bar.hide()
                note(f"The drain of {describe([agent])} waits for {describe_blocker(blocker)}. {_FORCE}")


async def _if_draining(operator: Operator, agent: AgentRecord, mark_gone: bool) -> AgentRecord | None:
    try:
        now = await operator.agent(agent.id)
    except NotFoundError:
        if mark_gone:
            return None
        raise ConflictError(f"{describe([agent])} left the cluster before it was seen to be drained.") from None
    if now.state in ("active", "deactivated"):
        raise ConflictError(f"The drain of {describe([agent])} has been cancelled, or it was reactivated at once.")
    return None if now.state == "drained" and not mark_gone else now
