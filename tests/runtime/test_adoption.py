"""Tasks outlive the supervisor, its reaper or both, with their output and their exit statuses."""

import contextlib
import os
import random
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

from harness.cluster import is_running
from harness.waiting import becomes
from offerd.runtime.supervisor.stopping import end_all_tasks
from offerd.runtime.supervisor.system import linux

from .machine import shell
from .test_images import mesos
from .test_output import WAIT, numbers

PARENT = "$(cut -d' ' -f4 /proc/$$/stat)"


@pytest.fixture(params=["linux", "posix"])
def agent(request, start):
    return start(launcher=request.param)


def release(machine, key):
    (machine.sandbox(key) / "go").touch()


def kernel_tells_statuses():
    pidfd = linux.pidfd_open(pid := os.posix_spawn("/bin/true", ["true"], {}))
    os.waitpid(pid, 0)
    status = linux.status_of_reaped(pidfd)
    os.close(pidfd)
    return status is not None


def test_no_signal_to_the_parent_harms_another_task(machine):
    key, pid = machine.launch(f"{WAIT}; exit 3"), machine.host.supervisor.pid
    machine.run("for name in TERM HUP INT QUIT USR1 USR2 ALRM TSTP STOP; do kill -$name $PPID; done")
    release(machine, key)
    assert (machine.ended(key).status, machine.host.supervisor.pid) == (3 << 8, pid)


def test_next_supervisor_adopts_the_tasks(agent):
    ending = agent.launch(shell(f"echo one; {WAIT}; echo two; exit 3", survives=0))
    killed = agent.launch("(setsid sh -c 'echo $$; exec sleep 100' &); sleep 100")
    daemon, before = int(agent.line(killed)), (agent.host.supervisor.history, agent.layout)
    assert agent.run("kill -9 $PPID; echo done") == "done\n"
    assert (agent.host.supervisor.history, agent.host.supervisor.layout) == before
    assert agent.ended(agent.inside(killed, shell("true"))).status == 0
    release(agent, ending)
    assert (agent.ended(ending).status, agent.read(ending)) == (3 << 8, "one\ntwo\n")
    assert agent.kill(killed).status == signal.SIGKILL
    becomes(lambda: is_running(daemon), False)
    assert agent.cgroups() == []


def test_tasks_print_and_end_while_the_agent_is_down_and_the_supervisor_is_killed(agent):
    key = agent.launch(f"{WAIT}; kill -9 $PPID; seq 100000; exit 5")
    agent.disconnect()
    release(agent, key)
    becomes(lambda: any(map(os.path.exists, [f"/proc/{agent.reports[key].pid}", *agent.layout.directories])), False)
    agent.connect()
    assert (agent.ended(key).status, agent.read(key)) == (5 << 8, numbers(100000))


def test_next_supervisor_removes_the_cgroup_of_a_launch_that_was_never_recorded(machine):
    machine.require()
    key = machine.launch(WAIT)
    (stray := Path(machine.layout.directories[0], "stray")).mkdir()
    os.kill(machine.host.supervisor.pid, signal.SIGKILL)
    machine.until(lambda: not stray.exists())
    release(machine, key)
    assert machine.ended(key).status == 0


def test_supervisor_replaces_its_reaper(machine):
    key = machine.launch(f"{WAIT}; seq 100000; exit 3")
    supervisor = psutil.Process(machine.host.supervisor.pid)
    supervisor.parent().kill()
    machine.until(
        lambda: (
            len(supervisor.children()) > 1 and any(it.cmdline() == supervisor.cmdline() for it in supervisor.children())
        )
    )
    machine.run("kill -9 $PPID")
    release(machine, key)
    assert (machine.ended(key).status, machine.read(key)) == (3 << 8, numbers(100000))


