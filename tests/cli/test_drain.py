"""`offerd drain` on an agent with a task of a framework that is away."""

import pytest

from harness.scheduler import FOREVER
from offerd.cli.exits import Exit


@pytest.mark.parametrize("way_out", ["--force", "--cancel"])
def test_stuck_drain_names_its_framework_and_has_a_way_out(cluster, terminal, way_out):
    def offerd(line, code=0):
        done = terminal.run(*line.split())
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    agent = cluster.add_agent(hostname="node")
    terminal.use(cluster.master.address)
    away = cluster.subscribe(name="etl", failover_timeout=FOREVER, checkpoint=True)
    away.run(agent, "t")
    away.close()
    assert f"waits for framework etl ({away.id}), which is away" in offerd("drain node -y --timeout 3", Exit.TIMED_OUT)
    assert "waits for framework etl" in offerd("agents")

    offerd(f"drain node -y {way_out}")
    if way_out == "--force":
        assert "drained" in offerd("agents")
        offerd("reactivate node")
    cluster.subscribe().run(agent, "next")
    cluster.resubscribe(away).update("t", state="TASK_KILLED", reason="REASON_AGENT_DRAINING")
