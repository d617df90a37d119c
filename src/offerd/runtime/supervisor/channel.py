"""The connection between the supervisor and its reaper. A message is a JSON list, and may carry descriptors.

    supervisor:  ["copy", NAME] with a `CapturedOutput`  copy these pipes into the logs from now on
                 ["flush", NAME, KEY]                    say when what is in the pipes now has been copied
                 ["drop", NAME]
                 ["reap", PID]                           its status is in the journal
    reaper:      ["exited", PID, STATUS]
                 ["flushed", KEY, STREAM]
                 ["failed", KEY, ERRNO, CAUSE]           a log cannot be written
                 ["sigterm", PID]                        that process has sent it SIGTERM

The reaper never waits for the supervisor. A lost message about a task is repeated, or asked for again.
"""

import contextlib
import json
import os
import select
import signal
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from offerd.runtime.supervisor.system import linux

MAX_MESSAGE_BYTES = 1 << 15
MAX_DESCRIPTORS = 3
SEND_WAIT_MILLISECONDS = 50


class ReaperChannel:
    """The channel outlives any one peer: `fork` connects it to a new one."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self.peer, self.is_reaper, self.is_broken = 0, False, True

    def fork(self) -> None:
        """Returns in both processes. The parent is to be the reaper, and the child the supervisor."""
        parent = os.getpid()
        linux.become_subreaper()
        reapers, supervisors = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with reapers, supervisors:
            if not (child := os.fork()):
                linux.become_subreaper()
            end = (reapers if child else supervisors).dup()
        end.setblocking(False)
        linux.resume_on_input(end.fileno())
        former, self._socket = self._socket, end
        self.peer, self.is_reaper, self.is_broken = child or parent, bool(child), False
        former.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *message: object, descriptors: Sequence[int] = ()) -> None:
        data = [json.dumps(message).encode()]
        while True:
            try:
                socket.send_fds(self._socket, data, descriptors) if descriptors else self._socket.sendmsg(data)
            except BlockingIOError:
                if not self.is_reaper:
                    self._wait_for_room()
                    continue
            except OSError as error:  # A dead peer's successor starts from what this process knows.
                if not (self.is_reaper or isinstance(error, ConnectionError)):
                    raise
            return

    def receive(self) -> Iterator[tuple[list[Any], list[int]]]:
        """All messages that have arrived."""
        while not self.is_broken:
            try:
                data, descriptors, _, _ = socket.recv_fds(self._socket, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
            except BlockingIOError:
                return
            except ConnectionResetError:  # This error comes once, before the messages that the peer had still sent.
                continue
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            if data:
                yield json.loads(data), descriptors
            self.is_broken = not data

    def resume_peer(self) -> None:
        """A task may have sent SIGSTOP to its parent."""
        if self.is_reaper or os.getppid() == self.peer:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.peer, signal.SIGCONT)

    def _wait_for_room(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        if not poller.poll(SEND_WAIT_MILLISECONDS):
            self.resume_peer()
