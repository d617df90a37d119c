"""Uploads, environments and `offerd cp` on a real master and agent."""

import asyncio
import os
import pwd
from pathlib import Path

import pytest

from cli.conftest import terminal  # noqa: F401
from cli.test_docs import DOCS, check_page
from harness.jobs import Jobs
from offerd import Command, Request, Scheduler
from runtime.conftest import base_image, registry  # noqa: F401

from .projects import OFFLINE, tree, wheel, write

NOT_ME = "nobody" if os.geteuid() == 0 else None
SYSTEM_PYTHON = Path("/usr/bin/python3")
needs_python = pytest.mark.skipif(not SYSTEM_PYTHON.exists(), reason="needs a Python that every user may run")


def run_tasks(cluster, command, count=1, user=NOT_ME, disk=0):
    """The output of each task, or its message if it has failed."""

    async def run():
        async with Scheduler(cluster.master.address, user=user) as scheduler:
            tasks = await scheduler.submit(Request(cpus=0.1, mem=64, disk=disk, count=count), command).wait()
            return [(await scheduler.read(it)).decode() if it.succeeded else it.message for it in tasks]

    return asyncio.run(run())


def test_tasks_that_start_together_share_one_fetch_and_have_copies_of_their_own(shared, tmp_path):
    script = '#!/bin/sh\necho "$OFFERD_TASK_INDEX" >> stdout; cat stdout data; stat -c "%U %a" stdout; echo $PYTHONPATH'
    folder = write(tmp_path / "project", {"run.sh": script, "stdout": "mine\n", "large": "x" * 1_200_000})
    (folder / "run.sh").chmod(0o700)
    (folder / "stdout").chmod(0o640)
    data = write(shared.directory, {"data": "fetched\n"}) / "data"
    command = Command(["./run.sh"], {"PYTHONPATH": "/mine"}, upload=folder)
    owner = NOT_ME or pwd.getpwuid(os.geteuid()).pw_name
    for index, output in enumerate(run_tasks(shared, command, 30)):
        assert output.startswith(f"mine\n{index}\n{owner} 640\n/") and output.endswith("/_upload:/mine\n")
    assert run_tasks(shared, lambda slot: Command(["cat", "data"], upload=folder, uris=[data])) == ["fetched\n"]
    assert shared.agent.log.read_text().count(command.upload.digest) == 1
    assert (shared.directory / "agent1/uploads").stat().st_mode & 0o077 == 0


def test_an_upload_must_fit_the_disk_that_its_task_asks_for(shared, tmp_path):
    command = Command(["ls"], upload=write(tmp_path, {"large": "x" * (600 << 10)}))
    [message] = run_tasks(shared, command, disk=0.5)
    assert message.endswith("at least 0.59MB, which is more than the task's disk (0.5MB); ask for more disk")
    assert run_tasks(shared, command, disk=1) == ["large\n"]


@needs_python
def test_an_environment_is_built_once_as_the_tasks_user(shared, tmp_path):
    backend = "import os, shutil\ndef build_wheel(to, *_, **__):\n  open(%r, 'a').write(f'{os.getuid()}\\n')\n"
    (builds := shared.directory / "builds").touch()
    builds.chmod(0o666)
    name = wheel(tmp_path / "lib", "built", "WORD = 'built'").name
    files = {
        "requirements.txt": f"{OFFLINE}--find-links wheels\nplain\n./lib",
        "lib/pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        "lib/backend.py": backend % str(builds) + f"  return os.path.basename(shutil.copy({name!r}, to))",
    }
    wheel(write(tmp_path, files) / "wheels", "plain", "WORD = 'plain'")
    for word in ("first", "edited"):
        write(tmp_path, {"own.py": f"WORD = {word!r}"})
        program = "import built, own, plain; print(built.WORD, plain.WORD, own.WORD)"
        argv = ["sh", "-c", f"cd / && python -c '{program}'"]
        command = Command(argv, upload=tmp_path, requirements=tmp_path / "requirements.txt")
        assert run_tasks(shared, command, 3) == [f"built plain {word}\n"] * 3
    assert builds.read_text() == f"{pwd.getpwnam(NOT_ME).pw_uid if NOT_ME else os.getuid()}\n"


