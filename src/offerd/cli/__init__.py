"""The `offerd` command. Each subcommand is a module with `main(arguments)`, imported only when it is run."""

import errno
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence

from offerd import __version__
from offerd.cli.exits import Exit, fail
from offerd.model.errors import OfferdError

GROUPS = {
    "Run work": {
        "run": "Run a command as one or more tasks, and show their output.",
        "ps": "List tasks, or show one with its history.",
        "logs": "Show the stdout and stderr of a task, running or finished.",
        "exec": "Run a command inside a running task.",
        "kill": "Kill tasks.",
        "why": "Say what stands between a framework or role and an offer.",
        "frameworks": "List frameworks, or show one.",
        "teardown": "End a framework, with all its tasks.",
    },
    "Share the cluster": {
        "roles": "Draw the tree of roles, with weight, quota, use and share.",
        "quota": "List, set or remove the guarantees and limits of roles.",
        "weights": "List or set the weights of roles.",
        "reserve": "List reservations, or reserve part of an agent for a role.",
        "unreserve": "Give back a role's reservation on an agent.",
        "volumes": "List, create or destroy persistent volumes.",
        "simulate": "Try a load and a change of quota or weights on virtual time.",
    },
    "Look after agents": {
        "agents": "List agents, or show one.",
        "drain": "Kill the tasks on agents, and start no more there.",
        "deactivate": "Start no more tasks on agents.",
        "reactivate": "Put drained or deactivated agents back in service.",
        "mark-gone": "Remove agents from the cluster for good.",
    },
    "Set up": {
        "local": "Run a master, agents and the dashboard on this machine.",
        "master": "Run the master daemon, with the flags of mesos-master.",
        "agent": "Run the agent daemon, with the flags of mesos-agent.",
        "init-security": "Make the CA, certificates and credentials for a cluster.",
        "import": "Copy a running Mesos master's registry, to take its place.",
        "registry": "Copy a registry between a work directory, ZooKeeper and a file.",
        "completion": "Print the script for completion in bash, zsh or fish.",
    },
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}

# What people bring from other tools, where no near spelling would find it.
_SYNONYMS = {
    **dict.fromkeys(("tasks", "task", "ls", "list", "status", "inspect", "jobs"), "ps"),
    **dict.fromkeys(("nodes", "node", "slaves"), "agents"),
    **dict.fromkeys(("stop", "cancel", "rm"), "kill"),
    "cordon": "deactivate",
    **dict.fromkeys(("uncordon", "activate", "undrain"), "reactivate"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if is_completing():
        from offerd.cli.setup.completion import answer_shell

        answer_shell()
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command == "help" and rest:
        command, rest = rest[0], ["--help"]
    if command in ("-h", "--help", "help"):
        print(_help())
        return 0
    if command == "--version":
        print(f"offerd {__version__}")
        return 0
    if command not in COMMANDS:
        print(f"offerd: Unknown command {command!r}. {_hint(command)}", file=sys.stderr)
        return Exit.USAGE
    if garbled := [word for word in rest if word.encode(errors="replace").decode() != word]:
        print(
            f"offerd {command}: {os.fsencode(garbled[0])!r} is not UTF-8 text, as arguments must be.", file=sys.stderr
        )
        return Exit.USAGE
    _fill_closed_descriptors()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a name that the locale cannot write.
    try:
        status = command_main(command)(rest)
        print(end="", flush=True)
    except OSError as error:
        if not isinstance(error, BrokenPipeError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail again.
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        return fail(command, OfferdError(f"Cannot write {error.filename or 'the output'}: {error.strerror}."))
    except OfferdError as error:
        return fail(command, error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def command_main(command: str) -> Callable[[Sequence[str]], int]:
    folders = dict(zip(GROUPS, ("work", "sharing", "agents", "setup"), strict=True))
    folder = next(folders[title] for title, group in GROUPS.items() if command in group)
    name = {"run": "run.command", "agents": "listing", "import": "registry_import"}.get(command, command)
    module = importlib.import_module(f"{__name__}.{folder}.{name.replace('-', '_')}")
    return module.main  # type: ignore[no-any-return]


def is_completing() -> bool:
    """Whether a shell has started this process to ask what may come next."""
    return "_ARGCOMPLETE" in os.environ


def _hint(command: str) -> str:
    from difflib import get_close_matches

    if command.startswith("-"):
        return "Options go after the command, as in: offerd ps --master HOST:PORT"
    nearest = [_SYNONYMS[command]] if command in _SYNONYMS else get_close_matches(command.lower(), COMMANDS, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else "'offerd --help' lists the commands."


def _fill_closed_descriptors() -> None:
    """After `>&-`, a socket or a database would take the place of stdout, and be written to."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _help() -> str:
    groups = "".join(
        f"{title}:\n" + "".join(f"  {name:<15}{summary}\n" for name, summary in group.items()) + "\n"
        for title, group in GROUPS.items()
    )
    return (
        "usage: offerd COMMAND [OPTIONS]\n\n"
        "A cluster manager that takes the place of Apache Mesos.\n\n"
        f"{groups}'offerd COMMAND --help' describes a command, and --version prints the version."
    )
