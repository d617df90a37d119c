"""The one way to pause long work, so that it does not hold up the event loop.

Long work is a generator that yields None wherever it may be paused. The work between two such yields is a *step*.
A `Slice` runs as many steps as fit in its budget, and whoever owns the job runs another slice in a later turn of the
loop. Anything may change between two steps. A step that yields a number ends its slice, and asks for the next to wait
that many seconds.
"""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Steps: TypeAlias = Generator[float | None, None, T]  # Long work that returns a `T`.
Job: TypeAlias = Iterator[float | None]  # Long work without a result.
Pieces: TypeAlias = Iterator[bytes | float | None]  # Long work that also yields the bytes of a response.

PAUSE = 0.0  # Ends the slice, and asks for no wait.
LIGHT_ITEMS_PER_STEP = 16


class Slice:
    """A budget of time and of steps, which one job or several may use up."""

    __slots__ = ("_deadline", "_now", "_steps_left", "started", "wait")

    def __init__(self, now: Callable[[], float], seconds: float, steps: int = sys.maxsize) -> None:
        self.started = now()
        self._now, self._deadline, self._steps_left = now, self.started + seconds, steps
        self.wait = 0.0  # The seconds that the job which ended the slice has asked to wait.

    @property
    def is_spent(self) -> bool:
        return not self._steps_left or self._now() > self._deadline

    def run(self, job: Job) -> bool:
        """Run at least one step, and more until the slice is spent. Return whether the job has ended."""
        now, deadline, left = self._now, self._deadline, self._steps_left
        for wait in job:
            left -= 1
            if wait is not None or not left or now() > deadline:
                self._steps_left, self.wait = 0, wait or 0.0
                return False
        self._steps_left = left
        return True


def finish(steps: Steps[T]) -> T:
    """Run all steps at once. This suits small work, or a process in which nobody else is waiting."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def join_pieces(pieces: Iterable[bytes | float | None]) -> bytes:
    return b"".join([piece for piece in pieces if isinstance(piece, bytes)])


def without_result(job: Job) -> Steps[None]:
    yield from job


def map_in_steps(function: Callable[[T], R], items: Iterable[T]) -> Steps[list[R]]:
    """Apply a function that takes microseconds to each item, several items in each step."""
    results = []
    for number, item in enumerate(items, 1):
        results.append(function(item))
        if number % LIGHT_ITEMS_PER_STEP == 0:
            yield None
    return results
