"""How long tasks' logs are, asked of each agent for many tasks at once."""

import asyncio
from typing import TypeAlias

from offerd.client.jobs.task import Task
from offerd.client.sandbox import Sandboxes
from offerd.model.errors import OfferdError, UnavailableError

GATHER_SECONDS = 0.05
MAX_BATCH = 250

Sizes: TypeAlias = tuple[int, int] | None  # Of stdout and stderr. None where only a read can tell.


class LogSizes:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._gathering: dict[str, tuple[list[str], asyncio.Task[list[Sizes]]]] = {}  # By the agent's URL.
        self._unable: set[str] = set()

    async def of(self, task: Task) -> Sizes:
        """As they are at some moment after this call."""
        url = self._sandboxes.url_of(task)
        if url in self._unable:
            return None
        if url not in self._gathering or len(self._gathering[url][0]) == MAX_BATCH:
            paths: list[str] = []
            self._gathering[url] = paths, asyncio.create_task(self._ask(url, paths))
        paths, answer = self._gathering[url]
        place = len(paths)
        paths.append(task.sandbox)
        return (await answer)[place]

    async def _ask(self, url: str, paths: list[str]) -> list[Sizes]:
        try:
            await asyncio.sleep(GATHER_SECONDS)
        finally:
            if url in self._gathering and self._gathering[url][0] is paths:
                del self._gathering[url]
        try:
            return await self._sandboxes.log_sizes(url, paths)
        except OfferdError as error:
            if not isinstance(error, UnavailableError):
                self._unable.add(url)
            return [None] * len(paths)
