"""Keeps the work directory's file system from filling up, in bytes or in inodes.

When it runs low, finished sandboxes go first, then caches, and then the containers that are furthest beyond the disk
that they asked for. A container is ended only if containers have caused the shortage. To know that, all of them are
measured whenever the free space has changed by much, and their growth is compared with the space that was lost.
"""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import structlog

from offerd.runtime.disk.usage import DiskQuota, Measurement
from offerd.runtime.filesystem.background import run_slice, run_to_end
from offerd.runtime.filesystem.free_space import BYTES, LOW_SHARE, UNITS, FileSystem, Space
from offerd.runtime.sandboxes.collector import SandboxCollector
from offerd.runtime.supervisor.protocol import MEGABYTE
from offerd.runtime.supervisor.system.linux import closing

log = structlog.get_logger()

# Containers have caused a shortage if their growth is this much of what was lost, or their excess of the whole disk.
CONTAINERS_SHARE = 0.25
FASTEST_FILL = Space(4 << 30, 200_000)  # Per second. The next check comes before this could make the disk low.
# The shortest pause between two checks: while the disk is filling, while there are containers, and otherwise.
FILLING_POLL_SECONDS, BUSY_POLL_SECONDS, IDLE_POLL_SECONDS = 0.001, 0.01, 0.05
MAX_POLL_SECONDS = 1.0
RESERVE_FILES, RESERVE_SHARE, MAX_RESERVE_BYTES = 16, 0.02, 8 << 20
MEASURING_SECONDS = 2.0  # On a low disk, what has been counted by then is acted upon if it suffices.


class DiskSnapshot(NamedTuple):
    """The free space and each container's usage, when all were last measured."""

    free: Space
    used: Mapping[tuple[str, str], Space]  # By `DiskQuota.id`.

    def is_outdated(self, disk: FileSystem, unit: int) -> bool:
        much = min(disk.size[unit] * LOW_SHARE, self.free[unit] / 2)
        return abs(disk.free[unit] - self.free[unit]) >= max(much, disk.negligible(unit))


def choose_victims(
    disk: FileSystem, unit: int, used: Iterable[tuple[DiskQuota, Space]], last: DiskSnapshot | None
) -> dict[str, str]:
    """The containers to end because the disk is short of `unit`, each with its reason."""
    excess: Counter[str] = Counter()
    growth: Counter[str] = Counter()
    for quota, space in used:
        # A share of the bytes comes with the same share of the inodes.
        asked = int(quota.megabytes * MEGABYTE * disk.size[unit] / (disk.size.bytes or 1))
        # A sandbox starts empty. A volume may have been filled before its container started.
        earlier = last.used[quota.id][unit] if last and quota.id in last.used else asked * bool(quota.volume)
        excess[quota.key] += max(0, space[unit] - asked)
        growth[quota.key] += max(0, space[unit] - earlier)
    ranked = [(key, amount) for key, amount in excess.most_common() if amount > disk.negligible(unit)]
    total, lacking = sum(amount for _, amount in ranked), disk.low(unit) - disk.free[unit]
    if total < lacking and not disk.is_nearly_full(unit):
        return {}  # The disk would be low without the excess, and has room for it.
    is_caused = _are_containers_the_cause(disk, unit, total, growth.total(), last)
    victims: dict[str, str] = {}
    for key, amount in ranked if is_caused else ():
        if not victims or (lacking > 0 and growth[key] > disk.negligible(unit)):
            victims[key] = _reason(disk, unit, amount)
            lacking -= amount
    return victims


def _are_containers_the_cause(disk: FileSystem, unit: int, excess: int, growth: int, last: DiskSnapshot | None) -> bool:
    if last is None:  # The agent has just started, and has not seen the disk fill.
        return excess >= disk.size[unit] * LOW_SHARE
    lost = last.free[unit] - disk.free[unit]
    if lost <= 0 or not last.is_outdated(disk, unit):
        return False
    if excess >= disk.size[unit] * CONTAINERS_SHARE:
        return True
    return growth >= lost * CONTAINERS_SHARE and excess >= min(lost, disk.low(unit)) * CONTAINERS_SHARE


def _reason(disk: FileSystem, unit: int, excess: int) -> str:
    free, beyond = (f"{it / MEGABYTE:.2f}MB" if unit == BYTES else f"{it:,} files" for it in (disk.free[unit], excess))
    return (
        f"The agent's disk ran low (room for {free}), and this container was furthest beyond the disk that it asked "
        f"for, by {beyond}. Its files are removed, but for small logs. Ask for more disk, or write less."
    )


class DiskReserve:
    """Bytes and inodes that the agent holds, and frees when it needs them for its own records on a full disk."""

    def __init__(self, work_dir: Path) -> None:
        self._directory = work_dir / "reserve.v1"
        self._is_filled = False

    def fill(self) -> None:
        """Take the space, unless the reserve is filled already or the disk is nearly full."""
        if self._is_filled or self._has_less_room_than(reserves=4):
            return
        self._is_filled = True
        with contextlib.suppress(OSError):
            self._directory.mkdir(mode=0o700, exist_ok=True)
            for path in self._files():
                path.touch(0o600)
            with closing(os.open(self._files()[0], os.O_WRONLY)) as file:
                os.posix_fallocate(file, 0, self._size())

    def release_if_needed(self) -> None:
        """Any thread may call this."""
        with contextlib.suppress(OSError):
            if self._has_less_room_than(reserves=1):
                for path in self._files():
                    path.unlink(missing_ok=True)
                self._is_filled = False

    def _has_less_room_than(self, reserves: int) -> bool:
        disk = FileSystem.at(self._directory.parent)
        lacks_files = disk.free.files < min(reserves * RESERVE_FILES, disk.size.files)
        return lacks_files or disk.free.bytes < reserves * self._size()

    def _files(self) -> list[Path]:
        return [self._directory / str(number) for number in range(RESERVE_FILES)]

    def _size(self) -> int:
        return min(int(FileSystem.at(self._directory.parent).size.bytes * RESERVE_SHARE), MAX_RESERVE_BYTES)


