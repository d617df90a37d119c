"""Archives, downloads and images that are made to cost too much, and honest large ones. Each ends by itself."""

import gzip
import itertools
import lzma
import os
import tarfile
import time
from pathlib import Path

import psutil
import pytest

from offerd.agent.allotments import VolumeShare
from offerd.agent.host import Volume
from offerd.runtime.provisioner.fetcher import sources
from offerd.runtime.provisioner.request import ProvisionError
from offerd.runtime.supervisor.system import linux

from . import registry as registries
from .machine import needs_root, shell
from .test_fetcher import fetching, tar
from .test_images import mesos

MB = 1 << 20
OK = b"HTTP/1.0 200 OK\r\n\r\n"


def zeros(megabytes):
    return gzip.compress(bytes(MB)) * megabytes


def header(kind, size):
    member = tarfile.TarInfo("name")
    member.type, member.size = kind, size
    return gzip.compress(member.tobuf())


@pytest.fixture
def small_disk(public):
    if os.geteuid():
        pytest.skip("needs root")
    (disk := public / "disk").mkdir()
    linux.mount("none", str(disk), "tmpfs", 0, "size=40m,nr_inodes=2000")
    yield disk
    registries.run("umount", "--lazy", disk)


@pytest.fixture
def cramped(small_disk, start):
    return start(small_disk / "work")


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_huge_header_is_not_read(machine, web, kind):
    web.files["/a.tgz"] = header(kind, 300 * MB) + zeros(300)
    assert "it has a header of 314572800 bytes" in machine.refusal(fetching("true", f"{web.url}/a.tgz"), mem=32)


def test_memory_is_bounded_whatever_takes_it(machine, web):
    packed = bytearray(lzma.compress(tar(("small", b"x")), lzma.FORMAT_ALONE))
    packed[1:5] = (256 * MB).to_bytes(4, "little")  # The size of the dictionary that unpacking it needs.
    web.files["/a.tar.xz"] = bytes(packed)
    web.streams["/moving"] = lambda: [b"HTTP/1.0 302 Found\r\nLocation: /file\r\n\r\n", *[bytes(MB)] * 300]
    for name in ("a.tar.xz", "moving"):
        assert "it takes over 128MB of memory" in machine.refusal(fetching("true", f"{web.url}/{name}"), mem=32)
    assert "it takes over 140MB of memory" in machine.refusal(fetching("true", f"{web.url}/moving"), mem=140)


def test_small_task_gets_an_honest_large_archive(machine, web):
    widest = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 64 * MB}]  # As from `xz -9`.
    web.files["/a.tar.xz"] = lzma.compress(tar(("small", b"x")), filters=widest)
    web.files["/b.tgz"] = header(tarfile.REGTYPE, 150 * MB) + zeros(151)
    command = fetching("cat small name | wc -c", f"{web.url}/a.tar.xz", f"{web.url}/b.tgz")
    assert machine.run(command, mem=32, disk=160) == f"{150 * MB + 1}\n"


def test_fetch_stops_at_the_tasks_disk_and_leaves_nothing(machine, web):
    web.files["/a.gz"] = zeros(100)
    web.streams["/endless"] = lambda: [OK, *[bytes(MB)] * 100]
    for name in ("a.gz", "endless"):
        report = machine.ended(key := machine.launch(fetching("true", f"{web.url}/{name}"), disk=5))
        assert report.error.endswith("more than the task's disk (5MB); ask for more disk")
        assert sorted(path.name for path in machine.sandbox(key).iterdir()) == ["stderr", "stdout"]


def test_fetch_without_disk_stops_before_the_disk_is_low(cramped, web):
    neighbour = cramped.launch("head -c 2M /dev/zero >file; sleep 100")
    web.files["/bytes.gz"] = zeros(100)
    web.files["/files.tar"] = tar(*((f"d/{number}", b"") for number in range(2500)))
    web.files["/honest.gz"] = zeros(20)
    for name, unit in (("bytes.gz", "MB"), ("files.tar", "files")):
        error = cramped.refusal(fetching("true", f"{web.url}/{name}"))
        assert error.endswith(f"{unit}, which is more than the agent's disk can spare")
    assert cramped.run(fetching("wc -c <honest", f"{web.url}/honest.gz")) == f"{20 * MB}\n"
    assert cramped.reports[neighbour].running


def test_fetch_may_fill_the_disk_that_its_task_asked_for(cramped, web):
    web.files["/large.gz"] = zeros(31)
    assert cramped.run(fetching("wc -c <large", f"{web.url}/large.gz"), disk=33) == f"{31 * MB}\n"


