"""The audit log's file. `test_teams.py` checks what real daemons write to it."""

import contextlib
import json

import pytest
import structlog

from offerd.daemons import audit_log
from offerd.model.access.audit import MARK
from offerd.model.errors import InvalidError


def write(log, event, **fields):
    with contextlib.suppress(structlog.DropEvent):
        log(None, "info", {"event": event, MARK: True, **fields})


def test_a_flood_of_refusals_hides_nobody_else(tmp_path, monkeypatch):
    monkeypatch.setattr(audit_log.time, "monotonic", lambda: 0)
    (log := audit_log.AuditLog()).write_to(file := tmp_path / "audit.log", 1 << 30)
    for _ in range(2 * audit_log.MAX_REFUSALS_PER_MINUTE):
        write(log, "refused", principal="mallory")
    write(log, "killed", principal="mallory", task_id="a\nb" * 5000)
    write(log, "refused", principal="bob")
    *flood, kill, other = map(json.loads, file.read_text().splitlines())
    assert len(flood) == audit_log.MAX_REFUSALS_PER_MINUTE
    assert "left out" in flood[-1]["note"]
    assert len(kill["task_id"]) < audit_log.MAX_VALUE_LENGTH + 10
    assert other["principal"] == "bob"


def test_rotation_bounds_the_files_and_keeps_them_private(tmp_path):
    (log := audit_log.AuditLog()).write_to(tmp_path / "audit.log", 200)
    for number in range(100):
        write(log, "changed", number=number)
    assert [it.stat().st_mode & 0o777 for it in tmp_path.iterdir()] == [0o600] * (audit_log.OLDER_FILES + 1)
    assert json.loads((tmp_path / "audit.log").read_text().splitlines()[-1])["number"] == 99


def test_a_file_that_cannot_be_made_is_reported_at_the_start(tmp_path):
    with pytest.raises(InvalidError, match="--audit_log"):
        audit_log.AuditLog().write_to(tmp_path / "absent" / "audit.log", 200)
