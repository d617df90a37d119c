"""--agent_removal_rate_limit, which keeps a fault of the network from emptying the cluster at once."""

from collections import defaultdict
from collections.abc import Callable

from offerd.model.services import Clock


class RemovalLimit:
    def __init__(self, clock: Clock, seconds_apart: float, counts: defaultdict[str, int]) -> None:
        self._clock, self._seconds_apart, self._counts = clock, seconds_apart, counts
        self._waiting: dict[bytes, Callable[[], bool]] = {}
        self._pausing = False

    def ask(self, agent_id: bytes, remove: Callable[[], bool]) -> None:
        """Call `remove` when the limit allows. If the agent was heard from, it returns False, which uses up no turn."""
        if agent_id not in self._waiting:
            self._counts["slave_unreachable_scheduled"] += 1
            self._waiting[agent_id] = remove
        if not self._pausing:
            self._next()

    def _next(self) -> None:
        self._pausing = False
        while self._waiting and not self._pausing:
            removed = self._waiting.pop(next(iter(self._waiting)))()
            self._counts["slave_unreachable_completed" if removed else "slave_unreachable_canceled"] += 1
            if removed and self._seconds_apart:
                self._pausing = True
                self._clock.call_later(self._seconds_apart, self._next)
