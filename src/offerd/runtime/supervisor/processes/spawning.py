"""From a fork to the task's program. The supervisor does not wait for this, since a cgroup or a disk can stall it.

Whatever a forked child touches is copied for it, so it only makes a list of calls that was worked out beforehand.
"""

import contextlib
import errno
import fcntl
import json
import os
import resource
import signal
import termios
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from offerd.runtime.supervisor.processes import journal
from offerd.runtime.supervisor.protocol import LaunchPlan
from offerd.runtime.supervisor.system import linux, procfs

MAX_ERROR_BYTES = 4096
FIRST_LINE_BYTES = 256
_FAILED = 127
_PASS, _EXIT = b"y", b"n"

Calls: TypeAlias = list[tuple[Callable[..., object], tuple[Any, ...]]]


class JournalBarrier:
    """Holds forked processes back until they are in the journal, so that none runs unrecorded."""

    def __init__(self, journal_path: Path) -> None:
        self._reader, self._writer = os.pipe()
        self._journal_path = journal_path

    def calls(self, key: str) -> Calls:
        return [(os.close, (self._writer,)), (self._wait, (key,))]

    def release(self, processes: int, *, are_recorded: bool) -> None:
        os.write(self._writer, (_PASS if are_recorded else _EXIT) * processes)
        os.close(self._reader)
        os.close(self._writer)

    def _wait(self, key: str) -> None:
        answer = os.read(self._reader, 1)
        if answer != _PASS and (answer or not self._is_recorded(key)):
            os._exit(1)

    def _is_recorded(self, key: str) -> bool:
        """The supervisor has died without an answer, and the next one goes by the journal."""
        record = journal.read(self._journal_path).get(key, {})
        return (record.get("leader"), record.get("birth")) == (os.getpid(), procfs.birth(os.getpid()))


def fork(calls: Calls) -> tuple[int, int] | OSError:
    """Returns the child's PID, and a pipe that closes when the child runs its program or else says why it cannot."""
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
        for function, arguments in calls:
            function(*arguments)
    except Exception as error:
        os.write(pipe[1], describe(error).encode(errors="replace")[:MAX_ERROR_BYTES])
    finally:
        os._exit(_FAILED)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.strerror}: '{os.fsdecode(error.filename)}'"
    return str(error)


def task_calls(plan: LaunchPlan, stdio: Sequence[int | str], join_files: Sequence[str]) -> Calls:
    """The child joins its cgroups and makes its mounts before it gives up the agent's rights."""
    calls, variables = _detach(stdio), _encoded(plan.environment)
    if plan.variables_file:
        calls.append((_add_variables, (variables, plan.variables_file)))
    calls += [(_join_cgroup, (os.fsencode(file),)) for file in join_files]
    if score := (plan.parent_limits or plan.limits or {}).get("oom_score"):
        calls.append((_raise_oom_score, (score,)))
    if plan.stdio and os.isatty(int(stdio[0])):
        calls.append((fcntl.ioctl, (0, termios.TIOCSCTTY, 0)))
    if plan.network:
        calls += [(linux.join_network_namespace, (plan.network[0],)), (linux.take_hostname, (plan.network[1],))]
    if plan.mounts:
        calls += [(linux.leave_mount_namespace, ()), *((linux.bind, (*mount, plan.user)) for mount in plan.mounts)]
    if plan.no_new_privileges:
        calls.append((linux.forbid_new_privileges, ()))
    calls += [(_change_directory, (os.fsencode(name),)) for name in plan.sandbox]
    calls += [(resource.setrlimit, (kind, (soft, hard))) for kind, soft, hard in plan.rlimits]
    if plan.user:
        uid, gid, groups = plan.user
        calls += [(os.setgroups, (groups,)), (os.setgid, (gid,)), (os.setuid, (uid,))]
    return calls + _execution(plan.program, plan.argv, variables)


def provisioner_calls(plan: LaunchPlan, stdio: Sequence[int | str]) -> Calls:
    assert plan.prelude
    return _detach(stdio) + _execution(plan.prelude[0], plan.prelude, _encoded(plan.prelude_environment or {}))


def _detach(stdio: Sequence[int | str]) -> Calls:
    calls: Calls = [(os.setsid, ()), (signal.pthread_sigmask, (signal.SIG_SETMASK, ()))]
    return calls + [(os.dup2 if isinstance(it, int) else _write_to, (it, number)) for number, it in enumerate(stdio)]


def _write_to(path: str, number: int) -> None:
    os.dup2(os.open(path, os.O_WRONLY), number)


def _join_cgroup(file: bytes) -> None:
    os.write(os.open(file, os.O_WRONLY), b"0")


def _raise_oom_score(score: int) -> None:
    with contextlib.suppress(PermissionError):  # The score is higher already.
        procfs.write("/proc/self/oom_score_adj", score)


def _change_directory(name: bytes) -> None:
    os.fchdir(os.open(name, os.O_PATH | os.O_NOFOLLOW))


def _encoded(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {name.encode(): value.encode() for name, value in environment.items()}


def _add_variables(variables: dict[bytes, bytes], path: str) -> None:
    with open(path, "rb") as file:
        variables |= _encoded(json.load(file))


def _execution(program: str, argv: Sequence[str], variables: dict[bytes, bytes]) -> Calls:
    directories = [b""] if "/" in program else variables.get(b"PATH", os.defpath.encode()).split(b":")
    paths = [b"%b/%b" % (directory, program.encode()) if directory else program.encode() for directory in directories]
    return [(_execute, (program, paths, [word.encode() for word in argv], variables))]


def _execute(program: str, paths: list[bytes], argv: list[bytes], environment: dict[bytes, bytes]) -> NoReturn:
    cause, why = errno.ENOENT, ""
    for path in paths:
        if len(paths) == 1 or os.access(path, os.F_OK):
            try:
                os.execve(path, argv, environment)
            except OSError as error:
                if error.errno == errno.ENOEXEC and b"\0" not in _first_line(path):  # A script without `#!`.
                    os.execve("/bin/sh", [b"/bin/sh", path, *argv[1:]], environment)
                cause = error.errno or cause
                why = _missing_interpreter(path) if cause == errno.ENOENT and os.access(path, os.R_OK) else ""
    raise OSError(cause, os.strerror(cause) + why, program)


def _first_line(program: bytes) -> bytes:
    return os.read(os.open(program, os.O_RDONLY), FIRST_LINE_BYTES).partition(b"\n")[0]


def _missing_interpreter(program: bytes) -> str:
    """The kernel says the same of a missing interpreter as of a missing program."""
    line = _first_line(program)
    if not line.startswith(b"#!"):
        return " for the loader of this program, which may be built for another system"
    if line.endswith(b"\r"):
        return " for the interpreter of this script, which has Windows line ends. Save it with LF"
    return f" for the interpreter {line[2:].strip().decode(errors='replace')} of this script"
