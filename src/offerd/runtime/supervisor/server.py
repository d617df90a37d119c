"""The supervisor's loop: one agent at a time, SIGCHLD, and deadlines for when the agent stays away."""

import contextlib
import ctypes
import heapq
import json
import math
import os
import select
import signal
import socket
import time
from pathlib import Path

from offerd.runtime.supervisor import JOURNAL_PREFIX, VERSION
from offerd.runtime.supervisor.family import Family
from offerd.runtime.supervisor.journal import Journal, Record

PR_SET_CHILD_SUBREAPER = 36
READ_BYTES = 8192  # A few launches: between them, exits are reaped and reports go out.
ABANDONED_GRACE_SECONDS = 3.0
LONGEST_WAIT_SECONDS = 3600.0
SWEEP_CPU_SHARE = 0.02  # The search for leftover processes reads all of /proc, so it is rationed.
STRAY_ROUNDS = 100  # How many generations of leftover processes are killed before the supervisor leaves.


class Server:
    def __init__(self, listener: socket.socket, journal: Journal) -> None:
        self._listener = listener
        self._family = Family(journal, lambda child: self._send(child.report()))
        self._agent: socket.socket | None = None
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._deadlines: list[tuple[float, int, str]] = []  # A heap of (when, signal, key), while there is no agent.
        self._sweep_at = math.inf
        self._sweep_not_before = 0.0

    def run(self, child_exits: socket.socket) -> None:
        self._accept()
        while self._agent or self._family.running:
            agent = [self._agent] if self._agent else []
            writers = agent if self._outbox else []
            readable, _, _ = select.select([child_exits, self._listener, *agent], writers, [], self._timeout())
            if child_exits in readable:
                child_exits.recv(READ_BYTES)
                self._family.reap()
                self._sweep_at = self._sweep_not_before
            if self._agent in readable:
                self._receive()
            if self._listener in readable:
                self._accept()
            self._sweep()
            self._stop_abandoned()
            self._flush()
        self._leave()

    def _timeout(self) -> float:
        soonest = min(self._sweep_at, self._deadlines[0][0]) if self._deadlines else self._sweep_at
        return min(max(0, soonest - time.monotonic()), LONGEST_WAIT_SECONDS)

    def _sweep(self) -> None:
        if self._sweep_at <= time.monotonic():
            before = time.process_time()
            self._family.kill_strays()
            self._sweep_at = math.inf
            self._sweep_not_before = time.monotonic() + (time.process_time() - before) / SWEEP_CPU_SHARE

    def _accept(self) -> None:
        # Whatever the previous agent wrote and we have not read is dropped, so the greeting is the whole truth.
        self._disconnect()
        self._agent, _ = self._listener.accept()
        self._agent.setblocking(False)
        self._deadlines.clear()
        reports = [child.report() for child in self._family.children.values()]
        self._send({"version": VERSION, "pid": os.getpid(), "processes": reports})

    def _disconnect(self) -> None:
        if self._agent is None:
            return
        self._agent.close()
        self._agent = None
        self._inbox.clear()
        self._outbox.clear()
        now = time.monotonic()
        self._deadlines = sorted((now + c.survives, signal.SIGTERM, c.key) for c in self._family.running.values())

    def _receive(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._agent.recv(READ_BYTES) if self._agent else b""
        if not data:
            return self._disconnect()
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                self._obey(json.loads(line))
        return None

    def _obey(self, request: Record) -> None:
        if "launch" in request:
            self._family.launch(**request["launch"])
        elif "signal" in request:
            self._family.signal(**request["signal"])
        else:
            self._family.forget(**request["forget"])

    def _send(self, message: Record) -> None:
        if self._agent:
            self._outbox += json.dumps(message).encode() + b"\n"

    def _flush(self) -> None:
        if self._agent and self._outbox:
            try:
                del self._outbox[: self._agent.send(self._outbox)]
            except BlockingIOError:
                pass
            except ConnectionError:
                self._disconnect()

    def _stop_abandoned(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            when, number, key = heapq.heappop(self._deadlines)
            child = self._family.children[key]
            if child.running:
                child.error = "it was stopped because its agent stayed away for longer than --recovery_timeout"
                self._family.signal(key, number)
                if number == signal.SIGTERM:
                    heapq.heappush(self._deadlines, (when + ABANDONED_GRACE_SECONDS, signal.SIGKILL, key))

    def _leave(self) -> None:
        for _ in range(STRAY_ROUNDS):
            if not self._family.kill_strays():
                break
            time.sleep(0.01)
            self._family.reap()
        self._family.save()


def serve(directory: Path, listening_fd: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # An ignored signal stays ignored across exec, so an agent under `nohup` would pass that on to every task.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    child_exits, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # `select` takes only low descriptors, and the agent's may be any number.
    with socket.socket(fileno=listening_fd) as inherited:
        listener = inherited.dup()
    Server(listener, Journal(directory / f"{JOURNAL_PREFIX}{VERSION}")).run(child_exits)
