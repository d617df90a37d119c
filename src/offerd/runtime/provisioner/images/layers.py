"""Stacks an image's layers with overlayfs. They are the directories 0, 1... of some directory, lowest first.

Each has its files in `fs`, as what it changes in those below. A layer that also has the file `whole` needs none below.
The first is whole, and so is each one on a file system that overlayfs cannot write to, such as another overlay.
"""

import os
from pathlib import Path

from offerd.runtime.supervisor.system import linux

MAX_LAYERS = 250  # Their paths must fit in the 4 KB of a mount's options. Docker builds at most 127.
FILES, WHOLE = "fs", "whole"
# An upper directory becomes a layer, so it must hold whole files. Without `volatile`, unmounting syncs the whole disk.
_OPTIONS = "index=off,metacopy=off,volatile"


def stack(directory: Path, count: int) -> list[Path]:
    """The files of the first `count` layers that are needed, highest first."""
    found = []
    for layer in (directory / str(index) for index in reversed(range(count))):
        found.append(layer / FILES)
        if (layer / WHOLE).exists():
            break
    return found


def mount(lower: list[Path], upper: Path, work: Path, target: Path) -> bool:
    """Returns False if overlayfs cannot be used, and a copy of the only lower directory will do.

    The paths must be relative, since the options cannot hold every character.
    """
    work.mkdir()
    options = f"lowerdir={':'.join(map(str, lower))},upperdir={upper},workdir={work},{_OPTIONS}"
    try:
        linux.mount("overlay", str(target), "overlay", os.ST_NODEV, options)
    except OSError:
        if len(lower) > 1:
            raise
        return False
    return True
