"""How any part of a daemon writes to the audit log. `offerd.daemons.audit_log` has the file."""

from typing import Literal

import structlog

MARK = "is_audit"

Event = Literal["changed", "killed", "entered", "failed", "refused"]

log = structlog.get_logger()


def audit(event: Event, action: str, **fields: object) -> None:
    """Record who did what. `fields` name the caller, as `principal`, and what she acted on. None is left out."""
    log.info(event, action=action, **fields, **{MARK: True})
