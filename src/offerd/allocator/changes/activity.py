"""What a framework's answers and calls say about its demand."""

from offerd.allocator.holds.manager import Planner
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.agent_queue import Agenda
from offerd.allocator.state.clients import Demand, without
from offerd.allocator.state.records import Client, Framework
from offerd.allocator.state.timetable import Timetable

DECLINES_UNTIL_IDLE = 10


class Conduct:
    def __init__(self, settings: AllocatorSettings, demand: Demand, agenda: Agenda, planner: Planner) -> None:
        self._interval, self._demand, self._agenda = settings.allocation_interval, demand, agenda
        self._planner = planner
        self._sought = 0  # The clients that parked agents are being swept for.
        self.late_revives: Timetable[Framework] = Timetable(self._interval)

    def launched(self, client: Client) -> None:
        demand, framework = self._demand, client.framework
        demand.wanting |= client.mask
        if demand.last:
            demand.last = without(demand.last, framework.mask)
        if framework.declines:
            self.rouse(framework)

    def declined(self, client: Client, requested: bool) -> None:
        demand, framework = self._demand, client.framework
        if demand.wanting & client.mask:
            demand.wanting ^= client.mask
        if demand.last:
            demand.last = without(demand.last, framework.mask)
        framework.declines += 1
        if framework.declines == DECLINES_UNTIL_IDLE:
            demand.idle |= framework.mask
        if requested:
            self._planner.pause(framework)

    def revived(self, framework: Framework, mask: int) -> None:
        """It counts once an interval. One that comes sooner is not lost, but counts when the interval is over."""
        self._demand.wanting |= mask
        if (allowed_at := framework.revived_at + self._interval) <= self._agenda.now:
            framework.revived_at = self._agenda.now
            self.rouse(framework)
        else:
            self.late_revives.add(framework, allowed_at)

    def count_late_revives(self, most: int) -> None:
        for framework in self.late_revives.take_due(self._agenda.now, most):
            framework.revived_at = self._agenda.now
            self.rouse(framework)

    def rouse(self, framework: Framework) -> None:
        framework.declines = 0
        if idle := self._demand.idle & framework.mask:
            self._demand.idle ^= idle
            self.seek(idle)

    def seek(self, mask: int) -> None:
        """These clients may want agents that nobody wanted before."""
        if mask := mask & self._demand.offerable:
            if mask & self._demand.own_minimum:
                self._agenda.include_crumbs()
            self._sought = mask | self._sought if self._agenda.is_sweeping(self) else mask
            self._agenda.sweep(self, lambda: self._sought & self._demand.offerable)
