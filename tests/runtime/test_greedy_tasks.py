"""Tasks that take more memory or processes than they were given, with cgroups and without. Each stops by itself."""

import contextlib
import math
import os
import signal
import sys
import uuid
from pathlib import Path

import pytest

from harness.waiting import becomes
from offerd.runtime.supervisor.system import procfs

from .machine import needs_root, shell

MB = 1 << 20


def holder(megabytes, then="time.sleep(100)"):
    script = f"import os, time; held = b'x' * ({megabytes} << 20); print('held', flush=True); {then}"
    return f'{sys.executable} -IS -c "{script}"'


def forker(count):
    script = f"import os, time\nfor _ in range({count}):\n try: os.fork() or time.sleep(100)\n except OSError: pass\n"
    return f'exec {sys.executable} -IS -c "{script}print(1, flush=True); time.sleep(100)"'


@pytest.fixture(params=["linux", "posix"])
def small(request, start):
    """An agent of 200 MB."""
    machine = start(resources="mem:200", launcher=request.param)
    if request.param == "linux":
        machine.require("memory", "pids")
    return machine


@pytest.fixture
def confined(start):
    machine = start(resources="mem:200")
    machine.require("memory", "cpu", "pids")
    return machine


def holding(machine, megabytes, **allotted):
    machine.line(key := machine.launch(holder(megabytes), **allotted))
    return key


def running(machine, *keys):
    machine.run("true", mem=32)  # The supervisor has obeyed all that came before.
    return all(machine.reports[key].running for key in keys)


@pytest.mark.parametrize("script", [holder(100), holder(300), f"(setsid {holder(100)} &); sleep 100"])
def test_task_without_mem_goes_before_a_larger_one_within_its_request(small, script):
    spared = holding(small, 130, mem=160), small.launch("sleep 100")
    report = small.ended(small.launch(script))
    assert report.limitation == "mem"
    assert report.error.startswith("Memory limit exceeded: the agent's 200MB ran out. The task asked for no mem")
    assert running(small, *spared)


def test_task_that_claims_its_request_displaces_those_without_and_then_those_beyond_theirs(small):
    without = holding(small, 40)
    beyond = holding(small, 90, mem=32, mem_limit=math.inf)
    first = holding(small, 70, mem=80, mem_limit=1000)
    assert small.ended(without).limitation == "mem"
    assert running(small, beyond, first)
    second = holding(small, 60, mem=80)
    assert "The task asked for 32MB and used 9" in small.ended(beyond).error
    assert running(small, first, second)


def test_tasks_within_their_requests_are_spared_even_if_those_exceed_the_agent(small):
    """Standalone containers are not counted by the master."""
    keys = holding(small, 120, mem=150), holding(small, 120, mem=150)
    assert small.ended(small.launch(holder(50))).limitation == "mem"
    assert running(small, *keys)


def test_only_the_greedy_task_of_an_executor_goes(small):
    group = small.open(mem=132, mem_limit=math.inf)
    modest = holding(small, 70, parent=group)
    neighbour = holding(small, 50, mem=68)
    assert small.ended(small.launch(holder(90), parent=group, mem=32, mem_limit=math.inf)).limitation == "mem"
    assert running(small, modest, neighbour)


def test_pages_that_processes_share_count_once(small):
    small.line(key := small.launch(holder(80, then="os.fork(); os.fork(); time.sleep(100)"), mem=32, mem_limit=1000))
    assert small.ended(small.launch(holder(150))).limitation == "mem"
    assert running(small, key)


def test_kernel_bounds_tasks_while_the_agent_is_away(confined):
    neighbour = holding(confined, 160, mem=190)
    greedy = [confined.launch(f"until [ -e go ]; do sleep 0.02; done; exec {holder(120)}") for _ in range(3)]
    confined.disconnect()
    for key in greedy:
        (confined.sandbox(key) / "go").touch()
    confined.until(lambda: not all(procfs.stat(confined.reports[key].pid) for key in greedy))
    confined.connect()
    confined.until(lambda: not any(confined.reports[key].running for key in greedy))
    assert {confined.reports[key].limitation for key in greedy} == {"mem"}
    assert running(confined, neighbour)


