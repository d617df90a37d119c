"""`offerd master` and `offerd agent`. The daemons themselves are in `offerd.daemons`."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from offerd import __version__
from offerd.cli.commands import is_completing
from offerd.daemons.flags.loader import F, describe_flags, load_flags, with_sources
from offerd.model.errors import OfferdError

if "rich" not in sys.modules:  # structlog would import rich, which no daemon uses. That is a fifth of the start.
    sys.modules["rich"] = None  # type: ignore[assignment]
    import structlog  # noqa: F401

    del sys.modules["rich"]


def master(arguments: Sequence[str]) -> None:
    from offerd.daemons.master.flags import MasterFlags

    if flags := _flags_or_help("master", MasterFlags, arguments):
        from offerd.daemons.master.main import run

        _run(run, flags)


def agent(arguments: Sequence[str]) -> None:
    from offerd.daemons.agent.flags import AgentFlags

    if flags := _flags_or_help("agent", AgentFlags, arguments):
        from offerd.daemons.agent.main import run

        _run(run, flags)


def _run(daemon: Callable[[F], None], flags: F) -> None:
    from offerd.daemons.logs import configure_logs

    configure_logs("ERROR" if flags.quiet else flags.logging_level, flags.log_format)
    os.environ.update(flags.exported)
    try:
        daemon(flags)
    except OfferdError as error:
        raise OfferdError(with_sources(flags, error)) from None


def _flags_or_help(command: str, kind: type[F], arguments: Sequence[str]) -> F | None:
    """The daemon's flags, or None once `--help` or `--version` has been answered."""
    if is_completing():
        _complete(kind)
    elif "--version" in arguments:
        print(f"offerd {__version__}")
    elif "--help" in arguments or "-h" in arguments:
        print(
            f"usage: offerd {command} [--flag=VALUE ...]\n\n"
            "A flag may also be set as MESOS_FLAG in the environment, and --flag=file:///path reads its value\n"
            f"from a file. Durations are written as 100ms, 5secs or 10mins.\n\nflags:\n{describe_flags(kind)}"
        )
    else:
        return load_flags(kind, arguments, os.environ)
    return None


def _complete(kind: type[F]) -> None:
    from offerd.cli.completion import complete

    parser = argparse.ArgumentParser()
    for name, flag in kind.declared().items():
        parser.add_argument(f"--{name}", nargs="?", help=flag.help.replace("%", "%%"))
    complete(parser)