def test_stopped_reaper_is_resumed(machine):
    key = machine.launch(f"kill -9 $PPID; {WAIT}; kill -STOP {PARENT}; seq 100000; exit 3")
    machine.run("true")
    release(machine, key)
    assert (machine.ended(key).status, machine.read(key)) == (3 << 8, numbers(100000))


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_supervisor_is_stopped_or_killed_while_its_reaper_is_stopped(machine, number):
    reaper = psutil.Process(machine.host.supervisor.pid).parent()
    reaper.suspend()
    becomes(reaper.status, psutil.STATUS_STOPPED)
    os.kill(machine.host.supervisor.pid, number)
    assert machine.run("echo served") == "served\n"


def test_tasks_outlive_both_and_an_unknown_end_is_no_success(agent):
    early, late = agent.launch(WAIT), agent.launch(f"{WAIT}; seq 100000; until [ -e end ]; do sleep 0.01; done; exit 3")
    agent.disconnect()
    agent.kill_supervisor_and_reaper()
    release(agent, early)
    release(agent, late)
    becomes(lambda: is_running(agent.reports[early].pid), False)
    agent.connect()
    report = agent.ended(early)
    assert (report.status, "while no supervisor ran" in report.error) == (None, True)
    (agent.sandbox(late) / "end").touch()
    assert agent.ended(late).status in ([3 << 8] if kernel_tells_statuses() else [3 << 8, None])
    assert agent.read(late) == numbers(100000)
    assert agent.cgroups() == []


def test_operator_ends_the_tasks_that_nobody_supervises(agent):
    key = agent.launch("sleep 100")
    agent.disconnect()
    agent.kill_supervisor_and_reaper()
    end_all_tasks(agent.work_dir)
    becomes(lambda: is_running(agent.reports[key].pid), False)
    assert not any(map(os.path.exists, agent.layout.directories))


@pytest.mark.parametrize("receiver", [int, os.getpgid], ids=["supervisor", "reaper"])
def test_operators_sigterm_ends_all_tasks_while_no_agent_is_connected(agent, receiver):
    key, supervisor = agent.launch("sleep 100"), agent.host.supervisor.pid
    os.kill(receiver(supervisor), signal.SIGTERM)
    assert agent.run("echo served") == "served\n"
    agent.disconnect()
    assert is_running(agent.reports[key].pid)

    def has_stopped():
        with contextlib.suppress(ProcessLookupError):  # Again and again, as it may not have seen the agent leave yet.
            os.kill(receiver(supervisor), signal.SIGTERM)
        return not is_running(supervisor)

    becomes(has_stopped, True)
    assert not is_running(agent.reports[key].pid)
    assert not any(map(os.path.exists, agent.layout.directories))


def test_tasks_sigterm_ends_nothing_while_no_agent_is_connected(agent):
    senders = 'kill $PPID; /bin/kill $PPID; (setsid env -i sh -c "kill $PPID; sleep 0.1" &)'
    key = agent.launch(f"{WAIT}; {senders}; sleep 0.2; touch sent; exit 3")
    agent.disconnect()
    release(agent, key)
    becomes((agent.sandbox(key) / "sent").exists, True)
    agent.connect()
    assert agent.ended(key).status == 3 << 8


def test_holder_lets_go_of_ended_tasks_and_exits(machine):
    key = machine.launch(WAIT)
    pipe = f"{machine.work_dir}/supervisor/pipes/{key}.stdout"

    def files(process):
        with contextlib.suppress(OSError):
            return [str(it.readlink()) for it in Path(f"/proc/{process.pid}/fd").iterdir()]
        return []

    def holders():
        found = psutil.process_iter(["cmdline"])
        return [it for it in found if "holder.py" in (it.info["cmdline"] or ()) and pipe in files(it)]

    (holder,) = machine.until(holders)
    release(machine, key)
    machine.ended(key)
    becomes(lambda: any(it.startswith(pipe) for it in files(holder)), False)
    machine.disconnect()
    becomes(lambda: is_running(holder.pid), False)
    machine.connect()


