"""Removing directories that tasks have filled."""

import asyncio
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import structlog

log = structlog.get_logger()

_removals: set[asyncio.Task[None]] = set()


def remove_tree(path: Path) -> None:
    """Remove what a task left, even directories that it made read-only or nested too deep for Python."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if not path.exists():
        return
    if os.geteuid() != 0:
        subprocess.run(["chmod", "-R", "u+rwX", "--", path], capture_output=True, check=False)
    removal = subprocess.run(["rm", "-rf", "--one-file-system", "--", path], capture_output=True, check=False)
    if removal.returncode:
        raise OSError(removal.stderr.decode(errors="replace").partition("\n")[0])


def remove_later(path: Path) -> None:
    _removals.add(removal := asyncio.create_task(remove_in_background(path)))
    removal.add_done_callback(_removals.discard)


async def remove_in_background(path: Path) -> None:
    try:
        await asyncio.to_thread(remove_tree, path)
    except OSError as error:
        log.warning("cannot remove a directory", path=str(path), reason=str(error))
