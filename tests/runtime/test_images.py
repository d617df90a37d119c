import base64
import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from harness.cluster import is_running
from offerd.agent.allotments import VolumeShare
from offerd.agent.host import Volume
from offerd.runtime.provisioner.images.references import parse_name
from offerd.runtime.provisioner.request import ProvisionError

from . import registry as registries
from .machine import shell
from .test_fetcher import tar
from .test_isolation import hog


def mesos(name, cached=True, container=None, **docker):
    return {
        "mesos": {"image": {"type": "DOCKER", "docker": {"name": name, **docker}, "cached": cached}},
        **(container or {}),
    }


def docker(name, **fields):
    return {"type": "DOCKER", "docker": {"image": name, **fields}}


def stored(machine):
    return list((machine.work_dir / "images/v2/images").iterdir())


def nothing_is_left(machine):
    machine.until(lambda: not any((machine.work_dir / "launches").iterdir()))
    return machine.cgroups() == [] and machine.work_dir.parent.name not in Path("/proc/self/mountinfo").read_text()


def test_task_runs_in_its_image_on_the_hosts_network(machine, registry, web):
    image = registry.push("team/app:1", "env=A=image", "env=B=image", "env=PATH=/bin", format="oci")
    script = f"cat /etc/release file; echo $A $B $PATH $$ $PWD $MESOS_SANDBOX $(hostname); wget -qO- {web.url}/file"
    container = mesos(image, container={"hostname": "box"})
    output = machine.run(
        shell(f"{script}; touch /mark", {"B": "task"}, container, uris=[{"value": f"{web.url}/file"}]), mem=32
    )
    sandbox = "/mnt/mesos/sandbox"
    assert output.split() == ["inside", "content", "image", "task", "/bin", "1", sandbox, sandbox, "box", "content"]
    registry.process.kill()
    report = machine.ended(machine.launch(shell("test -e /mark || exit 7", container=mesos(image))))
    assert report.status == 7 << 8, "it is cached, and the first task did not change it"
    assert nothing_is_left(machine)


def test_entry_point_follows_the_rules_of_each_type(machine, registry):
    image = registry.push("app", "entrypoint=echo", "entrypoint=entry", "cmd=default")
    cases = [
        (mesos(image), "", [], "entry default"),
        (mesos(image), "", ["given"], "entry given"),
        (mesos(image), "echo", ["echo", "own"], "own"),
        (docker(image), "", [], "entry default"),
        (docker(image), "value", ["given"], "entry value given"),
    ]
    keys = [
        machine.launch(shell(value, None, it, shell=False, arguments=arguments)) for it, value, arguments, _ in cases
    ]
    assert [machine.ended(key).error or machine.read(key).strip() for key in keys] == [case[-1] for case in cases]
    assert len(stored(machine)) == 1
    assert "executable file not found" in machine.refusal(shell("absent", container=mesos(image), shell=False))
    assert nothing_is_left(machine)


def test_volumes_appear_in_the_image(machine, registry, public):
    (public / "config").write_text("setting\n")
    volumes = [
        {"container_path": "/etc/app.conf", "host_path": str(public / "config"), "mode": "RO"},
        {"container_path": "/var/lib/app", "host_path": "data", "mode": "RW"},
    ]
    volume = Volume("web", "v", "", False)
    container = mesos(registry.push("app"), container={"volumes": volumes})
    script = "cat /etc/app.conf; echo x > /etc/app.conf || echo kept > /var/lib/app/file; cat data/file"
    options = {"attached": {"data": volume}, "volumes": (VolumeShare("data", 10, False),)}
    assert machine.run(shell(script, container=container), **options) == "setting\nkept\n"
    assert (machine.host.volumes.path(volume) / "file").read_text() == "kept\n"


def test_limits_hold_in_an_image(start, registry):
    machine, container = start(container_disk_watch_interval="50ms"), mesos(registry.push("app"))
    assert (
        machine.ended(
            machine.launch(shell("head -c 3000000 /dev/zero >/f; sleep 100", None, container), disk=2)
        ).limitation
        == "disk"
    )
    machine.require("memory")
    assert machine.ended(machine.launch(shell(f"{hog(100)}; sleep 100", None, container), mem=32)).limitation == "mem"
    assert nothing_is_left(machine)


