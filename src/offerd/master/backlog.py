"""Long work, done a slice at a time. Anything may change between two of a job's steps."""

from collections import deque
from collections.abc import Hashable, Iterator
from itertools import islice

from offerd.model.services import Clock

STEPS_PER_TURN = 250


class Backlog:
    """Jobs that wait share one slice in each turn, so that many of them hold the loop no longer than one does."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._jobs: deque[Iterator[None]] = deque()
        self._next_runs: dict[Hashable, Iterator[None] | None] = {}  # For each repeated job that is under way.
        self._is_due = False

    def begin(self, steps: Iterator[None]) -> None:
        """Its first slice is done now."""
        if _take(steps, STEPS_PER_TURN) == STEPS_PER_TURN:
            self.add(steps)

    def add(self, steps: Iterator[None]) -> None:
        """It waits for its turn."""
        self._jobs.append(steps)
        self._arrange()

    def repeat(self, job: Hashable, steps: Iterator[None]) -> None:
        """`begin`, for a job of which one run serves all who asked before it began. Only the last to ask waits."""
        is_under_way = job in self._next_runs
        self._next_runs[job] = steps
        if not is_under_way:
            self.begin(self._runs_of(job))

    def _runs_of(self, job: Hashable) -> Iterator[None]:
        try:
            while steps := self._next_runs[job]:
                self._next_runs[job] = None
                yield from steps
        finally:
            del self._next_runs[job]

    def _arrange(self) -> None:
        if self._jobs and not self._is_due:
            self._is_due = True
            self._clock.call_soon(self._work)

    def _work(self) -> None:
        left, self._is_due = STEPS_PER_TURN, False
        try:
            while left and self._jobs:
                steps = self._jobs.popleft()
                if not (left := left - _take(steps, left)):
                    self._jobs.append(steps)
        finally:
            self._arrange()


def _take(steps: Iterator[None], most: int) -> int:
    return len(list(islice(steps, most)))
