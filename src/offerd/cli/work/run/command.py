"""`offerd run`: its options."""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from offerd.cli.options import Parser, checked, megabytes
from offerd.cli.setup.local import add_cluster_options, local_cluster
from offerd.model.parsers import integer, number
from offerd.model.roles import DEFAULT_ROLE

_USAGE = "offerd run [OPTIONS] [--] COMMAND [ARGUMENT...]"
_EPILOG = (
    "The command runs as given, with no shell, in a fresh directory on an agent. Each task has OFFERD_TASK_INDEX "
    "(from 0), OFFERD_TASK_COUNT, OFFERD_HOST and OFFERD_PORTS in its environment; a gang's also have "
    "OFFERD_GANG_HOSTS and OFFERD_GANG_ADDRESSES. The exit code is that of the first task to fail, "
    "or 0; it is 125 if the job could not be run."
)


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    with local_cluster(options) if options.local else nullcontext() as cluster:
        # Imported while the local daemons start.
        import uvloop

        from offerd.cli.work.run.job import run

        return uvloop.run(run(options, cluster))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("run", _USAGE, _EPILOG)
    parser.add_master()
    parser.add_argument("--local", action="store_true", help="start a private cluster on this machine for the job")
    parser.add_argument("--count", type=checked(integer(1)), default=1, metavar="N", help="tasks to run (default: 1)")
    parser.add_name("--role", default=DEFAULT_ROLE, help="the role whose share the job uses")
    parser.add_argument("--name", help="the name of the job's framework, for 'offerd why' (default: the program's)")
    parser.add_argument(
        "--retries",
        type=checked(integer(0, 1000)),
        default=0,
        metavar="N",
        help="run a task that fails up to N more times",
    )
    parser.add_argument("--image", default="", help="a Docker or OCI image to run in; with no command, its own runs")
    parser.add_argument(
        "--fetch", action="append", default=[], metavar="URI", help="a file or an archive to put in the sandbox first"
    )
    parser.add_variables()
    _add_size(parser)
    _add_placement(parser)
    add_cluster_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)

    flags = arguments[: len(arguments) - len(options.command)]
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not (options.command or options.image):
        parser.error("there is no command; give one after --, as in: offerd run --local -- echo hello")
    if options.local and any(flag.partition("=")[0] == "--master" for flag in flags):
        parser.error("give either --local or --master")
    if not options.local and (options.agents or options.resources or options.attributes):
        parser.error("--agents, --resources and --attributes describe the cluster of --local")
    if options.retries and options.gang:
        parser.error("a gang's tasks cannot be retried one by one; give either --gang or --retries")
    options.fetch = [_uri(parser, text, is_local=options.local) for text in options.fetch]
    return options


def _uri(parser: Parser, text: str, *, is_local: bool) -> str:
    if "://" in text or text.startswith("/"):
        return text
    if not is_local:
        parser.error(f"agents do the fetching, so --fetch needs a URL or an absolute path that they have, not {text!r}")
    return str(Path(text).absolute())


def _add_size(parser: Parser) -> None:
    add = parser.add_argument_group("what each task needs").add_argument
    add("--cpus", type=checked(number(0.001, 1e6)), default=1, metavar="N", help="may be a fraction (default: 1)")
    add("--mem", type=checked(megabytes), default=128, metavar="SIZE", help="in MB, or such as 2G (default: 128)")
    add("--disk", type=checked(megabytes), default=0, metavar="SIZE", help="in MB, or such as 10G")
    add("--gpus", type=checked(integer(0, 10**6)), default=0, metavar="N", help="how many GPUs")
    add("--ports", type=checked(integer(0, 65535)), default=0, metavar="N", help="how many ports")


def _add_placement(parser: Parser) -> None:
    add = parser.add_argument_group("where tasks run").add_argument
    add("--constraint", action="append", default=[], metavar="NAME=VALUE", help="such as rack=r1 or hostname!=a")
    add("--gang", action="store_true", help="start all tasks at once, or none")
    add("--one-per", metavar="NAME", help="no two tasks on the same hostname, or value of an attribute")
    add("--same", metavar="NAME", help="all tasks on the same hostname, or value of an attribute")
    add(
        "--prefer",
        choices=("reserved", "unreserved", "reserved-only"),
        default="reserved",
        help="which of an agent's resources to take first (default: those reserved for the role)",
    )
