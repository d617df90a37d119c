"""`offerd registry`, which copies offerd's registry, and `offerd import`, which copies Apache Mesos's."""

import argparse
import asyncio
from collections.abc import Sequence

from offerd.cli.confirm import confirm
from offerd.cli.options import Parser, checked
from offerd.cli.terminal.progress import ProgressBar
from offerd.client.connection.http import Http
from offerd.client.connection.leader import Leader
from offerd.daemons.master.registry_locations import (
    BACKUP_SUFFIX,
    RegistryLocation,
    WorkDir,
    ZooKeeper,
    parse_location,
    tables_of,
)
from offerd.model.errors import InvalidError
from offerd.model.parsers import names
from offerd.store.flag_files import path
from offerd.store.group_commit import Tables
from offerd.store.zookeeper.address import parse_zk
from offerd.wire.codec import JSON
from offerd.wire.errors import WireError
from offerd.wire.proto.registry_pb2 import Registry


def main(arguments: Sequence[str]) -> None:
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


async def _copy(source: RegistryLocation, target: RegistryLocation, replace: bool) -> Tables:
    with ProgressBar("Copying", 2, delay=0) as bar:
        bar.update(0, "reading the registry")
        tables = await source.read()
        bar.update(1, f"writing {sum(map(len, tables.values())):,} records")
        await target.write(tables, replace)
    return tables


def import_registry(arguments: Sequence[str]) -> int | None:
    parser = Parser(
        "import",
        epilog="Run this with --check well before the switch, and without just before it: what changes on the old "
        "master later is not copied.",
    )
    parser.add_argument("--from", dest="source", metavar="HOST:PORT", help="any old master, or the old masters' --zk")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--work_dir", type=checked(path), help="the --work_dir of the new master")
    target.add_argument("--zk", type=checked(parse_zk), metavar="URL", help="the --zk of the new masters")
    parser.add_argument("--replace", action="store_true", help="overwrite a registry that is there")
    parser.add_yes()
    parser.add_argument(
        "--check",
        action="store_true",
        help="copy nothing, and list the tasks and settings that offerd would refuse or treat otherwise",
    )
    parser.add_argument(
        "--flags_dir",
        type=checked(lambda text: [*map(path, names(text))]),
        action="extend",
        metavar="DIR,...",
        help="with --check, the folders of this machine's flags (default: those of Mesos's packages in /etc)",
    )
    parser.add_argument("--json", action="store_true", help="with --check, print JSON")
    options = parser.parse_args(arguments)
    if options.check:
        from offerd.cli.setup.import_check.command import run

        return run(options)
    if options.flags_dir or options.json:
        parser.error("--flags_dir and --json go with --check")
    if not (options.source and (options.work_dir or options.zk)):
        parser.error("give --from, and --work_dir or --zk")
    _import_and_report(options)
    return None


def _import_and_report(options: argparse.Namespace) -> None:
    if options.replace:
        confirm(options, f"overwrite the registry in {options.zk or options.work_dir}")
    with ProgressBar("Importing", 3, delay=0) as bar:
        whole = asyncio.run(_import(options, bar))
    agents = [*whole.slaves.slaves, *whole.unreachable.slaves]
    counts = {
        "agents": len(whole.slaves.slaves),
        "unreachable agents": len(whole.unreachable.slaves),
        "gone agents": len(whole.gone.slaves),
        "drains": sum(agent.HasField("drain_info") for agent in agents),
        "weights": len(whole.weights),
        "quotas": len(whole.quota_configs),
        "machines with maintenance": len(whole.machines.machines),
    }
    print("Imported", ", ".join(f"{name}: {count}" for name, count in counts.items()))


async def _import(options: argparse.Namespace, bar: ProgressBar) -> Registry:
    bar.update(0, "reading the registry")
    async with Leader(options.source) as source, Http("master", source.login) as http:
        # A standby's registry is empty, and it does not redirect a request for it.
        async with http.open(await source.url() / "weights", None, {}) as response:
            leader = response.url.origin()
        body = await http.fetch(leader / "registrar(1)" / "registry", headers={})
    bar.update(1, "checking it")
    try:
        whole = JSON.parse(Registry, body)
    except WireError as error:
        raise InvalidError(f"The master at {leader} did not answer with a registry: {error}") from None
    target = ZooKeeper(options.zk) if options.zk else WorkDir(options.work_dir)
    bar.update(2, "writing it")
    await target.write(tables_of(whole), options.replace)
    return whole
