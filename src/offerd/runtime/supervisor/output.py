"""A process's standard streams: log files that it writes by itself, pipes that are copied to rotated ones, or paths."""

import contextlib
import os
from itertools import pairwise

from offerd.runtime.supervisor.linux import opened
from offerd.runtime.supervisor.loop import Loop
from offerd.runtime.supervisor.plan import Plan

CHUNK_BYTES = 1 << 16
MAX_PIPE_BYTES = 1 << 20  # What a task can make its pipe hold.
STDIN = 0  # The supervisor's own is /dev/null.


class Streams:
    __slots__ = ("_logs", "descriptors")

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        self._logs: list[RotatedLog] = []

    def open(self, plan: Plan, loop: Loop) -> None:
        with opened(plan.sandbox, os.O_DIRECTORY) as sandbox:
            if plan.stdio:
                for number, path in enumerate(plan.stdio):
                    self.descriptors.append(_open_stream(path, os.O_WRONLY if number else os.O_RDONLY))
                    if path != os.devnull:  # Or its user could not open /dev/stderr.
                        _give(self.descriptors[-1], plan)
            else:
                self.descriptors.append(os.dup(STDIN))
                self._open_log(plan, loop, sandbox, "stdout")
                self._open_log(plan, loop, sandbox, "stderr")
            _give(sandbox, plan)

    def _open_log(self, plan: Plan, loop: Loop, sandbox: int, name: str) -> None:
        try:
            self.descriptors.append(_new_log(sandbox, name, plan))
        except FileExistsError:  # A container of the same name has run in this sandbox.
            os.rename(name, f"{name}.previous", src_dir_fd=sandbox, dst_dir_fd=sandbox)
            self.descriptors.append(_new_log(sandbox, name, plan))
        if plan.rotation:
            reader, writer = os.pipe()
            self._logs.append(RotatedLog(loop, plan, name, reader, self.descriptors[-1]))
            self.descriptors[-1] = _give(writer, plan)

    def let_go(self) -> None:
        """The process has its own copies."""
        while self.descriptors:
            os.close(self.descriptors.pop())

    def close(self) -> None:
        self.let_go()
        while self._logs:
            self._logs.pop().close()


class RotatedLog:
    def __init__(self, loop: Loop, plan: Plan, name: str, pipe: int, file: int) -> None:
        assert plan.rotation
        self._loop, self._name, self._pipe, self._file = loop, name, pipe, file
        self._plan = Plan("", "", [], {}, plan.sandbox, 0, plan.user)  # The rest need not be kept in memory.
        self._max_bytes, self._kept = plan.rotation
        self._size = 0
        self._is_open = True
        os.set_blocking(pipe, False)
        loop.watch(pipe, self._copy)

    def close(self) -> None:
        left = MAX_PIPE_BYTES
        while self._is_open and left > 0 and (copied := self._copy()):
            left -= copied
        self._stop()

    def _copy(self) -> int:
        try:
            data = os.read(self._pipe, min(CHUNK_BYTES, self._max_bytes))
        except BlockingIOError:
            return 0
        if not data:
            self._stop()
            return 0
        if self._size + len(data) > self._max_bytes:
            with contextlib.suppress(OSError):  # The task may have removed its sandbox. The old file serves on.
                self._rotate()
        with contextlib.suppress(OSError):  # A full disk loses output, and must not stop the other tasks.
            self._size += os.write(self._file, data)
        return len(data)

    def _rotate(self) -> None:
        names = [self._name, *(f"{self._name}.{age}" for age in range(1, self._kept + 1))]
        with opened(self._plan.sandbox, os.O_DIRECTORY) as sandbox:
            for newer, older in reversed(list(pairwise(names))):
                with contextlib.suppress(FileNotFoundError):
                    os.rename(newer, older, src_dir_fd=sandbox, dst_dir_fd=sandbox)
            full, self._file, self._size = self._file, _new_log(sandbox, self._name, self._plan), 0
        os.close(full)

    def _stop(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.unwatch(self._pipe)
            os.close(self._pipe)
            os.close(self._file)


def _new_log(sandbox: int, name: str, plan: Plan) -> int:
    return _give(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644, dir_fd=sandbox), plan)


def _give(descriptor: int, plan: Plan) -> int:
    if plan.user:
        os.fchown(descriptor, plan.user[0], plan.user[1])
    return descriptor


def _open_stream(path: str, mode: int) -> int:
    # Opening a pipe would otherwise wait for its other end.
    descriptor = os.open(path, mode | os.O_NONBLOCK | os.O_NOCTTY)
    if os.isatty(descriptor):  # Programs read and write a terminal through any of the three.
        os.close(descriptor)
        return os.open(path, os.O_RDWR | os.O_NOCTTY)
    os.set_blocking(descriptor, True)
    return descriptor
