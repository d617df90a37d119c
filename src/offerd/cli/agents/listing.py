"""`offerd agents`."""

import argparse
from collections.abc import Sequence

from offerd.cli.operating import limit_of, operate, print_one, print_page, shown_id
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_fields, print_table
from offerd.client.operator.lookup import find_agent
from offerd.client.operator.operator import Operator
from offerd.client.operator.records import Page
from offerd.model.listings.records import AGENT_STATES, AgentDetail, AgentRecord, DrainBlocker


def main(arguments: Sequence[str]) -> None:
    parser = Parser("agents", epilog="A resource is shown as what tasks use, over what there is.")
    parser.add_name("agent", nargs="?", help="show this agent in full")
    parser.add_states(AGENT_STATES)
    parser.add_listing("a hostname, an ID or an attribute such as rack:r1")
    operate(parser.parse_args(arguments), _show)


async def _show(operator: Operator, options: argparse.Namespace) -> None:
    if options.agent:
        print_one(options, await operator.agent((await find_agent(operator, options.agent)).id), _print_agent)
    else:
        page = await operator.agents(state=options.state, search=options.search, limit=limit_of(options))
        print_page(options, page, "agents", _print_agents)


def _print_agents(agents: Page[AgentRecord]) -> None:
    names = ["cpus", *["gpus"] * any("gpus" in agent.total for agent in agents), "mem", "disk"]
    rows = (
        (it.hostname, shown_id(it.id), it.state, *(_use(it, name) for name in names), str(it.tasks), _attributes(it))
        for it in agents
    )
    headings = ("HOSTNAME", "ID", "STATE", *map(str.upper, names), "TASKS", "ATTRIBUTES")
    print_table(headings, rows, spare=("DISK", "ATTRIBUTES", "ID"))
    for agent in agents:
        for blocker in agent.waiting_for:
            note(f"The drain of {agent.hostname} waits for {describe_blocker(blocker)}.")


def _print_agent(agent: AgentDetail) -> None:
    print_fields(
        {
            "Hostname": agent.hostname,
            "ID": agent.id,
            "State": agent.state,
            "Waits for": "; ".join(map(describe_blocker, agent.waiting_for)) or None,
            "URL": agent.url,
            "Attributes": _attributes(agent),
            "Region": agent.region,
            "Zone": agent.zone,
            "Ports": agent.ports,
            "Tasks": agent.tasks,
            "Registered": formats.moment_and_age(agent.registered),
        }
    )
    print()
    parts = (agent.total, agent.used, agent.offered)
    rows = ((name, *(formats.amount(name, it.get(name, 0)) for it in parts)) for name in formats.in_order(agent.total))
    print_table(("RESOURCE", "TOTAL", "USED", "OFFERED"), rows)
    if roles := sorted({*agent.reserved, *agent.used_by_role}):
        print()
        by_role = (agent.reserved, agent.used_by_role)
        rows = ((role, *(formats.amounts(it.get(role, {})) for it in by_role)) for role in roles)
        print_table(("ROLE", "RESERVED", "USED"), rows)


def describe_blocker(blocker: DrainBlocker) -> str:
    if blocker.framework_id is None:
        who = "frameworks that are unknown, or that you may not view"
    else:
        who = f"framework {blocker.framework_name} ({blocker.framework_id})"
    if blocker.expires is not None:
        who += f", which is away and may return until {formats.moment(blocker.expires)}"
    if blocker.notice_ends is not None:
        tasks = formats.count(blocker.running, "task")
        return f"{who}: it has until {formats.moment(blocker.notice_ends)} to move {tasks}, before any task is killed"
    counts = {"running": blocker.running, "ended and unacknowledged": blocker.unacknowledged}
    return f"{who}: " + ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)


def _use(agent: AgentRecord, name: str) -> str:
    parts = (agent.used, agent.total) if name in agent.total else ()
    return "/".join(formats.amount(name, it.get(name, 0)) for it in parts)


def _attributes(agent: AgentRecord) -> str:
    values = {name: it if isinstance(it, str) else formats.number(it) for name, it in agent.attributes.items()}
    return ";".join(map(":".join, values.items()))
