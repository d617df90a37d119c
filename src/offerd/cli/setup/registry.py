"""`offerd registry`."""

import asyncio
from collections.abc import Sequence

from offerd.cli.options import Parser, checked
from offerd.cli.terminal.confirm import confirm
from offerd.cli.terminal.progress import progress
from offerd.daemons.master.registry_locations import BACKUP_SUFFIX, RegistryLocation, parse_location
from offerd.store.group_commit import Tables


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        "registry",
        epilog=f"A PLACE is a master's --work_dir, a zk:// URL, or a file whose name ends in {BACKUP_SUFFIX}. "
        "Masters may be running on the source, but not on the target.",
    )
    parser.add_argument("--from", dest="source", required=True, type=checked(parse_location), metavar="PLACE")
    parser.add_argument("--to", dest="target", required=True, type=checked(parse_location), metavar="PLACE")
    parser.add_argument("--replace", action="store_true", help="overwrite a registry that is there")
    parser.add_yes()
    options = parser.parse_args(arguments)
    if options.replace:
        confirm(options, "overwrite the registry that --to names")
    tables = asyncio.run(_copy(options.source, options.target, options.replace))
    counts = ", ".join(f"{name}: {len(rows)}" for name, rows in sorted(tables.items()) if rows)
    print("Copied", counts or "an empty registry")
    return 0


async def _copy(source: RegistryLocation, target: RegistryLocation, replace: bool) -> Tables:
    with progress("Copying", 2, delay=0) as bar:
        bar.update(0, "reading the registry")
        tables = await source.read()
        bar.update(1, f"writing {sum(map(len, tables.values())):,} records")
        await target.write(tables, replace)
    return tables
