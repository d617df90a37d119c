"""Work that nobody waits for, put off while the event loop is busy."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

BUSY_TURN_SECONDS = 0.001
MAX_WAIT_SECONDS = 2.0
JOBS_PER_TURN = 32


class Lull:
    def __init__(self) -> None:
        self._waiting: OrderedDict[Callable[[], object], float] = OrderedDict()  # Since when.

    def add(self, job: Callable[[], object]) -> None:
        """It is done once, however often it is added meanwhile."""
        if job not in self._waiting:
            if not self._waiting:
                self._look_next_turn()
            self._waiting[job] = time.monotonic()

    def _look_next_turn(self) -> None:
        asyncio.get_running_loop().call_soon(self._look, time.monotonic())

    def _look(self, asked_at: float) -> None:
        now, waiting = time.monotonic(), self._waiting
        due = now - MAX_WAIT_SECONDS if now - asked_at > BUSY_TURN_SECONDS else now
        try:
            for _ in range(min(JOBS_PER_TURN, len(waiting))):
                if next(iter(waiting.values())) > due:
                    break
                waiting.popitem(last=False)[0]()
        finally:
            if waiting:
                self._look_next_turn()
