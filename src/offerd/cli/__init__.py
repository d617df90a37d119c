"""The `offerd` command. Each subcommand is a module with `main(arguments)`, imported only when it is run."""

import difflib
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from offerd import __version__
from offerd.model.errors import OfferdError

COMMANDS = {
    "run": "Run a command as one or more tasks, and show their output.",
    "logs": "Show the stdout and stderr of a task, running or finished.",
    "exec": "Run a command inside a running task.",
    "local": "Keep a master and agents running on this machine.",
    "why": "Say what stands between a framework or role and an offer.",
    "roles": "List the roles, with their weights, quota and what they hold.",
    "quota": "List, set or remove the guarantees and limits of roles.",
    "weights": "List or set the weights of roles.",
    "import": "Copy the registry of a running Mesos master, before taking its place.",
    "registry": "Copy a registry between a work directory, ZooKeeper and a backup file.",
    "init-security": "Make the CA, certificates and credentials for a cluster.",
    "master": "Run the master daemon, with the flags of mesos-master.",
    "agent": "Run the agent daemon, with the flags of mesos-agent.",
}
EXIT_FAILURE = 1
EXIT_USAGE = 2


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "help"):
        print(_help())
        return 0
    if command == "--version":
        print(f"offerd {__version__}")
        return 0
    if command not in COMMANDS:
        nearest = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "'offerd --help' lists the commands."
        print(f"offerd: Unknown command {command!r}. {hint}", file=sys.stderr)
        return EXIT_USAGE
    if garbled := [word for word in rest if word.encode(errors="replace").decode() != word]:
        print(
            f"offerd {command}: {os.fsencode(garbled[0])!r} is not UTF-8 text, as arguments must be.", file=sys.stderr
        )
        return EXIT_USAGE
    _fill_closed_descriptors()
    try:
        status: int = importlib.import_module(f"{__name__}.{command.replace('-', '_')}").main(rest)
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail again.
        return 128 + signal.SIGPIPE
    except OfferdError as error:
        print(f"offerd {command}:", *str(error).splitlines(), file=sys.stderr)
        return EXIT_FAILURE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _fill_closed_descriptors() -> None:
    """After `>&-`, a socket or a database would take the place of stdout, and be written to."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _help() -> str:
    commands = "".join(f"  {name:<15}{summary}\n" for name, summary in COMMANDS.items())
    return (
        "usage: offerd COMMAND [OPTIONS]\n\n"
        "A cluster manager that takes the place of Apache Mesos.\n\n"
        f"commands:\n{commands}\n"
        "'offerd COMMAND --help' describes a command, and 'offerd --version' prints the version."
    )
