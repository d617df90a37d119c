"""The supervisor's work: one agent at a time, SIGCHLD, and deadlines for when the agent stays away."""

import contextlib
import json
import os
import signal
import socket
import time
from functools import partial
from pathlib import Path

from offerd.runtime.supervisor import JOURNAL_NAME, LAYOUT_NAME, VERSION
from offerd.runtime.supervisor.cgroups import layout
from offerd.runtime.supervisor.cgroups.groups import Cgroups
from offerd.runtime.supervisor.channel import Channel, fork_with_channel
from offerd.runtime.supervisor.output.pipes import Capture, Output
from offerd.runtime.supervisor.processes.journal import Journal, Record, has_unended
from offerd.runtime.supervisor.processes.orphans import kill_strays
from offerd.runtime.supervisor.processes.process import Child, Stage
from offerd.runtime.supervisor.processes.sigterm import Terminations
from offerd.runtime.supervisor.processes.table import Family
from offerd.runtime.supervisor.protocol import Plan
from offerd.runtime.supervisor.system import linux, procfs
from offerd.runtime.supervisor.system.loop import Loop, complain

READ_BYTES = 1 << 15  # Some twenty launches: between them, exits are reaped and reports go out.
ABANDONED_GRACE_SECONDS = 3.0
RECONNECT_SECONDS = 30.0  # For an agent whose supervisor has died, before it counts as away.
WATCH_SECONDS = 0.5
SWEEP_CPU_SHARE = 0.02  # The search for leftover processes reads all of /proc, so it is rationed.
STRAY_ROUNDS = 100  # How many generations of leftover processes are killed before the supervisor leaves.
# A request that does no harm if the next supervisor gets it again is confirmed along with the next report.
_REPEATABLE = ("launch", "forget")


