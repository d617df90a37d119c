"""`offerd run`: its options."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from offerd.cli.options import Parser, checked
from offerd.cli.work.task_options import add_task_options, parse_with_command
from offerd.model.parsers import integer

if TYPE_CHECKING:
    from offerd.local.cluster import LocalCluster

_USAGE = "offerd run [OPTIONS] [--] COMMAND [ARGUMENT...]"
_EPILOG = (
    "The command runs as given, with no shell, in a fresh directory on an agent. Each task has OFFERD_TASK_INDEX "
    "(from 0), OFFERD_TASK_COUNT, OFFERD_HOST and OFFERD_PORTS in its environment; a gang's also have "
    "OFFERD_GANG_HOSTS and OFFERD_GANG_ADDRESSES. The exit code is that of the first task to fail, "
    "or 0; it is 125 if the job could not be run."
)


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    if not options.local:
        return _run(options, None)
    from offerd.cli.setup.local import local_cluster

    with local_cluster(options, jobs=False) as cluster:
        return _run(options, cluster)


def _run(options: argparse.Namespace, cluster: "LocalCluster | None") -> int:
    """These imports are here so that a local cluster's daemons start meanwhile."""
    import asyncio

    from offerd.cli.work.run.job import run

    return asyncio.run(run(options, cluster))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("run", _USAGE, _EPILOG)
    parser.add_master()
    parser.add_argument("--local", action="store_true", help="start a private cluster on this machine for the job")
    parser.add_argument("--name", help="the name of the job's framework, for 'offerd why' (default: the program's)")
    parser.add_argument(
        "--retries",
        type=checked(integer(0, 1000)),
        default=0,
        metavar="N",
        help="run a task that fails, or its whole gang, up to N more times",
    )
    add_task_options(parser)
    parser.add_local_cluster()
    options = parse_with_command(parser, arguments)
    if options.local and "--master" in options.flags:
        parser.error("give either --local or --master")
    if not options.local and (options.agents or options.resources or options.attributes or options.secrets_dir):
        parser.error("--agents, --resources, --attributes and --secrets-dir describe the cluster of --local")
    return options
