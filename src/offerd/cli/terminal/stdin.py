"""This process's standard input and terminal, as the input of `offerd exec`'s command."""

import asyncio
import contextlib
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Iterator
from typing import Any, TypeAlias

from offerd.cli.terminal.streams import STDERR, STDIN, STDOUT
from offerd.wire.proto import mesos_pb2 as pb

READ_BYTES = 64 << 10
MAX_WAITING_READS = 4

Inputs: TypeAlias = asyncio.Queue[bytes | pb.TTYInfo]


def window() -> pb.TTYInfo:
    for descriptor in (STDOUT, STDIN, STDERR):
        if os.isatty(descriptor):
            columns, rows = os.get_terminal_size(descriptor)
            return pb.TTYInfo(window_size=pb.TTYInfo.WindowSize(rows=rows, columns=columns))
    return pb.TTYInfo()


@contextlib.contextmanager
def inputs(*, reads: bool, has_window: bool) -> Iterator[Inputs]:
    """A queue of input and window sizes. With both, the terminal is raw, so even Ctrl-C goes to the command."""
    queue: Inputs = asyncio.Queue(MAX_WAITING_READS)
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as undo:
        if has_window:
            loop.add_signal_handler(signal.SIGWINCH, lambda: asyncio.ensure_future(queue.put(window())))
            undo.callback(loop.remove_signal_handler, signal.SIGWINCH)
        if has_window and reads:
            undo.callback(_restore, termios.tcgetattr(STDIN))
            tty.setraw(STDIN, termios.TCSADRAIN)  # What was typed ahead is kept.
        if reads:  # A thread, since a file cannot be polled, and the shell's descriptor must stay blocking.
            threading.Thread(target=_read, args=(loop, queue), daemon=True).start()
        elif not has_window:
            queue.put_nowait(b"")
        yield queue


def _restore(settings: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # The terminal may have hung up.
        termios.tcsetattr(STDIN, termios.TCSADRAIN, settings)


def _read(loop: asyncio.AbstractEventLoop, queue: Inputs) -> None:
    data = b"?"
    with contextlib.suppress(RuntimeError):  # The session has ended.
        while data:
            try:
                select.select([STDIN], [], [])
                data = os.read(STDIN, READ_BYTES)
            except OSError:
                data = b""
            loop.call_soon_threadsafe(_put, queue, data, taken := threading.Event())
            taken.wait()


def _put(queue: Inputs, data: bytes, taken: threading.Event) -> None:
    asyncio.ensure_future(queue.put(data)).add_done_callback(lambda _: taken.set())
