"""Removes finished sandboxes: after `--gc_delay`, and sooner as the disk fills.

A sandbox is finished if the agent has not opened it, so nothing is removed before the agent has taken up its records.
Its modification time says when it finished, so the directories are the only record. Memory holds just the oldest of
them, and the disk is searched again when those are gone.
"""

import asyncio
import contextlib
import heapq
import math
import os
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from pathlib import Path

from offerd.runtime.filesystem.background import remove_in_background, run_to_end
from offerd.runtime.filesystem.trees import removal_steps
from offerd.runtime.sandboxes.directories import remove_empty_parents

MAX_REMEMBERED = 10_000
MIN_AGE_SECONDS = 60.0  # This leaves time to read the files of a task that has just ended.
MIN_LOG_AGE_SECONDS = 600.0  # The same for its `stdout` and `stderr`.
LOW_DISK_AGE_SECONDS = 10.0  # The minimum age of both files and logs while the disk is low.
_RUNS = ("*", "frameworks", "*", "executors", "*", "runs")


class SandboxCollector:
    def __init__(self, root: Path, live: Container[str], *, delay: float, headroom: float, interval: float) -> None:
        self._root, self._live = root, live  # `live` has container IDs.
        self._delay, self._headroom, self._interval = delay, headroom, interval
        self._oldest: deque[tuple[float, str]] = deque()
        self._is_complete = False  # Whether `_oldest` has every finished sandbox.
        self._searching = asyncio.Lock()
        self._stuck: set[str] = set()  # What could not be removed in this round, and must not hold up the rest.
        self._stripped_until = 0.0  # Sandboxes that had finished by then have only their logs left.
        self._outcomes = {"succeeded": 0, "failed": 0}

    def removals(self) -> dict[str, int]:
        """Counts for the metrics. At most `MAX_REMEMBERED` sandboxes are known to be pending."""
        return {**self._outcomes, "pending": len(self._oldest)}

    def pending(self) -> list[str]:
        return [sandbox for _, sandbox in self._oldest]

    def mark_finished(self, sandbox: str) -> None:
        try:
            os.utime(sandbox, follow_symlinks=False)
        except FileNotFoundError:  # The sandbox was never made, or its task has removed it.
            remove_empty_parents(Path(sandbox))
            return
        except OSError:
            pass
        if len(self._oldest) >= MAX_REMEMBERED:
            self._is_complete = False
        if self._is_complete:
            self._oldest.append((time.time(), sandbox))

    async def run(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # The next round tries again.
                await self.collect()
            await asyncio.sleep(min(self._interval, max(self._delay / 10, 0.1)))

    async def collect(self) -> None:
        self._oldest.extendleft((0, sandbox) for sandbox in self._stuck if self._is_complete)
        self._stuck.clear()
        age = self.max_age()
        since, self._stripped_until = self._stripped_until, max(self._stripped_until, time.time() - age)
        await self._remove_older(max(age, min(self._delay, MIN_LOG_AGE_SECONDS)), lambda: True)
        for sandbox in [sandbox for finished, sandbox in self._oldest if since < finished <= self._stripped_until]:
            await self.strip(sandbox, math.inf)

    async def make_room(self, is_low: Callable[[], bool]) -> None:
        await self._remove_older(LOW_DISK_AGE_SECONDS, is_low)

    async def strip(self, sandbox: str, log_bytes: float) -> None:
        """Remove the files of a finished sandbox, except for logs of at most `log_bytes`."""

        def is_small_log(directory: int, name: str) -> bool:
            return name in ("stdout", "stderr") and os.lstat(name, dir_fd=directory).st_blocks * 512 <= log_bytes

        with contextlib.suppress(OSError):  # The sandbox's removal, later on, logs the cause.
            await run_to_end(removal_steps(sandbox, self._root, is_small_log))

    def max_age(self) -> float:
        """How long a finished sandbox is kept: as in Mesos, the less the fuller the disk is."""
        disk = os.statvfs(self._root.parent)
        amounts = (disk.f_bfree, disk.f_blocks), (disk.f_ffree, disk.f_files)
        free = min(left / whole if whole else 1 for left, whole in amounts)
        return max(self._delay * (free - self._headroom), min(self._delay, MIN_AGE_SECONDS))

    async def _remove_older(self, age: float, is_wanted: Callable[[], bool]) -> None:
        cutoff = time.time() - age
        while is_wanted():
            async with self._searching:
                if not self._oldest and not self._is_complete:
                    await self._search()
            if not self._oldest or self._oldest[0][0] > cutoff:
                return
            sandbox = self._oldest.popleft()[1]
            if await remove_in_background(Path(sandbox), self._root):
                remove_empty_parents(Path(sandbox))
                self._outcomes["succeeded"] += 1
            else:
                self._outcomes["failed"] += 1
                self._stuck.add(sandbox)

    async def _search(self) -> None:
        # Sandboxes that finish during the search join the queue as usual, behind what it finds.
        self._is_complete = True
        found = await asyncio.to_thread(heapq.nsmallest, MAX_REMEMBERED, self._finished())
        if len(found) == MAX_REMEMBERED:
            self._oldest.clear()
            self._is_complete = False
        self._oldest.extendleft(reversed(found))

    def _finished(self) -> Iterator[tuple[float, str]]:
        for runs in _below(str(self._root), _RUNS):
            for entry in _subdirectories(runs):
                if entry.name not in self._live and entry.path not in self._stuck:
                    with contextlib.suppress(OSError):
                        yield entry.stat().st_mtime, entry.path


def _subdirectories(directory: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        yield from (entry for entry in entries if entry.is_dir(follow_symlinks=False))


def _below(directory: str, pattern: tuple[str, ...]) -> Iterator[str]:
    """Like `Path.glob`, which would hold every path that it has seen in memory."""
    if not pattern:
        yield directory
    elif pattern[0] != "*":
        yield from _below(f"{directory}/{pattern[0]}", pattern[1:])
    else:
        for entry in _subdirectories(directory):
            yield from _below(entry.path, pattern[1:])
