"""An agent of Mesos reports all that it runs and has run in one message."""

import pytest

from harness.cluster import FAST_PINGS, MESOS
from harness.scheduler import FOREVER
from harness.waiting import becomes

pytestmark = pytest.mark.interop

LABELS = {"labels": [{"key": "k", "value": "v" * (10 << 20)}]}


def test_mesos_agent_with_large_tasks_and_history_returns(cluster):
    master = cluster.start_master(**FAST_PINGS)
    agent = cluster.add_agent(command=MESOS)
    for names, stays in (("ab", False), ("cdefghi", True)):
        framework = cluster.subscribe(failover_timeout=FOREVER)
        for name in names:
            framework.launch(agent, framework.task(agent, name, cpus=0.1) | {"labels": LABELS})
            framework.update(name, state="TASK_RUNNING")
        if not stays:
            framework.call("TEARDOWN")
    master.restart()
    becomes(lambda: master.get("/offerd/tasks", state="running", limit=0)["total"], 7)
