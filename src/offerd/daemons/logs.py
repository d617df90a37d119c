"""A daemon's log: one line of `key=value` pairs for each event, on standard error."""

import logging
import sys

import structlog
from structlog.typing import EventDict


def configure_logs(level: str) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.format_exc_info,
            _escape_controls,
            structlog.processors.LogfmtRenderer(key_order=["time", "level", "event"], bool_as_flag=False),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


def _escape_controls(logger: object, method: str, event: EventDict) -> EventDict:
    """A name that a user chose must not be able to start a line of its own, or steer a terminal."""
    for key, value in event.items():
        if key != "exception" and isinstance(value, str) and not value.isprintable():
            event[key] = repr(value)[1:-1]
    return event
