"""Exit codes, and what a command says when it fails."""

import os
import sys
from enum import IntEnum

from offerd.model import errors


class Exit(IntEnum):
    FAILURE = 1
    USAGE = 2
    UNREACHABLE = 3
    FORBIDDEN = 4
    NOT_FOUND = 5
    AMBIGUOUS = 6
    REFUSED = 7
    UNSUPPORTED = 8
    NOT_CONFIRMED = 9
    TIMED_OUT = 10
    OWN_FAILURE = 125  # `run`, `exec` or `wait` itself failed. Their other exit codes come from their tasks.


class UsageError(errors.OfferdError):
    """The command's arguments are wrong."""


class NotConfirmedError(errors.OfferdError):
    """Nothing was changed, because the user did not confirm."""


class TimedOutError(errors.OfferdError):
    """The command stopped waiting, but the change goes on in the cluster."""


_CODES = {
    UsageError: Exit.USAGE,
    errors.UnavailableError: Exit.UNREACHABLE,
    errors.ForbiddenError: Exit.FORBIDDEN,
    errors.NotFoundError: Exit.NOT_FOUND,
    errors.AmbiguousError: Exit.AMBIGUOUS,
    errors.InvalidError: Exit.REFUSED,
    errors.ConflictError: Exit.REFUSED,
    errors.UnsupportedError: Exit.UNSUPPORTED,
    NotConfirmedError: Exit.NOT_CONFIRMED,
    TimedOutError: Exit.TIMED_OUT,
}
# The daemons exit with 1, as Mesos's do.
_FIXED_CODES = {
    **dict.fromkeys(("run", "exec", "wait"), Exit.OWN_FAILURE),
    **dict.fromkeys(("master", "agent"), Exit.FAILURE),
}
_NO_MASTER = " Name yours with --master or OFFERD_MASTER, or start one with 'offerd local'."


def fail(command: str, error: errors.OfferdError) -> int:
    """Say what went wrong, and return the exit code."""
    try:
        _explain(command, error)
    except OSError:  # The exit code must still be right, and Python's flush at the exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), Exit.FAILURE)
    return code if code is Exit.USAGE else _FIXED_CODES.get(command, code)


def _explain(command: str, error: errors.OfferdError) -> None:
    from offerd.cli.terminal.tables import print_table, printable

    remedy = _NO_MASTER * (getattr(error, "peer", "") == "master" and command not in ("import", "simulate"))
    print(f"offerd {command}: {printable(' '.join(str(error).splitlines()))}{remedy}", file=sys.stderr)
    if isinstance(error, errors.AmbiguousError):
        print_table((), error.candidates, file=sys.stderr, indent="  ")
        if more := error.count - len(error.candidates):
            print(f"  and {more:,} more", file=sys.stderr)
