"""The `offerd` command. Begin with `commands`, the table that says where each command's code is.

That code is in `work/`, `sharing/`, `agents/` and `setup/`, after the headings of `offerd --help`, and is imported only
when it is run. Commands share `options` (parsing), `operating` (talking to a master), `confirm` (asking first), `exits`
(errors), `terminal/` (output and input) and `completion` (answers to a shell).
"""

import atexit
import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from offerd import __version__
from offerd.cli.commands import COMMANDS, GROUPS, command_main, is_completing
from offerd.cli.exits import Exit, fail
from offerd.model.errors import OfferdError

_OBJECTS_PER_COLLECTION = 100_000  # More than a command's imports make.
# Other tools' names for these commands, which a search for a similar spelling would not find.
_SYNONYMS = {
    **dict.fromkeys(("tasks", "task", "ls", "list", "status", "inspect"), "ps"),
    **dict.fromkeys(("nodes", "node", "slaves"), "agents"),
    **dict.fromkeys(("stop", "rm"), "kill"),
    **dict.fromkeys(("sbatch", "qsub"), "submit"),
    **dict.fromkeys(("squeue", "queue", "sacct", "history"), "jobs"),
    **dict.fromkeys(("deploy", "create", "update"), "apply"),
    **dict.fromkeys(("cron", "crontab"), "schedules"),
    "delete": "remove",
    "cordon": "deactivate",
    **dict.fromkeys(("uncordon", "activate", "undrain"), "reactivate"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # The process is this command's. Searching its modules for garbage would take a fifth of it.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        statuses: list[int] = []
        atexit.register(_exit_at_once, statuses)
        statuses.append(main(sys.argv[1:]))
        return statuses[0]
    _fill_closed_descriptors()
    if is_completing():
        from offerd.cli.completion import answer_shell

        answer_shell()
    command, *rest = arguments or ["--help"]
    if command == "help" and rest:
        command, rest = rest[0], ["--help"]
    if command in ("-h", "--help", "help"):
        sys.stdout.write(_help())  # In one write, since `head` may leave before a second.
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a name that the locale cannot write.
    try:
        status = command_main(command)(rest) or 0
        sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit would fail again.
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        return fail(command, OfferdError(f"Cannot write {error.filename or 'the output'}: {error.strerror}."))
    except OfferdError as error:
        return fail(command, error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _exit_at_once(statuses: list[int]) -> None:
    """The last handler at exit. It spares the time in which Python would take every module apart."""
    if statuses:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(statuses[0])
    gc.freeze()


def _hint(command: str) -> str:
    from difflib import get_close_matches

    if command.startswith("-"):
        return "Options go after the command, as in: offerd ps --master HOST:PORT"
    nearest = [_SYNONYMS[command]] if command in _SYNONYMS else get_close_matches(command.lower(), COMMANDS, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else "'offerd --help' lists the commands."


def _fill_closed_descriptors() -> None:
    """Open /dev/null on closed standard descriptors. After `>&-`, a socket or a database would become stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # `print` would send what is meant for a stderr of None to stdout.
            setattr(sys, name, os.fdopen(number, "w" if number else "r", errors="backslashreplace"))


def _help() -> str:
    groups = "".join(
        f"{title}:\n" + "".join(f"  {name:<15}{summary}\n" for name, (_, summary) in group.items()) + "\n"
        for title, group in GROUPS.items()
    )
    return (
        "usage: offerd COMMAND [OPTIONS]\n\n"
        "A cluster manager that takes the place of Apache Mesos.\n\n"
        f"{groups}'offerd COMMAND --help' describes a command, and --version prints the version.\n"
    )
