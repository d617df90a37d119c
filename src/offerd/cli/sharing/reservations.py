"""`offerd reserve` and `offerd unreserve`."""

import argparse
from collections.abc import Sequence

from offerd.cli.confirm import confirm
from offerd.cli.operating import operate
from offerd.cli.options import Parser
from offerd.cli.sharing.role_settings import point_out_misspelt_roles
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import print_json, print_table
from offerd.client.operator.lookup import find_agent
from offerd.client.operator.operator import Operator

_USAGE = "offerd reserve [OPTIONS] [AGENT [ROLE RESOURCE...]]"
_RESOURCES = ("cpus:", "gpus:", "mem:", "disk:", "ports:")  # A "role" that starts so shows that the role was left out.


def reserve(arguments: Sequence[str]) -> None:
    parser = Parser("reserve", _USAGE, "Only resources that are unreserved, and used by no task, can be reserved.")
    parser.add_name("agent", nargs="?", help="an agent's hostname or ID, or the start of either")
    parser.add_name("role", nargs="?", help="the role to reserve for")
    parser.add_resources("what to reserve")
    parser.add_master()
    parser.add_json()
    options = parser.parse_intermixed_args(arguments)
    if options.role and (not options.resources or options.role.startswith(_RESOURCES)):
        parser.error("give the agent, the role and what to reserve, as in: offerd reserve AGENT web cpus:2 mem:1G")
    operate(options, _reserve)


async def _reserve(operator: Operator, options: argparse.Namespace) -> None:
    agent_id = (await find_agent(operator, options.agent)).id if options.agent else ""
    if options.resources:
        await point_out_misspelt_roles(operator, [options.role])
        await operator.reserve(agent_id, options.role, ";".join(options.resources))
    await _print_reservations(operator, agent_id, options)


def unreserve(arguments: Sequence[str]) -> None:
    parser = Parser("unreserve", epilog="What a task uses or a volume holds cannot be given back.")
    parser.add_name("agent", help="an agent's hostname or ID, or the start of either")
    parser.add_name("role", help="the role that has the reservation")
    parser.add_resources("what to give back (default: all)")
    parser.add_yes()
    parser.add_master()
    parser.add_json()
    operate(parser.parse_intermixed_args(arguments), _unreserve)


async def _unreserve(operator: Operator, options: argparse.Namespace) -> None:
    agent, resources = await find_agent(operator, options.agent), ";".join(options.resources)
    confirm(
        options, f"let any role take {resources or 'all'} of what {options.role!r} has reserved on {agent.hostname}"
    )
    await operator.unreserve(agent.id, options.role, resources or None)
    await _print_reservations(operator, agent.id, options)


async def _print_reservations(operator: Operator, agent_id: str, options: argparse.Namespace) -> None:
    reservations = await operator.reservations(agent_id)
    if options.json:
        print_json(reservations)
    else:
        kinds = {True: "dynamic", False: "static"}
        rows = (
            (
                *(it.hostname, it.role, kinds[it.dynamic], it.principal, formats.amounts(it.resources, exact=True)),
                *(formats.amounts(it.used, exact=True) or "none", formats.labels(it.labels)),
            )
            for it in reservations
        )
        headings = ("AGENT", "ROLE", "KIND", "PRINCIPAL", "RESOURCES", "IN USE", "LABELS")
        print_table(headings, rows, spare=("PRINCIPAL", "KIND"))
