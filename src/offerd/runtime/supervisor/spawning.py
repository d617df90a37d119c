"""From a fork to the task's program. The supervisor does not wait for this, since a cgroup or a disk can stall it."""

import errno
import fcntl
import os
import resource
import termios
from collections.abc import Callable, Sequence
from typing import NoReturn

from offerd.runtime.supervisor import linux, procfs
from offerd.runtime.supervisor.plan import Plan

MAX_ERROR_BYTES = 4096
_FAILED = 127


def fork(become: Callable[[], object]) -> tuple[int, int]:
    """The child's PID, and a pipe that closes when it runs its program, or else says why it cannot."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        if pid := os.fork():
            return pid, reader
        _run_child(become, writer)
    except OSError:
        os.close(reader)
        raise
    finally:
        os.close(writer)


def _run_child(become: Callable[[], object], errors: int) -> NoReturn:
    try:
        become()
    except Exception as error:
        os.write(errors, describe(error).encode(errors="replace")[:MAX_ERROR_BYTES])
    finally:
        os._exit(_FAILED)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.strerror}: '{error.filename}'"
    return str(error)


def become_task(plan: Plan, stdio: Sequence[int], join_files: Sequence[str]) -> NoReturn:
    _detach(stdio)
    for file in join_files:
        procfs.write(file, 0)
    if plan.stdio and os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    if plan.mounts:
        linux.leave_mount_namespace()
    for mount in plan.mounts:
        linux.bind(*mount)
    with linux.opened(plan.sandbox) as sandbox:
        os.fchdir(sandbox)
    for kind, soft, hard in plan.rlimits:
        resource.setrlimit(kind, (soft, hard))
    if plan.user:
        uid, gid, groups = plan.user
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    _execute(plan.program, list(plan.argv), plan.environment)


def become_prelude(argv: list[str], environment: dict[str, str], stdio: Sequence[int]) -> NoReturn:
    _detach(stdio)
    _execute(argv[0], argv, environment)


def _detach(stdio: Sequence[int]) -> None:
    os.setsid()
    for number, descriptor in enumerate(stdio):
        os.dup2(descriptor, number)


def _execute(program: str, argv: list[str], environment: dict[str, str]) -> NoReturn:
    """As `os.execvpe`, at a fraction of its page faults."""
    cause = errno.ENOENT
    for directory in [""] if "/" in program else environment.get("PATH", os.defpath).split(":"):
        path = f"{directory}/{program}" if directory else program
        if "/" in program or os.access(path, os.F_OK):
            try:
                os.execve(path, argv, environment)
            except OSError as error:
                cause = error.errno or cause
    raise OSError(cause, os.strerror(cause), program)