def test_a_failed_build_has_uvs_words(shared, tmp_path):
    command = Command(["true"], requirements=write(tmp_path, {"r.txt": f"{OFFLINE}absent==2"}) / "r.txt")
    for message in run_tasks(shared, command, 2, user=None):
        assert "No solution found" in message and "absent" in message


@needs_python
def test_in_an_image(shared, registry, tmp_path):  # noqa: F811
    """The image has the machine's Python by way of volumes."""
    wheel(write(tmp_path / "p", {"own.py": "WORD = 'own'", "r.txt": f"{OFFLINE}-f .\nplain"}), "plain", "WORD = 'in'")
    script = "python -c 'import own, plain; print(own.WORD, plain.WORD)'; touch own.py; pwd; echo $PYTHONPATH"
    options = {"image": registry.push("app", "env=PYTHONPATH=/image", "workingdir=/"), "upload": tmp_path / "p"}
    places = "/usr", "/lib", "/lib64", shared.directory / "wheels"
    volumes = [f"{os.path.realpath(it)}:{it}:ro" for it in places if Path(it).exists()]
    command = Command(["/bin/sh", "-ec", script], requirements=tmp_path / "p/r.txt", volumes=volumes, **options)
    place = "/mnt/mesos/sandbox/_upload"
    assert run_tasks(shared, command, 2) == [f"own in\n{place}\n{place}:/image\n"] * 2
    as_image_user = Command(["sh", "-c", "echo >> own.py && id -u"], docker=["user=app"], **options)
    assert run_tasks(shared, as_image_user, user=None) == ["1234\n"]


def test_cp(offerd, tmp_path):
    script = "echo $OFFERD_TASK_INDEX > out/n; ln -s /etc/passwd out/link; mkfifo pipe; echo printed"
    (write(tmp_path / "p", {"out/empty/": "", "out/tool": "x"}) / "out/tool").chmod(0o750)
    job = offerd("submit", "--upload=p", "--count=2", "--wait", "--", "sh", "-c", script).strip()
    offerd("cp", f"{job}:out", "all")
    for index in "01":
        found = tree(tmp_path / "all" / index / "out")
        assert (found.pop("n")[1], found.pop("link")[1]) == (f"{index}\n".encode(), "/etc/passwd")
        assert found == tree(tmp_path / "p/out")
    offerd("cp", f"{job}:1:out/n", "renamed")
    offerd("cp", f"{job}:1:stdout")
    offerd("cp", f"{job}:0:", "whole")
    assert [Path(it).read_text() for it in ("renamed", "stdout", "whole/out/n")] == ["1\n", "printed\n", "0\n"]
    assert not Path("whole/pipe").exists()
    assert "Copied from 0 of 2" in offerd("cp", f"{job}:missing", "none", status=5)
    assert "out of its sandbox" in offerd("cp", f"{job}:0:out/link", "none", status=7)
    assert not Path("none").exists()


def test_the_master_takes_only_what_has_its_digest(shared):
    def send(body, size=4, offset=0, digest="sha256:" + "0" * 64):
        path = f"/offerd/uploads/piece?digest={digest}&size={size}&offset={offset}"
        return shared.master.request("POST", path, body, {})

    assert [send(b"ab").body, send(b"ab").body, send(b"ab", offset=9).body] == [b'{"offset":2}'] * 3
    assert b"does not have the digest" in send(b"cd", offset=2).body
    assert {it.status for it in (send(b"abcde"), send(b"a", size=1 << 40), send(b"a", digest="../x"))} == {400}
    assert shared.master.request("POST", "/offerd/uploads/copy", b'{"x":' + b"[" * 5000, {}).status == 400
    settings = {"command": ["true"], "upload": "/etc"}
    assert b"not been uploaded" in Jobs(shared.master).request("/submit", {"settings": settings, "account": "x"}).body


@needs_python
def test_the_guide(shared, terminal):  # noqa: F811
    wheel(shared.directory / "wheels", "tabulate", "def tabulate(rows, **_): return '%s  %s' % (*rows[0],)")
    terminal.use(shared.master.address)
    check_page(terminal, (DOCS / "guides/your-own-code.md").read_text().replace("nightly", "daily"))
