"""A local cluster, controlled through its `launcher`. This module imports little, so that the daemons start early."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import NoReturn

from offerd.model.errors import UnavailableError

JOIN_POLL_SECONDS = 0.01


def agent_flags(number: int, resources: str | None, attributes: str | None, ports: range | None) -> list[str]:
    """The flags of agent `number`, counted from 1. It has its own hostname and task ports, like another machine."""
    resources = (resources or "").strip()
    if ports and not re.search(r"(^|[;\n])\s*ports\s*[(:]", resources) and not resources.startswith(("[", "file://")):
        resources += f";ports:[{ports[0]}-{ports[-1]}]"
    given = {"resources": resources, "attributes": attributes}
    fixed = {"port": 0, "hostname": f"127.0.0.{number}", "registration_backoff_factor": "10ms", "switch_user": False}
    return as_arguments(fixed | {name: value for name, value in given.items() if value})


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name}={it if isinstance(it, str) else json.dumps(it, default=str)}" for name, it in flags.items()]


class LocalCluster:
    """Making one starts the daemons, and returns at once. The first report comes when they serve."""

    def __init__(self, master_flags: Mapping[str, object], flags_of_agents: list[list[str]]) -> None:
        plan = as_arguments({"port": 0, "hostname": "127.0.0.1", **master_flags}), flags_of_agents
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", "-m", "offerd.local.launcher", json.dumps(plan)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._launcher.stdin and self._launcher.stdout
        self._orders, self._reports = self._launcher.stdin, self._launcher.stdout
        self._agents = len(flags_of_agents)
        self.master = self.directory = ""  # Set by `ready`.

    def order(self, *words: object) -> None:
        """Send the launcher an order. Read the reports up to its answer before sending another."""
        self._orders.write(json.dumps(words).encode() + b"\n")

    def read_report(self) -> dict[str, str]:
        report: dict[str, str] = json.loads(self._reports.readline() or b'{"error": "The local cluster was stopped."}')
        return report

    def close(self) -> None:
        """Return once the daemons, their tasks and their files are gone."""
        self._launcher.communicate(b"\n")  # Closing the pipe is not enough, since a forked child may hold it too.

    async def ready(self) -> None:
        """Wait until every agent has joined the master."""
        from offerd.client.racing import race

        report = await self._next_report()
        self.master, self.directory = report["master"], report["directory"]
        await race(self._until_joined(), self.failure())

    async def failure(self) -> NoReturn:
        """Raise once a daemon has stopped."""
        while True:
            await self._next_report()

    async def _until_joined(self) -> None:
        import asyncio

        from offerd.client import Operator

        async with Operator(self.master) as operator:
            while len(await operator.agent_totals()) < self._agents:
                await asyncio.sleep(JOIN_POLL_SECONDS)

    async def _next_report(self) -> dict[str, str]:
        import asyncio

        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._reports.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._reports.fileno())
        if "error" in (report := self.read_report()):
            raise UnavailableError(report["error"])
        return report
