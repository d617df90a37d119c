import tempfile
from pathlib import Path

import pytest

from .machine import Machine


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
