"""Waiting for the last of a task's output before its end is reported, and handling logs that cannot be written.

A full disk holds the task back until there is room. Any other error fails the task.
"""

import errno
import signal
import time
from collections.abc import Callable
from functools import partial

from offerd.runtime.supervisor.output.pipes import OutputPipes
from offerd.runtime.supervisor.system.loop import EventLoop

REPEAT_SECONDS = 0.5
TIMEOUT_SECONDS = 30.0  # How long the end of a task waits for room.


class Flusher:
    def __init__(
        self,
        loop: EventLoop,
        pipes: OutputPipes,
        last_signal: Callable[[str], int],
        on_done: Callable[[str, str], None],  # Gets the key and, if output was lost, the cause.
        on_unwritable: Callable[[str, str], None],  # The same, for a task that still runs.
    ) -> None:
        self._loop, self._pipes = loop, pipes
        self._last_signal, self._on_done, self._on_unwritable = last_signal, on_done, on_unwritable
        self._waiting: dict[str, tuple[set[str], float]] = {}  # The streams and the deadline, by key.

    def flush(self, key: str, pipes: str) -> None:
        """The task's processes must be gone, so that nothing more is written to its pipes."""
        if streams := self._pipes.unwritten(pipes):
            self._waiting[key] = streams, time.monotonic() + TIMEOUT_SECONDS
            self._ask_reaper(key, pipes)
        else:
            self._on_done(key, "")

    def on_flushed(self, key: str, stream: str) -> None:
        if key in self._waiting:
            self._waiting[key][0].discard(stream)
            if not self._waiting[key][0]:
                self._finish(key)

    def on_failure(self, key: str, number: int, cause: str) -> None:
        is_disk_full = number in (errno.ENOSPC, errno.EDQUOT)
        if key in self._waiting:
            if not is_disk_full or self._last_signal(key) == signal.SIGKILL or self._is_overdue(key):
                self._finish(key, cause)
        elif not is_disk_full:
            self._on_unwritable(key, cause)

    def _ask_reaper(self, key: str, pipes: str) -> None:
        if key not in self._waiting:
            return
        if self._last_signal(key) == signal.SIGKILL and self._is_overdue(key):
            self._finish(key, "Cannot write its logs: the disk does not answer")
        else:
            self._pipes.channel.send("flush", pipes, key)
            self._loop.call_later(REPEAT_SECONDS, partial(self._ask_reaper, key, pipes))

    def _is_overdue(self, key: str) -> bool:
        return time.monotonic() > self._waiting[key][1]

    def _finish(self, key: str, cause_of_loss: str = "") -> None:
        del self._waiting[key]
        self._on_done(key, cause_of_loss)
