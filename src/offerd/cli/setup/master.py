"""`offerd master`."""

from collections.abc import Sequence

from offerd.cli.setup.daemon import flags_or_help
from offerd.daemons.master.flags import MasterFlags


def main(arguments: Sequence[str]) -> int:
    if flags := flags_or_help("master", MasterFlags, arguments):
        from offerd.daemons.master.main import run

        run(flags)
    return 0
