"""`offerd agent`."""

from collections.abc import Sequence

from offerd.cli.setup.daemon import flags_or_help
from offerd.daemons.agent.flags import AgentFlags


def main(arguments: Sequence[str]) -> int:
    if flags := flags_or_help("agent", AgentFlags, arguments):
        from offerd.daemons.agent.main import run

        run(flags)
    return 0
