"""Which agents to look at next. Work follows change: an agent that nobody wanted is parked, and costs nothing.

When somebody may want parked agents after all, a *sweep* takes them in turn from a ring, until each has been seen or
the reason has gone. Sweeps that overlap share their steps.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from itertools import chain, islice
from math import inf

from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.records import Agent
from offerd.allocator.state.subscription import meets
from offerd.allocator.state.timetable import Timetable
from offerd.allocator.state.vectors import Packed
from offerd.allocator.vacancies import Vacancies
from offerd.model.resources.algebra import Resources

SHORT_SWEEP = 64  # A longer one for the same reason is repeated once an interval at most.


class Agenda:
    def __init__(self, settings: AllocatorSettings) -> None:
        self._interval, self._minimum = settings.allocation_interval, settings.min_allocatable
        self.now = 0.0
        self.due: OrderedDict[Agent, None] = OrderedDict()
        self.parked: OrderedDict[Agent, None] = OrderedDict()
        self.crumbs: dict[Agent, None] = {}  # Parked with less free than the usual minimum.
        self._vacancies = Vacancies()
        self._wakes: Timetable[Agent] = Timetable(self._interval)
        self._swept = 0
        self._sweeps: dict[Hashable, tuple[int, Callable[[], object], bool]] = {}
        self._resting: dict[Hashable, Callable[[], object] | None] = {}  # With the sweep that waits, if one does.
        self._rests: Timetable[Hashable] = Timetable(self._interval)

    def freed(self, agent: Agent) -> None:
        """While an offer is out, what is freed waits to go out with what comes back."""
        agent.freed_at = self.now
        if not agent.offers:
            self.due[agent] = None
        elif agent.hold_until == inf:
            agent.hold_until = self.now + self._interval
            self.wake(agent, agent.hold_until)

    def returned(self, agent: Agent) -> None:
        """An offer came back. It waits for the agent's other offers only while an answer to them is likely."""
        if agent.offers and (until := next(reversed(agent.offers)).made + self._interval) > self.now:
            agent.hold_until = min(agent.hold_until, until)
            self.wake(agent, agent.hold_until)
        else:
            agent.hold_until = inf
            self.due[agent] = None

    def is_held(self, agent: Agent) -> bool:
        return self.now < agent.hold_until < inf and bool(agent.offers)

    def wake(self, agent: Agent, when: float) -> None:
        """Only the earliest wish is kept. Whoever still needs a later one asks again then."""
        if when < agent.wakes_at:
            if agent.wakes_at < inf:
                self._wakes.discard(agent, agent.wakes_at)
            agent.wakes_at = self._wakes.add(agent, when)

    def park(self, agent: Agent) -> None:
        if meets(agent.free, self._minimum):
            self.parked[agent] = self._vacancies.unfiled[agent] = None
        else:
            self.crumbs[agent] = None

    def forget(self, agent: Agent) -> None:
        self.due.pop(agent, None)
        self.parked.pop(agent, None)
        self.crumbs.pop(agent, None)
        self._vacancies.remove(agent)
        if agent.wakes_at < inf:
            self._wakes.discard(agent, agent.wakes_at)
            agent.wakes_at = inf

    def sweep(self, reason: Hashable, still_holds: Callable[[], object], *, paced: bool = False) -> None:
        if reason in self._resting:
            self._resting[reason] = still_holds
        elif self.parked:
            rest_after = paced and len(self.parked) > SHORT_SWEEP
            self._sweeps[reason] = (self._swept + len(self.parked), still_holds, rest_after)

    def is_sweeping(self, reason: Hashable) -> bool:
        return reason in self._sweeps

    def parked_for(self, needed: Resources) -> Collection[Agent]:
        return self.parked if meets(needed, self._minimum) else [*self.parked, *self.crumbs]

    def candidates(self, parked: Collection[Agent], need: Packed, first: int) -> Iterator[Agent]:
        """Of `parked_for`. Most searches end among the first few, and must not pay for all the others."""
        if parked is not self.parked or len(parked) <= first:
            return iter(list(parked))
        others = (agent for agent in self._vacancies.with_room_for(need) if agent in parked)
        return chain(list(islice(parked, first)), others)

    def include_crumbs(self) -> None:
        self.parked.update(self.crumbs)
        self._vacancies.unfiled.update(self.crumbs)
        self.crumbs.clear()

    def ring(self, most: int) -> None:
        for agent in self._wakes.take_due(self.now, most):
            agent.wakes_at = inf
            self.due[agent] = None
        for reason in self._rests.take_due(self.now, most):
            if (still_holds := self._resting.pop(reason)) is not None:
                self.sweep(reason, still_holds, paced=True)

    def next_agent(self) -> Agent | None:
        if self.due:
            agent = self.due.popitem(last=False)[0]
            if self.parked.pop(agent, True) and self.crumbs:
                self.crumbs.pop(agent, None)
            return agent
        while self._sweeps:
            reason, (end, still_holds, rest_after) = next(iter(self._sweeps.items()))
            done = self._swept >= end or not self.parked
            if not done and still_holds():
                self._swept += 1
                return self.parked.popitem(last=False)[0]
            del self._sweeps[reason]
            if done and rest_after:
                self._resting[reason] = None
                self._rests.add(reason, self.now + self._interval)
        return None

    def next_time(self) -> float:
        return self.now if self.due or self._sweeps else min(self._wakes.next_time(), self._rests.next_time())
