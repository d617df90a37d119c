"""Long work on trees of files, off the event loop. Jobs take turns in slices, so a large tree delays no other."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import structlog

from offerd.runtime.filesystem.trees import removal_steps
from offerd.wire.steps import Job, Slice

log = structlog.get_logger()

SLICE_SECONDS = 0.02
THREADS = 4  # The threads mostly wait for the disk.
RETRY_SECONDS = 60.0

_threads = ThreadPoolExecutor(THREADS, "trees")


def run_slice(job: Job) -> "asyncio.Future[tuple[bool, float]]":
    """Advance the job in a thread. The result says whether it is done, and what CPU time the slice took."""

    def advance() -> tuple[bool, float]:
        before = time.thread_time()
        return Slice(time.monotonic, SLICE_SECONDS).run(job), time.thread_time() - before

    return asyncio.get_running_loop().run_in_executor(_threads, advance)


async def run_to_end(job: Job) -> None:
    is_done = False
    while not is_done:
        is_done, _ = await run_slice(job)


async def remove_in_background(path: Path, within: Path | None = None) -> bool:
    """Returns whether the path is gone."""
    try:
        await run_to_end(removal_steps(path, within))
    except OSError as error:
        log.warning("cannot remove a directory; it will be tried again", path=str(path), reason=str(error))
        return False
    return True


class Trash:
    """Removes what nobody uses any more, and tries again until it is gone."""

    def __init__(self) -> None:
        self._removals: set[asyncio.Task[None]] = set()

    def add(self, path: Path) -> None:
        self._removals.add(removal := asyncio.create_task(self._remove(path)))
        removal.add_done_callback(self._removals.discard)

    async def wait_until_empty(self, timeout: float) -> None:
        if self._removals:
            await asyncio.wait(self._removals, timeout=timeout)

    async def _remove(self, path: Path) -> None:
        if not await remove_in_background(path):
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self.add, path)
