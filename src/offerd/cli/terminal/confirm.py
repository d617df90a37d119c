"""Asking before what cannot be undone."""

import argparse
import os
import signal
import sys

from offerd.cli.exits import NotConfirmedError
from offerd.cli.terminal.tables import printable


def confirm(options: argparse.Namespace, deed: str) -> None:
    """`deed` goes on from "This will"."""
    if options.yes:
        return
    if not (os.isatty(0) and os.isatty(2)):
        raise NotConfirmedError(f"This would {deed}. There is no terminal to ask on, so add --yes to go ahead.")
    before, answer = signal.signal(signal.SIGINT, signal.default_int_handler), b""  # asyncio's would not end the read.
    try:
        print(f"This will {printable(deed)}. Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.buffer.readline()
    finally:
        signal.signal(signal.SIGINT, before)
        if not answer.endswith(b"\n"):
            print(file=sys.stderr)
    if answer.strip().lower() not in (b"y", b"yes"):
        raise NotConfirmedError("Nothing was changed.")
