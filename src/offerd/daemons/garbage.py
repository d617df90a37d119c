"""Decides when a daemon collects reference cycles, and gives free memory back to the system.

A full collection visits every record, and holds the daemon meanwhile. So whatever survives a young collection is
frozen, which exempts it from the next ones, and records unlink themselves when they are removed. A cycle that is left
behind all the same is freed by a full collection, which is made when memory has grown more than the records have and,
if possible, while the daemon is idle.
"""

import asyncio
import ctypes
import gc
import time
from collections.abc import Callable
from pathlib import Path

import structlog

# Python subtracts the objects that are freed, frozen ones too, so a young collection may meet several times as many.
OBJECTS_PER_YOUNG_COLLECTION = 7000
SECONDS_AFTER_FRUITLESS_COLLECTION = 1.0  # For so long, young objects are frozen without being looked at.
CHECK_SECONDS = 5.0
IDLE_CPU_SHARE = 0.2  # Pinging 50,000 agents takes less.
GROWTH = 1.125  # A full collection is due when resident memory has grown by this factor since the last.
LONGEST_INTERVAL_SECONDS = 24 * 3600.0  # A cycle that is too small to show in the resident memory is freed too.
MANY_RECORDS = 20_000  # With more, a full collection takes over 0.1 s, so only `GROWTH_WITH_MANY_RECORDS` makes it due.
GROWTH_WITH_MANY_RECORDS = 2.0  # The JSON that readers leave in the records takes less.
SETTLING_SECONDS = 120.0  # So that one collection follows a phase of growth.
LONGEST_WAIT_FOR_IDLE_SECONDS = 300.0
MAX_CPU_SHARE = 0.002  # Full collections may take this share of the time.
# In bytes, the largest block that glibc puts in its heap, and how much it keeps free at the heap's end.
REUSING_LIMITS, RELEASING_LIMITS = (4 << 20, 8 << 20), (128 << 10, 1 << 20)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_libc = ctypes.CDLL(None)

log = structlog.get_logger()


def freeze_survivors() -> None:
    """When thousands of agents join, all that is young survives, and looking at it would take an eighth of the time."""
    skips_until = 0.0

    def freeze(phase: str, info: dict[str, int]) -> None:
        nonlocal skips_until
        is_skipped = info["generation"] == 0 and time.monotonic() < skips_until
        if is_skipped or phase == "stop":
            gc.freeze()
        if phase == "stop" and not (is_skipped or info["collected"]):
            skips_until = time.monotonic() + SECONDS_AFTER_FRUITLESS_COLLECTION

    gc.freeze()
    gc.set_threshold(OBJECTS_PER_YOUNG_COLLECTION)
    gc.callbacks.append(freeze)


def collect_everything() -> int:
    """Free the frozen cycles too, and return how many objects were in cycles."""
    gc.unfreeze()
    return gc.collect()


def reuse_large_blocks(is_reusing: bool = True) -> None:
    """Choose whether glibc keeps large blocks in its heap, or gives each back to the system when it is freed.

    Reuse spares the page faults for each slice of a large answer. But small blocks that last then split the free ones,
    and the heap keeps growing by a few MB an hour, which only a small daemon would notice.
    """
    if mallopt := getattr(_libc, "mallopt", None):
        largest_block, kept_free = REUSING_LIMITS if is_reusing else RELEASING_LIMITS
        mallopt(_M_MMAP_THRESHOLD, largest_block)
        mallopt(_M_TRIM_THRESHOLD, kept_free)


def release_free_memory() -> None:
    """glibc keeps the free pages between blocks that are in use, so resident memory would creep up with each peak."""
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)


class Schedule:
    """Decides when a full collection is made. Times are in seconds, and sizes in any one unit."""

    def __init__(self, now: float, size: int) -> None:
        self._most_records = 1
        self.collected(now, size, 0)

    def collected(self, now: float, size: int, took: float) -> None:
        self._last, self._size, self._not_before = now, size, now + took / MAX_CPU_SHARE
        self._due_since: float | None = None

    def is_time(self, now: float, size: int, is_idle: bool, records: int = 0) -> bool:
        most_records = max(records, self._most_records)
        self._size = min(self._size * most_records // self._most_records, size)  # More records explain their share.
        self._most_records = most_records
        if records > MANY_RECORDS:
            is_due = size >= self._size * GROWTH_WITH_MANY_RECORDS
        else:
            is_due = size >= self._size * GROWTH or now >= self._last + LONGEST_INTERVAL_SECONDS
        if now < self._not_before or not is_due:
            self._due_since = None
            return False
        if self._due_since is None:
            self._due_since = now
        return now >= self._due_since + (SETTLING_SECONDS if is_idle else LONGEST_WAIT_FOR_IDLE_SECONDS)


async def keep_collecting(count_records: Callable[[], int] = lambda: 0) -> None:
    # The file stays open, since a daemon that has run out of descriptors must still be able to read it.
    with Path("/proc/self/statm").open("rb", buffering=0) as statm:

        def resident_pages() -> int:
            statm.seek(0)
            return int(statm.readall().split()[1])

        schedule = Schedule(time.monotonic(), resident_pages())
        while True:
            before = time.process_time()
            await asyncio.sleep(CHECK_SECONDS)
            start = time.process_time()
            is_idle = start - before < CHECK_SECONDS * IDLE_CPU_SHARE
            is_small = count_records() <= MANY_RECORDS
            reuse_large_blocks(not (is_small and is_idle))
            if is_small:  # A larger heap could stall.
                release_free_memory()
            if schedule.is_time(time.monotonic(), resident_pages(), is_idle, count_records()):
                freed, took = collect_everything(), time.process_time() - start
                log.debug("collected garbage", objects=freed, seconds=round(took, 3))
                schedule.collected(time.monotonic(), resident_pages(), took)
