"""When a file system counts as low, in bytes or in inodes."""

import os
from pathlib import Path
from typing import NamedTuple


class Space(NamedTuple):
    """An amount of disk in both units. `BYTES` and `FILES` index it."""

    bytes: int
    files: int


BYTES, FILES = UNITS = range(2)
LOW_SHARE, MAX_LOW = 0.1, Space(1 << 30, 100_000)
NEARLY_FULL_SHARE = 0.25  # A disk is nearly full with less than this share of `low` free.
NEGLIGIBLE_SHARE, MIN_NEGLIGIBLE, MAX_NEGLIGIBLE = 0.001, Space(1 << 16, 16), Space(1 << 20, 256)


class FileSystem(NamedTuple):
    size: Space  # A file system without a fixed number of inodes has 0 files.
    free: Space

    @classmethod
    def at(cls, path: Path | int) -> "FileSystem":
        found = os.statvfs(path)
        return cls(
            Space(found.f_blocks * found.f_frsize, found.f_files),
            Space(found.f_bavail * found.f_frsize, found.f_favail),
        )

    def low(self, unit: int) -> float:
        """With less than this free, the agent makes room."""
        return min(self.size[unit] * LOW_SHARE, MAX_LOW[unit])

    def negligible(self, unit: int) -> float:
        """Nothing is ended or removed early for this little."""
        return min(max(self.size[unit] * NEGLIGIBLE_SHARE, MIN_NEGLIGIBLE[unit]), MAX_NEGLIGIBLE[unit])

    def low_units(self) -> list[int]:
        return [unit for unit in UNITS if self.free[unit] < self.low(unit)]

    def is_nearly_full(self, unit: int) -> bool:
        return self.free[unit] < self.low(unit) * NEARLY_FULL_SHARE
