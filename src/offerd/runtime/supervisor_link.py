"""The agent's end of the connection to its supervisor, which it starts when there is none."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import structlog

from offerd.agent.ports import ProcessReport
from offerd.model.errors import OfferdError
from offerd.runtime import supervisor
from offerd.runtime.supervisor.layout import Layout

log = structlog.get_logger()

GREETING_TIMEOUT_SECONDS = 30.0
CONNECT_ATTEMPTS = 3  # A supervisor that is just leaving drops the first connection.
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


_decode_report = msgspec.json.Decoder(ProcessReport).decode


class SupervisorLink:
    def __init__(self, directory: Path, hierarchy: str) -> None:
        """A new supervisor uses the cgroups that are mounted in `hierarchy`, and none if that is empty."""
        self._hierarchy = hierarchy
        self._directory = directory
        self._spawned: subprocess.Popen[bytes] | None = None
        self._reader: asyncio.StreamReader
        self._writer: asyncio.StreamWriter
        self.pid = 0
        self.history = ""  # See `journal`.
        self.layout = Layout("", {}, [])
        self.notes: dict[str, Any] = {}  # What was left with each process that ran when we connected.

    async def connect(self) -> list[ProcessReport]:
        """Reach the supervisor, and return every process that it knows."""
        for _ in range(CONNECT_ATTEMPTS):
            reader, writer = await asyncio.open_unix_connection(sock=self._dial(), limit=MAX_GREETING_BYTES)
            with contextlib.suppress(ConnectionError, TimeoutError, asyncio.IncompleteReadError):
                greeting = await asyncio.wait_for(reader.readuntil(), GREETING_TIMEOUT_SECONDS)
                self._reader, self._writer = reader, writer
                return self._greeted(greeting)
            writer.close()
        raise OfferdError(f"The task supervisor does not answer. Its log is {self._directory / 'log'}.")

    async def listen(self, on_report: Callable[[ProcessReport], None]) -> None:
        """Pass reports on until the supervisor dies."""
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                on_report(_decode_report(await self._reader.readuntil()))
        self._writer.close()

    def request(self, verb: str, **arguments: Any) -> None:
        # What a dead supervisor misses is settled by the greeting of the next.
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode({verb: arguments}) + b"\n")

    async def close(self, *, wait_for_exit: bool) -> None:
        with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._writer.close)
            if wait_for_exit:
                await self._close_and_watch(cleanup)

    async def _close_and_watch(self, cleanup: contextlib.ExitStack) -> None:
        loop, exited = asyncio.get_running_loop(), asyncio.Event()
        process = os.pidfd_open(self.pid)
        cleanup.callback(os.close, process)
        loop.add_reader(process, exited.set)
        cleanup.callback(loop.remove_reader, process)
        self._writer.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(exited.wait(), EXIT_TIMEOUT_SECONDS)
        self._reap()

    def _greeted(self, line: bytes) -> list[ProcessReport]:
        greeting = msgspec.json.decode(line, type=_Greeting)
        if greeting.version > supervisor.VERSION:
            raise OfferdError(
                f"The task supervisor in {self._directory} (PID {greeting.pid}) belongs to a newer offerd. "
                "Run that release, or let its tasks end first."
            )
        inventory = msgspec.json.decode(line, type=_Inventory)
        self.pid, self.layout, self.notes = greeting.pid, inventory.layout, inventory.notes
        self.history = inventory.history
        return inventory.processes

    def _dial(self) -> socket.socket:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A socket's path is limited to 107 bytes, and a work directory's is not.
        directory = os.open(self._directory, os.O_PATH)
        address = f"/proc/self/fd/{directory}/{supervisor.SOCKET_NAME}"
        connection = socket.socket(socket.AF_UNIX)
        try:
            if connection.connect_ex(address):
                self._refuse_newer_journal()
                self._spawn(address, connection)
        finally:
            os.close(directory)
        return connection

    def _refuse_newer_journal(self) -> None:
        for journal in self._directory.glob(f"{supervisor.JOURNAL_PREFIX}*"):
            version = journal.name.removeprefix(supervisor.JOURNAL_PREFIX)
            if version.isdigit() and int(version) > supervisor.VERSION:
                raise OfferdError(f"{journal} was written by a newer offerd. Upgrade, or use an empty --work_dir.")

    def _spawn(self, address: str, connection: socket.socket) -> None:
        """The supervisor starts with our connection waiting: nobody polls, and it notices if we die at once."""
        self._reap()
        Path(address).unlink(missing_ok=True)
        main = Path(supervisor.__file__).with_name("__main__.py")
        with socket.socket(socket.AF_UNIX) as listener, (self._directory / "log").open("ab") as errors:
            listener.bind(address)
            listener.listen()
            connection.connect(address)
            self._spawned = subprocess.Popen(
                [sys.executable, "-IS", "-Xutf8", main, self._directory, str(listener.fileno()), self._hierarchy],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        log.info("started the task supervisor", pid=self._spawned.pid)

    def _reap(self) -> None:
        if self._spawned:
            self._spawned.poll()
