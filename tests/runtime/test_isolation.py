"""Limits on real processes. Cases run on the machine's cgroups, and on v2 as well where that is mounted beside v1."""

import math
import os
import resource
import time
from pathlib import Path

import psutil
import pytest

from harness.cluster import is_running
from harness.waiting import becomes
from offerd.agent.allotments import VolumeShare
from offerd.agent.host import Volume
from offerd.model.errors import OfferdError
from offerd.runtime.launch import privileges
from offerd.runtime.supervisor.cgroups import layout
from offerd.runtime.supervisor.stopping import end_all_tasks

from .machine import needs_root, shell

MB = 1 << 20
UNIFIED = Path("/sys/fs/cgroup/unified")
SPIN = "while :; do :; done"


def hog(megabytes):
    return f"dd if=/dev/zero of=/dev/null bs={megabytes}M count=1"


@pytest.fixture(params=["/sys/fs/cgroup", *[UNIFIED] * UNIFIED.exists()], ids=str)
def either(request, start):
    machine = start(cgroups_hierarchy=request.param)
    machine.require()
    return machine


@pytest.fixture
def limited(start):
    machine = start(cgroups_limit_swap=os.geteuid() == 0 and psutil.swap_memory().total > 0)
    machine.require("memory", "cpu", "pids")
    return machine


def test_kill_leaves_no_process_however_it_hides(either):
    either.launch("sleep 100")
    key = either.launch("(setsid env -i sh -c 'echo $$; while :; do sleep 100 & sleep 0.01; done' &); sleep 100")
    daemon = psutil.Process(int(either.line(key)))
    children = either.until(daemon.children)
    either.kill(key)
    assert not any(is_running(process.pid) for process in [daemon, *children])
    assert key not in [path.name for path in either.cgroups()]


def test_cgroups_go_with_the_supervisor(either):
    key = either.launch("sleep 100")
    end_all_tasks(either.work_dir)
    becomes(lambda: is_running(either.host.supervisor.pid), False)
    assert not is_running(either.reports[key].pid)
    assert not any(map(os.path.exists, either.layout.directories))


def test_v2_cgroup_with_processes_hands_down_no_controllers(either):
    """An agent in a container may have no other kind."""
    if not either.layout.mount:
        pytest.skip("needs cgroups v2")
    key = either.launch("sleep 100")
    layout.delegate(f"{either.layout.directories[0]}/{key}")
    assert either.ended(either.inside(key, shell("true"))).status == 0


def test_any_agent_removes_the_empty_cgroups_of_a_dead_one_and_spares_the_living(start):
    dead, living = start(), start()
    dead.require()
    dead.kill_supervisor_and_reaper()
    start()
    becomes(lambda: any(map(os.path.exists, dead.layout.directories)), False)
    assert living.run("echo alive") == "alive\n"


@pytest.mark.parametrize("script", [f"exec {hog(100)}", f"{hog(100)}; true", f"{hog(100)}; sleep 100"])
def test_task_that_outgrows_its_memory_is_ended(limited, script):
    neighbour = limited.launch("sleep 100", mem=32)
    report = limited.ended(limited.launch(script, mem=40))
    assert report.limitation == "mem"
    assert report.error.startswith("Memory limit exceeded: Requested: 40MB")
    assert limited.reports[neighbour].running


@pytest.mark.parametrize(
    ("allotted", "used"),
    [({"mem": 1}, 20), ({"mem": 32, "mem_limit": 128}, 100), ({"mem": 32, "mem_limit": math.inf}, 100), ({}, 100)],
)
def test_memory_within_the_limit_may_be_used(limited, allotted, used):
    assert limited.run(f"{hog(used)} && echo done", **allotted) == "done\n"


def test_memory_is_raised_and_never_lowered(limited):
    key = limited.launch(f"until [ -e go ]; do sleep 0.02; done; {hog(100)}", mem=32)
    limited.allot(key, mem=128)
    limited.allot(key, mem=32)
    limited.run("true")  # The supervisor has read all that came before.
    assert limited.statistics(key).mem_limit_bytes == 128 * MB
    (limited.sandbox(key) / "go").touch()
    assert limited.ended(key).status == 0


def test_nested_containers_share_the_memory_of_their_parent(limited):
    group = limited.open(mem=64)
    quiet = limited.launch("sleep 100", parent=group)
    assert limited.run(f"{hog(40)} && pwd", parent=group).startswith(f"{limited.sandbox(group)}/containers/")
    assert "Requested: 32MB" in limited.ended(limited.launch(hog(40), parent=group, mem=32)).error
    assert "Requested: 64MB" in limited.ended(limited.launch(hog(100), parent=group)).error
    limited.kill(quiet)
    assert limited.cgroups() == []


def cpu_seconds(machine, key):
    statistics = machine.statistics(key)
    return statistics.cpus_user_time_secs + statistics.cpus_system_time_secs


def test_cpus_is_a_weight(limited):
    pinned = f"exec taskset -c {min(os.sched_getaffinity(0))} sh -c '{SPIN}'"
    light, heavy = limited.launch(pinned, cpus=0.1), limited.launch(pinned, cpus=2)
    before = cpu_seconds(limited, light)
    limited.until(lambda: cpu_seconds(limited, heavy) > 0.6)
    assert cpu_seconds(limited, light) - before < 0.25
    assert limited.statistics(light).cpus_nr_throttled == 0


@pytest.mark.parametrize(("flags", "allotted"), [({}, {"cpus_limit": 0.05}), ({"cgroups_enable_cfs": True}, {})])
def test_cpus_is_a_cap_when_asked(limited, start, flags, allotted):
    machine, began = start(**flags), time.monotonic()
    key = machine.launch(SPIN, cpus=0.05, **allotted)
    machine.until(lambda: machine.statistics(key).cpus_nr_throttled > 5)
    assert cpu_seconds(machine, key) < 0.05 * (time.monotonic() - began) + 0.05


