"""What root does at a framework's word, it does with the rights of the task's user."""

import os
import pwd
import shutil
import subprocess

import pytest

from offerd.runtime.supervisor.system import linux

from .machine import needs_root, shell
from .test_images import docker, mesos

pytestmark = needs_root
NOBODY = pwd.getpwnam("nobody")


def volume(source, target="in", mode="RO"):
    return {"container_path": target, "host_path": str(source), "mode": mode}


@pytest.fixture
def secret(public):
    """Anybody could read it, but for its directory."""
    (public / "closed/open").mkdir(parents=True)
    (public / "closed").chmod(0o700)
    (path := public / "closed/open/secret").write_text("secret\n")
    return path


@pytest.fixture(params=["host", "image"])
def container(request):
    image = request.param == "image" and request.getfixturevalue("registry").push("app")
    return lambda *volumes: mesos(image, container={"volumes": volumes}) if image else {"volumes": volumes}


def test_host_path_is_resolved_as_the_tasks_user(machine, container, secret, public):
    (public / "link").symlink_to(secret)
    with subprocess.Popen(["cat"], cwd=secret.parent, stdin=subprocess.PIPE) as process:
        for source in (secret, secret.parent, public / "link", f"/proc/{process.pid}/cwd", secret.with_name("absent")):
            assert "Permission denied" in machine.refusal(
                shell("true", container=container(volume(source))), user="nobody"
            )
    assert machine.run(shell("cat in", container=container(volume(public / "link")))) == "secret\n"
    (public / "closed").chmod(0o711)
    assert machine.run(shell("cat in", container=container(volume(public / "link"))), user="nobody") == "secret\n"


def test_link_in_a_sandbox_is_no_source(machine, container, secret):
    parent = machine.open(user="nobody")
    (machine.sandbox(parent) / "link").symlink_to(secret)
    source = {"type": "SANDBOX_PATH", "sandbox_path": {"type": "PARENT", "path": "link"}}
    command = shell("cat in", container=container({"container_path": "in", "mode": "RO", "source": source}))
    assert "is a link" in machine.refusal(command, user="nobody", parent=parent)


def test_mount_checks_the_way_again(machine, secret, public, web):
    (public / "closed").chmod(0o755)
    command = shell("cat in", container={"volumes": [volume(secret)]}, uris=[{"value": f"{web.url}/gate"}])
    key = machine.launch(command, user="nobody")
    (public / "closed").chmod(0o700)
    web.gate.set()
    assert "Permission denied" in machine.ended(key).error


def test_missing_source_is_made_as_the_tasks_user(machine, registry, public):
    image = docker(registry.push("app"))
    command = shell("touch /data/file", container=image | {"volumes": [volume(public / "a/b", "/data", "RW")]})
    assert "Permission denied" in machine.refusal(command, user="nobody")
    assert not (public / "a").exists()
    public.chmod(0o777)
    machine.run(command, user="nobody")
    assert (public / "a").stat().st_uid == NOBODY.pw_uid


def test_mount_points_inside_a_host_path_are_made_as_the_tasks_user(machine, registry, public):
    (roots := public / "roots").mkdir()
    plain, with_directory = registry.push("app"), registry.push("other", "workingdir=/a/made")
    outer = volume(roots, "/a", "RW")
    for image, volumes in [
        (plain, [outer, volume("/etc/passwd", "/a/made")]),
        (plain, [outer, volume("data", "/bin/../a/made/deep")]),
        (with_directory, [outer]),
        (plain, [volume(roots, "/", "RW")]),
    ]:
        assert machine.refusal(shell("true", container=mesos(image, container={"volumes": volumes})), user="nobody")
        assert list(roots.iterdir()) == []
    os.chown(roots, NOBODY.pw_uid, -1)
    container = mesos(plain, container={"volumes": [outer, volume("/etc/passwd", "/a/b/made")]})
    assert machine.run(shell("grep -c ^nobody /a/b/made", container=container), user="nobody") == "1\n"
    assert (roots / "b/made").stat().st_uid == NOBODY.pw_uid


def test_task_that_rearranges_the_hosts_files_gains_no_privileges(machine, public):
    shutil.copy(shutil.which("id"), program := public / "id")
    program.chmod(0o4755)
    if machine.run(f"{program} -u", user="nobody") != "0\n":
        pytest.skip("needs a temporary directory where set-user-ID programs work")
    command = shell(f"{program} -u", container={"volumes": [volume("/etc/group", "/etc/passwd")]})
    assert machine.run(command, user="nobody") == f"{NOBODY.pw_uid}\n"


def test_roots_rights_return_after_a_failure(secret):
    groups = os.getgroups()
    with pytest.raises(PermissionError), linux.rights_of((NOBODY.pw_uid, NOBODY.pw_gid, [NOBODY.pw_gid])):
        secret.read_text()
    assert (secret.read_text(), os.getgroups()) == ("secret\n", groups)
