"""Adds up for how long frameworks hold resources, for `offerd usage`.

Tasks and executors of one framework, role and size share a `Meter`, so a start or an end changes only two numbers. The
meters are read into the `UsageHistory` soon after a change, once a minute while anything runs, and otherwise never.
The history has the time of the last reading, from which the next master charges the work that agents report to it.
"""

from collections import defaultdict
from collections.abc import Hashable
from math import ceil, floor

from offerd.allocator import Allocation
from offerd.master.backlog import Backlog
from offerd.master.registry.usage_history import MAX_NAME_LENGTH, Charge, Span, UsageAccount, UsageHistory
from offerd.master.state.records import Framework, Meter
from offerd.model.resources.algebra import UNIT, Resources
from offerd.model.services import Clock, Timer

BUSY_SECONDS = 0.1  # A crash loses the usage of the tasks that have ended within this time.
SECONDS_PER_METER = 0.002  # With many meters, readings are rarer, so that they take under 1% of the master's time.
STEADY_SECONDS = 60.0
COMPACTION_SECONDS = 10.0


class Usage:
    def __init__(self, history: UsageHistory, clock: Clock, backlog: Backlog) -> None:
        self.history, self._clock, self._backlog = history, clock, backlog
        self._meters: dict[Hashable, Meter] = {}
        self._arrears: defaultdict[Span, defaultdict[Meter, float]] = defaultdict(lambda: defaultdict(float))
        self._read_at = self._compacted_at = clock.monotonic()
        self._has_changed = False  # Since the last reading.
        self._timer: Timer | None = None
        # Up to this time, earlier masters have charged for what they knew of.
        self.inherited_until = min(history.charged_until or clock.time(), clock.time())

    def start(self, framework: Framework, allocation: Allocation, count: int = 1) -> Meter:
        """Begin to count so many allocations of this one's role and size."""
        meter = self.meter(framework, allocation.client.role.name, allocation.resources)
        meter.count += count
        meter.seconds -= count * (self._clock.monotonic() - self._read_at)
        return meter

    def stop(self, meter: Meter) -> None:
        if not self._has_changed:
            self._begin_changes()
        meter.count -= 1
        meter.seconds += self._clock.monotonic() - self._read_at

    def meter(self, framework: Framework, role: str, resources: Resources) -> Meter:
        """The meter for such work, which the caller is about to change."""
        if not self._has_changed:
            self._begin_changes()
        key = (framework, role, *resources.scalars.items())
        if (meter := self._meters.get(key)) is None:
            meter = self._meters[key] = Meter(framework, role, resources.quantities)
        return meter

    def charge_arrears(self, meter: Meter, start: float, end: float, count: int = 1) -> None:
        """Charge for work that ran while no master counted it. Work within the same whole seconds shares a span."""
        if start < end:
            if not self._has_changed:
                self._begin_changes()
            self._arrears[floor(start), ceil(end)][meter] += count * (end - start)

    def unread(self) -> list[tuple[Span, list[Charge]]]:
        """The usage that is not in the history yet."""
        return self._charges(self._clock.monotonic() - self._read_at)

    def _charges(self, elapsed: float) -> list[tuple[Span, list[Charge]]]:
        now, held = self._clock.time(), {it: it.seconds + it.count * elapsed for it in self._meters.values()}
        spans = [*self._arrears.items(), ((now - elapsed, now), held)]
        charges = [(span, [_charge(*it) for it in by_meter.items() if it[1] > 0]) for span, by_meter in spans]
        return [(span, some) for span, some in charges if some and span[0] < span[1]]

    def _begin_changes(self) -> None:
        """A quiet time gets a span of its own, so that what happens after it is not spread over it."""
        if self._clock.monotonic() - self._read_at > self._busy_seconds():
            self._read()
        self._has_changed = True
        self._set_timer(self._busy_seconds())

    def _on_timer(self) -> None:
        self._read()
        self._has_changed = False
        if self._meters:
            self._set_timer(STEADY_SECONDS)

    def _read(self) -> None:
        now = self._clock.monotonic()
        if charges := self._charges(now - self._read_at):
            for span, some in charges:
                self.history.add(span, some)
            self.history.set_charged_until(self._clock.time())
        self._read_at, self._meters = now, {key: it for key, it in self._meters.items() if it.count}
        self._arrears.clear()
        for meter in self._meters.values():
            meter.seconds = 0.0
        if charges and now > self._compacted_at + COMPACTION_SECONDS:
            self._compacted_at = now
            self._backlog.add(self.history.compact(self._clock.time()))

    def _busy_seconds(self) -> float:
        return min(max(BUSY_SECONDS, len(self._meters) * SECONDS_PER_METER), STEADY_SECONDS)

    def _set_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._clock.call_later(seconds, self._on_timer)


def _charge(meter: Meter, seconds: float) -> Charge:
    info = meter.framework.info
    account = UsageAccount(meter.role, info.principal, info.user, info.name[:MAX_NAME_LENGTH])
    return account, {name: amount / UNIT * seconds for name, amount in meter.quantities.items()}
