"""Secrets by reference: who gets which, in what form, and where they must not show."""

import dataclasses
import json
import os
from pathlib import Path

from harness.waiting import eventually

from . import registry as registries
from .machine import needs_root, shell
from .test_agent import sandbox, task
from .test_images import mesos


def reference(name, key=""):
    return {"type": "REFERENCE", "reference": {"name": name, "key": key}}


def variable(name, secret):
    return {"name": name, "type": "SECRET", "secret": secret}


def volume(path, secret, mode="RO"):
    return {"container_path": path, "mode": mode, "source": {"type": "SECRET", "secret": secret}}


def asking(name, key="", script='printf %s "$S"', container=None, principal=""):
    command = shell(script, container=container)
    command.info.environment.variables.add(**variable("S", reference(name, key)))
    return dataclasses.replace(command, principal=principal)


def store(work_dir, files):
    for name, content in files.items():
        (path := Path(work_dir, "secrets", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    Path(work_dir, "secrets").chmod(0o700)


def test_task_gets_only_the_secrets_of_its_principal_user_and_role(machine):
    user = "nobody" if os.geteuid() == 0 else None
    own = f"users/{machine.run('id -un', user=user).strip()}"
    files = {f"{owner}/token": owner for owner in ("principals/alice", "roles/eng", "roles/eng%2Fml", "shared")}
    store(machine.work_dir, files | {f"{own}/mine": "user", "users/other/theirs": "x", "roles/ops/root": "x"})
    (machine.work_dir / "secrets/roles/eng/link").symlink_to("../ops/root")
    assert machine.run(asking("token", principal="alice"), role="eng") == "principals/alice"
    assert machine.run(asking("/token"), role="eng") == "roles/eng"
    assert machine.run(asking("token"), role="eng/ml") == "roles/eng%2Fml"
    assert machine.run(asking("token", principal="../roles/eng"), role="ops") == "shared"
    assert machine.run(asking("mine"), user=user) == "user"
    refused = {
        ("root", ""): "in none of",
        ("theirs", ""): "in none of",
        ("ml/token", ""): "in none of",
        ("../ops/root", ""): "without '.', '..'",
        ("token", "../../ops/root"): "a key is one name",
        ("link", ""): "leads out",
    }
    for (name, key), cause in refused.items():
        assert cause in machine.refusal(asking(name, key), role="eng")


def test_keys_line_ends_and_contents_that_are_no_variable(machine):
    files = {"object": '{"user": "me", "port": 5}', "folder/user": "\ufeffyou\r\n", "binary": b"hidden\0\xff"}
    store(machine.work_dir, {f"shared/{name}": content for name, content in files.items()})
    found = [machine.run(asking(*it)) for it in [("object", "user"), ("object", "port"), ("folder", "user")]]
    assert found == ["me", "5", "you"]
    for name, key, cause in [("binary", "", "UTF-8"), ("binary", "a", "not a JSON object"), ("folder", "", "a key")]:
        assert cause in (error := machine.refusal(asking(name, key)))
        assert "hidden" not in error


def test_file_is_the_tasks_alone_and_goes_with_it(machine):
    store(machine.work_dir, {"shared/key": "line\n"})
    volumes = [
        volume("ssh/key", reference("key")),
        volume("given", {"type": "VALUE", "value": {"data": b"sent"}}, "RW"),
    ]
    script = "echo >>given; cat ssh/key given; stat -Lc %a ssh/key given; test -O ssh/key"
    key = machine.launch(shell(script, container={"volumes": volumes}), user="nobody" if os.geteuid() == 0 else None)
    assert (machine.ended(key).status, machine.read(key).split()) == (0, ["line", "sent", "400", "600"])
    machine.until(lambda: not any((machine.work_dir / "launches").iterdir()))
    assert not (left := machine.sandbox(key) / "ssh/key").exists() or left.read_text() == ""


def test_operators_program_takes_the_directorys_place(start, tmp_path):
    (program := tmp_path / "resolve").write_text(
        '#!/bin/sh\necho leaked >&2; test "$SECRET_NAME" != no &&\n'
        'echo "$TASK_PRINCIPAL $TASK_ROLE $SECRET_NAME $SECRET_KEY"'
    )
    program.chmod(0o755)
    machine = start(secret_resolver=program)
    assert machine.run(asking("/db/login", "user", principal="alice"), role="web") == "alice web db/login user"
    error = machine.refusal(asking("no"))
    assert error == "cannot resolve the secret 'no': the agent's --secret_resolver ended with the status 1"


@needs_root
def test_image_gets_its_login_variables_and_files(machine, base_image, tmp_path):
    with registries.serving(tmp_path, base_image, private=True) as registry:
        login = json.dumps({"auths": {registry.address: {"auth": registries.AUTH}}})
        store(machine.work_dir, {"roles/web/login": login, "roles/web/token": "sesame"})
        image = registry.push_layers("app", Env=["S=image"], User="app")
        container = mesos(image, config=reference("login"))
        container["volumes"] = [volume("/run/secrets/token", reference("token"))]
        script = "echo $S $(cat /run/secrets/token) $(stat -c %u /run/secrets/token) $(id -u); sleep 100"
        key = machine.launch(asking("token", script=script, container=container), role="web")
        variable_value, file_value, owner, user = machine.line(key).split()
        assert (variable_value, file_value, owner) == ("sesame", "sesame", user)
        machine.until(lambda: machine.reports[key].pid)
        assert machine.ended(machine.inside(key, shell('test "$S" = sesame'))).status == 0
        assert "in none of" in machine.refusal(shell("true", container=container), role="other")


def test_secret_reaches_a_task_and_its_check_and_shows_nowhere(cluster):
    agent, framework = cluster.add_agent(), cluster.subscribe("web", checkpoint=True)
    work_dir, secret = Path(agent.flags["work_dir"]), "correct-horse"
    store(work_dir, {"roles/web/password": secret})
    environment = {"variables": [variable("S", reference("password"))]}
    check = {"value": "test ${#S} = 13", "environment": environment}
    health = {"type": "COMMAND", "command": check, "delay_seconds": 0, "interval_seconds": 0.1}
    asked = task(agent, "t", "echo ${#S}; sleep 100", health_check=health)
    asked["command"]["environment"] = environment
    framework.launch(agent, asked, task(agent, "lacking", "true", health_check=health))
    framework.update("t", healthy=True)
    assert "that the task itself lacks" in framework.update("lacking", state="TASK_FAILED")["message"]
    assert (sandbox(agent, framework, "t") / "stdout").read_text() == "13\n"
    framework.kill("t")
    framework.update("t", state="TASK_KILLED")
    eventually(lambda: not any((work_dir / "launches").iterdir()))
    holders = [it for it in cluster.directory.rglob("*") if it.is_file() and secret.encode() in it.read_bytes()]
    assert holders == [work_dir / "secrets/roles/web/password"]
