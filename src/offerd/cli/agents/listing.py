"""`offerd agents`."""

import argparse
from collections.abc import Sequence
from math import inf

from offerd.cli.operating import limit_of, operate, print_one, print_page, shown_id
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_fields, print_table
from offerd.client.operator.lookup import find_agent
from offerd.client.operator.operator import Operator
from offerd.client.records import Page
from offerd.model.listings.records import (
    AGENT_STATES,
    DEPARTED_STATES,
    RECENTLY,
    AgentDetail,
    AgentRecord,
    DrainBlocker,
    Loss,
)

_LOST_STATES = "disconnected,unreachable"


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        "agents",
        epilog="A resource is shown as what tasks use, over what there is. An agent that is gone or removed is listed "
        "for a day, but not by --quiet.",
    )
    parser.add_name("agent", nargs="?", help="show this agent in full")
    parser.add_states((*AGENT_STATES, *DEPARTED_STATES), all_means="also list agents that left over a day ago")
    parser.add_listing("a hostname or an ID, or a whole attribute such as rack:r1")
    operate(parser.parse_args(arguments), _show)


async def _show(operator: Operator, options: argparse.Namespace) -> None:
    if options.agent:
        found = await find_agent(operator, options.agent, or_departed=True)
        print_one(options, await operator.agent(found.id, left_within=inf), _print_agent)
        return
    left_within = inf if options.all or options.state else 0 if options.quiet else RECENTLY
    page = await operator.agents(
        state=options.state, search=options.search, left_within=left_within, limit=limit_of(options)
    )
    print_page(options, page, "agents", _print_agents)
    if len(page) < page.total and not (options.state or options.json or options.quiet):
        lost = await operator.agents(state=_LOST_STATES, search=options.search)
        if names := [it.hostname or it.id for it in lost]:
            note(f"Lost: {formats.first_few(names)}. 'offerd agents --state {_LOST_STATES}' lists them.")


def _print_agents(agents: Page[AgentRecord]) -> None:
    names = ["cpus", *["gpus"] * any("gpus" in agent.total for agent in agents), "mem", "disk"]
    rows = (
        (
            *(it.hostname, shown_id(it.id), it.state),
            *(_use(it, name) for name in names),
            *(str(it.tasks) if it.total else "", it.offerd_version, _attributes(it)),
        )
        for it in agents
    )
    headings = ("HOSTNAME", "ID", "STATE", *map(str.upper, names), "TASKS", "VERSION", "ATTRIBUTES")
    print_table(headings, rows, spare=("DISK", "VERSION", "ATTRIBUTES", "ID"))
    if losses := [(it, it.loss) for it in agents if it.loss]:
        print()
        lines = (
            (it.hostname or it.id, _attributes(it), formats.moment_and_age(loss.time), _ran(loss))
            for it, loss in losses
        )
        print_table(("LOST", "ATTRIBUTES", "SINCE", "TASKS THAT RAN THERE"), lines)
    for agent in agents:
        for blocker in agent.waiting_for:
            note(f"The drain of {agent.hostname} waits for {describe_blocker(blocker)}.")


def _print_agent(agent: AgentDetail) -> None:
    print_fields(
        {
            "Hostname": agent.hostname,
            "ID": agent.id,
            "State": agent.state,
            "Lost": agent.loss and ": ".join(filter(None, (formats.moment_and_age(agent.loss.time), agent.loss.cause))),
            "Waits for": "; ".join(map(describe_blocker, agent.waiting_for)) or None,
            "URL": agent.url,
            "Version": agent.offerd_version,
            "Attributes": _attributes(agent),
            "Region": agent.region,
            "Zone": agent.zone,
            "Ports": agent.ports,
            "Tasks": agent.tasks if agent.total else None,
            "Ran there": agent.loss and _ran(agent.loss),
            "Registered": formats.moment_and_age(agent.registered),
        }
    )
    if agent.loss and agent.loss.tasks:
        print()
        lost = ((it.id, it.name, it.framework_name) for it in agent.loss.tasks)
        print_table(("ID", "NAME", "FRAMEWORK"), lost)
    if agent.total:
        _print_resources(agent)


def _print_resources(agent: AgentDetail) -> None:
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


def _ran(loss: Loss) -> str:
    if loss.task_count is None:
        return "not known"
    names = list(dict.fromkeys(it.name or it.id for it in loss.tasks))
    return formats.count(loss.task_count, "task") + f" ({formats.first_few(names)})" * bool(names)


def _use(agent: AgentRecord, name: str) -> str:
    parts = (agent.used, agent.total) if name in agent.total else ()
    return "/".join(formats.amount(name, it.get(name, 0)) for it in parts)


def _attributes(agent: AgentRecord) -> str:
    values = {name: it if isinstance(it, str) else formats.number(it) for name, it in agent.attributes.items()}
    return ";".join(map(":".join, values.items()))
