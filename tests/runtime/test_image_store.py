"""Layers, names, pins and logins, with a real registry."""

import asyncio
import gzip
import hashlib
import io
import json
import os
import shutil
import struct
import tarfile

import pytest

from offerd import Command, Request, Scheduler
from offerd.runtime.provisioner.images.logins import Login
from offerd.runtime.provisioner.images.references import origin_of
from offerd.runtime.provisioner.request import Image

from . import registry as registries
from .machine import shell
from .registry import AUTH, digest_of
from .test_fetcher import tar
from .test_images import docker, mesos

try:
    from compression import zstd
except ImportError:
    from backports import zstd

SYMLINK, HARD_LINK, DIRECTORY = tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE


def layers(machine):
    return len(list((machine.work_dir / "images/v2/layers").iterdir()))


def prune(machine, running=0, **options):
    machine.until(lambda: len(list((machine.work_dir / "launches").iterdir())) == running)
    machine.loop.run_until_complete(machine.host.disk.prune_images(**options))


def pinned(name, pin, cached=True):
    container = mesos(name, cached)
    container["mesos"]["image"]["pin"] = pin
    return shell("echo $V", container=container)


def with_attributes(name, **attributes):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo(name)
        for attribute, value in attributes.items():
            setattr(member, attribute, value)
        archive.addfile(member)
    return buffer.getvalue()


def test_shared_layer_is_pulled_once_stored_once_and_pruned_with_its_last_image(machine, registry):
    shared = tar(("shared", b"both "), compression="gz")
    images = {name: registry.push_layers(name, shared, tar(("own", name.encode()))) for name in "ab"}
    keys = [machine.launch(shell("cat /shared /own", container=mesos(images[name]))) for name in "abab"]
    assert [machine.ended(key).error or machine.read(key) for key in keys] == ["both a", "both b"] * 2
    assert (registry.gets(digest_of(shared)), registry.gets(digest_of(registry.base)), layers(machine)) == (1, 1, 4)
    holder = machine.launch(shell("sleep 100", container=mesos(images["a"])))
    machine.until(lambda: machine.reports[holder].pid)
    prune(machine, running=1)
    assert layers(machine) == 3
    assert machine.ended(machine.inside(holder, shell("cat /shared /own"))).status == 0
    machine.kill(holder)
    prune(machine)
    assert {path.name for path in (machine.work_dir / "images/v2").rglob("*") if not path.is_dir()} == {"lock"}
    assert layers(machine) == 0


def test_layers_change_those_below_as_the_specification_says(machine, registry, public):
    files = ("gone", "d/gone/deep", "d/kept", "opaque/old", "opaque/sub/old", "usr/lib/a", "was_file", "was_dir/x")
    lower = tar(
        *((f"t/{name}", b"old ") for name in files), ("t/lib", SYMLINK, "usr/lib"), ("out", SYMLINK, str(public))
    )
    upper = tar(
        ("t/.wh.gone", b""),
        ("t/d/.wh.gone", b""),
        ("t/opaque/sub/new", b""),
        ("t/opaque/.wh..wh..opq", b""),
        ("t/lib/b", b""),
        ("t/hard", HARD_LINK, "t/d/kept"),
        ("t/was_file", DIRECTORY, ""),
        ("t/was_dir", b"new"),
        ("t/.wh.was_dir", b""),
        ("out/escaped", b""),
        (f"../../../../../../../..{public}/climbed", b""),
    )
    capability = struct.pack("<5I", 0x2000001, 1 << 10, 0, 0, 0).decode()
    xattrs = {"SCHILY.xattr.security.capability": capability}
    owned = with_attributes("t/z", uid=7, gid=8, mode=0o4711, mtime=9, pax_headers=xattrs)
    closed = with_attributes("t/d", type=DIRECTORY, mode=0o1770)
    half = len(upper) // 2
    blobs = gzip.compress(lower), closed, zstd.compress(upper[:half]) + zstd.compress(upper[half:]), bytes(1024), owned
    image = registry.push_layers("app", *blobs)
    script = "cd /t; find * ! -type d | sort; cat hard was_dir; echo; stat -c '%u:%g:%a:%Y' z; stat -c %a d"
    assert machine.run(shell(f"{script}; test -d was_file", container=mesos(image))).split() == [
        *("d/kept", "hard", "lib", "opaque/sub/new", "usr/lib/a", "usr/lib/b", "was_dir", "z"),
        *("old", "new", "7:8:4711:9", "1770"),
    ]
    assert not any(public.glob("[ec]*"))
    [stored] = machine.work_dir.glob("images/v2/layers/*/fs/t/z")
    assert os.getxattr(stored, "security.capability") == capability.encode()


