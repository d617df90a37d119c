"""A daemon's log: one line for each event on standard error, of `key=value` pairs or of JSON."""

import logging
import re
import sys
import time
from collections import Counter

import structlog
from structlog.typing import EventDict, Processor

MAX_VALUE_LENGTH = 2000
MAX_REFUSALS_PER_SECOND = 20

_LEVELS = {name.lower(): number for name, number in logging.getLevelNamesMapping().items()}
_LINE = re.compile(r"[^\n]+")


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


class _RefusalLimit:
    """Anyone who can reach the port can be refused, and must not be able to fill the disk by that."""

    def __init__(self) -> None:
        self._second = 0
        self._logged: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()

    def __call__(self, logger: object, method: str, event: EventDict) -> EventDict:
        if not (name := event["event"]).startswith(("refused ", "authentication failed")):
            return event
        if (second := int(time.monotonic())) != self._second:
            self._second = second
            self._logged.clear()
        if self._logged[name] >= MAX_REFUSALS_PER_SECOND:
            self._skipped[name] += 1
            raise structlog.DropEvent
        self._logged[name] += 1
        if name in self._skipped:
            event["skipped"] = self._skipped.pop(name)
        return event


class _Relay(logging.Handler):
    """What libraries log, and Python's warnings, would otherwise be lines of another form."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info)


threshold = _Threshold()


def configure_logs(level: str, form: str) -> None:
    threshold.least = _LEVELS[level.lower()]
    renderers: dict[str, list[Processor]] = {
        "logfmt": [
            _escape_controls,
            structlog.processors.LogfmtRenderer(key_order=["time", "level", "event"], bool_as_flag=False),
        ],
        "json": [structlog.processors.JSONRenderer()],  # Its output is ASCII, with every control character escaped.
    }
    structlog.configure(
        processors=[
            threshold,
            _RefusalLimit(),
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", key="time"),
            _shorten,
            structlog.processors.format_exc_info,
            *renderers[form.lower()],
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Relay()], force=True)
    logging.captureWarnings(True)


def _shorten(logger: object, method: str, event: EventDict) -> EventDict:
    for key, value in event.items():
        if isinstance(value, str) and len(value) > MAX_VALUE_LENGTH:
            event[key] = f"{value[:MAX_VALUE_LENGTH]}... ({len(value)} characters)"
    return event


def _escape_controls(logger: object, method: str, event: EventDict) -> EventDict:
    """A name that a user chose must not be able to start a line of its own, or steer a terminal."""
    for key, value in event.items():
        if isinstance(value, str):
            # The renderer escapes a traceback's line ends.
            event[key] = _LINE.sub(lambda line: _printable(line[0]), value) if key == "exception" else _printable(value)
    return event


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
