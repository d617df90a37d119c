"""The audit log: a file with one line of JSON for each change, kill, entry into a task, and refusal."""

import errno
import json
import logging
import os
import time
from collections import Counter
from datetime import UTC, datetime
from functools import partial
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

import structlog
from structlog.typing import EventDict

from offerd.model.access.audit import MARK
from offerd.model.errors import InvalidError

FILE_NAME = "audit.log"
OLDER_FILES = 9
MAX_VALUE_LENGTH = 4000
MAX_REFUSALS_PER_MINUTE = 1000  # For each caller, who must not be able to push the other lines out of the files.
# Warnings of the daemon's own log that are refusals too.
_WARNINGS = {
    "refused a message": "message",
    "refused a call": "call",
    "authentication failed": "CRAM-MD5",
}

log = structlog.get_logger()


class _File(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", opener=lambda name, flags: os.open(name, flags, 0o600))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk must not stop an operator from making room, so the line goes to the daemon's log instead."""
        log.error("cannot write to the audit log", file=self.baseFilename, line=record.getMessage())


class AuditLog:
    """A processor of structlog, which takes the audit's events out of the daemon's log at any logging level."""

    def __init__(self) -> None:
        self._file: _File | None = None
        self._minute = 0
        self._refusals: Counter[object] = Counter()  # By caller, in this minute.

    def write_to(self, path: Path, size: int) -> None:
        open_file = partial(_File, path, maxBytes=size, backupCount=OLDER_FILES)
        try:
            self._file = open_file()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise InvalidError(f"Cannot write the audit log {path}: {error.strerror}. See --audit_log.") from None
            self._file = open_file(delay=True)  # A daemon must start on a full disk. Each line tries again.

    def __call__(self, logger: object, method: str, event: EventDict) -> EventDict:
        if event.pop(MARK, False):
            self._record(event)
            raise structlog.DropEvent
        if action := _WARNINGS.get(event["event"]):
            self._record({**event, "event": "refused", "action": action})
        return event

    def _record(self, event: EventDict) -> None:
        if event["event"] in ("refused", "failed"):
            if (minute := int(time.monotonic() / 60)) != self._minute:
                self._minute = minute
                self._refusals.clear()
            caller = event.get("principal") or event.get("ip")
            self._refusals[caller] += 1
            if self._refusals[caller] > MAX_REFUSALS_PER_MINUTE:
                return
            if self._refusals[caller] == MAX_REFUSALS_PER_MINUTE:
                event["note"] = "this caller's further refusals and failures in this minute are left out"
        if self._file:
            fields = {name: _shortened(value) for name, value in event.items() if value is not None}
            line = json.dumps({"time": datetime.now(UTC).isoformat(), "event": event["event"], **fields}, default=str)
            self._file.handle(logging.LogRecord("", logging.INFO, "", 0, line, None, None))


def _shortened(value: object) -> object:
    is_long = isinstance(value, str) and len(value) > MAX_VALUE_LENGTH
    return f"{value!s:.{MAX_VALUE_LENGTH}}..." if is_long else value


audit_log = AuditLog()
