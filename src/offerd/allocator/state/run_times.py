"""How long tasks may run, and how long they are expected to.

Each client and each role has two histories. One has the seconds that tasks without a time limit ran. The other has the
fraction of their limit that tasks with one used, so that limits which are always far too long still tell something.
"""

from collections import deque
from collections.abc import Mapping
from math import inf

import msgspec

from offerd.allocator.constants import ENDS_REMEMBERED, FIRST_GUESS_INTERVALS, USUAL_DEVIATIONS
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.records import Allocation, Client, Request
from offerd.allocator.state.structures.history import History
from offerd.allocator.state.structures.timetable import CachedClock
from offerd.allocator.state.structures.vectors import Vector
from offerd.model.roles import lineage

FEW_RUNS = 3  # With fewer of its own, a client is judged by its role's history.


class Remaining(msgspec.Struct, order=True, gc=False):
    """What is left of a running task, in seconds."""

    seconds: float  # It is infinite for what is taken to be a service.
    doubt: float  # How far off that is likely to be.
    is_overdue: bool  # It has outrun its history, or has none, so its age is all that there is to go by.

    @property
    def likely(self) -> float:
        """The seconds that it is likely to run at least."""
        return self.seconds - self.doubt / 2


class RunTimes:
    def __init__(self, settings: AllocatorSettings, time: CachedClock) -> None:
        self._settings, self._time = settings, time
        self.maximums: dict[str, float] = {}  # By role.
        self._ended_sizes, self._ended_at = deque[Vector](maxlen=ENDS_REMEMBERED), deque[float](maxlen=ENDS_REMEMBERED)

    def set_maximums(self, maximums: Mapping[str, float | None]) -> None:
        for role, seconds in maximums.items():
            if seconds is None:
                self.maximums.pop(role, None)
            else:
                self.maximums[role] = seconds

    def maximum(self, role: str) -> float:
        return min([self.maximums.get(it, inf) for it in lineage(role)], default=inf) if self.maximums else inf

    def started(self, allocation: Allocation, age: float, time_limit: float) -> None:
        maximum = self.maximum(allocation.client.role.name) if self.maximums else inf
        allocation.started = started = self._time.now - age if age else self._time.now  # Most tasks share these floats.
        if time_limit < maximum:
            allocation.time_limit, allocation.ends_by = time_limit, started + time_limit
        elif maximum < inf:
            allocation.ends_by = started + maximum

    def ended(self, allocation: Allocation) -> None:
        client, ran = allocation.client, self._time.now - allocation.started
        if has_limit := allocation.time_limit < inf:
            ran = min(ran / allocation.time_limit, 1.0) if allocation.time_limit > 0 else 1.0
        client.histories[has_limit].add(ran)
        (role := client.role).histories[has_limit].add(ran)
        role.usual_seconds = role.histories[has_limit].mean * (allocation.time_limit if has_limit else 1.0)
        if allocation.agent.is_uniform and not allocation.lent:  # Any other place may be of no use to a hold in line.
            self._ended_sizes.append(allocation.size)
            self._ended_at.append(self._time.now)

    def ends_within(self, size: Vector, seconds: float) -> float:
        """Return how many tasks of just this size should end in that time, if tasks go on ending as they have."""
        if not (seconds and self._ended_at):
            return 0.0
        return self._ended_sizes.count(size) * seconds / max(self._time.now - self._ended_at[0], seconds)

    def remaining(self, allocation: Allocation) -> Remaining:
        now, limit = self._time.now, allocation.time_limit
        age, most = now - allocation.started, allocation.ends_by - now if allocation.ends_by > now else 0.0
        history, unit = _history(allocation.client, limit)
        if history.count:
            mean, deviation = history.mean * unit, history.deviation * unit
            overrun = age - mean - USUAL_DEVIATIONS * deviation
            if (seconds := mean - age if mean - age > deviation else deviation) >= 2 * overrun:
                return Remaining(seconds, deviation, False) if seconds < most else Remaining(most, 0.0, False)
        elif limit < inf:
            return Remaining(most, 0.0, False)
        else:
            overrun = age
        if overrun < self._settings.set_aside_timeout and 2 * overrun < most:
            return Remaining(2 * overrun, overrun, True)
        return Remaining(most, 0.0, limit == inf)

    def has_outrun_all(self, allocation: Allocation, without_history: float) -> bool:
        """Whether the task has run twice as long as any like it, or for `without_history` seconds if none has ended."""
        history, unit = _history(allocation.client, allocation.time_limit)
        return self._time.now - allocation.started > (2 * history.longest * unit if history.count else without_history)

    def guess(self, client: Client, request: Request | None) -> tuple[float, bool]:
        """Return the seconds in which the client's next task will very likely end, and whether anything shows that."""
        maximum = self.maximum(client.role.name) if self.maximums else inf
        limit = request.time_limit if request is not None and request.time_limit < maximum else inf
        history, unit = _history(client, limit)
        if history.count:
            seconds = min(history.mean + 1.5 * history.deviation, history.longest + history.mean / history.count) * unit
        else:
            seconds = limit if limit < inf else FIRST_GUESS_INTERVALS * self._settings.allocation_interval
        if history.count < len(client.allocations):
            # The short tasks end first, so until many have ended, those that still run say more.
            size = request.need if request is not None else client.next_task
            for oldest in client.allocations:
                if oldest.size == size:
                    seconds = max(seconds, 4 * (self._time.now - oldest.started))
                    break
        most = limit if limit < inf else maximum
        return seconds if seconds < most else most, history.count > 0 or limit < inf


def _history(client: Client, time_limit: float) -> tuple[History, float]:
    """Return the history that applies to a task, and the seconds that one unit of it stands for."""
    has_limit = time_limit < inf
    if (history := client.histories[has_limit]).count < FEW_RUNS:
        history = client.role.histories[has_limit]
    if history.is_deviation_stale:
        history.update_deviation()
    return history, time_limit if has_limit else 1.0
