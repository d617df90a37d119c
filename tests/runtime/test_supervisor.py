"""The real supervisor, with the test in the place of the agent."""

import asyncio
import json
import os
import resource
import signal
import uuid

import psutil
import pytest

from harness.cluster import is_running
from harness.waiting import becomes, eventually, stays
from offerd.model.errors import OfferdError
from offerd.runtime import supervisor
from offerd.runtime.supervisor import journal
from offerd.runtime.supervisor_link import SupervisorLink

OPEN_FILES = (321, resource.getrlimit(resource.RLIMIT_NOFILE)[1])


class StandIn:
    def __init__(self, directory):
        self.directory, self.loop, self.reports = directory, asyncio.new_event_loop(), {}
        # Longer than the path of a Unix socket may be.
        self.link = SupervisorLink(directory / ("s" * 120), OPEN_FILES)

    def connect(self):
        self.reports = {report.key: report for report in self.loop.run_until_complete(self.link.connect())}
        self.listening = self.loop.create_task(self.link.listen(lambda it: self.reports.update({it.key: it})))

    def disconnect(self, wait=False):
        self.loop.run_until_complete(self.link.close(wait_for_exit=wait))
        self.loop.run_until_complete(self.listening)

    def until(self, condition):
        return eventually(lambda: self.loop.run_until_complete(asyncio.sleep(0.001)) or condition())

    def launch(self, script, survives=60, program="/bin/sh"):
        key = uuid.uuid4().hex
        (sandbox := self.directory / key).mkdir()
        environment = {"PATH": os.defpath, "MESOS_SANDBOX": str(sandbox)}
        command = {"program": program, "argv": ["sh", "-c", script], "environment": environment}
        self.link.request("launch", key=key, sandbox=str(sandbox), user=None, survives=survives, **command)
        self.until(lambda: key in self.reports)
        return key

    def ended(self, key):
        self.until(lambda: not self.reports[key].running)
        return self.reports[key]

    def line(self, key):
        path = self.directory / key / "stdout"
        return eventually(lambda: path.read_text().endswith("\n") and path.read_text().strip())


@pytest.fixture
def agent(tmp_path):
    agent = StandIn(tmp_path)
    agent.connect()
    yield agent
    for key in agent.reports:
        agent.link.request("signal", key=key, number=signal.SIGKILL)
    agent.disconnect(wait=True)
    agent.loop.close()


def test_task_starts_clean_in_a_session_of_its_own(agent):
    key = agent.launch("echo $(cut -d' ' -f6 /proc/$$/stat) $(ulimit -n) $(ls /proc/$$/fd | wc -l) $PWD; exit 3")
    report = agent.ended(key)
    session, open_files, descriptors, directory = agent.line(key).split()
    assert (report.status, int(session), int(open_files)) == (3 << 8, report.pid, OPEN_FILES[0])
    assert int(descriptors) <= 5, "the standard three, and the shell's own pipe"
    assert directory == str(agent.directory / key)


@pytest.mark.parametrize(("program", "cause"), [("absent", "No such file"), ("/etc", "denied"), ("a\0b", "null")])
def test_program_that_cannot_run_is_reported(agent, program, cause):
    report = agent.ended(agent.launch("", program=program))
    assert (report.pid, report.status) == (0, None)
    assert cause in report.error


@pytest.mark.parametrize("prefix", ["", "timeout 100", "setsid"], ids=["group", "session", "daemon"])
def test_what_a_task_leaves_behind_goes_with_it_and_not_sooner(agent, prefix):
    owner = agent.launch(f"({prefix} sh -c 'echo $$; exec sleep 100' &); sleep 100")
    agent.launch("sleep 100")
    leftover = int(agent.line(owner))
    agent.ended(agent.launch("true"))
    stays(lambda: is_running(leftover), True, seconds=0.3)
    agent.link.request("signal", key=owner, number=signal.SIGKILL)
    agent.ended(owner)
    becomes(lambda: is_running(leftover), False)


def test_whole_group_gets_its_grace_period(agent):
    key = agent.launch("""sh -c 'trap "sleep 0.3; touch saved; exit" TERM; echo up; sleep 100 & wait' & wait""")
    agent.line(key)
    agent.link.request("signal", key=key, number=signal.SIGTERM)
    assert agent.ended(key).status == signal.SIGTERM
    assert (agent.directory / key / "saved").exists()


def test_status_outlives_both_the_agent_and_the_supervisor(agent):
    key = agent.launch("until [ -e ../go ]; do sleep 0.02; done; exit 5")
    agent.disconnect()
    stays(lambda: is_running(agent.link.pid), True, seconds=0.2)
    (agent.directory / "go").touch()
    becomes(lambda: is_running(agent.link.pid), False)
    agent.connect()
    assert agent.reports[key].status == 5 << 8
    agent.link.request("forget", key=key)
    agent.disconnect(wait=True)
    agent.connect()
    assert agent.reports == {}


def test_task_is_stopped_when_the_agent_stays_away(agent):
    doomed, spared = agent.launch("sleep 100", survives=0), agent.launch("sleep 100")
    agent.disconnect()
    becomes(lambda: is_running(agent.reports[doomed].pid), False)
    agent.connect()
    assert "--recovery_timeout" in agent.ended(doomed).error
    assert agent.reports[spared].running


def test_next_supervisor_ends_what_a_killed_one_left(agent):
    key = agent.launch("sleep 100")
    psutil.Process(agent.link.pid).kill()
    agent.until(agent.listening.done)
    agent.connect()
    report = agent.reports[key]
    assert (report.running, report.status) == (False, None)
    becomes(lambda: is_running(report.pid), False)


def test_newer_supervisor_is_refused(agent, monkeypatch):
    agent.launch("sleep 100")
    agent.disconnect()
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "VERSION", 0)
        with pytest.raises(OfferdError, match="newer offerd"):
            agent.connect()
    agent.disconnect()
    agent.connect()


def test_journal_skips_half_a_line(tmp_path):
    path = tmp_path / "journal"
    path.write_text(json.dumps({"key": "a", "pid": 1}) + '\n{"key": "b", "p')
    log = journal.Journal(path)
    log.append({"key": "a", "pid": 2})
    assert log.read() == [{"key": "a", "pid": 2}]
