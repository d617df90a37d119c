"""The agent's connection to one supervisor, and to each that takes its place."""

import asyncio
import contextlib
import os
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import structlog

from offerd.agent.host import ProcessReport
from offerd.model.errors import OfferdError
from offerd.runtime import supervisor
from offerd.runtime.supervisor import dialing, version1
from offerd.runtime.supervisor.cgroups.layout import Layout

log = structlog.get_logger()

GREETING_TIMEOUT_SECONDS = 60.0
CONNECT_ATTEMPTS = 10  # A supervisor that is just leaving, or is killed again, drops a connection.
MAX_GREETING_BYTES = 1 << 28
EXIT_TIMEOUT_SECONDS = 3.0


class _Greeting(msgspec.Struct):
    version: int
    pid: int = 0


class _Inventory(msgspec.Struct):
    layout: Layout
    processes: list[ProcessReport]
    notes: dict[str, Any]
    history: str = ""


class _Request(NamedTuple):
    line: bytes
    launch: ProcessReport | None  # What stands for a launch's process until it is reported.


_decode = msgspec.json.Decoder(ProcessReport | int).decode


class Connection:
    def __init__(self, directory: Path, hierarchy: str) -> None:
        self._directory, self._hierarchy = directory, hierarchy
        self._spawned: subprocess.Popen[bytes] | None = None
        self._reader: asyncio.StreamReader
        self._writer: asyncio.StreamWriter | None = None
        self._unconfirmed: deque[_Request] = deque()
        self.reports: dict[str, ProcessReport] = {}  # The latest of each process that is not forgotten.
        self.pid = self.version = 0
        self.history = ""  # See `journal`.
        self.layout = Layout("", {}, [])

    async def open(self) -> dict[str, Any]:
        """If it is not open. Returns the notes of the processes that run."""
        if self._writer:
            return {}
        for _ in range(CONNECT_ATTEMPTS):
            reader, writer = await asyncio.open_unix_connection(sock=self._dial(), limit=MAX_GREETING_BYTES)
            try:
                greeting = await asyncio.wait_for(reader.readuntil(), GREETING_TIMEOUT_SECONDS)
            except (ConnectionError, asyncio.IncompleteReadError):
                writer.close()
            except TimeoutError:
                writer.close()
                break
            else:
                self._reader, self._writer = reader, writer
                return self._greeted(greeting, writer)
        raise OfferdError(f"The task supervisor does not answer. Its log is {self._directory / 'log'}.")

    async def listen(self, on_report: Callable[[ProcessReport], None]) -> None:
        """Pass reports on until the supervisor hangs up."""
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                message = _decode(await self._reader.readuntil())
                if isinstance(message, int):
                    for _ in range(message):
                        self._unconfirmed.popleft()
                else:
                    self.reports[message.key] = message
                    on_report(message)
        self.hang_up()

    def request(self, verb: str, arguments: dict[str, Any]) -> None:
        key, launch = arguments["key"], None
        if verb == "launch":
            launch = self.reports[key] = ProcessReport(key, pid=0, running=True)
            if self.version == 1:
                arguments = {name: value for name, value in arguments.items() if name in version1.PLAN_FIELDS}
        elif verb == "forget" and key in self.reports and not self.reports[key].running:
            del self.reports[key]
        line = msgspec.json.encode({verb: arguments}) + b"\n"
        if self.version != 1 or not self._writer:  # Version 1 confirms nothing.
            self._unconfirmed.append(_Request(line, launch))
        if self._writer and not self._writer.is_closing():
            self._writer.write(line)

    def hang_up(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    async def hang_up_and_wait(self) -> None:
        """For the exit of a supervisor that has no more processes."""
        with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as cleanup:
            cleanup.callback(self.hang_up)
            loop, exited = asyncio.get_running_loop(), asyncio.Event()
            process = os.pidfd_open(self.pid)
            cleanup.callback(os.close, process)
            loop.add_reader(process, exited.set)
            cleanup.callback(loop.remove_reader, process)
            self.hang_up()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(exited.wait(), EXIT_TIMEOUT_SECONDS)
        self._reap()

    def _greeted(self, line: bytes, writer: asyncio.StreamWriter) -> dict[str, Any]:
        greeting = msgspec.json.decode(line, type=_Greeting)
        if greeting.version > supervisor.VERSION:
            raise OfferdError(
                f"The task supervisor in {self._directory} (PID {greeting.pid}) belongs to a newer offerd. "
                "Run that release, or let its tasks end first."
            )
        inventory = msgspec.json.decode(line, type=_Inventory)
        # A launch is repeated only if it is known not to have started, which takes a journal that is whole.
        earlier, is_whole = self.reports, inventory.history == self.history
        self._unconfirmed = deque(
            it for it in self._unconfirmed if not it.launch or (is_whole and earlier.get(it.launch.key) is it.launch)
        )
        self.reports = {it.launch.key: it.launch for it in self._unconfirmed if it.launch}
        self.reports |= {report.key: report for report in inventory.processes}
        writer.write(b"".join(request.line for request in self._unconfirmed))
        self.pid, self.version = greeting.pid, greeting.version
        self.layout, self.history = inventory.layout, inventory.history
        self._reap()
        return inventory.notes

    def _dial(self) -> socket.socket:
        return self._dial_in(self._directory)

    def _dial_in(self, directory: Path) -> socket.socket:
        if connection := dialing.dial(directory):
            return connection
        self._reap()
        connection, self._spawned = dialing.spawn(directory, self._hierarchy)
        log.info("started the task supervisor", pid=self._spawned.pid)
        return connection

    def _reap(self) -> None:
        if self._spawned:
            self._spawned.poll()


class PreviousConnection(Connection):
    """To the supervisor of offerd 0.1.0 or, once that has gone, to the one that has taken its processes over."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, "")
        self._parents = version1.parents(directory)

    async def open(self) -> dict[str, Any]:
        was_open, notes = bool(self._writer), await super().open()
        if self.version == 1 and not was_open:
            version1.save_notes(self._directory, {key: notes.get(key, {}) for key in self.reports})
        return notes

    def holds(self, key: str) -> bool:
        """Whether the process or the container is one of its own."""
        return key in self.reports or (bool(self.reports) and key in self._parents)

    def _dial(self) -> socket.socket:
        running = dialing.dial(self._directory, version1.SOCKET_NAME)
        return running or self._dial_in(version1.convert(self._directory))
