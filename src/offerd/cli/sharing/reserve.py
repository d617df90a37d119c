"""`offerd reserve`."""

import argparse
from collections.abc import Sequence

from offerd.cli.operating import operate
from offerd.cli.options import Parser
from offerd.cli.sharing.changes import point_out_misspelt_roles
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import print_json, print_table
from offerd.client.operator.lookup import find_agent
from offerd.client.operator.operator import Operator

_USAGE = "offerd reserve [OPTIONS] [AGENT [ROLE RESOURCE...]]"
_RESOURCES = ("cpus:", "gpus:", "mem:", "disk:", "ports:")  # A role may have a colon, but here the role was left out.


def main(arguments: Sequence[str]) -> int:
    parser = Parser("reserve", _USAGE, "It is taken from what is unreserved, and what no task uses.")
    parser.add_name("agent", nargs="?", help="an agent's hostname or ID, or the start of either")
    parser.add_name("role", nargs="?", help="for whom to reserve")
    parser.add_resources("to reserve")
    parser.add_master()
    parser.add_json()
    options = parser.parse_intermixed_args(arguments)
    if options.role and (not options.resources or options.role.startswith(_RESOURCES)):
        parser.error("give the agent, the role and what to reserve, as in: offerd reserve AGENT web cpus:2 mem:1G")
    operate(options, _reserve)
    return 0


async def _reserve(operator: Operator, options: argparse.Namespace) -> None:
    agent_id = (await find_agent(operator, options.agent)).id if options.agent else ""
    if options.resources:
        await point_out_misspelt_roles(operator, [options.role])
        await operator.reserve(agent_id, options.role, ";".join(options.resources))
    await print_reservations(operator, agent_id, options)


async def print_reservations(operator: Operator, agent_id: str, options: argparse.Namespace) -> None:
    reservations = await operator.reservations(agent_id)
    if options.json:
        print_json(reservations)
    else:
        kinds = {True: "dynamic", False: "static"}
        rows = (
            (it.hostname, it.role, kinds[it.dynamic], it.principal, formats.amounts(it.resources, exact=True))
            for it in reservations
        )
        print_table(("AGENT", "ROLE", "KIND", "PRINCIPAL", "RESOURCES"), rows, spare=("PRINCIPAL",))
