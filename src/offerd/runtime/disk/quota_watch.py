"""Holds each sandbox and volume to the disk that was allocated for it.

Each is measured by itself, and measurements take turns, so one that is slow or fails delays no other.
"""

import asyncio
import time
from collections.abc import Callable, Iterable

import structlog

from offerd.runtime.disk.usage import DiskQuota, Measurement
from offerd.runtime.filesystem.background import run_slice
from offerd.runtime.supervisor.protocol import MEGABYTE

log = structlog.get_logger()

CPU_SHARE = 0.25  # All measurements together get this share of one core.
OWN_CPU_SHARE = 0.05  # The share for one sandbox or volume, however many files it has.
MIN_PAUSE_SECONDS = 0.005
STUCK_SECONDS = 0.5  # A slice that waits this long for its disk loses its turn.


class QuotaWatch:
    def __init__(
        self, interval: float, quotas: Callable[[], Iterable[DiskQuota]], on_excess: Callable[[str, str], None] | None
    ) -> None:
        self._interval, self._quotas, self._on_excess = interval, quotas, on_excess
        self._turn = asyncio.Lock()
        self._pause = 0.0
        self._busy: set[tuple[str, str]] = set()
        self.used: dict[str, int] = {}  # Bytes in each sandbox, by key.

    async def run(self) -> None:
        async with asyncio.TaskGroup() as checks:
            while True:
                await asyncio.sleep(self._interval)
                quotas = [quota for quota in self._quotas() if quota.megabytes]
                self.used = {quota.key: self.used[quota.key] for quota in quotas if quota.key in self.used}
                for quota in quotas:
                    if quota.id not in self._busy:
                        self._busy.add(quota.id)
                        checks.create_task(self._check(quota))

    async def measure_slowly(self, measurement: Measurement) -> None:
        """Measure for `DiskPressure`. A volume is held to its size at once, since its files cannot be freed later."""
        await self._run(measurement, lambda: bool(measurement.quota.volume) and self._enforce(measurement))

    async def _run(self, measurement: Measurement, is_enough: Callable[[], bool]) -> float:
        """Advance a measurement, keeping all of them within `CPU_SHARE`. Returns the CPU time that it took."""
        steps, total = measurement.run(), 0.0
        while True:
            async with self._turn:
                if self._pause >= MIN_PAUSE_SECONDS:
                    pause, self._pause = self._pause, 0.0
                    await asyncio.sleep(pause)
                await asyncio.wait([running := run_slice(steps)], timeout=STUCK_SECONDS)
            is_done, took = await running
            total += took
            self._pause += took / CPU_SHARE - took
            if is_enough() or is_done:
                return total

    async def _check(self, quota: DiskQuota) -> None:
        started, measurement = time.monotonic(), Measurement(quota)
        took = await self._run(measurement, lambda: self._enforce(measurement))
        if measurement.error:
            log.warning("cannot measure all of a directory", path=quota.paths[0], reason=str(measurement.error))
        if not quota.volume:
            self.used[quota.key] = measurement.used.bytes
        await asyncio.sleep(max(0, started + took / OWN_CPU_SHARE - time.monotonic()))
        self._busy.remove(quota.id)

    def _enforce(self, measurement: Measurement) -> bool:
        """Evict the container if what has been counted so far exceeds its quota, and return whether it does."""
        used, quota = measurement.used.bytes / MEGABYTE, measurement.quota
        if not self._on_excess or used <= quota.megabytes:
            return False
        # An executor may have been given more meanwhile.
        allowed = next((it.megabytes for it in self._quotas() if it.id == quota.id), 0)
        if allowed and used > allowed:
            where = f" of the volume at '{quota.volume}'" if quota.volume else ""
            self._on_excess(quota.key, f"Disk usage ({used:.2f}MB) exceeds quota ({allowed:.10g}MB){where}")
        return used > allowed
