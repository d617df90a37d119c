"""The last step of docs/guides/migration.md: a Mesos agent is drained, and offerd's takes over its volume's data."""

import shutil
from pathlib import Path

import pytest

from harness import messages as m
from harness.cluster import MESOS, OFFERD
from harness.waiting import becomes

pytestmark = pytest.mark.interop

DB = m.dynamic("db")


def test_volume_moves_to_the_new_agent(cluster):
    master = cluster.start_master(command=OFFERD)
    framework = cluster.subscribe("db")
    volume = m.volume("v", 64, DB)

    def add_agent(command):
        agent = cluster.add_agent(command=command)
        assert master.reserve(agent, m.disk(64, DB)) == 202
        assert master.post("CREATE_VOLUMES", agent_id=m.ident(agent.id), volumes=[volume]) == 202
        becomes(lambda: m.volumes(framework.offered(agent)), {"v": 64})
        framework.offers(agent, cpus=4, disk=4096)
        return agent

    old = add_agent(MESOS)
    framework.run(old, "writer", resources=[m.cpus(1), m.mem(128), volume], write={"data/note": "kept"})
    assert master.post("DRAIN_AGENT", agent_id=m.ident(old.id), mark_gone=True) == 200
    framework.update("writer", state="TASK_KILLED")
    becomes(master.agents, {})

    new = add_agent(OFFERD)
    [data] = Path(old.flags["work_dir"]).glob("**/volumes/roles/db/v")
    shutil.copytree(data, Path(new.flags["work_dir"], "volumes/roles/db/v"), dirs_exist_ok=True)
    status = framework.run(new, "reader", resources=[m.cpus(1), m.mem(128), volume], read=["data/note"])
    assert m.report(status)["read"] == {"data/note": "kept"}
