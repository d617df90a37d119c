"""What every daemon keeps at the top of its work directory: a lock, and the address at which it serves."""

import contextlib
import fcntl
import os
import re
from pathlib import Path
from typing import BinaryIO

import structlog

from offerd.model.errors import OfferdError

_ADDRESS_FILE, _DRAFT_FILE = "address", "address.new"
_ADDRESS = re.compile(rb"[0-9.]*(:[0-9]*)?")  # A crash or a full disk may have cut it short.
_MAX_ADDRESS_BYTES = 32

log = structlog.get_logger()


def claim_work_dir(work_dir: Path) -> BinaryIO:
    """Make the directory if need be, and lock it until the returned file is closed."""
    try:
        if not work_dir.is_dir():
            work_dir.mkdir(parents=True, exist_ok=True)
            work_dir.chmod(0o755)  # Whatever the umask, since tasks of other users have their sandboxes below it.
        with contextlib.ExitStack() as opened:
            # Whoever can open the lock file can hold it, and so keep the daemon from starting.
            descriptor = os.open(work_dir / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
            lock = opened.enter_context(os.fdopen(descriptor, "ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_uid == os.geteuid():
                os.fchmod(descriptor, 0o600)
            withdraw_address(work_dir)
            opened.pop_all()
    except BlockingIOError:
        raise OfferdError(f"Another daemon is using {work_dir}. Give each its own --work_dir.") from None
    except OSError as error:
        raise OfferdError(f"Cannot use {work_dir}: {error.strerror}. Choose another --work_dir.") from None
    return lock


def publish_address(work_dir: Path, address: str) -> None:
    """A failure does not stop the daemon: an agent on a full disk must run to end the task that fills it."""
    try:
        (work_dir / _DRAFT_FILE).write_text(address)
        (work_dir / _DRAFT_FILE).replace(work_dir / _ADDRESS_FILE)
    except OSError as error:
        log.warning("cannot write the daemon's address", path=str(work_dir / _ADDRESS_FILE), reason=error.strerror)


def withdraw_address(work_dir: Path) -> None:
    for path in (work_dir / _ADDRESS_FILE, work_dir / _DRAFT_FILE):
        with contextlib.suppress(FileNotFoundError):
            with path.open("rb") as file:
                is_ours = _ADDRESS.fullmatch(file.read(_MAX_ADDRESS_BYTES))
            if not is_ours:
                raise OfferdError(
                    f"offerd did not write {path}, and needs that name. Move it, or use another --work_dir."
                )
            path.unlink()
