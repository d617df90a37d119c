"""Starts the three processes that outlive an agent: the supervisor, the reaper and the holder.

If the supervisor dies, its tasks become children of the reaper, whose fork takes them over from the journal. If the
reaper dies, the supervisor forks: the child carries on, and the parent, whose children the tasks are, is the reaper.
Both have the agent's socket and every task's pipes open, so nothing that waits in those is lost with one of them.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from pathlib import Path

from offerd.runtime.supervisor.channel import ReaperChannel
from offerd.runtime.supervisor.output.pipes import CapturedOutput
from offerd.runtime.supervisor.reaper import Reaper
from offerd.runtime.supervisor.server import Supervisor
from offerd.runtime.supervisor.system import linux

_FAULTS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP}


def serve(directory: Path, listening_fd: int, hierarchy: str) -> None:
    linux.allow_most_descriptors()
    # Any task may signal its parent. These get a handler, since an ignored signal would stay ignored in every task.
    for number in signal.valid_signals() - _FAULTS - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT}:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # A signalfd reads it, and names the sender.
    listener = socket.socket(fileno=listening_fd)
    listener.set_inheritable(False)
    listener.setblocking(False)
    holder = _start_holder()
    captures: dict[str, CapturedOutput] = {}
    channel = ReaperChannel()
    channel.fork()
    has_changed_role = True
    while has_changed_role:
        pipes = [pipe for capture in captures.values() for pipe in capture.descriptors]
        linux.close_all_but({listening_fd, holder, channel.fileno(), *pipes})
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        if channel.is_reaper:
            has_changed_role = Reaper(channel, captures).run()
        else:
            has_changed_role = Supervisor(directory, hierarchy, listener, channel, captures, holder).run()
    os._exit(0)  # The socket closes last of all, so the next supervisor starts only when this one has finished.


def _start_holder() -> int:
    """Returns the holder's stdin. The holder has its own parent, session and command line, so it is killed apart."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    if not (child := os.fork()):
        with contextlib.suppress(OSError):
            python = os.path.realpath(sys.executable)
            os.chdir(Path(__file__).with_name("output"))
            os.setsid()  # The Pythons of conda-forge and uv refuse `posix_spawn`'s own option for this.
            streams = [(os.POSIX_SPAWN_DUP2, reader, 0)]
            os.posix_spawn(python, [python, "-IS", "holder.py"], os.environ, file_actions=streams)
        os._exit(0)
    os.waitpid(child, 0)
    os.close(reader)
    return writer
