"""The options that describe a job's tasks. Each is stored under the name of its field in `Template`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from offerd.cli.exits import UsageError
from offerd.cli.options import Parser, checked, megabytes
from offerd.model.errors import InvalidError
from offerd.model.parsers import integer, number

if TYPE_CHECKING:
    from offerd.client import Template

_MAPPINGS = ("env", "secrets", "secret_files")


def add_task_options(parser: Parser) -> None:
    """Add the options, and the command that follows them. Parse with `parse_with_command`."""
    parser.add_argument("--count", type=checked(integer(1)), metavar="N", help="tasks to run (default: 1)")
    parser.add_name("--role", help="the role whose share the job uses")
    _add_code(parser)
    parser.add_argument(
        "--fetch", action="append", default=[], metavar="URI", help="a file or an archive to put in the sandbox first"
    )
    parser.add_variables()
    for flag, form, what in (("--secret", "VARIABLE", "a variable"), ("--secret-file", "PATH", "a file")):
        parser.add_argument(
            flag,
            dest=f"{flag[2:].replace('-', '_')}s",
            type=checked(_secret),
            action="append",
            metavar=f"{form}=NAME",
            help=f"{what} that holds the agent's secret of that name",
        )
    _add_size(parser)
    parser.add_terms("when and how tasks run")
    _add_placement(parser)
    _add_container(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def parse_with_command(parser: Parser, arguments: Sequence[str]) -> argparse.Namespace:
    options = parser.parse_args(arguments)
    options.flags = [it.partition("=")[0] for it in arguments[: len(arguments) - len(options.command)]]
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not (options.command or options.image):
        parser.error(f"there is no command; give one after --, as in: {parser.prog} -- echo hello")
    return options


def template_of(options: argparse.Namespace, *, is_local: bool = False) -> "Template":
    """With `is_local`, the agents are on this machine, so a path may be relative to the present directory."""
    from offerd.client import Template

    names = set(Template.__struct_fields__) - {"resources"}  # The option of that name is about a local cluster.
    settings = {name: value for name, value in vars(options).items() if name in names and value is not None}
    settings |= {name: dict(settings.get(name, ())) for name in _MAPPINGS}
    settings["pull"] = options.pull == "always"
    settings["fetch"] = [
        it if "://" in it else _absolute(it, "--fetch needs a URL or", is_local) for it in options.fetch
    ]
    settings["volumes"] = [_absolute(it, "--volume needs", is_local) if it[:1] == "." else it for it in options.volumes]
    try:
        return Template(**settings)
    except InvalidError as error:
        raise UsageError(str(error)) from None


def advice_on_files(template: "Template") -> str:
    """A sentence for a command that names a file in the present folder, if nothing brings files to its tasks."""
    if template.upload or template.fetch or template.workdir or template.image or template.volumes:
        return ""
    paths = [word for at, word in enumerate(template.command) if (at or "/" in word) and not word.startswith("/")]
    here = next(filter(os.path.isfile, paths), None)
    return f"Tasks do not have your files, such as {here!r}. To bring them, add: --upload ." if here else ""


def _absolute(path: str, need: str, is_local: bool) -> str:
    if path.startswith("/"):
        return path
    if not is_local:
        raise UsageError(f"Tasks run on the agents, so {need} an absolute path that those have, not {path!r}.")
    return f"{Path.cwd() / path}"


def _secret(text: str) -> tuple[str, str]:
    target, _, name = text.partition("=")
    if not (target and name):
        raise ValueError("expected where the secret goes, '=' and its name, as in TOKEN=api-token")
    return target, name


def _add_code(parser: Parser) -> None:
    add = parser.add_argument_group("your code").add_argument
    add("--upload", type=checked(_path), metavar="DIR", help="work in a copy of this folder, without what git ignores")
    add("--requirements", type=checked(_path), metavar="FILE", help="run in a Python environment with these packages")
    add("--python", metavar="VERSION", help="for --requirements, such as 3.12 (default: the agent's python3)")


def _path(text: str) -> str:
    if not text:
        raise ValueError("expected a path")
    return text


def _add_size(parser: Parser) -> None:
    add = parser.add_argument_group("what each task needs").add_argument
    add("--cpus", type=checked(number(0.001, 10**6)), metavar="N", help="may be a fraction (default: 1)")
    add("--mem", type=checked(megabytes), metavar="SIZE", help="in MB, or such as 2G (default: 128)")
    add("--disk", type=checked(megabytes), metavar="SIZE", help="in MB, or such as 10G")
    add("--gpus", type=checked(integer(0, 10**6)), metavar="N", help="how many GPUs")
    add("--ports", type=checked(integer(0, 65535)), metavar="N", help="how many ports")


def _add_placement(parser: Parser) -> None:
    add = parser.add_argument_group("where tasks run").add_argument
    add(
        "--constraint", dest="constraints", action="append", metavar="NAME=VALUE", help="such as rack=r1 or hostname!=a"
    )
    add("--gang", action="store_true", help="start all tasks at once, or none")
    add("--torch", action="store_true", help="with --gang, set RANK, MASTER_ADDR and the like for torch.distributed")
    add("--one-per", metavar="NAME", help="no two tasks on the same hostname, or value of an attribute")
    add("--same", metavar="NAME", help="all tasks on the same hostname, or value of an attribute")
    add(
        "--prefer",
        choices=("reserved", "unreserved", "reserved-only"),
        help="which of an agent's resources to take first (default: those reserved for the role)",
    )


def _add_container(parser: Parser) -> None:
    add = parser.add_argument_group("each task's container").add_argument
    add("--image", help="a Docker or OCI image to run in; with no command, its own runs")
    add(
        "--pull",
        nargs="?",
        const="always",
        choices=("always", "missing"),
        help="ask the registry even if the agent has the image (default: only if it is missing)",
    )
    add(
        "-w",
        "--workdir",
        metavar="PATH",
        help="where to start (default: the upload, the image's or the sandbox)",
    )
    add(
        *("-v", "--volume"),
        dest="volumes",
        action="append",
        default=[],
        metavar="SOURCE:PATH[:ro]",
        help="mount a path of the agent, or a named volume",
    )
    add("--network", metavar="NAME", help="host (the default), bridge, none, or a CNI network")
    add(
        *("-p", "--publish"),
        action="append",
        metavar="[AGENT_PORT:]PORT[/udp]",
        help="lead one of the agent's ports to the task's, on the bridge by default",
    )
    add("--shm-size", type=checked(megabytes), metavar="SIZE", help="the size of /dev/shm, such as 1G")
