"""offerd's master takes the place of a running Mesos master."""

import subprocess

import pytest

from harness.cluster import FAST_PINGS, MESOS, OFFERD
from harness.messages import by_reservation, cpus, dynamic, ident, mem, report
from harness.scheduler import FOREVER
from harness.waiting import becomes

pytestmark = pytest.mark.interop


def test_takeover_loses_no_task(cluster, tmp_path):
    master = cluster.start_master(command=MESOS, **FAST_PINGS)
    agent = cluster.add_agent(command=MESOS)
    assert master.reserve(agent, cpus(2, dynamic("db"))) == 202
    assert (master.set_weights({"db": 3}), master.set_quota("db", limits={"cpus": 3})) == (200, 200)
    before = cluster.subscribe("db", failover_timeout=FOREVER, checkpoint=True)
    before.offers(cpus=3)
    pid = report(before.run(agent, "old", resources=[cpus(1, dynamic("db")), mem(128)]))["pid"]

    subprocess.run(
        [*OFFERD, "import", f"--from=127.0.0.1:{master.port}", f"--work_dir={tmp_path / 'ours'}"], check=True
    )
    agent.pause()  # So that the scheduler is back, and asks, before the agent is.
    master.command, master.flags["work_dir"] = OFFERD, str(tmp_path / "ours")
    master.restart()
    assert "offerd_version" in master.get("/version")
    after = cluster.resubscribe(before)
    after.call("RECONCILE", tasks=[{"task_id": ident("old"), "agent_id": ident(agent.id)}, {"task_id": ident("old")}])
    agent.resume()

    becomes(master.task_states, {"old": "TASK_RUNNING"})
    assert after.reconcile("old", agent.id)["state"] == "TASK_RUNNING"
    assert (master.quotas(), master.roles()["db"]["weight"]) == ({"db": {"cpus": 3}}, 3)
    becomes(lambda: by_reservation(after.offered(), "cpus"), {"db": 1, "*": 1})
    after.run(agent, "new")
    after.kill("old")
    assert report(after.update("old", state="TASK_KILLED"))["pid"] == pid
    assert set(after.states("old")) == {"TASK_RUNNING", "TASK_KILLED"}