@needs_root
def test_files_that_ended_tasks_left_in_memory_stay_and_cost_no_task_its_request(confined):
    left = Path("/dev/shm", uuid.uuid4().hex)
    try:
        confined.run(f"head -c 120M /dev/zero >{left}", mem=160)
        within = holding(confined, 140, mem=160)
        beyond = confined.ended(confined.launch("head -c 200M /dev/zero | tail -n 1 | sleep 20"))
        assert (beyond.limitation, "files that ended tasks left" in beyond.error) == ("mem", True)
        assert running(confined, within)
        assert left.stat().st_size == 120 * MB
    finally:
        left.unlink(missing_ok=True)


@contextlib.contextmanager
def at_most_pids(count):
    """Puts this process, which stands for the agent, into a cgroup with room for so many more."""
    own = next((it for it in Path("/proc/self/cgroup").read_text().split() if ":pids:" in it), "")
    parent = Path("/sys/fs/cgroup/pids", own.rpartition(":/")[2])
    if not own or not os.access(parent, os.W_OK):
        pytest.skip("needs a pids cgroup of v1 that it may write")
    (cgroup := parent / f"test-{uuid.uuid4().hex}").mkdir()
    try:
        (cgroup / "cgroup.procs").write_text("0")
        (cgroup / "pids.max").write_text(str(int((cgroup / "pids.current").read_text()) + count))
        yield cgroup
    finally:
        (parent / "cgroup.procs").write_text("0")
        becomes((cgroup / "cgroup.procs").read_text, "")  # The holder exits a moment after the supervisor.
        cgroup.rmdir()


@pytest.fixture
def scarce():
    with at_most_pids(160) as cgroup:
        yield cgroup


@pytest.mark.parametrize("launcher", ["linux", "posix"])
def test_tasks_each_within_the_limit_of_one_cannot_take_the_last_processes(scarce, start, launcher):
    machine = start(launcher=launcher)
    modest = [machine.launch(forker(count)) for count in (3, 25)]
    large = machine.launch(forker(60))
    machine.line(large)
    modest.append(machine.launch(forker(35)))
    report = machine.ended(large)
    assert report.limitation == "pids"
    assert report.error.startswith("Process limit exceeded: the task had 61 processes")
    assert running(machine, *modest)
    assert procfs.counter(f"{scarce}/pids.events", b"max") == 0


def test_limit_on_processes_holds_without_cgroups(start):
    machine = start(launcher="posix", container_pids_limit=20)
    modest = machine.launch(forker(10))
    assert machine.ended(machine.launch(forker(30))).error.endswith("--container_pids_limit is 20")
    assert running(machine, modest)


def test_task_without_cpus_has_the_least_weight_and_its_checks_have_their_share_of_that(confined):
    def weight(group):
        name = "cpu.weight" if confined.layout.mount else "cpu.shares"
        return int(procfs.read(f"{confined.layout.roots['cpu']}/{group}/{name}") or 100)

    without, least = confined.launch("sleep 100"), confined.launch("sleep 100", cpus=0.01)
    assert weight(without) == weight(least)
    assert weight(f"{without}/{confined.inside(without, shell('sleep 100'))}") >= 100


def test_task_whose_cgroup_cannot_be_made_does_not_start(confined):
    Path(confined.layout.roots["memory"]).rmdir()
    assert confined.layout.name in confined.refusal("true", mem=32)
    assert confined.cgroups() == []


def test_task_whose_limits_cannot_be_changed_is_ended(confined):
    if confined.layout.mount:
        pytest.skip("needs cgroups v1")
    key, memory = confined.launch("sleep 100", mem=32), confined.layout.roots["memory"]
    if not (with_swap := Path(memory, key, "memory.memsw.limit_in_bytes")).exists():
        pytest.skip("needs swap accounting")
    with_swap.write_text(str(32 * MB))  # The kernel then refuses a higher cap.
    confined.allot(key, mem=64)
    report = confined.ended(key)
    assert report.status == signal.SIGKILL
    assert report.error.startswith("its limits could not be changed")


def test_memory_is_not_counted_again_for_a_child_that_is_about_to_exec(small):
    """The C library's `posix_spawn` uses `vfork`, and the child waits there until the pipe is opened for writing."""
    spawn = (
        "os.waitpid(os.posix_spawn('/bin/true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'f', 0, 0)]), 0)"
    )
    opener = "for _ in $(seq 100); do sleep 0.01; : > f; done"
    script = f"mkfifo f; ({opener}) & {holder(120, f'[{spawn} for _ in range(50)]')}"
    report = small.ended(small.launch(script))
    assert (report.status, report.error) == (0, "")
