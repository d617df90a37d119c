"""The supervisor's parent. It inherits the tasks of a supervisor that is killed, and starts the next one."""

import contextlib
import os
import time

from offerd.runtime.supervisor.channel import Channel, fork_with_channel
from offerd.runtime.supervisor.output.copier import Copier
from offerd.runtime.supervisor.output.logfiles import Logs
from offerd.runtime.supervisor.output.pipes import Capture
from offerd.runtime.supervisor.system import linux
from offerd.runtime.supervisor.system.loop import Loop, complain

REPEAT_SECONDS = 0.5
RESTART_SECONDS = 1.0  # After a supervisor has failed by itself, as the next may too.


class Reaper:
    def __init__(self, channel: Channel, captures: dict[str, Capture]) -> None:
        self._channel, self._captures = channel, captures
        self._loop = Loop()
        self._copier = Copier(self._loop, lambda *message: self._channel.send(*message))
        self._zombie = 0  # It stays one until the supervisor has recorded its status, which no death can then lose.
        self._supervisors_status: int | None = None
        for key, capture in captures.items():
            self._copier.add(key, capture)

    def run(self) -> Channel | None:
        """Returns in each new supervisor, and with None when there is no more to do."""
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
                return None
            complain(f"The supervisor {self._channel.peer} died with wait status {self._supervisors_status}.")
            time.sleep(RESTART_SECONDS * has_failed)
            if not self._fork().is_reaper:
                self._loop.close()
                self._copier.close_in_fork()
                return self._channel

    def _fork(self) -> Channel:
        while True:
            try:
                former, self._channel = self._channel, fork_with_channel()
            except OSError as error:
                complain(f"Cannot start a supervisor: {error}")
                time.sleep(RESTART_SECONDS)
            else:
                self._zombie, self._supervisors_status = 0, None
                former.close()
                return self._channel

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
                case "copy", key, logs:
                    self._captures[key] = Capture(descriptors, Logs(*logs))
                    self._copier.add(key, self._captures[key])
                case "flush", key:
                    self._copier.flush(key)
                case "drop", key:
                    self._captures.pop(key, None)
                    self._copier.drop(key)
                case "reap", self._zombie:
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(self._zombie, os.WNOHANG)
                    self._zombie = 0
                    self._on_children()
        if self._channel.is_broken:
            self._loop.unwatch(self._channel.fileno())
