"""The files `stdout` and `stderr` in a sandbox.

A task may remove, replace or truncate them, so they are opened by name and checked for each write.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

from offerd.runtime.supervisor.protocol import AnchoredPath
from offerd.runtime.supervisor.system import linux

_NOT_A_FILE = (errno.ELOOP, errno.EISDIR, errno.ENXIO, errno.ETXTBSY, errno.EAGAIN, errno.EACCES)


class LogSpec(NamedTuple):
    sandbox: AnchoredPath
    owner: Sequence[int] | None  # UID and GID.
    rotation: Sequence[int] | None  # See `LaunchPlan`.


def create_empty(sandbox: int, logs: LogSpec, name: str) -> None:
    try:
        os.close(_create(sandbox, logs, name))
    except FileExistsError:  # A container of the same name has run in this sandbox.
        if os.stat(name, dir_fd=sandbox, follow_symlinks=False).st_size:
            os.rename(name, f"{name}.previous", src_dir_fd=sandbox, dst_dir_fd=sandbox)
            os.close(_create(sandbox, logs, name))


def open_for(count: int, logs: LogSpec, name: str) -> tuple[int, int]:
    """Returns a descriptor of the file that the next `count` bytes belong in, and that file's size."""
    with contextlib.ExitStack() as stack:
        try:
            sandbox = stack.enter_context(linux.opened(logs.sandbox))
        except FileNotFoundError:  # The task has removed its whole sandbox, and so has given up its logs.
            return os.open(os.devnull, os.O_WRONLY), 0
        try:
            return _open_in(sandbox, count, logs, name)
        except PermissionError:
            if not os.geteuid():
                raise
            # The task runs as the agent's user, and has taken that user's rights to its sandbox away.
            os.chmod(f"/proc/self/fd/{sandbox}", stat.S_IMODE(os.fstat(sandbox).st_mode) | stat.S_IRWXU)
            return _open_in(sandbox, count, logs, name)


def _open_in(sandbox: int, count: int, logs: LogSpec, name: str) -> tuple[int, int]:
    try:
        log = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=sandbox)
    except FileNotFoundError:
        return _create(sandbox, logs, name), 0
    except OSError as error:
        if error.errno not in _NOT_A_FILE:
            raise
        return _replace(sandbox, logs, name), 0
    found = os.fstat(log)
    if not _may_write(found, logs):
        os.close(log)
        return _replace(sandbox, logs, name), 0
    if logs.rotation and found.st_size + count > logs.rotation[0]:
        os.close(log)
        _rotate(sandbox, name, logs.rotation[1])
        return _create(sandbox, logs, name), 0
    return log, found.st_size


def _may_write(found: os.stat_result, logs: LogSpec) -> bool:
    """The reaper writes only to a file that the task could have written by itself."""
    user = logs.owner[0] if logs.owner else os.geteuid()
    return stat.S_ISREG(found.st_mode) and (found.st_uid == user or (user == 0 and found.st_nlink == 1))


def _rotate(sandbox: int, name: str, kept: int) -> None:
    """Files move up to the first unused name only, so a rotation that was cut short and is repeated drops no more."""
    names = [name, f"{name}.1"]
    while len(names) <= kept and os.access(names[-1], os.F_OK, dir_fd=sandbox, follow_symlinks=False):
        names.append(f"{name}.{len(names)}")
    for age in reversed(range(1, len(names))):
        with contextlib.suppress(FileNotFoundError):
            os.rename(names[age - 1], names[age], src_dir_fd=sandbox, dst_dir_fd=sandbox)


def _replace(sandbox: int, logs: LogSpec, name: str) -> int:
    """Move aside whatever has the log's name, without overwriting anything, and create the log anew."""
    aside, number = f"{name}.previous", 1
    while os.access(aside, os.F_OK, dir_fd=sandbox, follow_symlinks=False):
        aside, number = f"{name}.previous.{number}", number + 1
    os.rename(name, aside, src_dir_fd=sandbox, dst_dir_fd=sandbox)
    return _create(sandbox, logs, name)


def _create(sandbox: int, logs: LogSpec, name: str) -> int:
    log = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=sandbox)
    try:
        if logs.owner:
            os.fchown(log, *logs.owner)
    except OSError:
        os.close(log)
        os.unlink(name, dir_fd=sandbox)
        raise
    return log
