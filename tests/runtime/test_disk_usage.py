"""Use of the disk cannot be hidden, and one task's measurement holds up no other's."""

import asyncio
import contextlib
import itertools
import os
import shlex
import subprocess
import sys
import threading

import pytest

from offerd.agent.allotments import VolumeShare
from offerd.agent.host import Volume
from offerd.runtime.disk.quota_watch import QuotaWatch
from offerd.runtime.disk.usage import DiskQuota, Measurement

from .disks import NOBODY, as_ordinary_user, make_deep, mount, tmpfs
from .machine import shell
from .test_images import mesos

MB = 1 << 20
UNLINKED = "exec 3> {0}; rm {0}; head -c 3000000 /dev/zero >&3; echo done; exec sleep 100"
MAPPED = """
import ctypes, os, time
file = os.open("file", os.O_RDWR | os.O_CREAT)
os.unlink("file")
os.write(file, bytes(3 << 20))
ctypes.CDLL(None).mmap(None, ctypes.c_size_t(3 << 20), 1, 1, file, ctypes.c_long(0))
os.close(file)
print("done", flush=True)
time.sleep(100)
"""


def used(path, *pids):
    measurement = Measurement(DiskQuota("", "", [str(path)], 0, lambda: pids))
    list(measurement.run())
    return measurement.used.bytes


@pytest.mark.parametrize("launcher", ["linux", "posix"])
def test_hidden_use_fails_the_task(start, public, launcher):
    machine = start(launcher=launcher, container_disk_watch_interval="50ms")
    innocent = [
        machine.launch(UNLINKED.format(public / "outside"), disk=2),
        machine.launch("head -c 1M /dev/zero > a; ln a b; ln a c; truncate -s 1G d; echo done; sleep 100", disk=2),
    ]
    scripts = [
        UNLINKED.format("file"),
        f"setsid sh -c {shlex.quote(UNLINKED.format('file'))} & sleep 100",
        f"{sys.executable} -IS -c {shlex.quote(MAPPED)}",
        "mkdir d; exec 3> d/file; chmod 0 d; head -c 3M /dev/zero >&3; exec 3>&-; sleep 100",
        "seq 5000 | xargs touch; sleep 100",
    ]
    assert [machine.line(key) for key in innocent] == ["done"] * 2
    guilty = [machine.launch(script, disk=2) for script in scripts]
    volume = {"attached": {"data": Volume("web", "v", "", False)}, "volumes": (VolumeShare("data", 2, False),)}
    guilty.append(machine.launch(UNLINKED.format("data/file"), disk=100, **volume))
    assert [machine.ended(key).limitation for key in guilty] == ["disk"] * len(guilty)
    assert all(machine.reports[key].running for key in innocent)


def test_unlinked_file_in_an_image_counts(start, registry):
    machine, container = start(container_disk_watch_interval="50ms"), mesos(registry.push("app"))
    keys = [machine.launch(shell(UNLINKED.format(it), container=container), disk=2) for it in ("file", "/file")]
    assert [machine.ended(key).limitation for key in keys] == ["disk"] * 2


def test_ordinary_user_sees_into_closed_directories_and_leaves_them_closed(public):
    public.chmod(0o777)

    def case():
        (closed := public / "box/closed").mkdir(parents=True)
        deepest = make_deep(closed, 700)
        os.write(os.open("file", os.O_WRONLY | os.O_CREAT, dir_fd=deepest), bytes(8 * MB))
        os.fchmod(deepest, 0o400)
        closed.chmod(0)
        closed.parent.chmod(0)
        return used(public / "box") >= 8 * MB, closed.parent.stat().st_mode & 0o777, os.fstat(deepest).st_mode & 0o777

    assert as_ordinary_user(case) == (True, 0, 0o400)


def test_ordinary_user_sees_a_file_that_is_only_mapped(public):
    public.chmod(0o777)
    become = f"import os, ctypes; os.setgid({NOBODY}); os.setuid({NOBODY}); ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)"
    script = become * (os.geteuid() == 0) + MAPPED
    with subprocess.Popen([sys.executable, "-ISc", script], cwd=public, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        found = as_ordinary_user(lambda: used(public, process.pid))
        process.kill()
    assert found // MB == 3


def test_unlinked_file_with_a_path_too_long_to_tell_counts(tmp_path):
    with contextlib.ExitStack() as opened:
        opened.callback(subprocess.run, ["rm", "-r", tmp_path / "deeper"], check=True)
        opened.callback(os.close, deepest := make_deep(tmp_path, 700))
        before = used(tmp_path, os.getpid())
        opened.callback(os.close, file := os.open("file", os.O_WRONLY | os.O_CREAT, dir_fd=deepest))
        os.unlink("file", dir_fd=deepest)
        os.write(file, bytes(MB))
        assert used(tmp_path, os.getpid()) - before >= MB


def test_what_is_only_mounted_in_a_sandbox_does_not_count(tmp_path):
    with tmpfs(tmp_path / "disk") as disk:
        for name in ("box/directory", "share"):
            (disk / name).mkdir(parents=True)
        (disk / "box/file").touch()
        (disk / "share/file").write_bytes(bytes(MB))
        mount("--bind", disk / "share", disk / "box/directory")
        mount("--bind", disk / "share/file", disk / "box/file")
        assert used(disk / "box") < MB


def test_measurement_that_is_endless_stuck_or_failing_delays_no_other(tmp_path):
    (tmp_path / "file").write_bytes(bytes(2 * MB))
    release, paths = threading.Event(), [str(tmp_path)]
    quotas = [
        DiskQuota("endless", "", paths, 100, lambda: itertools.repeat(os.getpid())),
        DiskQuota("stuck", "", paths, 100, lambda: () * release.wait()),
        DiskQuota("failing", "", [str(tmp_path / ("x" * 300))], 100),
        DiskQuota("greedy", "", paths, 1),
    ]

    async def case():
        found = asyncio.Queue()
        watching = asyncio.create_task(QuotaWatch(0.01, lambda: quotas, lambda key, _: found.put_nowait(key)).run())
        try:
            return [await asyncio.wait_for(found.get(), 20) for _ in range(2)]
        finally:
            release.set()
            watching.cancel()

    assert asyncio.run(case()) == ["greedy"] * 2
