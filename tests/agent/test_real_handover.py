"""What a dying process has is given to the next task only once the process is gone, with real processes."""

from pathlib import Path

import pytest

from harness import messages as m
from harness.waiting import eventually

from .tasks import command_task

DB = m.dynamic("db")
SMALL = [m.cpus(0.1), m.mem(32)]
SLOW_TO_STOP = "trap 'sleep 0.5; echo old >> data/log; exit' TERM; echo up >> data/log; while :; do sleep 0.02; done"


@pytest.mark.parametrize(("is_made_anew", "log"), [(False, "up\nold\nnew\n"), (True, "new\n")])
def test_a_volume_changes_hands_after_a_teardown(cluster, is_made_anew, log):
    agent, volume = cluster.add_agent(), m.volume("v", 64, DB)
    path = Path(agent.flags["work_dir"], "volumes/roles/db/v/log")
    old = cluster.subscribe("db")
    launch = m.launch(command_task(agent, "old", SLOW_TO_STOP, [*SMALL, volume]))
    old.accept(old.offers(cpus=4), m.reserve(m.disk(64, DB)), m.create(volume), launch)
    eventually(path.exists)
    new = cluster.subscribe("db")
    old.call("TEARDOWN")
    changes = [m.destroy(volume), m.create(volume)] * is_made_anew
    launch = m.launch(command_task(agent, "new", "echo new >> data/log", [*SMALL, volume]))
    new.accept(new.offers(disk=4096), *changes, launch)
    new.update("new", state="TASK_FINISHED")
    eventually(lambda: not agent.get("/state")["frameworks"])
    assert path.read_text() == log
