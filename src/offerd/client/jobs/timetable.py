"""When a scheduled job is due: by a cron expression in a time zone, or at a fixed interval."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from itertools import count, takewhile
from math import inf
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from offerd.client.jobs.request import seconds_of
from offerd.model.errors import InvalidError

_EVERY = "@every "
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_ANY_TIME = datetime(2001, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)


class Timetable:
    """As in Debian's cron, a time of day that daylight saving time skips or repeats is due once on that day.

    Nothing is due before `start`, and an interval counts from it.
    """

    def __init__(self, schedule: str, timezone: str, start: float = 0.0) -> None:
        self._zone, self._start = zone_named(timezone), start
        self._cron, self._interval = _NICKNAMES.get(text := schedule.strip().lower(), text), 0.0
        if text.startswith(_EVERY):
            self._interval = seconds_of("schedule", text.removeprefix(_EVERY))
            if self._interval < 1:
                raise InvalidError(f"`schedule` cannot be {schedule!r}: the shortest interval is one second.")
            return
        try:
            next(CronSim(self._cron, _ANY_TIME))
        except (CronSimError, StopIteration) as error:
            raise InvalidError(
                f"`schedule` cannot be {schedule!r}: {str(error).lower() or 'it is never due'}. "
                "Write minute, hour, day, month and weekday, as in '0 2 * * *', or '@daily', or '@every 10m'."
            ) from None

    def after(self, time: float) -> Iterator[float]:
        """The due times that are later than this one, in order."""
        if self._interval:
            first = max(0, int((time - self._start) // self._interval))
            times: Iterator[float] = (self._start + number * self._interval for number in count(first))
        else:
            times = self._cron_times(max(time, self._start - 1))
        for due in times:
            if due > time and due >= self._start:
                yield (time := due)

    def last_until(self, time: float) -> float:
        """The latest due time that is not later than this one. There must be one."""
        span = 1
        while next(self.after(time - span), inf) > time:
            span *= 2
        return max(takewhile(lambda it: it <= time, self.after(time - span)))

    def _cron_times(self, time: float) -> Iterator[float]:
        """Due times in order, from this one or earlier.

        cronsim is given times without a zone, since it loses runs, or hangs, where clocks change by half an hour.
        """
        is_fixed = not any(it.startswith("*") for it in self._cron.split()[:-3])
        repeats: deque[float] = deque()
        # Shortly before the clocks go back, times of day that have passed are still to come again.
        for shown in CronSim(self._cron, min(self._shown(time), self._shown(time + _DAY.total_seconds()) - _DAY)):
            first, second = (shown.replace(tzinfo=self._zone, fold=fold).timestamp() for fold in (0, 1))
            while repeats and repeats[0] < first:
                yield repeats.popleft()
            if first <= second:
                yield first
            elif is_fixed:  # The clocks skip this time of day, so it is due when they do.
                yield second + bisect_left(range(int(second), int(first)), shown, key=self._shown)
            if first < second and not is_fixed:
                repeats.append(second)

    def _shown(self, time: float) -> datetime:
        return datetime.fromtimestamp(time, self._zone).replace(tzinfo=None, fold=0)


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        # An abbreviation such as EST may be spelt like another, and be hours away from it.
        zones = {it.lower(): it for it in available_timezones() if "/" in it or it.lower() == name.lower()}
        likely = get_close_matches(name.lower(), zones, n=1)
        remedy = f"Did you mean {zones[likely[0]]!r}?" if likely else "Name a place, such as 'Europe/Berlin', or 'UTC'."
        raise InvalidError(f"`timezone` cannot be {name!r}, which is no time zone. {remedy}") from None
