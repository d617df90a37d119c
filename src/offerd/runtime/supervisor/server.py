"""The supervisor's main loop. It serves one agent at a time, and exits when it has neither an agent nor a process."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path

from offerd.runtime.supervisor.cgroups import layout
from offerd.runtime.supervisor.cgroups.task_cgroups import Cgroups
from offerd.runtime.supervisor.channel import ReaperChannel
from offerd.runtime.supervisor.output.pipes import CapturedOutput, OutputPipes
from offerd.runtime.supervisor.processes.journal import ProcessJournal, has_unended
from offerd.runtime.supervisor.processes.orphans import is_from_a_task, kill_orphans
from offerd.runtime.supervisor.processes.table import ProcessTable
from offerd.runtime.supervisor.protocol import EPILOGUE_NAME, JOURNAL_NAME, LAYOUT_NAME, VERSION, LaunchPlan, Record
from offerd.runtime.supervisor.system import linux, procfs
from offerd.runtime.supervisor.system.loop import EventLoop, Timer, log_line

READ_BYTES = 1 << 15  # Some twenty launches: between them, exits are reaped and reports go out.
RECONNECT_SECONDS = 30.0  # How long an agent has to find a new supervisor, before it counts as away.
CHECK_SECONDS = 0.5
GATHER_SECONDS = 0.1
SEARCH_CPU_SHARE = 0.02  # The search for orphans reads all of /proc, so it is rationed.
ORPHAN_ROUNDS = 100  # How many generations of orphans are killed before the supervisor exits.
# A request that does no harm if the next supervisor gets it again is confirmed along with the next report.
_REPEATABLE = ("prepare", "launch", "forget")


class Supervisor:
    def __init__(
        self,
        directory: Path,
        hierarchy: str,
        listener: socket.socket,
        channel: ReaperChannel,
        captures: dict[str, CapturedOutput],
        holder: int,
    ) -> None:
        self._listener, self._channel, self._epilogue = listener, channel, directory / EPILOGUE_NAME
        self._journal = journal = ProcessJournal(directory / JOURNAL_NAME)
        # An agent that was connected may repeat launches whose plans name the cgroups.
        is_in_use = journal.is_continued and (has_unended(journal.found) or not journal.header["alone_since"])
        self._layout = layout.claim(hierarchy, directory / LAYOUT_NAME, resume=is_in_use)
        self._loop = EventLoop()
        pipes = OutputPipes(directory / "pipes", channel, captures, holder)
        self._table = ProcessTable(self._loop, Cgroups(self._layout), journal, pipes, self._send)
        self._sigterm_senders: dict[int, int] = {}  # The last one, by the process that got the signal.
        self._agent: socket.socket | None = None
        self._inbox, self._outbox = bytearray(), bytearray()
        self._gathering: Timer | None = None  # Set while all that is in the outbox may wait.
        self._unconfirmed = 0  # How many requests have been read since the last confirmation.
        self._is_congested = self._must_confirm = self._is_check_due = self._is_stopping = False
        self._alone_since: float = journal.header["alone_since"] or time.monotonic() + RECONNECT_SECONDS
        self._oom_kills = 0
        self._search_not_before: float | None = 0.0  # None while a search for orphans is scheduled.

    def run(self) -> bool:
        """Returns True if this process is to be the reaper from now on, and False when there is no more to do."""
        self._loop.watch_signals(self._on_signals)
        self._loop.watch_sigterm(lambda sender: self._on_sigterm(sender, os.getpid()))
        self._loop.watch(self._listener.fileno(), self._accept)
        self._loop.watch(self._channel.fileno(), self._on_reaper_messages)
        self._table.take_over()
        self._on_signals()
        self._resume_on_input()
        self._accept()
        while True:
            if self._table.due_forks:
                self._flush()
            self._table.fork_due()
            self._confirm()
            self._flush()
            if self._channel.is_broken and self._replace_reaper():
                return True
            has_work = self._has_work()
            if not (has_work or self._agent):
                self._clean_up()
                return False
            if has_work and not self._is_check_due:
                self._is_check_due = True
                self._loop.call_later(CHECK_SECONDS, self._check_periodically)
            self._loop.turn()

    def _resume_on_input(self) -> None:
        """The reaper resumes a supervisor that is stopped, but may have been stopped too."""
        for connection in filter(None, (self._listener, self._agent)):
            linux.resume_on_input(connection.fileno())

    def _has_work(self) -> bool:
        if self._table.live or self._is_stopping:
            return bool(self._table.live)
        # An exit status that is not in the journal yet would be lost with this process.
        return bool(self._journal.unwritten) or (not self._agent and time.monotonic() < self._alone_since)

    def _on_signals(self) -> None:
        self._table.reap()
        if not self._layout.roots and self._search_not_before is not None:
            self._loop.call_later(self._search_not_before - time.monotonic(), self._kill_orphans)
            self._search_not_before = None

    def _on_sigterm(self, sender: int, receiver: int) -> None:
        """An operator's SIGTERM ends all tasks while no agent is connected. A task's is ignored."""
        if self._agent or self._is_stopping:
            return
        self._sigterm_senders[receiver] = sender
        is_task = is_from_a_task(sender, self._table.leaders, self._channel.peer)
        # A sender that cannot be traced counts as an operator if it signalled both processes, as `pkill` does.
        signalled_both = all(self._sigterm_senders.get(it) == sender for it in (os.getpid(), self._channel.peer))
        if is_task is False or (is_task is None and signalled_both):
            log_line(f"Ending all tasks, since process {sender} sent SIGTERM.")
            self._stop()

    def _on_reaper_messages(self) -> None:
        for message, _ in self._channel.receive():
            match message:
                case "exited", pid, status:
                    self._table.record_exit(pid, status)
                    self._channel.send("reap", pid)
                    self._table.on_exit(pid, status)
                    self._on_signals()
                case "flushed", key, stream:
                    self._table.flusher.on_flushed(key, stream)
                case "failed", key, number, cause:
                    self._table.flusher.on_failure(key, number, cause)
                case "sigterm", sender:
                    self._on_sigterm(sender, self._channel.peer)
        if self._channel.is_broken:
            self._loop.unwatch(self._channel.fileno())

    def _replace_reaper(self) -> bool:
        """Fork, and return True in the parent, which is to be the reaper. The child carries on as the supervisor."""
        dead = self._channel.peer
        self._table.watch_as_inherited()
        try:
            self._channel.fork()
        except OSError as error:
            log_line(f"Cannot replace the reaper: {error}")
            return False
        if self._channel.is_reaper:
            log_line(f"The reaper {dead} died.")
            self._loop.close()
            if self._agent:
                self._agent.close()
        else:
            self._loop.watch(self._channel.fileno(), self._on_reaper_messages)
            self._resume_on_input()
        return self._channel.is_reaper

    def _kill_orphans(self) -> None:
        before = time.process_time()
        kill_orphans(self._table.leaders, self._channel.peer)
        self._search_not_before = time.monotonic() + (time.process_time() - before) / SEARCH_CPU_SHARE

    def _check_periodically(self) -> None:
        self._is_check_due = False
        self._channel.resume_peer()
        self._table.end_lingering()  # No signal announces the exit of the last process in an inherited group.
        # One counter for the whole machine says when the cgroups are worth reading.
        before, self._oom_kills = self._oom_kills, procfs.counter("/proc/vmstat", b"oom_kill")
        if before != self._oom_kills:
            self._table.evict_out_of_memory()
        if not self._agent:
            self._table.stop_abandoned(time.monotonic() - self._alone_since)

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
        reports = [process.report() for process in self._table.known.values() if process.is_launched]
        notes = {key: it.notes for key, it in self._table.live.items() if it.notes and it.is_launched}
        greeting = {"version": VERSION, "pid": os.getpid(), "history": self._journal.header["history"]}
        self._send(greeting | {"layout": self._layout, "processes": reports, "notes": notes})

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
        self._table.drop_waiting()
        self._table.stop_abandoned(time.monotonic() - self._alone_since)

    def _receive(self) -> None:
        try:
            data = self._agent.recv(READ_BYTES) if self._agent else b""
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self._disconnect()
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                self._handle(*json.loads(line).popitem())

    def _handle(self, verb: str, arguments: Record) -> None:
        self._unconfirmed += 1
        self._must_confirm |= verb not in _REPEATABLE
        try:
            if verb in ("prepare", "launch"):
                getattr(self._table, verb)(LaunchPlan(**arguments))
            elif verb == "stop":
                self._stop()
            else:
                getattr(self._table, verb)(**arguments)
        except Exception as error:  # The agent would repeat it to each next supervisor, which would die of it too.
            log_line(f"Cannot {verb} {arguments.get('key')}: {error!r}")

    def _stop(self) -> None:
        self._is_stopping = True
        self._loop.unwatch(self._listener.fileno())
        self._table.kill_all()
        self._disconnect()

    def _confirm(self) -> None:
        """Tell the agent how many requests are done. Each launch among them is in the journal, or waits its turn."""
        is_wanted = self._must_confirm or (self._outbox and not self._gathering)
        if self._unconfirmed and is_wanted and not self._table.unreleased:
            self._send(self._unconfirmed)
            self._unconfirmed, self._must_confirm = 0, False

    def _send(self, message: Record | int, *, may_wait: bool = False) -> None:
        """A message that may wait leaves with the next that may not, so that the agent gets many at once."""
        if self._agent:
            if not may_wait:
                self._stop_gathering()
            elif not self._outbox:
                self._gathering = self._loop.call_later(GATHER_SECONDS, self._stop_gathering)
            self._outbox += json.dumps(message).encode() + b"\n"

    def _stop_gathering(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None

    def _flush(self) -> None:
        self._journal.try_to_write()
        if self._gathering or not (self._agent and self._outbox):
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

    def _clean_up(self) -> None:
        for _ in range(ORPHAN_ROUNDS):
            if not kill_orphans(self._table.leaders, self._channel.peer):
                break
            time.sleep(0.01)
            self._table.reap()
        self._table.spares.clear()
        self._table.rewrite_journal()
        layout.release(self._layout)
        if self._epilogue.exists():
            os.spawnv(os.P_WAIT, "/bin/sh", ["sh", str(self._epilogue)])
