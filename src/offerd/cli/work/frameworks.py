"""`offerd frameworks` and `offerd teardown`."""

import argparse
from collections.abc import Sequence

from offerd.cli.confirm import confirm
from offerd.cli.operating import limit_of, operate, print_one, print_page, shown_id
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_fields, print_table, say
from offerd.client.operator.lookup import find_framework
from offerd.client.operator.operator import Operator
from offerd.client.records import Page
from offerd.model.listings.jobs import FRAMEWORK_PREFIX
from offerd.model.listings.records import FRAMEWORK_STATES, LIVE_STATES, FrameworkDetail, FrameworkRecord


def main(arguments: Sequence[str]) -> None:
    parser = Parser("frameworks", epilog="SHARE is the largest fraction that a framework holds of any resource.")
    parser.add_name("framework", nargs="?", help="show this framework in full")
    parser.add_states(FRAMEWORK_STATES, all_means="also list frameworks that have completed")
    parser.add_name("--role", help="only frameworks in this role, or below it")
    parser.add_listing("a name or an ID")
    operate(parser.parse_args(arguments), _show)


async def _show(operator: Operator, options: argparse.Namespace) -> None:
    if options.framework:
        found = await find_framework(operator, options.framework)
        print_one(options, await operator.framework(found.id), _print_framework)
    else:
        state, role = options.state or ("" if options.all else "live"), options.role or ""
        page = await operator.frameworks(state=state, role=role, search=options.search, limit=limit_of(options))
        print_page(options, page, "frameworks", _print_frameworks)


def _print_frameworks(frameworks: Page[FrameworkRecord]) -> None:
    rows = (
        (
            shown_id(it.id),
            it.name,
            it.state,
            ",".join(it.roles),
            it.user,
            str(it.live_tasks),
            formats.amounts(it.used),
            formats.percent(it.share),
            formats.age(it.registered),
        )
        for it in frameworks
    )
    headings = ("ID", "NAME", "STATE", "ROLES", "USER", "TASKS", "USE", "SHARE", "AGE")
    print_table(headings, rows, spare=("USER", "AGE", "USE"))


def _print_framework(framework: FrameworkDetail) -> None:
    counts = sorted(framework.tasks.items(), key=lambda it: (it[0] not in LIVE_STATES, it[0]))
    print_fields(
        {
            "Name": framework.name,
            "ID": framework.id,
            "State": framework.state,
            "Roles": ", ".join(framework.roles),
            "User": framework.user,
            "Principal": framework.principal,
            "Hostname": framework.hostname,
            "Web page": framework.webui_url,
            "Tasks": ", ".join(f"{count:,} {formats.word(state)}" for state, count in counts),
            "Uses": formats.amounts(framework.used),
            "Is offered": formats.amounts(framework.offered),
            "Share": formats.percent(framework.share),
            "Waiting requests": framework.requests or None,
            "Capabilities": ", ".join(framework.capabilities),
            "Checkpoints": "yes" if framework.checkpoint else "no",
            "Failover timeout": f"{formats.number(framework.failover_timeout)}s",
            "Registered": formats.moment_and_age(framework.registered),
            "Completed": formats.moment_and_age(framework.unregistered),
        }
    )


def teardown(arguments: Sequence[str]) -> None:
    parser = Parser(
        "teardown", epilog="The framework can never subscribe again under its ID. Reservations and volumes stay."
    )
    parser.add_name("framework", help="a framework's name or ID, or the start of either")
    parser.add_yes()
    parser.add_master()
    operate(parser.parse_args(arguments), _tear_down)


async def _tear_down(operator: Operator, options: argparse.Namespace) -> None:
    framework = await find_framework(operator, options.framework)
    named = f"{framework.name!r} ({framework.id})"
    if framework.state == "completed":
        say(f"Framework {named} has completed already.")
        return
    if framework.id.startswith(FRAMEWORK_PREFIX):
        note(
            "This framework runs a user's jobs and services. They start their tasks again, in a new framework. "
            "To end the work itself, use 'offerd cancel JOB' or 'offerd remove SERVICE'."
        )
    confirm(options, f"end framework {named} for good, and kill its {formats.count(framework.live_tasks, 'task')}")
    await operator.teardown(framework.id)
    say(f"Tore down framework {named}.")
