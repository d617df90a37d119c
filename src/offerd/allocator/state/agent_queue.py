"""Which agent gets the next round.

An agent is *dirty* when something about it has changed, and gets a round soon. If resources are left after the round,
the agent is *unwanted*, and costs nothing until it changes again. When a client may want unwanted agents after all, a
*rescan* gives each of them a round, until all have had one or the reason has gone. Overlapping rescans share rounds.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from math import inf
from typing import NamedTuple

from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.indexes import FreeSpaceIndex
from offerd.allocator.state.records import Agent
from offerd.allocator.state.structures.timetable import CachedClock, Timetable
from offerd.allocator.state.structures.vectors import Vectors
from offerd.allocator.state.subscription import meets

SHORT_RESCAN = 64  # A paced rescan of more agents than this is repeated once an interval at most.


class _Rescan(NamedTuple):
    end: int  # The value of `_rescanned` at which every agent has been seen.
    is_needed: Callable[[], object]
    cools_down: bool


class AgentQueue:
    def __init__(self, settings: AllocatorSettings, time: CachedClock, vectors: Vectors) -> None:
        self._interval, self._minimum, self._time = settings.allocation_interval, settings.min_allocatable, time
        self.dirty: OrderedDict[Agent, None] = OrderedDict()
        self.unwanted: OrderedDict[Agent, None] = OrderedDict()
        self.below_minimum: dict[Agent, None] = {}  # Unwanted, with too little free for a rescan to bother with.
        self.by_free = FreeSpaceIndex(vectors)
        self._wakes: Timetable[Agent] = Timetable(time, self._interval)
        self._rescanned = 0
        self._rescans: dict[Hashable, _Rescan] = {}
        self._cooling: dict[Hashable, Callable[[], object] | None] = {}  # Paced rescans, with any that is due next.
        self._cooldowns: Timetable[Hashable] = Timetable(time, self._interval)

    def mark_dirty(self, agent: Agent) -> None:
        self.dirty[agent] = None

    def task_ended(self, agent: Agent) -> None:
        """While an offer is out, what a task frees waits for the answer, so that both go out as one offer."""
        agent.freed_at = now = self._time.now
        if not agent.offers:
            self.dirty[agent] = None
        elif agent.merge_until == inf:
            agent.merge_until = now + self._interval
            self.wake(agent, agent.merge_until)

    def offer_returned(self, agent: Agent) -> None:
        """Returned resources wait to be merged with the agent's other offers, but only while an answer is likely."""
        if agent.offers and (until := next(reversed(agent.offers)).made + self._interval) > self._time.now:
            agent.merge_until = min(agent.merge_until, until)
            self.wake(agent, agent.merge_until)
        else:
            agent.merge_until = inf
            self.dirty[agent] = None

    def awaits_answer(self, agent: Agent) -> bool:
        return self._time.now < agent.merge_until < inf and bool(agent.offers)

    def defer_until_answer(self, agent: Agent) -> bool:
        """Wake the agent later and return True if it still awaits an answer. Otherwise end its wait."""
        if self.awaits_answer(agent):
            self.wake(agent, agent.merge_until)
            return True
        agent.merge_until = inf
        return False

    def wake(self, agent: Agent, when: float) -> None:
        """Make the agent dirty at that time. Only the earliest time is kept, and that round asks again if need be."""
        if when < agent.wakes_at:
            if agent.wakes_at < inf:
                self._wakes.discard(agent, agent.wakes_at)
            agent.wakes_at = self._wakes.add(agent, when)

    def mark_unwanted(self, agent: Agent) -> None:
        self.by_free.pending[agent] = None
        if meets(agent.free, self._minimum):
            self.unwanted[agent] = None
        else:
            self.below_minimum[agent] = None

    def forget(self, agent: Agent) -> None:
        self.dirty.pop(agent, None)
        self.unwanted.pop(agent, None)
        self.below_minimum.pop(agent, None)
        self.by_free.remove(agent)
        if agent.wakes_at < inf:
            self._wakes.discard(agent, agent.wakes_at)
            agent.wakes_at = inf

    def rescan(self, reason: Hashable, is_needed: Callable[[], object], *, paced: bool = False) -> None:
        if reason in self._cooling:
            self._cooling[reason] = is_needed
        elif count := len(self.unwanted):
            self._rescans[reason] = _Rescan(self._rescanned + count, is_needed, paced and count > SHORT_RESCAN)

    def is_rescanning(self, reason: Hashable) -> bool:
        return reason in self._rescans

    def include_below_minimum(self) -> None:
        """Let rescans see every unwanted agent, for a client whose own minimum may be lower than the usual one."""
        self.unwanted.update(self.below_minimum)
        self.below_minimum.clear()

    def fire_timers(self, most: int) -> None:
        for agent in self._wakes.take_due(self._time.now, most):
            agent.wakes_at = inf
            self.dirty[agent] = None
        for reason in self._cooldowns.take_due(self._time.now, most):
            if (is_needed := self._cooling.pop(reason)) is not None:
                self.rescan(reason, is_needed, paced=True)

    def next_agent(self) -> Agent | None:
        if self.dirty:
            agent = self.dirty.popitem(last=False)[0]
            if self.unwanted.pop(agent, True) and self.below_minimum:
                self.below_minimum.pop(agent, None)
            return agent
        while self._rescans:
            reason, (end, is_needed, cools_down) = next(iter(self._rescans.items()))
            done = self._rescanned >= end or not self.unwanted
            if not done and is_needed():
                self._rescanned += 1
                return self.unwanted.popitem(last=False)[0]
            del self._rescans[reason]
            if done and cools_down:
                self._cooling[reason] = None
                self._cooldowns.add(reason, self._time.now + self._interval)
        return None

    @property
    def is_busy(self) -> bool:
        return bool(self.dirty or self._rescans)

    def next_timer(self) -> float:
        return min(self._wakes.next_time(), self._cooldowns.next_time())
