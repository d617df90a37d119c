"""A daemon's log: one line for each event on standard error, of `key=value` pairs or of JSON."""

import contextlib
import logging
import os
import re
import select
import time
from collections import Counter
from typing import TextIO, cast

import structlog
from structlog.typing import EventDict, Processor

from offerd.daemons.audit_log import audit_log

MAX_VALUE_LENGTH = 2000
MAX_WARNINGS_PER_SECOND = 20  # For each kind of event.
STALLED_READER_SECONDS = 1.0
STDERR = 2

_LEVELS = {name.lower(): number for name, number in logging.getLevelNamesMapping().items()}
_NEVER_SKIPPED = ("agent lost",)  # No caller can cause a flood of these, and they are the record of an outage.
_LINE = re.compile(r"[^\n]+")


class _Threshold:
    """Drops events below the logging level. Mesos's verbosity, while it is above zero, lets debug lines through."""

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


class _RateLimit:
    """Limits warnings, since a caller can cause one with each call, and must not be able to fill the disk."""

    def __init__(self) -> None:
        self._second = 0
        self._logged: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()

    def __call__(self, logger: object, method: str, event: EventDict) -> EventDict:
        if method in ("debug", "info") or event["event"] in _NEVER_SKIPPED:
            return event
        name = event.get("logger") or event["event"]  # A library's events have their values in their text.
        if (second := int(time.monotonic())) != self._second:
            self._second = second
            self._logged.clear()
        if self._logged[name] >= MAX_WARNINGS_PER_SECOND:
            self._skipped[name] += 1
            raise structlog.DropEvent
        self._logged[name] += 1
        if name in self._skipped:
            event["skipped"] = self._skipped.pop(name)
        return event


class _Output:
    """Standard error. A line that cannot be written is lost, and whoever logged it goes on with its work."""

    def __init__(self) -> None:
        self._lost = 0
        self._is_mid_line = False

    def count_losses(self, logger: object, method: str, event: EventDict) -> EventDict:
        if self._lost:
            event["lost_lines"] = self._lost
        return event

    def write(self, line: str) -> None:
        # Python's own stream would keep what it could not write, and fail on it again at the exit.
        rest = b"\n" * self._is_mid_line + line.encode(errors="backslashreplace")
        with contextlib.suppress(OSError):
            while rest and self._has_room():
                rest = rest[os.write(STDERR, rest[: select.PIPE_BUF]) :]
                self._is_mid_line = bool(rest)
        self._lost = self._lost + 1 if rest else 0

    def _has_room(self) -> bool:
        """A pipe that nobody reads would hold the daemon for good. It is waited for once, until it is read again."""
        return bool(select.select((), (STDERR,), (), 0 if self._lost else STALLED_READER_SECONDS)[1])

    def flush(self) -> None:
        """Nothing is buffered."""


class _Relay(logging.Handler):
    """Passes libraries' logs and Python's warnings to structlog, so that all lines have one form."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info)


threshold = _Threshold()


def configure_logs(level: str, form: str) -> None:
    threshold.least = _LEVELS[level.lower()]
    logfmt = structlog.processors.LogfmtRenderer(key_order=["time", "level", "event"], bool_as_flag=False)
    as_json = structlog.processors.JSONRenderer()  # The output is ASCII, with every control character escaped.
    renderers: dict[str, list[Processor]] = {"logfmt": [_escape_controls, logfmt], "json": [as_json]}
    output = _Output()
    structlog.configure(
        processors=[
            audit_log,
            threshold,
            _RateLimit(),
            output.count_losses,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", key="time"),
            _shorten,
            structlog.processors.format_exc_info,
            *renderers[form.lower()],
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG),
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, output)),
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