class DiskPressure:
    def __init__(
        self,
        work_dir: Path,
        collector: SandboxCollector,
        reserve: DiskReserve,
        *,
        quotas: Callable[[], Iterable[DiskQuota]],
        is_idle: Callable[[], bool],
        measure_slowly: Callable[[Measurement], Awaitable[object]],
        drop_caches: Callable[[], Awaitable[None]],
        evict: Callable[[Mapping[str, str], float], Awaitable[None]],
    ) -> None:
        self._work_dir, self._collector, self._reserve = work_dir, collector, reserve
        self._quotas, self._is_idle = quotas, is_idle
        self._measure_slowly, self._drop_caches, self._evict = measure_slowly, drop_caches, evict
        self._last: DiskSnapshot | None = None
        self._free = Space(0, 0)  # At the last check.

    async def run(self) -> None:
        while True:
            try:
                await self._check()
                pause = self._pause()
            except OSError as error:
                log.warning("cannot watch the free space", path=str(self._work_dir), reason=str(error))
                pause = MAX_POLL_SECONDS
            await asyncio.sleep(pause)

    def _pause(self) -> float:
        disk = FileSystem.at(self._work_dir)
        before, self._free = self._free, disk.free
        if any(before[unit] - disk.free[unit] > disk.negligible(unit) for unit in UNITS):
            shortest = FILLING_POLL_SECONDS
        else:
            shortest = IDLE_POLL_SECONDS if self._is_idle() else BUSY_POLL_SECONDS
        to_low = [(disk.free[unit] - disk.low(unit)) / FASTEST_FILL[unit] for unit in UNITS if disk.size[unit]]
        return max(shortest, min([*to_low, MAX_POLL_SECONDS]))

    def _is_low(self) -> bool:
        return bool(FileSystem.at(self._work_dir).low_units())

    def _has_changed(self) -> bool:
        disk = FileSystem.at(self._work_dir)
        return not self._last or any(self._last.is_outdated(disk, unit) for unit in UNITS)

    async def _check(self) -> None:
        # A disk can stay low for months, for other reasons. That alone must not cost each task its output.
        if self._has_changed() or any(map(FileSystem.at(self._work_dir).is_nearly_full, UNITS)):
            await self._collector.make_room(self._is_low)
        self._reserve.fill()
        if self._has_changed() and self._is_low():
            await self._strip_large_sandboxes()
        if self._has_changed() and self._is_low():
            await self._drop_caches()
        if self._has_changed():
            await self._take_snapshot()

    async def _strip_large_sandboxes(self) -> None:
        """Strip sandboxes that have only just finished. Small ones are left, since their files may be unread."""
        disk, large = FileSystem.at(self._work_dir), []
        for sandbox in self._collector.pending():
            measurement = Measurement(DiskQuota("", "", [sandbox], 0))
            await run_slice(measurement.run())
            if (size := max((measurement.used[it] / disk.negligible(it) for it in disk.low_units()), default=0)) > 1:
                large.append((size, sandbox))
        for _, sandbox in sorted(large, reverse=True):
            if self._is_low():
                await self._collector.strip(sandbox, disk.negligible(BYTES))

    async def _take_snapshot(self) -> None:
        disk, device = FileSystem.at(self._work_dir), self._work_dir.stat().st_dev
        measurements = [Measurement(quota, anywhere=not quota.volume) for quota in self._quotas()]
        low_units = disk.low_units()
        jobs = [run_to_end(it.run()) if low_units else self._measure_slowly(it) for it in measurements]
        pending = set(map(asyncio.ensure_future, jobs))
        used: list[tuple[DiskQuota, Space]] = []
        victims: dict[str, str] = {}
        with contextlib.ExitStack() as cleanup:
            for job in pending:
                cleanup.callback(job.cancel)
            while pending and not victims:
                done, pending = await asyncio.wait(pending, timeout=MEASURING_SECONDS if low_units else self._pause())
                for job in done:
                    job.result()
                if not low_units and self._is_low():  # The last snapshot shows better what has caused that.
                    return
                used = [(it.quota, it.used) for it in measurements if it.device == device]
                for unit in low_units:
                    victims = victims or choose_victims(disk, unit, used, self._last)
        now = FileSystem.at(self._work_dir)
        if not victims and any(DiskSnapshot(disk.free, {}).is_outdated(now, unit) for unit in UNITS):
            return  # Whoever took that much during the snapshot would be hidden from the next.
        # What the victims free counts as free, so that whoever takes it at once is seen to have done so.
        freed = [space for quota, space in used if quota.key in victims and not quota.volume]
        free = Space(*map(sum, zip(now.free, *freed, strict=True)))
        self._last = DiskSnapshot(free, {quota.id: space for quota, space in used})
        if victims:
            await self._evict(victims, disk.negligible(BYTES))
        elif low_units:
            log.warning(
                "the disk is low, and ending a task would not mend that",
                path=str(self._work_dir),
                free_megabytes=free.bytes // MEGABYTE,
                free_inodes=free.files,
            )
            await self._strip_large_sandboxes()  # Whoever filled it may have ended just before the snapshot.
