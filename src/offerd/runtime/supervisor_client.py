"""The agent's side of `supervisor.protocol`. The client starts a supervisor when there is none.

After an upgrade there are two supervisors. The previous one keeps the containers that it started, and whatever is
launched inside them, until all have ended. Every other launch goes to the present one.
"""

import asyncio
import contextlib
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
from offerd.runtime.supervisor import dialing, protocol, version1
from offerd.runtime.supervisor.cgroups import delegation
from offerd.runtime.supervisor.cgroups.layout import CgroupLayout
from offerd.runtime.supervisor.system.linux import closing, pidfd_open

log = structlog.get_logger()

GREETING_TIMEOUT_SECONDS = 60.0
CONNECT_ATTEMPTS = 10  # A supervisor that is just leaving, or is killed again, drops a connection.
MAX_GREETING_BYTES = 1 << 28
EXIT_TIMEOUT_SECONDS = 3.0
FORGET_SECONDS = 0.05  # A `forget` waits so long for another request, since waking the supervisor is what costs.


class _Greeting(msgspec.Struct):
    """The fields that the first message has in every version of the protocol."""

    version: int
    pid: int = 0


class _Inventory(msgspec.Struct):
    layout: CgroupLayout
    processes: list[ProcessReport]
    notes: dict[str, Any]
    history: str = ""


class _Request(NamedTuple):
    line: bytes
    launch: ProcessReport | None  # For a launch, the report that stands in until the supervisor sends one.
    is_repeated: bool  # Whether to send it again to the next supervisor.


_decode = msgspec.json.Decoder(ProcessReport | int).decode


class SupervisorConnection:
    """The connection to one supervisor, and to each that takes its place."""

    def __init__(self, directory: Path, hierarchy: str, cgroups_parent: str = "") -> None:
        self._directory, self._hierarchy, self._cgroups_parent = directory, hierarchy, cgroups_parent
        self._spawned: subprocess.Popen[bytes] | None = None
        self._loop: asyncio.AbstractEventLoop
        self._reader: asyncio.StreamReader
        self._writer: asyncio.StreamWriter | None = None
        self._unconfirmed: deque[_Request] = deque()
        self._unsent: list[bytes] = []
        self._send_timer: asyncio.TimerHandle | None = None
        self._is_send_due = False
        self.reports: dict[str, ProcessReport] = {}  # The latest report of each process that is not forgotten.
        self.pid = self.version = 0
        self.history = ""  # Names the life of the supervisor's journal; see `processes.journal`.
        self.layout = CgroupLayout("", {}, [])

    async def open(self) -> dict[str, Any]:
        """Connect, unless connected, and return the notes of the running processes."""
        if self._writer:
            return {}
        for _ in range(CONNECT_ATTEMPTS):
            reader, writer = await asyncio.open_unix_connection(sock=self._dial(), limit=MAX_GREETING_BYTES)
            try:
                async with asyncio.timeout(GREETING_TIMEOUT_SECONDS):
                    greeting = await reader.readuntil()
            except (ConnectionError, asyncio.IncompleteReadError):
                writer.close()
            except TimeoutError:
                writer.close()
                break
            else:
                self._loop, self._reader, self._writer = asyncio.get_running_loop(), reader, writer
                return self._on_greeting(greeting)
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
                if "variables_file" in arguments:
                    arguments["refusal"] = "its executor, which offerd 0.1.0 started, cannot be given secret variables"
                arguments = {name: value for name, value in arguments.items() if name in version1.PLAN_FIELDS}
        elif verb == "forget" and key in self.reports and not self.reports[key].running:
            del self.reports[key]
        line = msgspec.json.encode({verb: arguments}) + b"\n"
        if self.version != 1 or not self._writer:  # Version 1 confirms nothing.
            self._unconfirmed.append(_Request(line, launch, is_repeated=verb != "prepare"))
        self._unsent.append(line)
        if verb == "forget":
            if self._writer and not self._send_timer:
                self._send_timer = self._loop.call_later(FORGET_SECONDS, self._send)
        elif "turn" not in arguments:
            self._send()
        elif self._writer and not self._is_send_due:  # The rest of a series leaves in one write.
            self._is_send_due = True
            self._loop.call_soon(self._send)

    def _send(self) -> None:
        if self._send_timer:
            self._send_timer.cancel()
        if self._unsent and self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent, self._send_timer, self._is_send_due = [], None, False

    def hang_up(self) -> None:
        self._send()
        if self._writer:
            self._writer.close()
            self._writer = None

    async def hang_up_and_wait(self) -> None:
        """Hang up on a supervisor that has no more processes, and wait for it to exit."""
        self.hang_up()
        loop, exited = asyncio.get_running_loop(), asyncio.Event()
        with contextlib.suppress(ProcessLookupError, TimeoutError), closing(pidfd_open(self.pid)) as process:
            loop.add_reader(process, exited.set)
            try:
                async with asyncio.timeout(EXIT_TIMEOUT_SECONDS):
                    await exited.wait()
            finally:
                loop.remove_reader(process)
        self._reap()

    def _on_greeting(self, line: bytes) -> dict[str, Any]:
        greeting = msgspec.json.decode(line, type=_Greeting)
        if greeting.version > protocol.VERSION:
            raise OfferdError(
                f"The task supervisor in {self._directory} (PID {greeting.pid}) belongs to a newer offerd. "
                "Run that release, or let its tasks end first."
            )
        inventory = msgspec.json.decode(line, type=_Inventory)
        # A launch is repeated only if it is known not to have started, which takes an unbroken journal.
        earlier, is_unbroken = self.reports, inventory.history == self.history
        self._unconfirmed = deque(
            it
            for it in self._unconfirmed
            if it.is_repeated and (not it.launch or (is_unbroken and earlier.get(it.launch.key) is it.launch))
        )
        self.reports = {it.launch.key: it.launch for it in self._unconfirmed if it.launch}
        self.reports |= {report.key: report for report in inventory.processes}
        self._unsent = [request.line for request in self._unconfirmed]
        self._send()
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
        try:
            launcher = delegation.launcher(self._hierarchy, self._cgroups_parent)
        except OSError as error:
            raise OfferdError(
                f"Cannot use --cgroups_parent={self._cgroups_parent}: {error.strerror}. "
                "Name a cgroup that exists, and is delegated to the agent's user."
            ) from None
        connection, self._spawned = dialing.spawn(directory, self._hierarchy, launcher)
        log.info("started the task supervisor", pid=self._spawned.pid)
        return connection

    def _reap(self) -> None:
        if self._spawned:
            self._spawned.poll()


