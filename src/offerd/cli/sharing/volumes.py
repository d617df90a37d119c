"""`offerd volumes`."""

import argparse
from collections.abc import Sequence

from offerd.cli.confirm import confirm
from offerd.cli.operating import operate
from offerd.cli.options import Parser, checked, megabytes
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import print_json, print_table
from offerd.client.operator.lookup import find_agent
from offerd.client.operator.operator import Operator
from offerd.model.errors import AmbiguousError, NotFoundError


def main(arguments: Sequence[str]) -> None:
    parser = Parser("volumes", epilog="A volume is made from disk that is reserved for its role: see 'offerd reserve'.")
    parser.add_name("agent", nargs="?", help="an agent's hostname or ID, or the start of either")
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--create", metavar="ID", help="make a volume; it needs --role and --size")
    change.add_argument("--destroy", metavar="ID", help="remove a volume, with its files")
    parser.add_name("--role", help="the role that has the volume")
    parser.add_argument("--size", type=checked(megabytes), metavar="SIZE", help="in MB, or such as 10G")
    parser.add_argument("--path", default="data", help="the volume's path in a task's sandbox (default: data)")
    parser.add_yes()
    parser.add_master()
    parser.add_json()
    options = parser.parse_args(arguments)
    if (options.create, options.destroy) != (None, None) and not options.agent:
        parser.error("name the agent")
    if options.create is not None and not (options.role and options.size):
        parser.error("--create needs a --role, and a --size above zero")
    if options.create is None and options.size is not None:
        parser.error("--size goes with --create; this command does not resize a volume")
    operate(options, _change_and_list)


async def _change_and_list(operator: Operator, options: argparse.Namespace) -> None:
    agent_id = (await find_agent(operator, options.agent)).id if options.agent else ""
    if options.create is not None:
        await operator.create_volume(agent_id, options.role, options.create, options.size, path=options.path)
    elif options.destroy is not None:
        await _destroy(operator, agent_id, options)
    volumes = [it for it in await operator.volumes(agent_id) if options.role in (None, it.role)]
    if options.json:
        print_json(volumes)
    else:
        rows = (
            (
                *(it.hostname, it.role, it.id, formats.size(it.size, exact=True), it.path),
                *("yes" if it.in_use else "no", formats.labels(it.labels)),
            )
            for it in volumes
        )
        print_table(("AGENT", "ROLE", "ID", "SIZE", "PATH", "IN USE", "LABELS"), rows, spare=("PATH",))


async def _destroy(operator: Operator, agent_id: str, options: argparse.Namespace) -> None:
    named = [
        it for it in await operator.volumes(agent_id) if it.id == options.destroy and options.role in (None, it.role)
    ]
    if not named:
        raise NotFoundError(f"There is no volume {options.destroy!r} on this agent. 'offerd volumes' lists them.")
    if len(named) > 1:
        message = f"Several roles have a volume {options.destroy!r} on this agent. Choose a --role."
        raise AmbiguousError(message, [(it.role, formats.size(it.size)) for it in named], len(named))
    [volume] = named
    confirm(options, f"delete the volume {volume.id!r} of role {volume.role!r} on {volume.hostname}, with its files")
    await operator.destroy_volume(agent_id, volume.role, volume.id)
