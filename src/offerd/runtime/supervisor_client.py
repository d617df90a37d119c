"""The agent's link to its supervisor, which it starts when there is none.

After an upgrade there are two. The previous one keeps the containers that it started, and whatever is launched inside
them, until all have ended. Every other launch goes to the present one.
"""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offerd.agent.host import ProcessReport
from offerd.model.errors import OfferdError
from offerd.runtime import supervisor
from offerd.runtime.supervisor import version1
from offerd.runtime.supervisor.cgroups.layout import Layout
from offerd.runtime.supervisor_connection import Connection, PreviousConnection


class SupervisorClient:
    def __init__(self, directory: Path, hierarchy: str) -> None:
        """A new supervisor uses the cgroups that are mounted in `hierarchy`, and none if that is empty."""
        self._directory = directory
        self._present = Connection(directory, hierarchy)
        self._previous: PreviousConnection | None = None
        self.notes: dict[str, Any] = {}  # What was left with each process that ran when we connected.

    @property
    def pid(self) -> int:
        return self._present.pid

    @property
    def history(self) -> str:
        """See `journal`."""
        return "+".join(connection.history for connection in self._connections())

    @property
    def layout(self) -> Layout:
        return self._present.layout

    @property
    def layouts(self) -> list[Layout]:
        return [connection.layout for connection in self._connections()]

    def layout_of(self, key: str, parent: str = "") -> Layout:
        """Of a container, whether or not it has been launched."""
        return self._connection_for(key, parent).layout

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
        """What a supervisor dies before carrying out is sent to the next."""
        connection = self._connection_for(arguments["key"], arguments.get("parent", ""))
        connection.request(verb, arguments)
        if connection is self._previous and not connection.reports:
            connection.hang_up()

    async def close(self, *, wait_for_exit: bool) -> None:
        for connection in self._connections():
            await connection.hang_up_and_wait() if wait_for_exit else connection.hang_up()

    async def _listen_to_both(self, previous: Connection, on_report: Callable[[ProcessReport], None]) -> None:
        """Until either hangs up."""
        listeners = [asyncio.create_task(it.listen(on_report)) for it in (self._present, previous)]
        try:
            done, _ = await asyncio.wait(listeners, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for listener in listeners:
                listener.cancel()
        await asyncio.wait(listeners)
        for listener in done:
            listener.result()

    def _connections(self) -> list[Connection]:
        return [self._present, self._previous] if self._previous else [self._present]

    def _connection_for(self, key: str, parent: str) -> Connection:
        previous = self._previous
        return previous if previous and (previous.holds(key) or previous.holds(parent)) else self._present

    def _refuse_newer_journal(self) -> None:
        for journal in self._directory.glob(f"{supervisor.JOURNAL_PREFIX}*"):
            version = journal.name.removeprefix(supervisor.JOURNAL_PREFIX)
            if version.isdigit() and int(version) > supervisor.VERSION:
                raise OfferdError(f"{journal} was written by a newer offerd. Upgrade, or use an empty --work_dir.")
