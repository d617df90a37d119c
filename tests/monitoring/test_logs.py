import json
import socket
import subprocess
import sys

import pytest

from harness.waiting import eventually
from offerd.daemons.logs import MAX_VALUE_LENGTH, MAX_WARNINGS_PER_SECOND

from .conftest import ADMIN, ODD_NAME

PROGRAM = """
import logging, sys, structlog, warnings
from offerd.daemons.logs import configure_logs
configure_logs("INFO", sys.argv[1])
log, text = structlog.get_logger(), sys.argv[2]
log.debug("hidden")
log.info("named", name=text, long=text * 1000)
log.error("failed", exc_info=ValueError(text))
logging.getLogger("library").warning("%s", text)
warnings.warn(text)
for _ in range(1000):
    log.warning("refused a stranger")
"""


def events(daemon, name):
    return [it for it in map(json.loads, daemon.log.read_text().splitlines()) if it["event"] == name]


def test_events_carry_ids_and_callers(watched):
    master = watched.master
    assert [it["agent_id"] for it in events(master, "agent registered")] == [watched.agent.id]
    [subscribed] = events(master, "framework subscribed")
    assert (subscribed["framework_id"], subscribed["name"]) == (watched.framework.info["id"]["value"], ODD_NAME)
    assert ("UPDATE_QUOTA", ADMIN[0]) in [(it["call"], it["principal"]) for it in events(master, "operator call")]
    assert f"event=registered agent_id={watched.agent.id}" in watched.agent.log.read_text()


def test_a_refusal_is_logged_without_secrets(watched):
    assert watched.master.as_user((ADMIN[0], "wrong-secret")).request("GET", "/roles?key=url-secret").status == 401
    [refusal] = eventually(lambda: [it for it in events(watched.master, "refused a request") if it["path"] == "/roles"])
    assert (refusal["level"], refusal["ip"]) == ("warning", "127.0.0.1")
    assert "-secret" not in watched.master.log.read_text()


def test_a_warning_about_the_flags_has_the_form_of_the_log(tmp_path):
    (credential := tmp_path / "credential").write_text("ann secret")
    credential.chmod(0o644)
    with socket.create_server(("127.0.0.1", 0)) as master:
        flags = [f"--master=127.0.0.1:{master.getsockname()[1]}", f"--work_dir={tmp_path}", "--log_format=json"]
        flags += [f"--credential={credential}", "--resources=gpus:1000000"]  # Too many, which ends the start.
        ended = subprocess.run([sys.executable, "-m", "offerd", "agent", *flags], capture_output=True, timeout=60)
    assert not ended.stdout
    assert json.loads(ended.stderr.splitlines()[0])["flag"] == "--credential"


@pytest.mark.parametrize("form", ["logfmt", "json"])
def test_text_stays_text_and_is_bounded(form):
    output = subprocess.run([sys.executable, "-c", PROGRAM, form, ODD_NAME], capture_output=True, check=True).stderr
    lines = output.decode().removesuffix("\n").split("\n")
    assert all(line.isprintable() and line.startswith("{" if form == "json" else "time=") for line in lines)
    assert max(map(len, lines)) < 3 * MAX_VALUE_LENGTH
    refusals = sum("refused a stranger" in line for line in lines)
    assert len(lines) - refusals == 4
    assert MAX_WARNINGS_PER_SECOND <= refusals < 1000
