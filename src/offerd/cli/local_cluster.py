"""A private master and agents that last as long as a `with` block. `keeper` runs them."""

import argparse
import json
import os
import signal
import subprocess
import sys
from typing import NoReturn, Self

from offerd.model.errors import UnavailableError

FIRST_TASK_PORT, LAST_TASK_PORT = 31000, 32000
JOIN_POLL_SECONDS = 0.01


class LocalCluster:
    """Entering starts the daemons and returns at once. This module imports little, so that they start early."""

    def __init__(self, options: argparse.Namespace, master_flags: list[str]) -> None:
        self._agents: int = options.agents or 1
        self._plan = [master_flags, [self._agent_flags(options, index) for index in range(self._agents)]]
        self.master = self.directory = ""

    def __enter__(self) -> Self:
        os.environ.pop("OFFERD_CA_FILE", None)  # It would have the client speak TLS to this cluster.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "offerd.cli.keeper", json.dumps(self._plan)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        # Until `Interrupts` takes them: an exception that a signal raises inside an import can be swallowed.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.communicate()

    async def ready(self) -> None:
        """Wait until every agent has joined the master."""
        from offerd.client.racing import race

        news = await self._news()
        self.master, self.directory = news["master"], news["directory"]
        await race(self._joined(), self.failure())

    async def failure(self) -> NoReturn:
        """Raises once a daemon has stopped."""
        while True:
            await self._news()

    async def _joined(self) -> None:
        import asyncio

        from offerd.client import Operator

        async with Operator(self.master) as operator:
            while len(await operator.agents()) < self._agents:
                await asyncio.sleep(JOIN_POLL_SECONDS)

    async def _news(self) -> dict[str, str]:
        import asyncio

        assert self._keeper.stdout
        loop, readable, pipe = asyncio.get_running_loop(), asyncio.Event(), self._keeper.stdout
        loop.add_reader(pipe.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(pipe.fileno())
        news: dict[str, str] = json.loads(pipe.readline() or b'{"error": "The local cluster was stopped."}')
        if "error" in news:
            raise UnavailableError(news["error"])
        return news

    def _agent_flags(self, options: argparse.Namespace, index: int) -> list[str]:
        """Each agent has a host name and task ports of its own, as if it were another machine."""
        flags = [
            "--port=0",
            f"--hostname=127.0.0.{index + 1}",
            "--registration_backoff_factor=10ms",
            "--no-switch_user",
        ]
        resources = (options.resources or "").strip()
        if self._agents > 1 and "ports" not in resources and not resources.startswith(("[", "file://")):
            share = (LAST_TASK_PORT - FIRST_TASK_PORT) // self._agents
            first = FIRST_TASK_PORT + index * share
            resources += f";ports:[{first}-{first + share - 1}]"
        given = {"resources": resources, "attributes": options.attributes}
        return flags + [f"--{name}={value}" for name, value in given.items() if value]
