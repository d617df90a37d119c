"""When a scheduled job is due: by a cron expression in a time zone, or at a fixed interval."""

from collections.abc import Iterator
from datetime import UTC, datetime
from difflib import get_close_matches
from itertools import count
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
            begin = datetime.fromtimestamp(max(time, self._start - 1), self._zone)
            times = (it.timestamp() for it in CronSim(self._cron, begin))
        # In an hour that is repeated, the next time of day can be one that has passed.
        return (it for it in times if it > time and it >= self._start)

    def last_until(self, time: float) -> float:
        """The latest due time that is not later than this one. There must be one."""
        if self._interval:
            return self._start + (time - self._start) // self._interval * self._interval
        times = CronSim(self._cron, datetime.fromtimestamp(time + 1, self._zone), reverse=True)
        last = next(stamp for it in times if (stamp := it.timestamp()) <= time)
        for later in self.after(last):  # Going backwards passes over a time of day that the clocks skip.
            if later > time:
                break
            last = later
        return last


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        zones = {it.lower(): it for it in available_timezones()}
        likely = get_close_matches(name.lower(), zones, n=1)
        remedy = f"Did you mean {zones[likely[0]]!r}?" if likely else "Write one such as 'Europe/Berlin' or 'UTC'."
        raise InvalidError(f"`timezone` cannot be {name!r}, which is no time zone. {remedy}") from None
