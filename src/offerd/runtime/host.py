"""The real machine behind the core's `Host`."""

import contextlib
import os
from collections.abc import Collection, Mapping

from offerd.agent.ports import Command, Run, Volume
from offerd.model.errors import OfferdError
from offerd.runtime.collector import Collector
from offerd.runtime.files import open_regular
from offerd.runtime.sandboxes import Sandboxes
from offerd.runtime.supervisor_link import SupervisorLink
from offerd.runtime.volumes import Volumes

STDERR_TAIL_BYTES = 1024


class LinuxHost:
    def __init__(
        self, sandboxes: Sandboxes, volumes: Volumes, collector: Collector, supervisor: SupervisorLink
    ) -> None:
        self._sandboxes = sandboxes
        self._volumes = volumes
        self._collector = collector
        self._supervisor = supervisor

    def sandbox_path(self, run: Run) -> str:
        return self._sandboxes.path(run)

    def open_sandbox(self, run: Run, user: str | None) -> None:
        self._sandboxes.open(run, user)

    def attach_volumes(self, run: Run, volumes: Mapping[str, Volume]) -> None:
        self._sandboxes.attach(run, {place: self._volumes.path(volume) for place, volume in volumes.items()})

    def close_sandbox(self, run: Run) -> None:
        if sandbox := self._sandboxes.live.get(run.container_id):
            self._collector.retire(sandbox.path)  # First, or a search under way could see it finished and old.
            self._sandboxes.close(run)

    def stderr_tail(self, run: Run) -> str:
        with contextlib.suppress(OfferdError, OSError), open_regular(self.sandbox_path(run), ["stderr"]) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - STDERR_TAIL_BYTES))
            return file.read(STDERR_TAIL_BYTES).decode(errors="replace").strip()
        return ""

    def launch(self, run: Run, command: Command) -> None:
        sandbox = self._sandboxes.live[run.container_id]
        self._supervisor.request(
            "launch",
            key=run.container_id,
            program=command.program,
            argv=command.argv,
            environment=command.environment,
            sandbox=sandbox.path,
            user=sandbox.account and sandbox.account._asdict(),
            survives=command.survives,
        )

    def signal(self, key: str, number: int) -> None:
        self._supervisor.request("signal", key=key, number=number)

    def forget(self, key: str) -> None:
        self._supervisor.request("forget", key=key)

    def change_volumes(self, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
        for volume in destroyed:
            self._volumes.destroy(volume)
        for volume in created:
            self._volumes.create(volume)
