"""Full disks, damaged files, shared work directories and SIGTERM."""

import contextlib
import gzip
import itertools
import json
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from harness import wire
from harness.cluster import OFFERD, is_running
from harness.messages import cpus, ident, mem
from harness.waiting import TIMEOUT, becomes, eventually
from offerd.store.backup import FORMAT_VERSION, read_backup, write_backup
from offerd.store.group_commit import StoreError

SMALLER_THAN_A_PAGE = 4000  # As a limit on files, it fails every commit and leaves room for the log.


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leaving=0):
    (disk / "spare").write_bytes(bytes(leaving))
    with contextlib.suppress(OSError):
        (disk / "ballast").write_bytes(bytes(4 << 20))
    (disk / "spare").unlink()


def last_words(daemon):
    assert daemon.process.wait(TIMEOUT) == 1
    assert "Traceback" not in daemon.log.read_text()
    return daemon.log.read_text().splitlines()[-1]


def start_waiting_task(cluster, agent):
    """It ends once the file `go` exists. Returns its framework and process ID."""
    framework, folder = cluster.subscribe(checkpoint=True, failover_timeout=600), cluster.directory
    command = {"value": f"cd {folder}; echo $$ >pid.new; mv pid.new pid; until [ -e go ]; do sleep 0.05; done"}
    task = {"name": "t", "task_id": ident("t"), "agent_id": ident(agent.id), "resources": [cpus(1), mem(32)]}
    framework.launch(agent, task | {"command": command})
    framework.update("t", state="TASK_RUNNING")
    eventually((folder / "pid").exists)
    return framework, int((folder / "pid").read_text())


def test_a_master_on_a_full_disk_stops_and_has_all_that_it_acknowledged(cluster, small_disk):
    master, acknowledged = cluster.start_master(work_dir=str(small_disk / "master")), set()
    fill(small_disk, leaving=100_000)
    with contextlib.suppress(*wire.BROKEN):
        for role in map("role{}".format, itertools.count()):
            assert master.set_weights({role: 2}) == 200
            acknowledged.add(role)
    assert "disk is full. Free or mend the disk" in last_words(master)
    (small_disk / "ballast").unlink()
    master.start()
    assert acknowledged
    assert acknowledged <= {info["role"] for info in master.query("GET_WEIGHTS")["weight_infos"]}


def test_a_daemon_that_starts_on_a_full_disk_says_so(cluster, small_disk):
    fill(small_disk)
    with pytest.raises(AssertionError, match="exited"):
        cluster.start_master(work_dir=str(small_disk / "master"))
    assert "Free or mend the disk" in last_words(cluster.master)


def test_an_agent_that_cannot_write_its_store_stops_and_loses_no_update(cluster):
    agent = cluster.add_agent()
    framework, _ = start_waiting_task(cluster, agent)
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (SMALLER_THAN_A_PAGE, resource.RLIM_INFINITY))
    (cluster.directory / "go").touch()
    assert "Free or mend the disk" in last_words(agent)
    assert "TASK_FINISHED" not in framework.states("t")
    agent.start()
    framework.update("t", state="TASK_FINISHED")


def test_a_master_refuses_a_registry_that_has_lost_its_end(cluster):
    master = cluster.master
    assert master.set_weights({"web": 2}) == 200
    master.kill()
    Path(master.flags["work_dir"], "registry.sqlite3-wal").unlink()
    master.spawn()
    assert "Restore it from a backup" in last_words(master)


def test_two_daemons_cannot_share_a_work_directory(cluster):
    master = cluster.master
    for mode in (["master"], ["agent", f"--master={master.address}"]):
        command = [*OFFERD, *mode, "--port=0", f"--work_dir={master.flags['work_dir']}"]
        second = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert (second.returncode, "Another daemon is using" in second.stderr) == (1, True)
    assert Path(master.flags["work_dir"], "address").read_text() == master.address


def test_sigterm_stops_both_daemons_and_leaves_tasks_running(cluster):
    master, agent = cluster.master, cluster.add_agent()
    framework, pid = start_waiting_task(cluster, agent)
    for daemon in (master, agent):
        daemon.signal(signal.SIGTERM)
        assert daemon.process.wait(TIMEOUT) == 0
    assert is_running(pid)
    master.start()
    agent.start()
    becomes(master.task_states, {"t": "TASK_RUNNING"})
    framework = cluster.resubscribe(framework)
    (cluster.directory / "go").touch()
    framework.update("t", state="TASK_FINISHED")


def test_a_backup_is_read_back_unless_it_is_damaged_or_newer(tmp_path):
    path, tables = tmp_path / "x.backup", {"agents": {b"\xff": b"\x00" * 1000}}
    write_backup(path, tables)
    assert read_backup(path) == tables
    newer = gzip.compress(json.dumps({"kind": "offerd registry", "format": FORMAT_VERSION + 1}).encode())
    for content, remedy in [(path.read_bytes()[:-9], "damaged"), (b"", "damaged"), (newer, "Upgrade offerd")]:
        path.write_bytes(content)
        with pytest.raises(StoreError, match=remedy):
            read_backup(path)
