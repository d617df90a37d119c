"""Requesting clients by how soon their next task may end, so that a held agent meets only those that may backfill."""

from itertools import islice
from math import floor, inf, log2

from offerd.allocator.state.clients import Clients, switched, without
from offerd.allocator.state.indexes import RequestIndex
from offerd.allocator.state.run_times import RunTimes

LEVELS_PER_DOUBLING = 4
MOST_EXAMINED = 200  # By one question. The other clients that it would have to look at are taken to end in time.


class GuessIndex:
    """A guess can fall only when a task of the role ends, or requests change. Until then, the index understates it."""

    def __init__(self, clients: Clients, requests: RequestIndex, run_times: RunTimes) -> None:
        self._clients, self._open, self._run_times = clients, requests.open.by_client, run_times
        self._known = 0
        self._seconds: dict[int, float] = {}  # By the client's index.
        self._by_level: dict[int, int] = {}
        self.unfounded = 0  # Nothing is known of how long their tasks run.

    def forget(self, mask: int) -> None:
        self._known = without(self._known, mask)

    def within(self, seconds: float, among: int) -> int:
        """Return the clients whose next task may be expected to end in that time, and perhaps a few more."""
        if seconds == inf:
            return among
        for client in islice(self._clients.members(without(among, self._known)), MOST_EXAMINED):
            unlike = {(it.need, it.time_limit): it for it in self._open[client]}
            guesses = [self._run_times.guess(client, it) for it in unlike.values()]
            if client.index in self._seconds:
                self._by_level[_level(self._seconds[client.index])] ^= client.mask
            self._seconds[client.index] = min(guesses)[0]
            level = _level(self._seconds[client.index])
            self._by_level[level] = self._by_level.get(level, 0) | client.mask
            self.unfounded = switched(self.unfounded, client.mask, not any(is_founded for _, is_founded in guesses))
            self._known |= client.mask
        most, short = _level(seconds), without(among, self._known)
        self.unfounded = without(self.unfounded, short)
        for level, mask in self._by_level.items():
            if level <= most:
                short |= mask
        for client in islice(self._clients.members(among & self._known & self._by_level.get(most, 0)), MOST_EXAMINED):
            if self._seconds[client.index] > seconds:
                short ^= client.mask
        return among & short


def _level(seconds: float) -> int:
    return floor(LEVELS_PER_DOUBLING * log2(1 + seconds))
