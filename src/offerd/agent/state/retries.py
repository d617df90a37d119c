"""Sending a status again and again, at Mesos's intervals, until it is acknowledged."""

from collections.abc import Callable

from offerd.model.services import Clock, Timer

FIRST_RETRY_SECONDS = 10.0
LAST_RETRY_SECONDS = 600.0
BUSY_SECONDS = 0.25


class Retry:
    __slots__ = ("_clock", "_send", "_timer")

    def __init__(self, clock: Clock, send: Callable[[], bool]) -> None:
        """Call `send` at once. If it returns False, the link had no room, and it is soon called again."""
        self._clock = clock
        self._send = send
        self._timer: Timer
        self._attempt(FIRST_RETRY_SECONDS)

    def cancel(self) -> None:
        self._timer.cancel()

    def repeat_in(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = self._clock.call_later(seconds, self._attempt, FIRST_RETRY_SECONDS)

    def _attempt(self, wait: float) -> None:
        if self._send():
            self._timer = self._clock.call_later(wait, self._attempt, min(2 * wait, LAST_RETRY_SECONDS))
        else:
            self._timer = self._clock.call_later(BUSY_SECONDS, self._attempt, wait)
