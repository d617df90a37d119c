"""A minimal event loop. `asyncio` would double the supervisor's memory, and with it the cost of every fork."""

import contextlib
import heapq
import itertools
import os
import select
import signal
import time
from collections.abc import Callable

from offerd.runtime.supervisor.system import linux

LONGEST_WAIT_SECONDS = 3600.0


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class EventLoop:
    def __init__(self) -> None:
        self._poller = select.epoll()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()

    def watch(self, descriptor: int, callback: Callable[[], object], *, writing: bool = False) -> None:
        """The callback must not block: it may be called for a closed descriptor that had the same number."""
        register = self._poller.modify if descriptor in self._callbacks else self._poller.register
        register(descriptor, select.EPOLLIN | select.EPOLLOUT * writing)
        self._callbacks[descriptor] = callback

    def unwatch(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def watch_signals(self, callback: Callable[[], object]) -> None:
        """Call back after any signal that has a handler."""

        def on_signals() -> None:
            with contextlib.suppress(BlockingIOError):
                os.read(reader, select.PIPE_BUF)
            callback()

        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.watch(reader, on_signals)

    def watch_sigterm(self, callback: Callable[[int], object]) -> None:
        """The callback gets the sender's PID."""
        descriptor = linux.signal_descriptor(signal.SIGTERM)
        self.watch(descriptor, lambda: (sender := linux.read_sender(descriptor)) and callback(sender))

    def close(self) -> None:
        """After a fork, this leaves the loop of the other process as it is."""
        signal.set_wakeup_fd(-1)
        self._poller.close()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), timer := Timer(callback)))
        return timer

    def turn(self) -> None:
        while self._timers and not self._timers[0][2].callback:
            heapq.heappop(self._timers)
        wait = self._timers[0][0] - time.monotonic() if self._timers else LONGEST_WAIT_SECONDS
        for descriptor, _ in self._poller.poll(min(max(0, wait), LONGEST_WAIT_SECONDS)):
            if callback := self._callbacks.get(descriptor):
                callback()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            if callback := heapq.heappop(self._timers)[2].callback:
                callback()


def log_line(text: str) -> None:
    """Write to the supervisor's log, if its disk allows."""
    with contextlib.suppress(OSError):
        os.write(2, f"{time.strftime('%F %T')} {text}\n".encode(errors="replace"))
