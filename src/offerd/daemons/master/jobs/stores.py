"""Where a master's work directory has the jobs store, and who may write to it there."""

import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from offerd.store.group_commit import StoreError

JOBS_FILE = "jobs.sqlite3"  # With --zk there is only a local copy, beside that of the registry.


def lock_jobs(work_dir: Path) -> BinaryIO:
    """Wait until nobody else writes the jobs store or its local copy, and keep it so until the file is closed.

    The last writer may be a framework that was killed in the middle of a commit, or the master while it stood by.
    """
    try:
        lock = os.fdopen(os.open(work_dir / "jobs.lock", os.O_WRONLY | os.O_CREAT, 0o600), "ab")
    except OSError as error:
        raise StoreError(f"Cannot use {work_dir / 'jobs.lock'}: {error.strerror}. Free or mend the disk.") from None
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock
