"""From a fork to the task's program. The supervisor does not wait for this, since a cgroup or a disk can stall it.

Whatever a forked child touches is copied for it, so its steps are worked out beforehand, and are mostly system calls.
"""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import termios
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from offerd.runtime.supervisor.protocol import Plan
from offerd.runtime.supervisor.system import linux, procfs

MAX_ERROR_BYTES = 4096
FIRST_LINE_BYTES = 256
_FAILED = 127

Steps: TypeAlias = list[tuple[Callable[..., object], tuple[Any, ...]]]


def fork(steps: Steps) -> tuple[int, int] | OSError:
    """The child's PID, and a pipe that closes when it runs its program, or else says why it cannot."""
    pipe: tuple[int, ...] = ()
    try:
        pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        pid = os.fork()
    except OSError as error:
        for descriptor in pipe:
            os.close(descriptor)
        return error
    if pid:
        os.close(pipe[1])
        return pid, pipe[0]
    try:
        for step, arguments in steps:
            step(*arguments)
    except Exception as error:
        os.write(pipe[1], describe(error).encode(errors="replace")[:MAX_ERROR_BYTES])
    finally:
        os._exit(_FAILED)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.strerror}: '{os.fsdecode(error.filename)}'"
    return str(error)


def task(plan: Plan, stdio: Sequence[int | str], join_files: Sequence[str]) -> Steps:
    steps = _detach(stdio)
    steps += [(_join, (os.fsencode(file),)) for file in join_files]
    if score := (plan.parent_limits or plan.limits or {}).get("oom_score"):
        steps.append((_raise_oom_score, (score,)))
    if plan.stdio and os.isatty(int(stdio[0])):
        steps.append((fcntl.ioctl, (0, termios.TIOCSCTTY, 0)))
    if plan.mounts:
        steps += [(linux.leave_mount_namespace, ()), *((linux.bind, (*mount, plan.user)) for mount in plan.mounts)]
    if plan.no_new_privileges:
        steps.append((linux.forbid_new_privileges, ()))
    steps += [(_enter, (os.fsencode(name),)) for name in plan.sandbox]
    steps += [(resource.setrlimit, (kind, (soft, hard))) for kind, soft, hard in plan.rlimits]
    if plan.user:
        uid, gid, groups = plan.user
        steps += [(os.setgroups, (groups,)), (os.setgid, (gid,)), (os.setuid, (uid,))]
    return steps + _execution(plan.program, plan.argv, plan.environment)


def prelude(argv: Sequence[str], environment: Mapping[str, str], stdio: Sequence[int | str]) -> Steps:
    return _detach(stdio) + _execution(argv[0], argv, environment)


def _detach(stdio: Sequence[int | str]) -> Steps:
    steps: Steps = [(os.setsid, ()), (signal.pthread_sigmask, (signal.SIG_SETMASK, ()))]
    return steps + [(os.dup2 if isinstance(it, int) else _write_to, (it, number)) for number, it in enumerate(stdio)]


def _write_to(path: str, number: int) -> None:
    os.dup2(os.open(path, os.O_WRONLY), number)


def _join(file: bytes) -> None:
    os.write(os.open(file, os.O_WRONLY), b"0")


def _raise_oom_score(score: int) -> None:
    with contextlib.suppress(PermissionError):  # It is higher already.
        procfs.write("/proc/self/oom_score_adj", score)


def _enter(name: bytes) -> None:
    os.fchdir(os.open(name, os.O_PATH | os.O_NOFOLLOW))


def _execution(program: str, argv: Sequence[str], environment: Mapping[str, str]) -> Steps:
    directories = [""] if "/" in program else environment.get("PATH", os.defpath).split(":")
    paths = [(f"{directory}/{program}" if directory else program).encode() for directory in directories]
    variables = {name.encode(): value.encode() for name, value in environment.items()}
    return [(_execute, (program, paths, [word.encode() for word in argv], variables))]


def _execute(program: str, paths: list[bytes], argv: list[bytes], environment: dict[bytes, bytes]) -> NoReturn:
    cause, why = errno.ENOENT, ""
    for path in paths:
        if len(paths) == 1 or os.access(path, os.F_OK):
            try:
                os.execve(path, argv, environment)
            except OSError as error:
                cause = error.errno or cause
                why = _lack_of(path) if cause == errno.ENOENT and os.access(path, os.R_OK) else ""
    raise OSError(cause, os.strerror(cause) + why, program)


def _lack_of(program: bytes) -> str:
    """The kernel says the same of a missing interpreter as of a missing program."""
    line = os.read(os.open(program, os.O_RDONLY), FIRST_LINE_BYTES).partition(b"\n")[0]
    if not line.startswith(b"#!"):
        return " for the loader of this program, which may be built for another system"
    if line.endswith(b"\r"):
        return " for the interpreter of this script, which has Windows line ends. Save it with LF"
    return f" for the interpreter {line[2:].strip().decode(errors='replace')} of this script"
