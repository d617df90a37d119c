"""Starts a process that shares this one's memory until it runs a program, as `posix_spawn` does.

A fork of Python costs several times as much as a small program's whole run. But `posix_spawn` cannot join a cgroup or
set limits, and blocks its caller for as long as the program's disk does. A child that shares memory cannot run Python,
so it is given a list of C calls. Each is a context of `makecontext` that leads on to the next, whether or not it fails.

This needs glibc on x86-64.
"""

import ctypes
import os
import signal
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, TypeAlias

_CLONE_VM, _CLONE_SETTLS = 0x100, 0x80000
_CONTEXT_BYTES = 1024  # At least a `ucontext_t`.
_LINK_AND_STACK = struct.Struct("=8xQQ8xQ")  # `uc_link`, and the start and size in `uc_stack`.
_MASK_OFFSET = 296  # Of `uc_sigmask`.
_STACK_BYTES = 24 << 10  # A signal handler may run on it.
_FRAME_BYTES = 64  # What `makecontext` puts on a stack.
_THREAD_HEADER = struct.Struct("=QQQ")  # At a thread's pointer: that pointer, its table of libraries, and it again.
_THREAD_BYTES = 4096
_MOST_ARGUMENTS = 5

# A system call's number or a C function, and its arguments: numbers, bytes or `ctypes` arrays.
CCall: TypeAlias = tuple[Any, ...]

_libc = ctypes.PyDLL(None, use_errno=True)
IS_AVAILABLE = os.uname().machine == "x86_64" and struct.calcsize("P") == 8 and hasattr(_libc, "gnu_get_libc_version")


class SystemCall(IntEnum):
    READ = 0
    WRITE = 1
    OPEN = 2
    CLOSE = 3
    STAT = 4
    DUP2 = 33
    EXECVE = 59
    EXIT = 60
    CHDIR = 80
    SETUID = 105
    SETGID = 106
    SETSID = 112
    SETGROUPS = 116
    SETRLIMIT = 160
    EPOLL_CTL = 233


if IS_AVAILABLE:
    _errno_location = _libc["__errno_location"]
    _libc.pthread_self.restype = _errno_location.restype = ctypes.c_void_p
    _libc.makecontext.argtypes = [ctypes.c_void_p] * (3 + _MOST_ARGUMENTS)
    _libc.clone.argtypes = [ctypes.c_void_p] * 6
    _libc.getcontext(_template := ctypes.create_string_buffer(_CONTEXT_BYTES))
    struct.pack_into("Q", _template, _MASK_OFFSET, 0)


class Clone:
    """The memory in which one child runs. It is kept until `free`, also if the interpreter drops this object."""

    def __init__(self) -> None:
        """The child gets thread-local storage of its own, so that its failures do not change this thread's `errno`."""
        own = _libc.pthread_self()
        below = own - _errno_location()
        self._storage = ctypes.create_string_buffer(below + _THREAD_BYTES)
        self.errno = ctypes.addressof(self._storage)  # The address of the child's. No call that succeeds resets it.
        self._thread = self.errno + below
        libraries = _THREAD_HEADER.unpack(ctypes.string_at(own, _THREAD_HEADER.size))[1]
        _THREAD_HEADER.pack_into(self._storage, below, self._thread, libraries, self._thread)

    def start(self, calls: Sequence[CCall]) -> int:
        """Returns the PID of a child that makes the calls, with no signal blocked. The last call must not return."""
        size = len(calls) * _CONTEXT_BYTES
        memory = (ctypes.c_char * (size + _STACK_BYTES + len(calls) * _FRAME_BYTES))()
        ctypes.memmove(memory, _template.raw * len(calls), size)
        first = ctypes.addressof(memory)
        for number, call in enumerate(calls):
            # Each stack ends a little above the last, so that a call overwrites only the frames of finished ones.
            offset, stack_bytes = number * _CONTEXT_BYTES, _STACK_BYTES + (number + 1) * _FRAME_BYTES
            _LINK_AND_STACK.pack_into(memory, offset, first + offset + _CONTEXT_BYTES, first + size, stack_bytes)
            function, *arguments = (_libc.syscall, *call) if isinstance(call[0], int) else call
            _libc.makecontext(first + offset, function, _MOST_ARGUMENTS, *(*arguments, 0, 0, 0, 0)[:_MOST_ARGUMENTS])
        flags = _CLONE_VM | _CLONE_SETTLS | signal.SIGCHLD
        pid: int = _libc.clone(_libc.setcontext, first + size + _STACK_BYTES, flags, first, None, self._thread)
        if pid < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        self._in_use = calls, memory
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return pid

    def free(self) -> None:
        """The child must have run its program, or exited."""
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))


def strings(items: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    """An array such as `argv`."""
    return (ctypes.c_char_p * (len(items) + 1))(*items)
