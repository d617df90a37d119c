"""The guide that sets up three teams, and what users' changes do to running daemons."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import subprocess

import pytest

import offerd
from cli.test_docs import DOCS, blocks, matches
from harness.cluster import OFFERD
from harness.waiting import TIMEOUT
from offerd.wire.proto import mesos_pb2 as pb
from tls.site import Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("teams")) as site:
        site.start()
        yield site


def audited(*daemons):
    files = (it.work_dir / "audit.log" for it in daemons)
    return [json.loads(line) for file in files if file.exists() for line in file.read_text().splitlines()]


def test_the_guide(site, tmp_path):
    (program := tmp_path / "offerd").write_text(f'#!/bin/sh\nexec {shlex.join(OFFERD)} "$@"\n')
    program.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "OFFERD_CONFIG": str(site.keys / "client" / "config.toml")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options = {"cwd": tmp_path, "env": environment, "text": True, **pipes}
    steps = re.split(r"^\$ ", "".join(blocks((DOCS / "guides/teams.md").read_text(), "console")), flags=re.MULTILINE)
    with contextlib.ExitStack() as stack:
        for line, expected in (step.split("\n", 1) for step in steps[1:]):
            process = stack.enter_context(subprocess.Popen(f"exec env {line.rstrip('&')}", shell=True, **options))
            stack.callback(process.kill)
            if line.endswith("&"):
                output, job = process.stdout.readline(), process
            else:
                output = process.communicate(timeout=TIMEOUT)[0]
            assert matches(expected, output), f"{line}\n{output}"
        assert job.wait(TIMEOUT) == 125
        assert "revoked" in job.stdout.read()

    lines = audited(site.master, site.first, site.second)
    found = {(it["event"], it.get("principal"), it["action"]) for it in lines}
    assert found >= {
        ("changed", "admin", "POST /offerd/users/add"),
        ("changed", "carol", "UPDATE_QUOTA"),
        ("entered", "alice", "LAUNCH_NESTED_CONTAINER_SESSION"),
        ("refused", "carol", "UPDATE_QUOTA"),
        ("refused", "bob", "SUBSCRIBE"),
        ("refused", "grafana", "POST /offerd/kill"),
        ("killed", "admin", "TEARDOWN"),
    }
    assert [it["command"] for it in lines if it["event"] == "entered" and "command" in it] == ["echo inside"]
    secret = re.search(r'secret = "(\w+)"', (tmp_path / "bob" / "config.toml").read_text())[1].encode()
    files = [file for file in site.master.work_dir.rglob("*") if file.is_file()]
    assert not [file for file in (*files, site.master.log) if secret in file.read_bytes()]
    for private in (tmp_path / "bob" / "config.toml", site.master.work_dir / "audit.log"):
        assert private.stat().st_mode & 0o777 == 0o600


def test_a_new_secret_ends_the_sessions_of_the_old(site):
    old = site.add_user("dora")
    job = site.spawn("run", "--name=long", "--cpus=0.1", "sh", "-c", "echo up; exec sleep 600", user="dora")
    assert job.stdout.readline() == "up\n"
    site.run("user", "set", "dora", "--devices", "/dev/fuse")
    assert site.run("exec", "long", "echo", "still here", user="dora") == "still here\n"
    assert job.poll() is None
    session = site.spawn("exec", "long", "--", "sh", "-c", "echo in; exec sleep 600", user="dora")
    assert session.stdout.readline() == "in\n"
    site.run("user", "set", "dora", "--new-secret", "--out", site.folder / "dora")
    assert (session.wait(TIMEOUT), job.wait(TIMEOUT)) == (125, 125)
    assert site.master.fetch("/state", site.tls, auth=old)[0] == 401
    assert "dora" in site.run("whoami", user="dora")
    site.run("user", "revoke", "dora", "--teardown", "--yes")


def test_the_library_and_a_change_of_rights(site, monkeypatch):
    async def main():
        monkeypatch.setenv("OFFERD_CONFIG", str(site.keys / "client" / "config.toml"))
        async with offerd.Operator() as admin:
            added = await admin.add_user(offerd.User("erin", offerd.UserKind.ADMIN))
            monkeypatch.setenv("OFFERD_PRINCIPAL", "erin")
            monkeypatch.setenv("OFFERD_SECRET", added.secret)
            async with offerd.Operator() as erin, contextlib.aclosing(erin.events()) as events:
                first = await anext(events)
                with pytest.raises(offerd.ConflictError, match="yourself"):
                    await erin.revoke_user("erin")
                await admin.change_user("erin", kind="user", roles=["ml"])
                while type(await anext(events)) is not type(first):  # The stream starts over, with her new rights.
                    pass
                with pytest.raises(offerd.ForbiddenError):
                    await erin.users()
                async with offerd.Scheduler(user="root") as scheduler:
                    listed = await admin.framework(scheduler.framework_id)
                    assert (listed.roles, listed.user) == (["ml"], "erin")
                    refused = [
                        offerd.Command(["true"], extra=pb.TaskInfo(command={"user": "root"})),
                        offerd.Command(["true"], volumes=["/etc:/x:ro"]),
                    ]
                    for command in refused:
                        [task] = await scheduler.submit(offerd.Request(cpus=0.1, mem=32), command).wait()
                        assert task.reason == "REASON_TASK_UNAUTHORIZED"

    asyncio.run(asyncio.wait_for(main(), 4 * TIMEOUT))


def test_a_mistake_changes_nothing(site):
    (taken := site.folder / "taken").write_text("")
    for arguments, words in (
        (["add", "fay", "--out", taken / "x"], "Nothing was changed"),
        (["add", "fay", "--out", site.keys / "client"], "is not the file of 'fay'"),
        (["add", "fay"], "--out"),
        (["add", "admin", "--json"], "--credentials"),
        (["set", "fay", "--roles", "a"], "no user 'fay'"),
        (["revoke", "fay", "--roles", "a"], "does not take --roles"),
    ):
        assert words in site.run("user", *arguments, fails=True)
    assert "fay" not in site.run("user", "list", "--all")


def test_a_job_goes_on_showing_its_output_after_a_grant(site):
    site.add_user("gil")
    script = f"echo one; until [ -e {site.folder}/go ]; do sleep 0.05; done; echo two"
    job = site.spawn("run", "--cpus=0.1", "sh", "-c", script, user="gil")
    assert job.stdout.readline() == "one\n"
    site.run("user", "set", "gil", "--reserve")
    (site.folder / "go").touch()
    assert (job.communicate(timeout=TIMEOUT)[0], job.returncode) == ("two\n", 0)