def test_number_of_processes_is_limited(limited, start):
    machine = start(container_pids_limit=10)
    machine.ended(key := machine.launch("for n in $(seq 20); do sleep 100 & echo $n; done"))
    assert machine.read(key).split()[-1] == "9"


def test_posix_isolators_limit_nothing(start):
    assert start(isolation="posix/cpu,posix/mem").run(f"{hog(100)} && echo done", mem=32) == "done\n"


def test_named_isolator_that_cannot_be_enforced_stops_the_start(start):
    with pytest.raises(OfferdError, match="--isolation on memory: --launcher=posix"):
        start(launcher="posix", isolation="cgroups/mem")


@pytest.mark.parametrize("launcher", ["linux", "posix"])
def test_statistics_cover_every_process(start, launcher):
    machine = start(launcher=launcher, container_disk_watch_interval="50ms")
    script = f"head -c 2M /dev/zero > file; ({SPIN}) & dd if=/dev/zero bs=20M count=1 | sleep 100"
    key = machine.launch(script, cpus=0.5, mem=64, disk=10)
    machine.until(lambda: cpu_seconds(machine, key) > 0.1 and machine.statistics(key).mem_rss_bytes > 20 * MB)
    machine.until(lambda: machine.statistics(key).disk_used_bytes >= 2 * MB)
    statistics = machine.statistics(key)
    assert (statistics.processes, statistics.threads) == (4, 4)
    assert (statistics.cpus_limit, statistics.mem_limit_bytes, statistics.disk_limit_bytes) == (0.5, 64 * MB, 10 * MB)


def test_statistics_on_either_version(either):
    key = either.launch(SPIN)
    either.until(lambda: cpu_seconds(either, key) > 0.05)
    assert either.statistics(key).processes == 1


def test_disk_is_enforced_where_it_was_allocated(start):
    machine, fill = start(container_disk_watch_interval="50ms"), "head -c 3M /dev/zero > {}; sleep 100"
    volume = {"attached": {"data": Volume("web", "v", "", False)}, "volumes": (VolumeShare("data", 2, False),)}
    spared = [machine.launch(fill.format("file")), machine.launch(fill.format("file"), disk=4)]
    report = machine.ended(machine.launch(fill.format("file"), disk=2))
    assert (report.limitation, report.error.partition(") ")[2]) == ("disk", "exceeds quota (2MB)")
    report = machine.ended(machine.launch(fill.format("data/file"), disk=100, **volume))
    assert report.error.endswith("exceeds quota (2MB) of the volume at 'data'")
    assert machine.ended(machine.launch(fill.format("file"), parent=machine.open(disk=2))).limitation == "disk"
    assert all(machine.reports[key].running for key in spared)


@needs_root
def test_volumes_are_mounted_for_the_task_alone(machine, public):
    (public / "shared").mkdir(0o777)
    (public / "shared").chmod(0o777)
    (public / "shared/file").write_text("one\n")
    volumes = [
        {"container_path": "in/ro", "host_path": str(public / "shared"), "mode": "RO"},
        {"container_path": "rw", "host_path": str(public / "shared"), "mode": "RW"},
        {"container_path": "single", "host_path": str(public / "shared/file"), "mode": "RO"},
    ]
    script = "cat in/ro/file single; touch in/ro/no || touch data/no || touch rw/yes"
    kept = {"attached": {"data": Volume("web", "v", "", False)}, "volumes": (VolumeShare("data", 2, True),)}
    assert machine.run(shell(script, container={"volumes": volumes}), user="nobody", **kept) == "one\none\n"
    assert sorted(path.name for path in (public / "shared").iterdir()) == ["file", "yes"]
    assert str(public) not in Path("/proc/self/mountinfo").read_text()


@needs_root
def test_nested_containers_share_a_directory_of_their_parent(machine):
    source = {"type": "SANDBOX_PATH", "sandbox_path": {"type": "PARENT", "path": "common"}}
    container = {"volumes": [{"container_path": "here", "mode": "RW", "source": source}]}
    options = {"parent": machine.open(user="nobody"), "user": "nobody"}
    machine.run(shell("id -un > here/note", container=container), **options)
    assert machine.run(shell("cat here/note", container=container), **options) == "nobody\n"


def test_rlimits_are_set(machine):
    limits = {"rlimits": [{"type": "RLMT_NOFILE", "soft": 100, "hard": 200}]}
    assert machine.run(shell("ulimit -Sn; ulimit -Hn", container={"rlimit_info": limits})) == "100\n200\n"


def test_rlimit_that_the_agent_cannot_give_is_refused_by_name(machine, monkeypatch):
    monkeypatch.setattr(privileges, "_of_agent", frozenset)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits = {"rlimits": [{"type": "RLMT_NOFILE", "soft": 1, "hard": most + 1}]}
    refusal = machine.refusal(shell("true", container={"rlimit_info": limits}))
    assert f"nofile cannot be above the agent's own hard limit, {most}" in refusal


@pytest.mark.parametrize(
    ("container", "named"),
    [
        ({"tty_info": {}}, "container.tty_info"),
        ({"mesos": {"image": {"type": "APPC"}}}, "container.mesos.image.appc"),
        ({"volumes": [{"container_path": "v", "mode": "RW", "source": {"type": "CSI_VOLUME"}}]}, "source.csi_volume"),
        ({"type": "DOCKER", "docker": {"image": "?", "parameters": [{"key": "uts", "value": ""}]}}, "parameters (uts)"),
    ],
)
def test_option_that_is_not_honoured_is_refused_by_name(machine, container, named):
    assert named in machine.refusal(shell("true", container=container))
