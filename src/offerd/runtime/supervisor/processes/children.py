"""Makes the process for an `Execution`. The supervisor never waits for it, since a cgroup or a disk can stall it.

A child makes its calls, and says on its channel that it is `READY`. It runs its program only once it is released, so
that none runs unrecorded, and it exits if the supervisor dies first. The channel closes as the program begins. Any
other message says that the child has failed.
"""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import struct
from collections.abc import Callable

from offerd.runtime.supervisor.processes import spawning
from offerd.runtime.supervisor.processes.spawning import Execution
from offerd.runtime.supervisor.system import cloning, linux, procfs
from offerd.runtime.supervisor.system.cloning import CCall, SystemCall

READY = bytes(4)  # How that message begins: an `errno` of 0.
MAX_MESSAGE_BYTES = 4096
_RELEASED, _DISMISSED = b"y", b"\0"  # To a cloned child, the second is an empty path.
_FAILED = 127
_STAT_BYTES = 144
_PATH_BYTES = 4096
_MOST_PATHS = (MAX_MESSAGE_BYTES - len(READY)) // _STAT_BYTES

# The calls that a cloned child can make. It cannot learn a result, so it frees the descriptor that `open` will return.
# It joins cgroups before it has its stderr.
_C_CALLS: dict[Callable[..., object], Callable[..., list[CCall]]] = {
    spawning.join_cgroup: lambda file: [*_open_as(2, file), (SystemCall.WRITE, 2, b"0", 1)],
    spawning.write_to: lambda path, number: _open_as(number, os.fsencode(path)),
    os.dup2: lambda source, number: [(SystemCall.DUP2, source, number)] * (source != number),
    linux.add_to_watch: lambda watch, it: [(SystemCall.EPOLL_CTL, watch, linux.EPOLL_ADD, it, linux.NO_EPOLL_EVENTS)],
    os.setsid: lambda: [(SystemCall.SETSID,)],
    os.chdir: lambda path: [(SystemCall.CHDIR, path)],
    resource.setrlimit: lambda kind, limits: [(SystemCall.SETRLIMIT, kind, struct.pack("qq", *limits))],
    os.setgroups: lambda groups: [(SystemCall.SETGROUPS, len(groups), struct.pack(f"{len(groups)}I", *groups))],
    os.setgid: lambda gid: [(SystemCall.SETGID, gid)],
    os.setuid: lambda uid: [(SystemCall.SETUID, uid)],
}


class Child:
    """A forked child. It can make any call, and says in words why it failed."""

    def __init__(self, execution: Execution) -> None:
        """Raises `OSError`."""
        self.channel, its_end = (end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET))
        try:
            os.set_blocking(self.channel, False)
            self.pid = self._start(execution, its_end)
        except BaseException:
            os.close(self.channel)
            raise
        finally:
            os.close(its_end)

    def receive(self) -> bytes | None:
        """The next message, if there is one. It is empty once the channel has closed."""
        try:
            return os.read(self.channel, MAX_MESSAGE_BYTES)
        except BlockingIOError:
            return None
        except ConnectionError:
            return b""

    def release(self, ready: bytes) -> None:
        self._send(self._answer(ready))

    def dismiss(self) -> None:
        """Make the child exit, if it waits."""
        self._send(_DISMISSED)

    def close(self) -> None:
        """The channel must have closed at the child's end."""
        os.close(self.channel)

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # It has exited.
            os.write(self.channel, message)

    def _answer(self, ready: bytes) -> bytes:
        return _RELEASED

    def _start(self, execution: Execution, channel: int) -> int:
        if pid := os.fork():
            return pid
        try:
            os.close(self.channel)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            for function, arguments in execution.calls:
                function(*arguments)
            os.write(channel, READY)
            if os.read(channel, len(_RELEASED)) == _RELEASED:
                execution.execute()
        except Exception as error:
            os.write(channel, spawning.describe(error).encode(errors="replace")[:MAX_MESSAGE_BYTES])
        finally:
            os._exit(_FAILED)


class ClonedChild(Child):
    """A child that shares the supervisor's memory. If it fails, a forked one must try again, and say why.

    It sends the `stat` of each place where its program may be, and is answered with the path to run.
    """

    def close(self) -> None:
        super().close()
        self._clone.free()

    def _answer(self, ready: bytes) -> bytes:
        before = (len(ready) - len(ready.lstrip(b"\0")) - len(READY)) // _STAT_BYTES
        return self._paths[min(before, len(self._paths) - 1)]

    def _start(self, execution: Execution, channel: int) -> int:
        self._clone, self._paths = cloning.Clone(), execution.paths
        searched = execution.paths[:-1]
        ready = ctypes.create_string_buffer(len(READY) + _STAT_BYTES * len(searched))
        first_stat, path = ctypes.addressof(ready) + len(READY), ctypes.create_string_buffer(_PATH_BYTES + 1)
        environment = [b"%b=%b" % variable for variable in execution.environment.items()]
        return self._clone.start(
            [
                (SystemCall.CLOSE, self.channel),
                *(it for function, arguments in execution.calls for it in _C_CALLS[function](*arguments)),
                (ctypes.memmove, ready, self._clone.errno, len(READY)),
                *((SystemCall.STAT, it, first_stat + _STAT_BYTES * number) for number, it in enumerate(searched)),
                (SystemCall.WRITE, channel, ready, len(ready)),
                (SystemCall.READ, channel, path, _PATH_BYTES),  # Without an answer the path stays empty.
                (SystemCall.EXECVE, path, cloning.strings(execution.argv), cloning.strings(environment)),
                (SystemCall.WRITE, channel, self._clone.errno, len(READY)),
                (SystemCall.EXIT, _FAILED),
            ]
        )


def clone_or_fork(execution: Execution) -> Child:
    if can_clone(execution):
        with contextlib.suppress(OSError, struct.error):  # An emulator such as QEMU's refuses to clone.
            return ClonedChild(execution)
    return Child(execution)


def can_clone(execution: Execution) -> bool:
    """A C string ends at its first NUL, so an execution that has one is left to a fork, which refuses it."""
    functions, names = {function for function, _ in execution.calls}, b"".join(execution.environment)
    texts = b"".join([names, *execution.environment.values(), *execution.argv, *execution.paths])
    return (
        cloning.IS_AVAILABLE
        and functions <= _C_CALLS.keys()
        and len(execution.paths) <= _MOST_PATHS
        and not (b"\0" in texts or b"=" in names or b"" in execution.environment)
        and all(execution.paths)
        and bool(execution.argv and execution.argv[0])
        # With this setting, the user could trace the child, and so write to the supervisor's memory.
        and not (os.setuid in functions and procfs.number("/proc/sys/fs/suid_dumpable") == 1)
    )


def _open_as(number: int, path: bytes) -> list[CCall]:
    return [(SystemCall.CLOSE, number), (SystemCall.OPEN, path, os.O_WRONLY)]
