"""A cloned child and a forked one do the same, and neither runs its program unless it is released."""

import os
import resource
import select

import pytest

from offerd.runtime.supervisor.processes import spawning
from offerd.runtime.supervisor.processes.children import READY, Child, ClonedChild, can_clone
from offerd.runtime.supervisor.processes.inherited import was_never_released
from offerd.runtime.supervisor.processes.process import Stage, SupervisedProcess
from offerd.runtime.supervisor.protocol import LaunchPlan
from offerd.runtime.supervisor.system import cloning, procfs

from .machine import PATH, needs_root

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(params=[Child, ClonedChild])
def start_child(request, public):
    def start(script, program="sh", path=PATH, join_files=(), **fields):
        (public / "out").touch()
        plan = LaunchPlan("key", program, ["sh", "-c", script], {"PATH": path, "A": "b=c"}, [str(public)], 0, **fields)
        execution = spawning.of_task(plan, [os.devnull, str(public / "out"), os.devnull], join_files)
        assert can_clone(execution)
        return request.param(execution)

    if not cloning.IS_AVAILABLE:
        pytest.skip("needs glibc on x86-64")
    return start


def message(child):
    select.select([child.channel], [], [], 60)
    return child.receive()


def run(child):
    ready = message(child)
    child.release(ready) if ready.startswith(READY) else child.dismiss()
    while message(child):
        pass
    child.close()
    return os.waitpid(child.pid, 0)[1]


def test_child_has_its_session_directory_limits_and_variables(start_child, public):
    script = "echo $(cut -d' ' -f6 /proc/$$/stat) $PWD $(ulimit -n) $A; grep SigBlk /proc/self/status; exit 3"
    child = start_child(script, rlimits=[(resource.RLIMIT_NOFILE, 77, 77)])
    assert run(child) == 3 << 8
    assert (public / "out").read_text().split() == [str(child.pid), str(public), "77", "b=c", "SigBlk:", "0" * 16]


@needs_root
def test_child_changes_its_user(start_child, public):
    assert run(start_child("id -u; id -G", user=(1234, 2345, [3456]))) == 0
    assert (public / "out").read_text() == "1234\n2345 3456\n"


def test_first_program_on_the_path_runs(start_child, public):
    for name in ("second", "third"):
        (public / name).mkdir()
        (public / name / "it").write_text(f"#!/bin/sh\necho {name}")
        (public / name / "it").chmod(0o755)
    assert run(start_child("", "it", "first:second:third:fourth")) == 0
    assert (public / "out").read_text() == "second\n"


@pytest.mark.parametrize("file", ["/absent", "/dev/full"])
def test_child_that_cannot_join_its_cgroup_runs_nothing(start_child, public, file):
    assert run(start_child("echo ran", join_files=[file])) == 127 << 8
    assert (public / "out").read_text() == ""


def test_next_supervisor_knows_a_child_that_was_not_released(start_child, public):
    child, process = start_child("echo ran"), SupervisedProcess("key", stage=Stage.STARTING)
    process.leader, process.birth = child.pid, procfs.birth(child.pid)
    assert message(child).startswith(READY)
    os.close(child.channel)
    assert was_never_released(process)
    assert (os.waitpid(child.pid, 0)[1], (public / "out").read_text()) == (127 << 8, "")
