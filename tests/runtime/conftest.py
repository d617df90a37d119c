import os
import shutil
import tempfile
from pathlib import Path

import pytest

from . import registry as registries
from .machine import Machine
from .web import serving


@pytest.fixture
def public():
    """A directory that every user can reach, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def start(public):
    """Starts a runtime with these flags."""
    machines = []

    def start(work_dir=None, **flags):
        machines.append(Machine(work_dir or public / f"work {len(machines)}", **flags))
        machines[-1].connect()
        return machines[-1]

    yield start
    for machine in machines:
        machine.close()


@pytest.fixture
def machine(start):
    return start()


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as server:
        yield server


@pytest.fixture(scope="session")
def base_image(tmp_path_factory):
    if missing := [name for name in registries.PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"needs the programs {', '.join(missing)}")
    if os.geteuid() or not os.access("/sys/fs/cgroup", os.W_OK):
        pytest.skip("needs root, and cgroups that it may write")
    registries.build_base(directory := tmp_path_factory.mktemp("image"))
    return directory


@pytest.fixture
def registry(base_image, tmp_path):
    with registries.serving(tmp_path, base_image) as registry:
        yield registry
