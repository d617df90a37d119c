"""The last of a task's output, which its end waits for, and what a log that cannot be written means for a task.

A full disk holds the task back until there is room. Any other error fails it.
"""

import errno
import signal
import time
from collections.abc import Callable, Mapping
from functools import partial

from offerd.runtime.supervisor.output.pipes import Output
from offerd.runtime.supervisor.processes.process import Child
from offerd.runtime.supervisor.system.loop import Loop

REPEAT_SECONDS = 0.5
PATIENCE_SECONDS = 30.0  # How long the end of a task waits for room.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Flusher:
    def __init__(
        self,
        loop: Loop,
        output: Output,
        live: Mapping[str, Child],
        on_flushed: Callable[[Child], None],
        evict: Callable[[str, str, str], None],
    ) -> None:
        self._loop, self._output, self._live, self._on_flushed, self._evict = loop, output, live, on_flushed, evict
        self._waiting: dict[str, tuple[set[str], float]] = {}  # The streams and the deadline, by key.

    def flush(self, child: Child) -> None:
        """Of a child whose processes are gone."""
        if streams := self._output.unwritten(child.key):
            self._waiting[child.key] = streams, time.monotonic() + PATIENCE_SECONDS
            self._ask(child.key)
        else:
            self._on_flushed(child)

    def on_flushed(self, key: str, stream: str) -> None:
        if key in self._waiting:
            self._waiting[key][0].discard(stream)
            if not self._waiting[key][0]:
                del self._waiting[key]
                self._on_flushed(self._live[key])

    def on_failure(self, key: str, number: int, cause: str) -> None:
        if key in self._waiting:
            if number not in _NO_ROOM or self._live[key].signal == signal.SIGKILL or self._is_overdue(key):
                self._give_up(key, cause)
        elif key in self._live and number not in _NO_ROOM:
            self._evict(key, "disk", cause)

    def _ask(self, key: str) -> None:
        if key not in self._waiting:
            return
        if self._live[key].signal == signal.SIGKILL and self._is_overdue(key):
            self._give_up(key, "Cannot write its logs: the disk does not answer")
        else:
            self._output.channel.send("flush", key)
            self._loop.call_later(REPEAT_SECONDS, partial(self._ask, key))

    def _is_overdue(self, key: str) -> bool:
        return time.monotonic() > self._waiting[key][1]

    def _give_up(self, key: str, cause: str) -> None:
        del self._waiting[key]
        child = self._live[key]
        causes = dict.fromkeys(filter(None, [child.error.rstrip("."), cause, "The end of its output is lost."]))
        child.limitation, child.error = child.limitation or "disk", ". ".join(causes)
        self._on_flushed(child)
