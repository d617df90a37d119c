"""Measures the sandboxes and volumes for which disk was allocated. One `du` reads them all, off the event loop."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import structlog

from offerd.runtime.supervisor.cgroups import MEGABYTE

log = structlog.get_logger()

TIME_SHARE = 0.1  # However many files there are, `du` runs for at most this share of the time.


class Quota(NamedTuple):
    key: str
    place: str  # Of a volume in the sandbox. Empty for the sandbox itself.
    paths: Sequence[str]
    megabytes: float


class DiskWatch:
    def __init__(
        self, interval: float, quotas: Callable[[], Iterable[Quota]], on_excess: Callable[[str, str], None]
    ) -> None:
        self._interval = interval
        self._quotas = quotas
        self._on_excess = on_excess
        self.used: dict[str, int] = {}  # Bytes in each sandbox, by key.

    async def run(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(max(self._interval, took / TIME_SHARE))
            started = time.monotonic()
            try:
                await self._check()
            except OSError as error:
                log.warning("cannot measure the disk that tasks use", reason=str(error))
            took = time.monotonic() - started

    async def _check(self) -> None:
        paths = dict.fromkeys(path for quota in self._quotas() for path in quota.paths)
        sizes = await _measure(paths) if paths else {}
        self.used = {}
        for quota in list(self._quotas()):  # They may have changed meanwhile.
            used = sum(sizes.get(path, 0) for path in quota.paths)
            if not quota.place:
                self.used[quota.key] = used
            if used > quota.megabytes * MEGABYTE:
                where = f" of the volume at '{quota.place}'" if quota.place else ""
                amounts = f"Disk usage ({used / MEGABYTE:.2f}MB) exceeds quota ({quota.megabytes:.10g}MB)"
                self._on_excess(quota.key, amounts + where)


async def _measure(paths: Iterable[str]) -> dict[str, int]:
    du = await asyncio.create_subprocess_exec(
        *("du", "--summarize", "--one-file-system", "--block-size=1", "--null", "--files0-from=-"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,  # Files vanish under it all the time.
    )
    try:
        output, _ = await du.communicate(os.fsencode("\0".join(paths)))
    finally:
        with contextlib.suppress(ProcessLookupError):
            du.kill()
    lines = (line.partition("\t") for line in os.fsdecode(output).split("\0") if line)
    return {path: int(size) for size, _, path in lines}
