"""What a new process does before it runs its program, as a list of calls. `children` makes the process."""

import contextlib
import errno
import fcntl
import json
import os
import resource
import termios
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from offerd.runtime.supervisor.protocol import LaunchPlan
from offerd.runtime.supervisor.system import linux, procfs

FIRST_LINE_BYTES = 256

Calls: TypeAlias = list[tuple[Callable[..., object], tuple[Any, ...]]]


class Execution(NamedTuple):
    """Whatever a forked child touches is copied for it, so all this is worked out beforehand."""

    calls: Calls
    program: str
    paths: list[bytes]  # Where to look for the program.
    argv: list[bytes]
    environment: dict[bytes, bytes]

    def execute(self) -> NoReturn:
        cause, why = errno.ENOENT, ""
        for path in self.paths:
            if len(self.paths) == 1 or os.access(path, os.F_OK):
                try:
                    os.execve(path, self.argv, self.environment)
                except OSError as error:
                    if error.errno == errno.ENOEXEC and b"\0" not in _first_line(path):  # A script without `#!`.
                        os.execve("/bin/sh", [b"/bin/sh", path, *self.argv[1:]], self.environment)
                    cause = error.errno or cause
                    why = _missing_interpreter(path) if cause == errno.ENOENT and os.access(path, os.R_OK) else ""
        raise OSError(cause, os.strerror(cause) + why, self.program)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.strerror}: '{os.fsdecode(error.filename)}'"
    return str(error)


def of_task(plan: LaunchPlan, stdio: Sequence[int | str], join_files: Sequence[str], watch: int = 0) -> Execution:
    """The child joins its cgroups and makes its mounts before it gives up the agent's rights."""
    calls: Calls = [(join_cgroup, (os.fsencode(file),)) for file in join_files]
    calls += _detach(stdio)
    if watch:
        calls += [(linux.add_to_watch, (watch, number)) for number in (1, 2)]
    variables = _encoded(plan.environment)
    if plan.variables_file:
        calls.append((_add_variables, (variables, plan.variables_file)))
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
    calls.append((os.chdir, (os.fsencode(plan.sandbox[0]),)))
    calls += [(_change_directory, (os.fsencode(name),)) for name in plan.sandbox[1:]]
    calls += [(resource.setrlimit, (kind, (soft, hard))) for kind, soft, hard in plan.rlimits]
    if plan.user:
        uid, gid, groups = plan.user
        calls += [(os.setgroups, (groups,)), (os.setgid, (gid,)), (os.setuid, (uid,))]
    if plan.directory:
        calls.append((os.chdir, (plan.directory.encode(),)))
    return _execution(calls, plan.program, plan.argv, variables)


def of_provisioner(plan: LaunchPlan, stdio: Sequence[int | str]) -> Execution:
    assert plan.prelude
    return _execution(_detach(stdio), plan.prelude[0], plan.prelude, _encoded(plan.prelude_environment or {}))


def _detach(stdio: Sequence[int | str]) -> Calls:
    calls: Calls = [(os.setsid, ())]
    return calls + [(os.dup2 if isinstance(it, int) else write_to, (it, number)) for number, it in enumerate(stdio)]


def write_to(path: str, number: int) -> None:
    os.dup2(os.open(path, os.O_WRONLY), number)


def join_cgroup(file: bytes) -> None:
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


def _execution(calls: Calls, program: str, argv: Sequence[str], variables: dict[bytes, bytes]) -> Execution:
    directories = [b""] if "/" in program else variables.get(b"PATH", os.defpath.encode()).split(b":")
    paths = [b"%b/%b" % (directory, program.encode()) if directory else program.encode() for directory in directories]
    return Execution(calls, program, paths, [word.encode() for word in argv], variables)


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
