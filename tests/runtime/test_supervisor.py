"""The real supervisor, with and without cgroups."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.cluster import is_running
from harness.waiting import becomes, stays
from offerd.model.errors import OfferdError
from offerd.runtime.supervisor import protocol

from .machine import shell


@pytest.fixture(params=["linux", "posix"])
def agent(request, start, public):
    # Longer than the path of a Unix socket may be.
    return start(public / ("s" * 120), launcher=request.param)


def test_task_starts_clean_in_a_session_of_its_own(machine):
    key = machine.launch("echo $(cut -d' ' -f6 /proc/$$/stat) $(ulimit -n); ls /proc/self/fd; pwd; exit 3")
    report = machine.ended(key)
    first, *descriptors, directory = machine.read(key).splitlines()
    assert report.status == 3 << 8
    assert first == f"{report.pid} {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}"
    assert descriptors == ["0", "1", "2", "3"], "the standard three, and the listing itself"
    assert directory == str(machine.sandbox(key))
    assert machine.run("grep SigIgn /proc/self/status").split()[1].endswith("0" * 7)


@pytest.mark.parametrize(("program", "cause"), [("absent", "No such file"), ("/etc", "denied"), ("a\0b", "null")])
def test_program_that_cannot_run_is_reported(machine, program, cause):
    assert cause in machine.refusal(shell(program, shell=False))
    assert machine.cgroups() == []


@pytest.mark.parametrize("prefix", ["", "timeout 100", "setsid"], ids=["group", "session", "daemon"])
def test_what_a_task_leaves_behind_goes_with_it_and_not_sooner(agent, prefix):
    owner = agent.launch(f"({prefix} sh -c 'echo $$; exec sleep 100' &); sleep 100")
    agent.launch("sleep 100")
    leftover = int(agent.line(owner))
    agent.run("true")
    stays(lambda: is_running(leftover), True, seconds=0.2)
    agent.kill(owner)
    becomes(lambda: is_running(leftover), False)


def test_whole_group_gets_its_grace_period(agent):
    script = 'trap "sleep 0.3; touch saved; exit" TERM; echo up; while :; do sleep 0.05; done'
    key = agent.launch(f"sh -c '{script}' & wait")
    agent.line(key)
    agent.host.signal(key, signal.SIGTERM)
    assert agent.ended(key).status == signal.SIGTERM
    assert (agent.sandbox(key) / "saved").exists()


def test_signal_that_is_no_kill_gives_no_grace_period(agent):
    script = "trap '' HUP; sleep 100 & echo $!; until [ -e go ]; do sleep 0.02; done"
    leftover = int(agent.line(key := agent.launch(script)))
    agent.host.signal(key, signal.SIGHUP)
    agent.run("true")  # The supervisor has read all that came before.
    (agent.sandbox(key) / "go").touch()
    assert agent.ended(key).status == 0
    becomes(lambda: is_running(leftover), False)


def test_signal_that_follows_the_launch_at_once_is_not_lost(machine):
    keys = [machine.open() for _ in range(20)]
    for index, key in enumerate(keys):
        machine.host.launch(machine.runs[key][0], shell("sleep", shell=False, arguments=["sleep", "100"]))
        time.sleep(index % 5 / 1000)
        machine.host.signal(key, signal.SIGTERM)
    machine.until(lambda: len(machine.reports) == len(keys))
    assert {machine.ended(key).status for key in keys} <= {signal.SIGTERM, signal.SIGKILL}, (
        "SIGKILL, if it was not forked"
    )


def test_status_outlives_both_the_agent_and_the_supervisor(agent):
    key = agent.launch("until [ -e go ]; do sleep 0.02; done; exit 5")
    agent.disconnect()
    stays(lambda: is_running(agent.host.supervisor.pid), True, seconds=0.2)
    (agent.sandbox(key) / "go").touch()
    becomes(lambda: is_running(agent.host.supervisor.pid), False)
    assert not any(map(os.path.exists, agent.layout.directories))
    history = agent.host.supervisor.history
    agent.connect()
    assert (agent.reports[key].status, agent.host.supervisor.history) == (5 << 8, history)
    agent.host.forget(key)
    agent.disconnect(wait=True)
    agent.connect()
    assert agent.reports == {}


def test_task_is_stopped_when_the_agent_stays_away(machine):
    doomed, spared = machine.launch(shell("sleep 100", survives=0)), machine.launch("sleep 100")
    machine.disconnect()
    becomes(lambda: is_running(machine.reports[doomed].pid), False)
    machine.connect()
    assert "--recovery_timeout" in machine.ended(doomed).error
    assert machine.reports[spared].running


def test_stop_that_has_begun_is_finished_although_the_agent_returns(machine):
    key = machine.launch(shell("""sh -c 'trap "" TERM; echo up; exec sleep 100' & wait""", survives=0))
    machine.line(key)
    machine.disconnect()
    becomes(lambda: is_running(machine.reports[key].pid), False)
    machine.connect()
    assert "--recovery_timeout" in machine.ended(key).error


def test_process_inside_a_container_has_its_streams_and_ends_with_it(agent):
    key = agent.launch("echo here > note; echo up; sleep 100")
    agent.line(key)
    reader, writer = os.pipe()
    inner = agent.inside(
        key, shell("cat note; sleep 100", stdio=(os.devnull, *[f"/proc/{os.getpid()}/fd/{writer}"] * 2))
    )
    os.close(writer)
    assert os.read(reader, 100) == b"here\n"
    agent.kill(key)
    assert agent.ended(inner).status == signal.SIGKILL
    assert os.read(reader, 100) == b""
    os.close(reader)
    assert "not running" in agent.ended(agent.inside(key, shell("true"))).error


def test_terminal_becomes_the_controlling_one(machine):
    key, (primary, secondary) = machine.launch("sleep 100"), os.openpty()
    inner = machine.inside(
        key, shell("sleep", shell=False, arguments=["sleep", "100"], stdio=[os.ttyname(secondary)] * 3)
    )
    os.write(primary, b"\x03")
    assert machine.ended(inner).status == signal.SIGINT
    os.close(primary)
    os.close(secondary)


def test_newer_supervisor_is_refused(machine, monkeypatch):
    machine.launch("sleep 100")
    machine.disconnect()
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "VERSION", 0)
        with pytest.raises(OfferdError, match="newer offerd"):
            machine.connect()
    machine.disconnect()
    machine.connect()


def test_supervisor_loads_no_module_that_slows_each_fork():
    """`subprocess` loads `threading`, whose hook then runs in every child."""
    program = """
import ctypes, sys
needed = set(sys.modules)  # From Python 3.14 on, `ctypes` itself loads `threading`.
sys.path.append(sys.argv[1])
import offerd.runtime.supervisor.startup
print(*sys.modules.keys() - needed)"""
    command = [sys.executable, "-IS", "-c", program, Path(protocol.__file__).parents[3]]
    assert not {"threading", "asyncio", "random"} & set(subprocess.check_output(command, text=True).split())