def test_image_with_more_layers_than_docker_builds(machine, registry):
    add, remove = tar(("flag", b"")), tar((".wh.flag", b""))
    image = registry.push_layers("deep", *[add, remove] * 65, tar(("top", b"")))
    assert machine.run(shell("ls /top /flag; true", container=mesos(image))) == "/top\n"
    assert machine.run(shell("ls /flag", container=mesos(registry.push_layers("less", add, remove, add)))) == "/flag\n"


def test_list_of_platforms_and_broken_layer(machine, registry):
    entries = []
    for architecture in ("mips", "amd64", "arm64"):
        image = registry.push_layers("app", Env=[f"V={architecture == 'mips'}"])
        entries.append(registry.manifests["app"] | {"platform": {"os": "linux", "architecture": architecture}})
    registry.put_manifest("app", "index", manifests=entries)
    assert machine.run(shell("echo $V", container=mesos(image))) == "False\n"
    registry.put_manifest("app", "index", manifests=entries[:1])
    assert "is not built for linux/" in machine.refusal(shell("true", container=mesos(image, cached=False)))
    broken = registry.push_layers("broken", tar(("file", os.urandom(99_999)), compression="gz")[:50_000])
    assert "a layer cannot be unpacked" in machine.refusal(shell("true", container=mesos(broken)))
    assert layers(machine) == 1


def test_naming_a_layer_on_another_registry_is_no_right_to_it(machine, registry, base_image, tmp_path):
    private = tar(("private", b""))
    machine.run(shell("true", container=mesos(registry.push_layers("app", private))))
    (directory := tmp_path / "other").mkdir()
    with registries.serving(directory, base_image) as other:
        image = other.push_layers("app", private)
        shutil.rmtree(next(directory.glob(f"**/blobs/sha256/*/{digest_of(private)[7:]}")))
        assert "cannot pull" in machine.refusal(shell("true", container=mesos(image)))


def test_tasks_with_one_pin_get_one_image(machine, registry):
    image = registry.push_layers("etl", Env=["V=1"])
    assert machine.run(shell("echo $V", container=mesos(image))) == "1\n"
    registry.push_layers("etl", Env=["V=2"])
    digest = registry.manifests["etl"]["digest"]
    assert machine.run(pinned(image, "job")) == "2\n"
    registry.push_layers("etl", Env=["V=3"])
    assert machine.run(pinned(image, "next")) == "3\n"
    assert machine.run(pinned(image, "job")) == "2\n"
    registry.process.kill()
    assert machine.run(shell("echo $V", container=mesos(f"{image}:latest@{digest}"))) == "2\n"
    assert machine.run(pinned(image, "offline")) == "3\n"
    assert "cannot pull" in machine.refusal(pinned(image, "forced", cached=False))


def test_store_of_the_first_release_is_used_and_pruned(machine, base_image, web):
    name, old = f"{web.url.removeprefix('http://')}/app:latest", machine.work_dir / "images/v1"
    shutil.copytree(base_image / "root", old / "images" / ("a" * 64) / "rootfs", symlinks=True)
    (old / "images" / ("a" * 64) / "config.json").write_text(json.dumps({"Env": ["V=old"]}))
    (old / "names").mkdir()
    key = hashlib.sha256(f'{name} {{"auths": {{}}}}'.encode()).hexdigest()
    (old / "names" / key).write_text(json.dumps([name, "a" * 64]))
    holder = machine.launch(shell("echo $V; sleep 100", container=mesos(name)))
    assert machine.until(lambda: machine.reports[holder].pid and machine.line(holder)) == "old"
    prune(machine, running=1)
    assert machine.ended(machine.inside(holder, shell("cat /etc/release"))).status == 0
    machine.kill(holder)
    prune(machine)
    assert not any(old.glob("*/*"))


