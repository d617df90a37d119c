"""Removes finished sandboxes: after `--gc_delay`, and sooner as the disk fills.

A sandbox's modification time says when it finished, so the directories are the only record. Memory holds
just the oldest of them, and the disk is searched again when those are gone.
"""

import asyncio
import contextlib
import heapq
import os
import time
from collections import deque
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import structlog

from offerd.runtime.removal import remove_in_background, remove_tree

log = structlog.get_logger()

MAX_REMEMBERED = 10_000
MIN_AGE_SECONDS = 60.0  # However full the disk, there is time to read the output of a task that has just ended.
ROOM_TO_START_BYTES = 32 << 20
ROOM_TO_START_FILES = 256
_DEPTH_BELOW_ROOT = 6  # AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs


class Collector:
    def __init__(self, root: Path, live: Container[str], *, delay: float, headroom: float, interval: float) -> None:
        self._root = root
        self._live = live  # Container IDs.
        self._delay = delay
        self._headroom = headroom
        self._interval = interval
        self._oldest: deque[tuple[float, str]] = deque()
        self._remembers_all = False
        self._outcomes = {"succeeded": 0, "failed": 0}

    def removals(self) -> dict[str, int]:
        """At most `MAX_REMEMBERED` are known to be pending."""
        return {**self._outcomes, "pending": len(self._oldest)}

    def retire(self, sandbox: str) -> None:
        with contextlib.suppress(OSError):  # It may never have been made.
            os.utime(sandbox)
            if len(self._oldest) >= MAX_REMEMBERED:
                self._remembers_all = False
            if self._remembers_all:
                self._oldest.append((time.time(), sandbox))

    async def run(self) -> None:
        while True:
            await self.collect()
            await asyncio.sleep(min(self._interval, max(self._delay / 10, 0.1)))

    async def collect(self) -> None:
        cutoff = time.time() - self.max_age()
        kept: set[str] = set()  # What cannot be removed must not hold up the rest.
        while True:
            if not self._oldest and not self._remembers_all:
                await self._search(kept)
            if not self._oldest or self._oldest[0][0] > cutoff:
                return
            sandbox = Path(self._oldest.popleft()[1])
            await remove_in_background(sandbox)
            self._outcomes["failed" if (is_left := sandbox.exists()) else "succeeded"] += 1
            if is_left:
                kept.add(str(sandbox))
            else:
                self._remove_empty_parents(sandbox)

    def max_age(self) -> float:
        disk = os.statvfs(self._root.parent)
        free = min(
            disk.f_bfree / disk.f_blocks if disk.f_blocks else 1, disk.f_ffree / disk.f_files if disk.f_files else 1
        )
        return max(self._delay * (free - self._headroom), min(self._delay, MIN_AGE_SECONDS))

    def make_room(self, supervised: Mapping[str, bool]) -> None:
        """On a full disk, free enough for the agent to open its records, which alone say what is live.

        `supervised` says of each container that the supervisor remembers whether it runs.
        """
        if not _is_full(self._root):
            return
        log.warning("the disk is full, so the oldest sandboxes go now", path=str(self._root))
        finished = ((Path(path), when) for when, path in self._finished(()))
        ranked = ((it.name in supervised, when, it) for it, when in finished if not supervised.get(it.name))
        for _, _, sandbox in heapq.nsmallest(MAX_REMEMBERED, ranked):
            with contextlib.suppress(OSError):
                remove_tree(sandbox)
                self._remove_empty_parents(sandbox)
            if not _is_full(self._root):
                return

    async def _search(self, skipped: Container[str]) -> None:
        # Sandboxes that finish during the search join the queue as usual, behind what it finds.
        self._remembers_all = True
        found = await asyncio.to_thread(heapq.nsmallest, MAX_REMEMBERED, self._finished(skipped))
        if len(found) == MAX_REMEMBERED:
            self._oldest.clear()
            self._remembers_all = False
        self._oldest.extendleft(reversed(found))

    def _finished(self, skipped: Container[str]) -> Iterator[tuple[float, str]]:
        for runs in _below(str(self._root), ("*", "frameworks", "*", "executors", "*", "runs")):
            for entry in _subdirectories(runs):
                if entry.name not in self._live and entry.path not in skipped:
                    with contextlib.suppress(OSError):
                        yield entry.stat().st_mtime, entry.path

    def _remove_empty_parents(self, sandbox: Path) -> None:
        """This runs on the event loop, as does the making of sandboxes, so the two never cross."""
        with contextlib.suppress(OSError):
            if not (latest := sandbox.with_name("latest")).exists():
                latest.unlink(missing_ok=True)
            for parent in sandbox.parents[:_DEPTH_BELOW_ROOT]:
                parent.rmdir()


def _is_full(directory: Path) -> bool:
    if not directory.exists():
        return False
    disk = os.statvfs(directory)
    few_bytes = disk.f_bavail < min(ROOM_TO_START_BYTES // disk.f_frsize, disk.f_blocks // 4)
    return few_bytes or disk.f_favail < min(ROOM_TO_START_FILES, disk.f_files // 4)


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
