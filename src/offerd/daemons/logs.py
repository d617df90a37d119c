"""A daemon's log: one line of `key=value` pairs for each event, on standard error."""

import logging
import sys
import time

import structlog
from structlog.typing import EventDict

_LEVELS = {name.lower(): number for name, number in logging.getLevelNamesMapping().items()}


class _Threshold:
    """Mesos's verbosity is a number. Any above zero turns on debug lines here, for a time."""

    def __init__(self) -> None:
        self.least = logging.INFO
        self._verbosity, self._until = 0, 0.0

    @property
    def verbosity(self) -> int:
        return self._verbosity if time.monotonic() < self._until else 0

    def set_verbosity(self, level: int, seconds: float) -> None:
        self._verbosity, self._until = level, time.monotonic() + seconds

    def __call__(self, logger: object, method: str, event: EventDict) -> EventDict:
        if _LEVELS.get(method, logging.ERROR) < self.least and not self.verbosity:
            raise structlog.DropEvent
        return event


threshold = _Threshold()


def configure_logs(level: str) -> None:
    threshold.least = _LEVELS[level.lower()]
    structlog.configure(
        processors=[
            threshold,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.format_exc_info,
            _escape_controls,
            structlog.processors.LogfmtRenderer(key_order=["time", "level", "event"], bool_as_flag=False),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


def _escape_controls(logger: object, method: str, event: EventDict) -> EventDict:
    """A name that a user chose must not be able to start a line of its own, or steer a terminal."""
    for key, value in event.items():
        if key != "exception" and isinstance(value, str) and not value.isprintable():
            event[key] = repr(value)[1:-1]
    return event
