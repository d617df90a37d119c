"""`--cgroups_parent`. tests/systemd tries it with the shipped units."""

import os
import subprocess
from pathlib import Path

import pytest

from harness.waiting import becomes
from offerd.model.errors import OfferdError
from offerd.runtime.supervisor.cgroups import layout

from .machine import Machine

V2 = next(
    (it for it in map(Path, ("/sys/fs/cgroup", "/sys/fs/cgroup/unified")) if (it / "cgroup.controllers").exists()), None
)

pytestmark = pytest.mark.skipif(not (V2 and os.access(V2, os.W_OK)), reason="needs a v2 hierarchy that it may write")


def cgroup_of(pid):
    return Path(f"/proc/{pid}/cgroup").read_text().partition("0::/")[2].strip()


@pytest.fixture
def parent():
    name = f"{cgroup_of('self')}/delegated-{os.getpid()}".lstrip("/")
    (V2 / name).mkdir()
    yield name
    becomes(lambda: layout.remove_or_kill([str(V2 / name)]), True)


def test_the_supervisor_and_the_tasks_stay_in_the_delegated_cgroup(public, parent):
    machine = Machine(public / "work", cgroups_hierarchy=V2, cgroups_parent=parent)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
        (V2 / parent / "cgroup.procs").write_text(str(holder.pid))
        machine.connect()
        try:
            task = machine.line(machine.launch("echo $$; sleep 100"))
            assert cgroup_of(task).startswith(f"{parent}/offerd-")
            assert cgroup_of(holder.pid) == cgroup_of(machine.host.supervisor.pid) == f"{parent}/supervisor"
        finally:
            machine.close()


def test_a_cgroup_that_is_missing_stops_the_start(public, parent):
    with pytest.raises(OfferdError, match=r"--cgroups_parent=.*No such file"):
        Machine(public / "work", cgroups_hierarchy=V2, cgroups_parent=f"{parent}/missing").connect()
