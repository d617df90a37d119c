"""Asking before what cannot be undone."""

import argparse
import os
import signal
import sys

from offerd.cli.exits import NotConfirmedError
from offerd.cli.terminal.tables import printable


def confirm(options: argparse.Namespace, action: str) -> None:
    """Return only if the user agrees. `action` completes the sentence "This will ..."."""
    if options.yes:
        return
    if not (os.isatty(0) and os.isatty(2)):
        raise NotConfirmedError(f"This would {action}. There is no terminal to ask on, so add --yes to go ahead.")
    # With asyncio's handler, Ctrl-C would not end the read.
    before, answer = signal.signal(signal.SIGINT, signal.default_int_handler), b""
    try:
        print(f"This will {printable(action)}. Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.buffer.readline()
    finally:
        signal.signal(signal.SIGINT, before)
        if not answer.endswith(b"\n"):
            print(file=sys.stderr)
    if answer.strip().lower() not in (b"y", b"yes"):
        raise NotConfirmedError("Nothing was changed.")