class Server:
    def __init__(
        self,
        directory: Path,
        hierarchy: str,
        listener: socket.socket,
        channel: Channel,
        captures: dict[str, Capture],
        holder: int,
    ) -> None:
        self._listener = listener
        self._journal = journal = Journal(directory / JOURNAL_NAME)
        # An agent that was connected may repeat launches whose plans name the cgroups.
        is_in_use = journal.is_continued and (has_unended(journal.found) or not journal.header["alone_since"])
        self._layout = layout.claim(hierarchy, directory / LAYOUT_NAME, resume=is_in_use)
        self._loop = Loop()
        self._output = Output(directory / "pipes", channel, captures, holder)
        self._family = Family(
            self._loop, Cgroups(self._layout), journal, self._output, lambda child: self._send(child.report())
        )
        self._terminations = Terminations(self._family.leaders)
        self._agent: socket.socket | None = None
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._is_congested = False
        self._unconfirmed = 0  # Requests that have been read.
        self._must_confirm = False
        self._alone_since: float = journal.header["alone_since"] or time.monotonic() + RECONNECT_SECONDS
        self._is_watching = False
        self._is_stopping = False
        self._oom_kills = 0
        self._sweep_not_before: float | None = 0.0  # None while a sweep is due.

    def run(self) -> Channel | None:
        """Returns a channel if this process is to be the reaper from now on, and None when there is no more to do."""
        self._loop.watch_signals(self._on_signals)
        self._loop.watch_sigterm(lambda sender: self._on_sigterm(sender, os.getpid()))
        self._loop.watch(self._listener.fileno(), self._accept)
        self._loop.watch(self._output.channel.fileno(), self._hear_reaper)
        self._family.take_over()
        self._on_signals()
        self._resume_on_input()
        self._accept()
        while True:
            if self._family.has_forks_due:
                self._flush()
            self._family.start_ready()
            self._confirm()
            self._flush()
            if self._output.channel.is_broken and (channel := self._replace_reaper()):
                return channel
            has_work = self._has_work()
            if not (has_work or self._agent):
                self._leave()
                return None
            if has_work and not self._is_watching:
                self._is_watching = True
                self._loop.call_later(WATCH_SECONDS, self._watch)
            self._loop.turn()

    def _resume_on_input(self) -> None:
        """The reaper resumes a supervisor that is stopped, but may have been stopped too."""
        for connection in filter(None, (self._listener, self._agent)):
            linux.resume_on_input(connection.fileno())

    def _has_work(self) -> bool:
        if self._family.live or self._is_stopping:
            return bool(self._family.live)
        # An exit status that is not in the journal yet would be lost with this process.
        return bool(self._journal.unwritten) or (not self._agent and time.monotonic() < self._alone_since)

    def _on_signals(self) -> None:
        self._family.reap()
        if not self._layout.roots and self._sweep_not_before is not None:
            self._loop.call_later(self._sweep_not_before - time.monotonic(), self._sweep)
            self._sweep_not_before = None

    def _on_sigterm(self, sender: int, receiver: int) -> None:
        if self._agent or self._is_stopping:
            return
        if self._terminations.is_from_operator(sender, receiver, self._output.channel.peer):
            complain(f"Ending all tasks, since process {sender} sent SIGTERM.")
            self._stop()

    def _hear_reaper(self) -> None:
        channel = self._output.channel
        for message, _ in channel.receive():
            match message:
                case "exited", pid, status:
                    self._family.record_exit(pid, status)
                    channel.send("reap", pid)
                    self._family.on_exit(pid, status)
                    self._on_signals()
                case "flushed", key, stream:
                    self._family.flusher.on_flushed(key, stream)
                case "failed", key, number, cause:
                    self._family.flusher.on_failure(key, number, cause)
                case "sigterm", sender:
                    self._on_sigterm(sender, channel.peer)
        if channel.is_broken:
            self._loop.unwatch(channel.fileno())

    def _replace_reaper(self) -> Channel | None:
        """Returns the channel in the parent, which is to be the reaper. The child carries on."""
        dead = self._output.channel
        self._family.become_orphans()
        try:
            channel = fork_with_channel()
        except OSError as error:
            complain(f"Cannot replace the reaper: {error}")
            return None
        dead.close()
        if channel.is_reaper:
            complain(f"The reaper {dead.peer} died.")
            self._loop.close()
            if self._agent:
                self._agent.close()
            return channel
        self._output.channel = channel
        self._loop.watch(channel.fileno(), self._hear_reaper)
        self._resume_on_input()
        return None

    def _sweep(self) -> None:
        before = time.process_time()
        kill_strays(self._family.leaders, self._output.channel.peer)
        self._sweep_not_before = time.monotonic() + (time.process_time() - before) / SWEEP_CPU_SHARE

    def _watch(self) -> None:
        self._is_watching = False
        self._output.channel.resume_peer()
        self._family.end_lingering()  # Nothing tells of the end of an adopted group's last member.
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
        try:
            agent, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        # Whatever the previous agent wrote and we have not read is dropped, so the greeting is the whole truth.
        self._disconnect()
        self._agent = agent
        self._journal.note_header(alone_since=None)
        self._agent.setblocking(False)
        self._resume_on_input()
        self._loop.watch(self._agent.fileno(), self._receive)
        reports = [child.report() for child in self._family.children.values()]
        notes = {key: child.notes for key, child in self._family.live.items() if child.notes}
        self._send(
            {
                "version": VERSION,
                "pid": os.getpid(),
                "history": self._journal.header["history"],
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
        self._journal.note_header(alone_since=self._alone_since)
        self._unconfirmed = 0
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
        self._unconfirmed += 1
        self._must_confirm |= verb not in _REPEATABLE
        try:
            if verb == "launch":
                self._family.launch(Plan(**arguments))
            elif verb == "stop":
                self._stop()
            else:
                getattr(self._family, verb)(**arguments)
        except Exception as error:  # The agent would repeat it to each next supervisor, which would die of it too.
            complain(f"Cannot {verb} {arguments.get('key')}: {error!r}")

    def _stop(self) -> None:
        self._is_stopping = True
        self._loop.unwatch(self._listener.fileno())
        for child in list(self._family.live.values()):
            if child.stage is not Stage.CLEARING:
                child.error = "its supervisor was told to stop"
            self._family.signal(child.key, signal.SIGKILL)
        self._disconnect()

    def _confirm(self) -> None:
        """Once all launches that were read are in the journal, or have failed."""
        if self._unconfirmed and (self._must_confirm or self._outbox):
            self._send(self._unconfirmed)
            self._unconfirmed, self._must_confirm = 0, False

    def _send(self, message: Record | int) -> None:
        if self._agent:
            self._outbox += json.dumps(message).encode() + b"\n"

    def _flush(self) -> None:
        self._journal.try_to_write()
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
            if not kill_strays(self._family.leaders, self._output.channel.peer):
                break
            time.sleep(0.01)
            self._family.reap()
        self._family.save()
        layout.release(self._layout)
