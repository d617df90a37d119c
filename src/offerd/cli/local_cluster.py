"""A private master and agents that last as long as a `with` block. `offerd.local` runs them."""

import argparse
import os
import signal
import sys
from typing import NoReturn, Self

from offerd.local.cluster import KeeperLink, agent_flags
from offerd.model.errors import UnavailableError

FIRST_TASK_PORT, LAST_TASK_PORT = 31000, 32000
JOIN_POLL_SECONDS = 0.01


class LocalCluster:
    """Entering starts the daemons and returns at once. This module imports little, so that they start early."""

    def __init__(self, options: argparse.Namespace, **master_flags: object) -> None:
        self._agents: int = options.agents or 1
        given = {name: value for name, value in master_flags.items() if value}
        self._plan = given, [self._agent_flags(options, index) for index in range(self._agents)]
        self.master = self.directory = ""

    def __enter__(self) -> Self:
        os.environ.pop("OFFERD_CA_FILE", None)  # It would have the client speak TLS to this cluster.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        self._keeper = KeeperLink(*self._plan)
        # Until `Interrupts` takes them: an exception that a signal raises inside an import can be swallowed.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.close()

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
            while len(await operator.lots()) < self._agents:
                await asyncio.sleep(JOIN_POLL_SECONDS)

    async def _news(self) -> dict[str, str]:
        import asyncio

        loop, readable, pipe = asyncio.get_running_loop(), asyncio.Event(), self._keeper.pipe
        loop.add_reader(pipe.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(pipe.fileno())
        news = self._keeper.news()
        if "error" in news:
            raise UnavailableError(news["error"])
        return news

    def _agent_flags(self, options: argparse.Namespace, index: int) -> list[str]:
        share = (LAST_TASK_PORT - FIRST_TASK_PORT) // self._agents
        ports = range(FIRST_TASK_PORT + index * share, FIRST_TASK_PORT + (index + 1) * share)
        return agent_flags(index + 1, options.resources, options.attributes, ports if self._agents > 1 else None)
