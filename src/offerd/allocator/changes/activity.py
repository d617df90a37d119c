"""What a framework's answers and calls say about its demand. This writes `idle`, `goes_last` and `wanting`."""

from offerd.allocator.constants import DECLINES_UNTIL_IDLE
from offerd.allocator.holds import Holds
from offerd.allocator.state import State
from offerd.allocator.state.clients import switched, without
from offerd.allocator.state.records import Client, Framework, Request
from offerd.allocator.state.structures.timetable import Timetable


class Activity:
    def __init__(self, state: State, holds: Holds) -> None:
        self._interval, self._time = state.settings.allocation_interval, state.time
        self._clients, self._queue, self._holds = state.clients, state.queue, holds
        self._minimums = state.minimums.open.by_client
        self._rescanning_for = 0
        self.late_revives: Timetable[Framework] = Timetable(state.time, self._interval)

    def client_added(self, client: Client) -> None:
        self._clients.idle = switched(self._clients.idle, client.mask, client.framework.declines >= DECLINES_UNTIL_IDLE)

    def activated(self, framework: Framework) -> None:
        self._clients.wanting |= framework.mask
        self._end_idleness(framework)

    def requested(self, framework: Framework, requests: list[Request]) -> None:
        for request in requests:
            self._clients.wanting |= request.client.mask
        if requests:
            self._end_idleness(framework)

    def launched(self, client: Client) -> None:
        clients, framework = self._clients, client.framework
        clients.wanting |= client.mask
        if clients.goes_last:
            clients.goes_last = without(clients.goes_last, framework.mask)
        if framework.declines:
            self._end_idleness(framework)

    def declined(self, client: Client, was_requested: bool) -> None:
        clients, framework = self._clients, client.framework
        if clients.wanting & client.mask:
            clients.wanting ^= client.mask
        if clients.goes_last:
            clients.goes_last = without(clients.goes_last, framework.mask)
        framework.declines += 1
        if framework.declines == 1:
            framework.declining_since = self._time.now
        if framework.declines == DECLINES_UNTIL_IDLE:
            clients.idle |= framework.mask
        client.declined_at = self._time.now
        if client in self._minimums:
            self._holds.drop_all(self._minimums[client])
        if was_requested:
            self._holds.pause(framework)

    def lost_contested_offer(self, framework: Framework) -> None:
        self._clients.goes_last |= framework.mask

    def revived(self, framework: Framework, mask: int) -> None:
        """A REVIVE ends idleness once an interval. One that comes sooner takes effect when the interval is over."""
        self._clients.wanting |= mask
        if (allowed_at := framework.revived_at + self._interval) <= self._time.now:
            framework.revived_at = self._time.now
            self._end_idleness(framework)
        else:
            self.late_revives.add(framework, allowed_at)

    def count_late_revives(self, most: int) -> None:
        for framework in self.late_revives.take_due(self._time.now, most):
            framework.revived_at = self._time.now
            self._end_idleness(framework)

    def rescan_for(self, mask: int) -> None:
        """Give unwanted agents another round, since these clients may want them."""
        if mask := mask & self._clients.offerable:
            if mask & self._clients.own_minimum:
                self._queue.include_below_minimum()
            self._rescanning_for = mask | self._rescanning_for if self._queue.is_rescanning(self) else mask
            self._queue.rescan(self, lambda: self._rescanning_for & self._clients.offerable)

    def _end_idleness(self, framework: Framework) -> None:
        framework.declines = 0
        if idle := self._clients.idle & framework.mask:
            self._clients.idle ^= idle
            self.rescan_for(idle)