def test_each_form_of_login_pulls(start, base_image, tmp_path, web, monkeypatch):
    user, password = registries.LOGIN.split(":")
    (helper := tmp_path / "docker-credential-test").write_text(
        f"#!/bin/sh\necho '{json.dumps({'Username': user, 'Secret': password})}'"
    )
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with registries.serving(tmp_path, base_image, private=True) as registry:
        machine, container = start(), docker(registry.push_layers("app"), force_pull_image=True)
        command = shell("true", container=container, uris=[{"value": f"{web.url}/.dockercfg"}])
        for config in (
            {f"https://{registry.address}/v1/": {"auth": AUTH, "email": "a@example.com"}},
            {"auths": {registry.address: {"username": user, "password": password}}},
        ):
            web.files["/.dockercfg"] = json.dumps(config).encode()
            machine.run(command)
        web.files["/.dockercfg"] = (helpers := json.dumps({"credHelpers": {registry.address: "test"}})).encode()
        assert "no login was used; the fetched .dockercfg names a credential helper" in machine.refusal(command)
        start(docker_config=helpers).run(command)


@pytest.mark.parametrize(
    ("name", "config", "outcome"),
    [
        ("alpine", {"https://index.docker.io/v1/": {"auth": "x"}}, {"docker.io": {"auth": "x"}}),
        (
            "r.io/a/b",
            {"r.io": {"auth": "x"}, "r.io/a": {"auth": "y"}, "r.io/a/bc": {"auth": "z"}},
            {"r.io": {"auth": "y"}},
        ),
        ("r.io/a", {"r.io": {"identitytoken": "t"}}, {"r.io": {"auth": "PHRva2VuPjo=", "identitytoken": "t"}}),
        ("r.io/a", {"r.io.example": {"auth": "x"}}, "mine has no login for r.io"),
        ("r.io/a", {"auths": {"r.io": {}}}, "the entry in mine has no auth"),
        ("r.io/a", ["x"], "mine is not in the form of Docker's config.json"),
    ],
)
def test_choice_of_login(name, config, outcome):
    login = Login(origin_of(Image(name, False), ""), [("mine", json.dumps(config))], "")
    assert json.loads(login.auth_file())["auths"] == (outcome if isinstance(outcome, dict) else {})
    assert isinstance(outcome, dict) or outcome in login.explanation()


@pytest.mark.parametrize(
    ("name", "is_docker", "flag", "remote"),
    [
        ("alpine", False, "https://registry-1.docker.io", "registry-1.docker.io/library/alpine:latest"),
        ("team/app:1", False, "https://registry-1.docker.io/", "registry-1.docker.io/team/app:1"),
        ("alpine", False, "http://mirror:5000", "mirror:5000/alpine:latest"),
        ("r.io/app", False, "http://mirror:5000", "r.io/app:latest"),
        ("alpine", True, "http://mirror:5000", "alpine:latest"),
        ("alpine", True, "/archives", "alpine:latest"),
    ],
)
def test_default_registry_is_for_bare_names_of_the_type_mesos(name, is_docker, flag, remote):
    origin = origin_of(Image(name, False, is_docker), flag)
    assert (str(origin.remote), origin.archives) == (remote, "")


def test_one_job_runs_one_digest(cluster, registry):
    async def versions(count):
        """Once a task has run, the tag moves and an agent joins that has never seen the image."""
        async with Scheduler(cluster.master.address, "etl") as scheduler:
            job = scheduler.submit(Request(count=count, cpus=1, mem=32), command)
            async for task in job.updates():
                if task.running and count > 1 and len(agents) == 1:
                    registry.push_layers("etl", Env=["V=3"])
                    agents.append(cluster.add_agent("cpus:1;mem:32"))
            return job.tasks

    command = Command(["sh", "-c", "exit $V"], image=registry.push_layers("etl", Env=["V=1"]))
    agents = [cluster.add_agent("cpus:1;mem:32")]
    assert [task.exit_code for task in asyncio.run(versions(1))] == [1]
    registry.push_layers("etl", Env=["V=2"])
    digest, tasks = registry.manifests["etl"]["digest"], asyncio.run(versions(3))
    assert {(task.exit_code, task.raw.container_status.image_digest) for task in tasks} == {(2, digest)}
    assert len({task.agent.id for task in tasks}) > 1
