"""The reaper: the supervisor's parent. It copies the tasks' output, and replaces a supervisor that is killed."""

import contextlib
import os
import time

from offerd.runtime.supervisor.channel import ReaperChannel
from offerd.runtime.supervisor.output.copier import Copier
from offerd.runtime.supervisor.output.pipes import CapturedOutput
from offerd.runtime.supervisor.system import linux
from offerd.runtime.supervisor.system.loop import EventLoop, log_line

REPEAT_SECONDS = 0.5
RESTART_SECONDS = 1.0  # The pause after a supervisor has failed by itself, since the next may fail too.


class Reaper:
    def __init__(self, channel: ReaperChannel, captures: dict[str, CapturedOutput]) -> None:
        self._channel, self._captures = channel, captures
        self._loop = EventLoop()
        self._copier = Copier(self._loop, channel.send)
        self._zombie = 0  # An inherited task is reaped only once the supervisor has recorded its status.
        self._supervisors_status: int | None = None
        for name, capture in captures.items():
            self._copier.add(name, capture)

    def run(self) -> bool:
        """Returns True in a forked child that is to be the new supervisor, and False when there is no more to do."""
        self._loop.watch_signals(self._on_children)
        self._loop.watch_sigterm(lambda sender: self._channel.send("sigterm", sender))
        self._repeat()
        while True:
            self._loop.watch(self._channel.fileno(), self._receive)
            self._on_children()
            while self._supervisors_status is None:
                self._loop.turn()
            self._receive()
            self._loop.unwatch(self._channel.fileno())
            has_failed = os.WIFEXITED(self._supervisors_status)
            if not self._supervisors_status or (has_failed and not self._captures):
                return False
            log_line(f"The supervisor {self._channel.peer} died with wait status {self._supervisors_status}.")
            time.sleep(RESTART_SECONDS * has_failed)
            self._fork()
            if not self._channel.is_reaper:
                self._loop.close()
                self._copier.close_in_fork()
                return True

    def _fork(self) -> None:
        self._zombie, self._supervisors_status = 0, None
        while True:
            try:
                return self._channel.fork()
            except OSError as error:
                log_line(f"Cannot start a supervisor: {error}")
                time.sleep(RESTART_SECONDS)

    def _repeat(self) -> None:
        self._loop.call_later(REPEAT_SECONDS, self._repeat)
        self._copier.retry()
        self._zombie = 0
        self._on_children()

    def _on_children(self) -> None:
        if self._supervisors_status is not None:
            return
        pid, status = os.waitpid(self._channel.peer, os.WNOHANG | os.WUNTRACED)
        if pid and os.WIFSTOPPED(status):
            self._channel.resume_peer()
        elif pid:
            self._supervisors_status = status
        elif not self._zombie and (zombie := linux.next_zombie()) and zombie[0] != self._channel.peer:
            self._zombie = zombie[0]
            self._channel.send("exited", *zombie)

    def _receive(self) -> None:
        for message, descriptors in self._channel.receive():
            match message:
                case "copy", name:
                    self._captures[name] = CapturedOutput(descriptors)
                    self._copier.add(name, self._captures[name])
                case "flush", name, key:
                    self._copier.flush(name, key)
                case "drop", name:
                    self._captures.pop(name, None)
                    self._copier.drop(name)
                case "reap", self._zombie:
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(self._zombie, os.WNOHANG)
                    self._zombie = 0
                    self._on_children()
        if self._channel.is_broken:
            self._loop.unwatch(self._channel.fileno())
