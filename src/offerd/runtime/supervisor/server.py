"""The supervisor's work: one agent at a time, SIGCHLD, and deadlines for when the agent stays away."""

import contextlib
import gc
import json
import os
import resource
import signal
import socket
import time
from functools import partial
from pathlib import Path

from offerd.runtime.supervisor import JOURNAL_PREFIX, VERSION, layout, linux, procfs
from offerd.runtime.supervisor.cgroups import Cgroups
from offerd.runtime.supervisor.child import Child, Stage
from offerd.runtime.supervisor.family import Family
from offerd.runtime.supervisor.journal import Journal, Record
from offerd.runtime.supervisor.loop import Loop
from offerd.runtime.supervisor.plan import Plan
from offerd.runtime.supervisor.strays import kill_strays

READ_BYTES = 1 << 15  # Some twenty launches: between them, exits are reaped and reports go out.
ABANDONED_GRACE_SECONDS = 3.0
WATCH_SECONDS = 0.5
SWEEP_CPU_SHARE = 0.02  # The search for leftover processes reads all of /proc, so it is rationed.
STRAY_ROUNDS = 100  # How many generations of leftover processes are killed before the supervisor leaves.


class Server:
    def __init__(self, listener: socket.socket, journal: Journal, places: layout.Layout) -> None:
        self._listener = listener
        self._layout = places
        self._journal = journal
        self._loop = Loop()
        self._family = Family(self._loop, Cgroups(places), journal, lambda child: self._send(child.report()))
        self._agent: socket.socket | None = None
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._is_congested = False
        self._alone_since = 0.0
        self._is_watching = False
        self._oom_kills = 0
        self._sweep_not_before: float | None = 0.0  # None while a sweep is due.
        self.must_leave = False

    def run(self, signals: socket.socket) -> None:
        self._loop.watch(signals.fileno(), partial(self._on_signals, signals))
        self._loop.watch(self._listener.fileno(), self._accept)
        self._accept()
        while self._agent or self._family.live:
            self._flush()
            self._family.start_ready()
            self._flush()
            if self._family.live and not self._is_watching:
                self._is_watching = True
                self._loop.call_later(WATCH_SECONDS, self._watch)
            if self._agent or self._family.live:
                self._loop.turn()
        self._leave()

    def _on_signals(self, signals: socket.socket) -> None:
        signals.recv(READ_BYTES)
        self._family.reap()
        if self.must_leave:
            self._loop.unwatch(self._listener.fileno())
            self.must_leave = False
            self._disconnect()
            for child in self._unended():
                child.error = "its supervisor was told to stop"
                self._family.signal(child.key, signal.SIGKILL)
        if not self._layout.roots and self._sweep_not_before is not None:
            self._loop.call_later(self._sweep_not_before - time.monotonic(), self._sweep)
            self._sweep_not_before = None

    def _sweep(self) -> None:
        before = time.process_time()
        kill_strays(self._family.leaders)
        self._sweep_not_before = time.monotonic() + (time.process_time() - before) / SWEEP_CPU_SHARE

    def _watch(self) -> None:
        self._is_watching = False
        # One counter for the whole machine says when the cgroups are worth reading.
        before, self._oom_kills = self._oom_kills, procfs.counter("/proc/vmstat", b"oom_kill")
        if before != self._oom_kills:
            self._family.evict_out_of_memory()
        if not self._agent:
            self._stop_abandoned()

    def _stop_abandoned(self) -> None:
        """An agent that returns within the grace period does not know of it, so the SIGKILL comes in any case."""
        alone = time.monotonic() - self._alone_since
        for child in [child for child in self._unended() if child.survives <= alone and not child.is_abandoned]:
            child.is_abandoned = True
            child.error = child.error or "it was stopped because its agent stayed away for over --recovery_timeout"
            self._loop.call_later(ABANDONED_GRACE_SECONDS, partial(self._family.signal, child.key, signal.SIGKILL))
            if child.signal not in (signal.SIGTERM, signal.SIGKILL):
                self._family.signal(child.key, signal.SIGTERM)

    def _unended(self) -> list[Child]:
        return [child for child in self._family.live.values() if child.stage is not Stage.CLEARING]

    def _accept(self) -> None:
        # Whatever the previous agent wrote and we have not read is dropped, so the greeting is the whole truth.
        self._disconnect()
        self._agent, _ = self._listener.accept()
        self._agent.setblocking(False)
        self._loop.watch(self._agent.fileno(), self._receive)
        reports = [child.report() for child in self._family.children.values()]
        notes = {key: child.notes for key, child in self._family.live.items() if child.notes}
        self._send(
            {
                "version": VERSION,
                "pid": os.getpid(),
                "history": self._journal.history,
                "layout": self._layout,
                "processes": reports,
                "notes": notes,
            }
        )

    def _disconnect(self) -> None:
        if self._agent is None:
            return
        self._loop.unwatch(self._agent.fileno())
        self._agent.close()
        self._agent, self._is_congested, self._alone_since = None, False, time.monotonic()
        self._inbox.clear()
        self._outbox.clear()
        self._stop_abandoned()

    def _receive(self) -> None:
        try:
            data = self._agent.recv(READ_BYTES) if self._agent else b""
        except BlockingIOError:
            return None
        except ConnectionError:
            data = b""
        if not data:
            return self._disconnect()
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                self._obey(*json.loads(line).popitem())
        return None

    def _obey(self, verb: str, arguments: Record) -> None:
        if verb == "launch":
            self._family.launch(Plan(**arguments))
        else:
            getattr(self._family, verb)(**arguments)

    def _send(self, message: Record) -> None:
        if self._agent:
            self._outbox += json.dumps(message).encode() + b"\n"

    def _flush(self) -> None:
        if not (self._agent and self._outbox):
            return
        try:
            with contextlib.suppress(BlockingIOError):
                del self._outbox[: self._agent.send(self._outbox)]
        except ConnectionError:
            self._disconnect()
        else:
            if self._is_congested != bool(self._outbox):
                self._is_congested = bool(self._outbox)
                self._loop.watch(self._agent.fileno(), self._receive, writing=self._is_congested)

    def _leave(self) -> None:
        for _ in range(STRAY_ROUNDS):
            if not kill_strays(self._family.leaders):
                break
            time.sleep(0.01)
            self._family.reap()
        self._family.save()
        self._journal.seal()


def serve(directory: Path, listening_fd: int, hierarchy: str) -> None:
    linux.adopt_orphans()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # An ignored signal stays ignored across exec, so what Python or `nohup` ignores would reach every task.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    os.set_inheritable(listening_fd, False)
    places = layout.claim(hierarchy, directory / "cgroups")
    try:
        server = Server(socket.socket(fileno=listening_fd), Journal(directory / f"{JOURNAL_PREFIX}{VERSION}"), places)
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "must_leave", True))
        gc.freeze()
        server.run(signals)
    finally:
        layout.release(places)
