"""The reaper's copying of pipes into logs.

One thread serves all pipes in turn. A disk can hold the thread up, and so can a task, which locks its pipe while it
waits in `splice`. Another thread then starts, so that the other pipes do not wait.
"""

import _thread  # Importing `threading` would make every fork of the supervisor run its hooks.
import contextlib
import errno
import fcntl
import os
import select
import sys
import termios
import time
from collections import deque
from collections.abc import Callable

from offerd.runtime.supervisor.output import logfiles
from offerd.runtime.supervisor.output.logfiles import LogSpec
from offerd.runtime.supervisor.output.pipes import STREAMS, CapturedOutput
from offerd.runtime.supervisor.system.loop import EventLoop, log_line

STALL_SECONDS = 0.02
PAUSE_SECONDS = 0.05  # How long a pipe rests if its log has failed, or its disk is nearly full.
LARGE_BYTES = 32 << 10
LOW_SHARE, LOW_BYTES = 0.05, 256 << 20  # A disk with less than both free is nearly full.
STACK_BYTES = 256 << 10


class _Pipe:
    __slots__ = ("capture", "descriptor", "flushed_key", "is_busy", "is_dropped", "stream")

    def __init__(self, stream: str, descriptor: int, capture: CapturedOutput) -> None:
        self.stream, self.descriptor, self.capture = stream, descriptor, capture
        self.is_busy = self.is_dropped = False
        self.flushed_key = ""  # The process whose end waits for the next copy.


class Copier:
    def __init__(self, loop: EventLoop, send: Callable[..., None]) -> None:
        self._loop, self._send = loop, send
        self._poller = select.epoll()
        self._lock = _thread.allocate_lock()  # Guards the attributes below, and the flags of the pipes.
        self._by_name: dict[str, list[_Pipe]] = {}
        self._by_descriptor: dict[int, _Pipe] = {}
        self._paused: deque[tuple[float, _Pipe]] = deque()
        self._idle_threads = 0
        self._last_turn = 0.0
        _thread.stack_size(STACK_BYTES)
        self._check_progress()

    def add(self, name: str, capture: CapturedOutput) -> None:
        pipes = [_Pipe(stream, it, capture) for stream, it in zip(STREAMS, capture.pipes, strict=True)]
        with self._lock:
            self._by_name[name] = pipes
            for pipe in pipes:
                self._by_descriptor[pipe.descriptor] = pipe
                self._poller.register(pipe.descriptor, select.EPOLLIN | select.EPOLLONESHOT)

    def flush(self, name: str, key: str) -> None:
        with self._lock:
            for pipe in self._by_name.get(name, ()):
                pipe.flushed_key = key
                self._arm(pipe)

    def drop(self, name: str) -> None:
        with self._lock:
            for pipe in self._by_name.pop(name, ()):
                pipe.is_dropped = True
                del self._by_descriptor[pipe.descriptor]
                self._poller.unregister(pipe.descriptor)
                if not pipe.is_busy:
                    pipe.capture.close(pipe.descriptor)

    def retry(self) -> None:
        with self._lock:
            while self._paused and self._paused[0][0] <= time.monotonic():
                self._arm(self._paused.popleft()[1])

    def close_in_fork(self) -> None:
        self._poller.close()

    def _arm(self, pipe: _Pipe) -> None:
        if not (pipe.is_busy or pipe.is_dropped):
            # A pipe that is empty can be written, so with both events it is certain to get a turn.
            events = select.EPOLLIN | select.EPOLLOUT * bool(pipe.flushed_key)
            self._poller.modify(pipe.descriptor, events | select.EPOLLONESHOT)

    def _on_backlog(self) -> None:
        self._loop.unwatch(self._poller.fileno())
        self._loop.call_later(STALL_SECONDS, self._check_progress)

    def _check_progress(self) -> None:
        self._loop.watch(self._poller.fileno(), self._on_backlog)
        with self._lock:
            if self._idle_threads or time.monotonic() - self._last_turn < STALL_SECONDS:
                return
            try:
                _thread.start_new_thread(self._work, ())
                self._idle_threads += 1
            except RuntimeError as error:
                log_line(f"Cannot start a thread to copy output: {error}")

    def _work(self) -> None:
        while True:
            pipe, flushed_key = self._take_turn()
            must_pause = self._serve(pipe, flushed_key)
            with self._lock:
                pipe.is_busy = False
                if pipe.is_dropped:
                    pipe.capture.close(pipe.descriptor)
                elif must_pause:
                    self._paused.append((time.monotonic() + PAUSE_SECONDS, pipe))
                else:
                    self._arm(pipe)
                if self._idle_threads and not must_pause:
                    return
                self._idle_threads += 1

    def _serve(self, pipe: _Pipe, flushed_key: str) -> bool:
        """Returns whether the pipe should rest. It keeps its destination for as long as it holds bytes."""
        must_pause = False
        if held := int.from_bytes(fcntl.ioctl(pipe.descriptor, termios.FIONREAD, bytes(4)), sys.byteorder):
            key, logs = pipe.capture.destination()
            try:
                must_pause = _copy(pipe, held, logs)
            except OSError as error:  # What was not written is still in the pipe, which holds the task back.
                self._send("failed", key, error.errno, f"Cannot write its {pipe.stream}: {error.strerror}")
                return True
        if flushed_key:
            self._send("flushed", flushed_key, pipe.stream)
        return must_pause

    def _take_turn(self) -> tuple[_Pipe, str]:
        while True:
            if self._paused:
                self.retry()
            for descriptor, _ in self._poller.poll(PAUSE_SECONDS if self._paused else None, 1):
                with self._lock:
                    if (pipe := self._by_descriptor.get(descriptor)) and not pipe.is_busy:
                        self._idle_threads -= 1
                        self._last_turn = time.monotonic()
                        flushed_key, pipe.flushed_key, pipe.is_busy = pipe.flushed_key, "", True
                        return pipe, flushed_key


def _copy(pipe: _Pipe, held: int, logs: LogSpec) -> bool:
    """Moves what the pipe holds. Returns whether its writer should be slowed, to leave room for other tasks' files.

    `splice` takes from the pipe exactly what it has written, so neither an error nor SIGKILL loses or repeats a byte.
    """
    left, is_low = held, False
    while left:
        count = min(left, logs.rotation[0]) if logs.rotation else left
        log, size = logfiles.open_for(count, logs, pipe.stream)
        try:
            left -= _move(pipe.descriptor, log, count, size)
            is_low = held >= LARGE_BYTES and _is_nearly_full(os.fstatvfs(log))
        except BlockingIOError:  # The task has read its own output.
            break
        finally:
            os.close(log)
    return is_low


def _move(pipe: int, log: int, count: int, offset: int) -> int:
    try:
        return os.splice(pipe, log, count, offset_dst=offset, flags=os.SPLICE_F_NONBLOCK)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    data = os.read(pipe, count)  # Not every file system can splice.
    with contextlib.suppress(OSError):
        if os.pwrite(log, data, offset) == len(data):
            return len(data)
    raise OSError(errno.EIO, "a write failed, and its bytes are lost")


def _is_nearly_full(disk: os.statvfs_result) -> bool:
    return disk.f_bavail < disk.f_blocks * LOW_SHARE and disk.f_bavail * disk.f_frsize < LOW_BYTES
