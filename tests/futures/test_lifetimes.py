"""Workers in an image, and workers whose client dies at a bad moment."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from concurrent.futures import BrokenExecutor
from pathlib import Path

import pytest

from harness.cluster import is_running
from harness.waiting import TIMEOUT, becomes, eventually
from offerd import ClusterExecutor, WorkerLostError
from offerd.client.futures import sharing
from offerd.client.futures.remote import NO_CLIENT_STATUS
from runtime import registry as registries
from runtime.conftest import base_image  # noqa: F401

PYTHON = Path(sys.executable).resolve()
UNUSED = "test tests site-packages dist-packages __pycache__ idlelib ensurepip lib2to3 tkinter config-* pydoc_data"
# The call holds the interpreter's lock for good, and the client's child outlives it.
CLIENT = """
import os, re, sys, time, offerd

def spin(marker):
    open(marker, "w").close()
    re.fullmatch("(a+)+", "a" * 99 + "b")

pool = offerd.ClusterExecutor(sys.argv[1], max_workers=1, image=sys.argv[2], name="doomed")
marker = pool.submit(lambda: os.environ["MESOS_SANDBOX"] + "/spinning").result()
call = pool.submit(spin, marker)
if not (child := os.fork()):
    time.sleep(600)
print(child, flush=True)
call.result()
"""


def add_python(layout):
    """This Python, at its own path, with the libraries that it links to."""
    root, library = layout / "python", Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, root / library.relative_to("/"), ignore=shutil.ignore_patterns(*UNUSED.split()))
    linking = re.compile(r"_(ssl|hashlib|ctypes)\.|zlib|binascii")
    modules = [it for it in (library / "lib-dynload").iterdir() if linking.match(it.name)]
    for path in {str(PYTHON), *re.findall(r"(/\S+) \(0x", registries.run("ldd", PYTHON, *modules))}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    (root / "app").mkdir()
    (root / "app/own.py").write_text("ANSWER = 42\n")
    registries.run("umoci", "insert", "--image", "oci:base", "python", "/", cwd=layout)


@pytest.fixture(scope="module")
def images(base_image, tmp_path_factory):  # noqa: F811
    directory = tmp_path_factory.mktemp("registry")
    layout = shutil.copytree(base_image, directory / "layout", symlinks=True)
    with registries.serving(directory, layout) as registry:
        bare = registry.push("bare")
        add_python(layout)
        yield bare, registry.push("python", "workingdir=/app", "user=app", f"env=PATH={PYTHON.parent}:/bin")


def test_workers_run_in_an_image_that_has_a_working_directory(master, images, tmp_path):
    (tmp_path / "fetched.py").write_text("ANSWER = 7\n")
    with ClusterExecutor(master, max_workers=1, image=images[1], uris=[str(tmp_path / "fetched.py")]) as pool:
        assert pool.submit(os.getcwd).result(3 * TIMEOUT) == "/app"
        assert pool.submit(lambda: [__import__(it).ANSWER for it in ("own", "fetched")]).result(TIMEOUT) == [42, 7]
        with pytest.raises(WorkerLostError, match="status 7"):
            pool.submit(os._exit, 7).result(TIMEOUT)


def test_a_worker_in_an_image_imports_its_upload_and_gets_shared_values(master, images, tmp_path, monkeypatch):
    (tmp_path / "uploaded.py").write_text("ANSWER = 7\n")
    with ClusterExecutor(master, max_workers=1, image=images[1], upload=tmp_path) as pool:
        assert pool.submit(lambda: __import__("uploaded").ANSWER).result(3 * TIMEOUT) == 7
        with monkeypatch.context() as patch:
            patch.setattr(sharing, "view_of", None)  # Nothing can be sent, so the worker borrows the client's file.
            assert pool.submit(sum, pool.share(b"\1" * 100_000)).result(TIMEOUT) == 100_000
        monkeypatch.setattr(sharing, "MAX_LENDERS", 0)
        assert pool.submit(sum, pool.share(b"\2" * 100_000)).result(TIMEOUT) == 200_000


def test_an_image_that_cannot_run_a_worker_says_why(master, images):
    for image, words in [(images[0], "Install Python"), (f"{images[0]}:absent", "absent")]:
        with ClusterExecutor(master, max_workers=1, image=image) as pool, pytest.raises(BrokenExecutor, match=words):
            pool.submit(abs, 1).result(TIMEOUT)


def test_a_worker_that_gave_up_on_a_late_client_is_replaced(master, tmp_path):
    (python := tmp_path / "python").write_text(
        f"#!/bin/sh\necho >> {tmp_path}/starts; [ $(wc -l < {tmp_path}/starts) -gt 3 ] || exit {NO_CLIENT_STATUS}\n"
        f'exec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    with ClusterExecutor(master, max_workers=1, python=str(python)) as pool:
        assert pool.submit(abs, -1).result(TIMEOUT) == 1


def test_a_worker_that_a_signal_ends_is_reported_so(master):
    with ClusterExecutor(master, max_workers=1) as pool, pytest.raises(WorkerLostError, match="signal Killed"):
        pool.submit(signal.raise_signal, signal.SIGKILL).result(TIMEOUT)


@pytest.mark.parametrize("in_image", [False, True])
def test_a_worker_ends_with_its_client_whatever_both_are_doing(shared, master, request, in_image):
    def markers():
        return set(shared.directory.glob("agent1/**/spinning"))

    image, before = request.getfixturevalue("images")[1] if in_image else "", markers()
    with subprocess.Popen([sys.executable, "-c", CLIENT, master, image], stdout=subprocess.PIPE) as client:
        try:
            child = int(client.stdout.readline())
            eventually(lambda: markers() - before)
        finally:
            client.kill()
    try:
        becomes(lambda: "TASK_RUNNING" in shared.master.task_states().values(), False)
        assert is_running(child)
    finally:
        os.kill(child, signal.SIGKILL)