def test_grace_period_outlasts_the_supervisor(agent):
    script = f'trap "{WAIT}; touch saved; exit" TERM; echo up; while :; do sleep 0.02; done'
    key = agent.launch(f"sh -c '{script}' & wait")
    agent.line(key)
    agent.host.signal(key, signal.SIGTERM)
    agent.until(lambda: not psutil.pid_exists(agent.reports[key].pid))
    agent.run("kill -9 $PPID")
    release(agent, key)
    assert agent.ended(key).status == signal.SIGTERM
    assert (agent.sandbox(key) / "saved").exists()


def test_fetch_goes_on_under_the_next_supervisor(machine, web):
    web.files["/file"] = b"fetched"
    key = machine.launch(shell("cat file", uris=[{"value": f"{web.url}/file"}]))
    os.kill(machine.host.supervisor.pid, signal.SIGKILL)
    assert (machine.ended(key).status, machine.read(key)) == (0, "fetched")


def test_a_fetching_task_gets_its_cgroup_again_if_that_went_between_two_supervisors(machine):
    machine.require("memory")
    with socket.create_server(("127.0.0.1", 0)) as server:
        uris = [{"value": f"http://127.0.0.1:{server.getsockname()[1]}/file"}]
        key = machine.launch(shell("cat /proc/self/cgroup", uris=uris), mem=64)
        with server.accept()[0] as download:
            download.recv(4096)
            for root in machine.host.supervisor.layout.directories:
                Path(root, key).rmdir()
            machine.run("kill -9 $PPID")
            download.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            assert (machine.ended(key).status, f"/{key}\n" in machine.read(key)) == (0, True)


@pytest.mark.parametrize("seed", range(2))
def test_each_task_runs_once_whenever_the_supervisor_is_killed(machine, seed):
    chance, keys, doomed = random.Random(seed), [], []
    reaper = psutil.Process(machine.host.supervisor.pid).parent()
    for _ in range(12):
        supervisor = machine.host.supervisor.pid
        for _ in range(5):
            keys.append(key := machine.open())
            machine.host.launch(machine.runs[key][0], shell(f"echo ran >> runs; seq 30000; exit {len(keys)}"))
        doomed.append(key := machine.open())
        machine.host.launch(machine.runs[key][0], shell("sleep 100"))
        machine.host.signal(key, signal.SIGKILL)
        time.sleep(chance.random() * 0.03)
        os.kill(supervisor, signal.SIGKILL)
        machine.until(lambda before=supervisor: machine.host.supervisor.pid != before)
    machine.until(lambda: machine.reports.keys() == {*keys, *doomed})
    assert [machine.ended(key).status >> 8 for key in keys] == list(range(1, len(keys) + 1))
    assert {(machine.read(key, "runs"), machine.read(key)) for key in keys} == {("ran\n", numbers(30000))}
    assert {machine.ended(key).status for key in doomed} == {signal.SIGKILL}
    machine.until(lambda: len(reaper.children(recursive=True)) == 1)
    assert machine.cgroups() == []


def test_task_in_an_image_has_pipes_and_is_adopted(machine, registry):
    container = mesos(registry.push("app"))
    script = f"echo one; {WAIT}; echo two > /dev/stdout; echo three | tee /dev/stderr; exit 3"
    running = machine.launch(shell(script, container=container), user="nobody")
    machine.line(running)
    prepared = machine.launch(shell("echo four; exit 4", container=container))
    os.kill(machine.host.supervisor.pid, signal.SIGKILL)
    assert (machine.ended(prepared).status, machine.read(prepared)) == (4 << 8, "four\n")
    assert machine.ended(machine.inside(running, shell("echo x > /dev/stdout"))).status == 0
    release(machine, running)
    assert machine.ended(running).status == 3 << 8
    assert (machine.read(running), machine.read(running, "stderr")) == ("one\ntwo\nthree\n", "three\n")
    assert machine.cgroups() == []
