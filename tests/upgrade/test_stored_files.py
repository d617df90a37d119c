"""Files that the release wrote open whole. This needs no history: `__main__.py` has recorded them."""

import base64
import contextlib
import json
import subprocess

import pytest

from ha.conftest import path, zookeeper  # noqa: F401
from ha.zookeeper import ElectedCluster
from harness.cluster import OFFERD
from harness.messages import ident, volumes
from harness.waiting import eventually

from .__main__ import ARCHIVE
from .release import REGISTRY, VOLUME, command_task, run, what_is_kept


@pytest.fixture
def facts(tmp_path):
    (tmp_path / "old").mkdir()
    subprocess.run(["tar", "-xzf", ARCHIVE, "--no-same-owner", "-C", tmp_path / "old"], check=True)
    return json.loads((tmp_path / "old/facts.json").read_text())


def assert_has_the_registry(master, facts):
    assert master.get(REGISTRY) | {"master": None} == facts["registry"] | {"master": None}


def test_a_registry_in_sqlite_and_an_agent_with_its_journal_and_volume(cluster, facts, tmp_path):
    master = cluster.start_master(work_dir=str(tmp_path / "old/master"))
    assert_has_the_registry(master, facts)
    agent = cluster.add_agent(work_dir=str(tmp_path / "old/agent"), hostname=facts["hostname"])
    assert (agent.id, what_is_kept(master, agent)) == (facts["agent"], ({"*": 3, "db": 1}, {"rows": 64}))
    framework = cluster.subscribe("db", id=ident(facts["framework"]), checkpoint=True, failover_timeout=3600)
    assert "status 3" in framework.update("writer", state="TASK_FAILED")["message"]
    eventually(lambda: volumes(framework.offered(agent)))
    framework.launch(agent, command_task(agent, "reader", 'test "$(cat data/table)" = "old row"', VOLUME))
    framework.update("reader", state="TASK_FINISHED")
    assert [it.read_text() for it in tmp_path.glob("old/agent/slaves/*/*/*/*/writer/runs/*/stdout")] == ["output\n"]


def test_a_backup(cluster, facts, tmp_path):
    assert run(OFFERD, "registry", "--from", tmp_path / "old/registry.backup", "--to", tmp_path / "new").returncode == 0
    assert_has_the_registry(cluster.start_master(work_dir=str(tmp_path / "new")), facts)


def test_a_registry_in_zookeeper(facts, zookeeper, path, tmp_path):  # noqa: F811
    for name, data in facts["nodes"].items():
        zookeeper.create(f"{path}/{name}", base64.b64decode(data), makepath=True)
    with contextlib.closing(ElectedCluster(tmp_path, zookeeper, path)) as cluster:
        assert_has_the_registry(cluster.add_master(), facts)