class PreviousConnection(SupervisorConnection):
    """The connection to the supervisor of offerd 0.1.0 or, once that has gone, to the one that took over from it."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, "")
        self._parents = version1.parents(directory)

    async def open(self) -> dict[str, Any]:
        was_open, notes = bool(self._writer), await super().open()
        if self.version == 1 and not was_open:
            version1.save_notes(self._directory, {key: notes.get(key, {}) for key in self.reports})
        return notes

    def owns(self, key: str) -> bool:
        """Whether the process or the container belongs to this supervisor."""
        return key in self.reports or (bool(self.reports) and key in self._parents)

    def _dial(self) -> socket.socket:
        running = dialing.dial(self._directory, version1.SOCKET_NAME)
        return running or self._dial_in(version1.convert(self._directory))


class SupervisorClient:
    def __init__(self, directory: Path, hierarchy: str, cgroups_parent: str) -> None:
        """A new supervisor uses the cgroups that are mounted in `hierarchy`, and none if that is empty."""
        self._directory = directory
        self._present = SupervisorConnection(directory, hierarchy, cgroups_parent)
        self._previous: PreviousConnection | None = None
        self.notes: dict[str, Any] = {}  # The notes of each process that was running when the client connected.

    @property
    def pid(self) -> int:
        return self._present.pid

    @property
    def history(self) -> str:
        return "+".join(connection.history for connection in self._connections())

    @property
    def layout(self) -> CgroupLayout:
        return self._present.layout

    @property
    def layouts(self) -> list[CgroupLayout]:
        return [connection.layout for connection in self._connections()]

    def layout_of(self, key: str, parent: str = "") -> CgroupLayout:
        """Where a container's cgroups are, or will be once it is launched."""
        return self._connection_for(key, parent).layout

    def cgroup_of(self, key: str) -> str:
        """The cgroup of a process that has been reported as running, or else an empty string."""
        return report.cgroup if (report := self._present.reports.get(key)) else ""

    async def connect(self) -> list[ProcessReport]:
        """Reach the supervisor, and return every process that it knows."""
        self._refuse_newer_journal()
        if not self._previous and version1.has_remains(self._directory):
            self._previous = PreviousConnection(self._directory)
        self.notes = {}
        for connection in reversed(self._connections()):
            self.notes |= await connection.open()
        return [report for connection in self._connections() for report in connection.reports.values()]

    async def listen(self, on_report: Callable[[ProcessReport], None]) -> None:
        """Pass reports on until a supervisor dies. `connect` then reaches its successor."""
        if previous := self._previous:
            if previous.reports:
                await self._listen_to_both(previous, on_report)
            if previous.reports:
                return
            await previous.hang_up_and_wait()
            self._previous = None
            with contextlib.suppress(OSError):  # The next agent tries again.
                version1.remove_remains(self._directory)
        await self._present.listen(on_report)

    def request(self, verb: str, **arguments: Any) -> None:
        """A request that a supervisor dies before carrying out is sent again to the next one."""
        connection = self._connection_for(arguments["key"], arguments.get("parent", ""))
        connection.request(verb, arguments)
        if connection is self._previous and not connection.reports:
            connection.hang_up()

    async def close(self, *, wait_for_exit: bool) -> None:
        for connection in self._connections():
            if wait_for_exit:
                await connection.hang_up_and_wait()
            else:
                connection.hang_up()

    async def _listen_to_both(self, previous: SupervisorConnection, on_report: Callable[[ProcessReport], None]) -> None:
        """Returns when either supervisor hangs up."""
        listeners = [asyncio.create_task(it.listen(on_report)) for it in (self._present, previous)]
        try:
            done, _ = await asyncio.wait(listeners, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for listener in listeners:
                listener.cancel()
        await asyncio.wait(listeners)
        for listener in done:
            listener.result()

    def _connections(self) -> list[SupervisorConnection]:
        return [self._present, self._previous] if self._previous else [self._present]

    def _connection_for(self, key: str, parent: str) -> SupervisorConnection:
        previous = self._previous
        return previous if previous and (previous.owns(key) or previous.owns(parent)) else self._present

    def _refuse_newer_journal(self) -> None:
        for journal in self._directory.glob(f"{protocol.JOURNAL_PREFIX}*"):
            version = journal.name.removeprefix(protocol.JOURNAL_PREFIX)
            if version.isdigit() and int(version) > protocol.VERSION:
                raise OfferdError(f"{journal} was written by a newer offerd. Upgrade, or use an empty --work_dir.")