def test_container_outlasts_the_agent_and_can_be_entered(machine, registry):
    script = "trap 'exit 3' TERM; echo here > /note; (setsid sleep 100 &); sleep 100 & echo up; wait"
    key = machine.launch(shell(script, container=mesos(registry.push("app"))), mem=64)
    machine.until(lambda: machine.reports[key].pid and machine.line(key))
    machine.disconnect()
    machine.connect()
    processes = psutil.Process(machine.reports[key].pid).children()
    assert machine.statistics(key).processes == 3
    assert machine.ended(machine.inside(key, shell("grep -q here /note && exit $N", {"N": "4"}))).status == 4 << 8
    assert "not found" in machine.ended(machine.inside(key, shell("absent", shell=False))).error
    hung = machine.inside(key, shell("sleep 100"))
    machine.until(lambda: machine.reports[hung].pid)
    assert not is_running(machine.kill(hung).pid)
    primary, secondary = os.openpty()
    session = machine.inside(key, shell("test -t 0 && cat /note", stdio=[os.ttyname(secondary)] * 3))
    assert machine.ended(session).status == 0
    assert os.read(primary, 100).split() == [b"here"]
    os.close(primary)
    os.close(secondary)
    machine.host.signal(key, signal.SIGTERM)
    assert machine.ended(key).status == 3 << 8
    assert not any(is_running(process.pid) for process in processes)
    assert nothing_is_left(machine)


def test_moved_tag_is_pulled_only_when_asked_and_unused_images_are_pruned(machine, registry):
    image, other = registry.push("app", "env=V=1"), registry.push("other", "env=V=3")
    holder = machine.launch(shell("echo $V; sleep 100", container=mesos(image)))
    assert machine.line(holder) == "1"
    registry.push("app", "env=V=2")
    assert machine.run(shell("echo $V", container=mesos(image))) == "1\n"
    assert machine.run(shell("echo $V", container=docker(image, force_pull_image=True))) == "2\n"
    assert machine.run(shell("echo $V", container=mesos(other))) == "3\n"
    machine.until(lambda: len(list((machine.work_dir / "launches").iterdir())) == 1)
    for options, left in [({"unused_for": 100}, 3), ({"excluded": [f"{other}:latest"]}, 2), ({}, 1)]:
        machine.loop.run_until_complete(machine.host.disk.prune_images(**options))
        assert len(stored(machine)) == left
    assert machine.ended(machine.inside(holder, shell("ls /bin/sh"))).status == 0


def test_private_image_needs_credentials_even_when_cached(start, base_image, tmp_path, web):
    with registries.serving(tmp_path, base_image, private=True) as registry:
        machine, image = start(), registry.push("app")
        config = json.dumps(
            {"auths": {registry.address: {"auth": base64.b64encode(registries.LOGIN.encode()).decode()}}}
        )
        secret = {"type": "VALUE", "value": {"data": config.encode()}}
        machine.run(shell("true", container=mesos(image, config=secret)))
        assert "authentication required" in machine.refusal(shell("true", container=mesos(image)))
        login = dict(zip(("principal", "secret"), registries.LOGIN.split(":"), strict=True))
        machine.run(shell("true", container=mesos(image, credential=login)))
        web.files["/docker.tar"] = tar((".docker/config.json", config.encode()))
        machine.run(shell("true", container=docker(image), uris=[{"value": f"{web.url}/docker.tar"}]))
        configured = start(docker_config=config, docker_registry=f"http://{registry.address}")
        configured.run(shell("true", container=mesos("app")))
        assert configured.flags.as_strings()["docker_config"] == "(hidden)"


def test_registry_may_be_a_directory_of_archives(start, registry, tmp_path):
    registry.push("app", to=f"docker-archive:{tmp_path}/app.tar")
    machine = start(docker_registry=tmp_path)
    assert machine.run(shell("cat /etc/release", container=mesos("app"))) == "inside\n"
    assert "there is no" in machine.refusal(shell("true", container=mesos("absent")))


def test_failed_or_killed_pull_leaves_nothing(machine, registry):
    error = machine.refusal(shell("true", container=mesos(f"{registry.address}/absent")))
    assert error.startswith(f"cannot pull '{registry.address}/absent:latest'")
    assert "manifest unknown" in error
    assert "Error parsing" not in error
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(20)
        key = machine.launch(shell("true", container=mesos(f"127.0.0.1:{silent.getsockname()[1]}/app")))
        with silent.accept()[0]:
            processes = psutil.Process(machine.host.supervisor.pid).children(recursive=True)
            assert machine.kill(key).status == signal.SIGKILL
            machine.until(lambda: not any(is_running(process.pid) for process in processes))
    assert nothing_is_left(machine)


@pytest.mark.parametrize("name", ["", "-x", "oci:/etc", "a/../b", "Upper", "a b", "a:" + "b" * 600])
def test_bad_name_is_refused(name):
    with pytest.raises(ProvisionError, match="not the name of an image"):
        parse_name(name)