def test_pull_stops_before_the_disk_is_low(cramped, registry):
    honest = registry.push("app")
    bomb = registry.push_layers("bomb", tar(("zeros", bytes(60 * MB)), compression="gz"))
    assert cramped.refusal(shell("true", container=mesos(bomb)), mem=32).endswith("the agent's disk can spare")
    cramped.until(lambda: not any((cramped.work_dir / "launches").iterdir()))
    assert cramped.run(shell("cat /etc/release", container=mesos(honest)), mem=32) == "inside\n"


@pytest.fixture
def overlay(public, registry):
    for name in ("lower", "upper", "work", "merged"):
        (public / name).mkdir()
    layers = f"lowerdir={public}/lower,upperdir={public}/upper,workdir={public}/work"
    linux.mount("overlay", str(public / "merged"), "overlay", 0, layers)
    yield public / "merged"
    registries.run("umount", "--lazy", public / "merged")


def test_image_is_copied_where_overlay_cannot_be_an_upper_layer(overlay, start, registry):
    machine, changes = start(overlay / "work"), tar(("etc/.wh.passwd", b""), ("etc/release", b"new\n"))
    script = "ls /etc/passwd; cat /etc/release; echo changed > /etc/release"
    for _ in range(2):
        assert machine.run(shell(script, container=mesos(registry.push_layers("new", changes)))) == "new\n"
    assert machine.run(shell(script, container=mesos(registry.push_layers("old")))) == "/etc/passwd\ninside\n"


def test_trickle_is_a_stall_and_a_slow_download_is_not(monkeypatch):
    def arriving(chunk):
        monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
        return list(sources.unless_stalled(iter([chunk] * 200), 60))

    assert len(arriving(bytes(10_000))) == 200
    with pytest.raises(ProvisionError, match=r"only \d+ bytes arrived in 6\d s"):
        arriving(b"x")


def test_whole_fetch_has_a_time_limit(start, web):
    web.streams["/slow"] = lambda: itertools.chain([OK], (time.sleep(0.05) or b"x" for _ in range(400)))
    machine = start(fetcher_timeout="500ms")
    assert "took over 0.5 s (--fetcher_timeout)" in machine.refusal(fetching("true", f"{web.url}/slow"))


def test_provisioners_share_a_cgroup_beside_the_tasks(machine, web):
    machine.require("cpu", "pids")
    key = machine.launch(fetching("cat /proc/self/oom_score_adj /proc/self/cgroup", f"{web.url}/gate"), mem=32)
    machine.until(lambda: web.hits["/gate"])
    [pid] = Path(machine.layout.preparing.directories[0], "cgroup.procs").read_text().split()
    assert "offerd.runtime.provisioner" in psutil.Process(int(pid)).cmdline()
    web.gate.set()
    machine.ended(key)
    assert machine.line(key).startswith(Path("/proc/self/oom_score_adj").read_text())
    assert "preparing" not in machine.read(key)


def test_cache_touches_only_its_own_files_and_shows_them_to_nobody(start, web, public):
    (downloads := public / "downloads").mkdir(0o755)
    theirs = {downloads / name for name in ("report.v1", "draft")}
    for path in theirs:
        path.write_bytes(bytes(5000))
    web.files |= {"/a": bytes(3000), "/b": bytes(3000)}
    machine = start(fetcher_cache_dir=public, fetcher_cache_size="4KB")
    machine.run(fetching("true", *({"value": f"{web.url}/{name}", "cache": True} for name in "ab")))
    assert [path.stat().st_mode & 0o777 for path in set(downloads.iterdir()) - theirs] == [0o600] * 2
    start(fetcher_cache_dir=public)
    assert {path for path in downloads.iterdir() if path.stat().st_size} == theirs


@needs_root
def test_fetch_does_not_write_to_a_read_only_volume(machine, web):
    held = {"attached": {"data": Volume("web", "v", "", False)}, "volumes": (VolumeShare("data", 2, True),)}
    command = fetching("true", {"value": f"{web.url}/file", "output_file": "data/file"})
    assert "reaches outside the sandbox" in machine.refusal(command, **held)


def test_roots_own_login_is_not_used_for_a_task(start, base_image, tmp_path, monkeypatch):
    with registries.serving(tmp_path, base_image, private=True) as registry:
        image = registry.push("app")
        login = "--tls-verify=false", "-u", *registries.LOGIN.replace(":", " -p ").split()
        registries.run("skopeo", "login", f"--authfile={tmp_path}/.docker/config.json", *login, registry.address)
        monkeypatch.setenv("HOME", str(tmp_path))
        assert "authentication required" in start().refusal(shell("true", container=mesos(image)))
