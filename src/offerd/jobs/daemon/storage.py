"""Opens the store of the jobs framework."""

import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from offerd.daemons.master.jobs.channel import Config
from offerd.store.group_commit import GroupedStore, OnFailure
from offerd.store.sqlite import Database


@asynccontextmanager
async def open_store(config: Config, on_failure: OnFailure) -> AsyncIterator[GroupedStore]:
    work_dir = Path(config.work_dir)
    # A framework that was killed with its master may still be in the middle of a write.
    fcntl.flock(os.open(work_dir / "jobs.lock", os.O_WRONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    yield GroupedStore(Database(work_dir / "jobs.sqlite3"), on_failure)
