"""Calls that take many slices keep their checks under --acls and --rate_limits."""

import http.client
import json
from collections import Counter
from contextlib import closing

import pytest

from harness import wire
from harness.messages import cpus, dynamic, ident, labels, launch, reserve, unreserve
from harness.scheduler import PATH
from harness.waiting import becomes, eventually

SIZE = 600


def send(framework, kind, **fields):
    """The caller reads the answer, or hangs up."""
    connection = http.client.HTTPConnection(wire.HOST, framework.port)
    body = wire.call_body(kind, fields) | {"framework_id": ident(framework.id)}
    headers = {"Content-Type": "application/json", "Mesos-Stream-Id": framework.headers["Mesos-Stream-Id"]}
    connection.request("POST", PATH, json.dumps(body), headers)
    return closing(connection)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_all_of_a_long_throttled_accept_is_authorized_and_carried_out(cluster, hangs_up):
    acls = {
        "run_tasks": [{"principals": {"type": "NONE"}, "users": {"type": "ANY"}}],
        "unreserve_resources": [{"principals": {"type": "ANY"}, "reserver_principals": {"type": "NONE"}}],
    }
    master = cluster.start_master(acls=acls, rate_limits={"limits": [{"principal": "alice", "qps": 20}]})
    agent = cluster.add_agent("cpus:1000;mem:4096")
    framework = cluster.subscribe("web", principal="alice")
    offer_ids = [offer["id"] for offer in framework.offers(agent, cpus=1000)]
    held = [cpus(1, dynamic("web", principal="alice", labels=labels(serial=str(it)))) for it in range(SIZE)]
    tasks = [framework.task(agent, f"t{it}", resources=[cpus(0.1)]) for it in range(SIZE)]
    operations = [launch(tasks[0]), *map(reserve, held), *map(unreserve, held), launch(*tasks[1:])]
    framework.call("REVIVE")
    with send(framework, "ACCEPT", offer_ids=offer_ids, operations=operations) as accept:
        eventually(lambda: framework.seen("UPDATE"))
        assert hangs_up or accept.getresponse().status == 202
    becomes(
        lambda: Counter(it["status"]["reason"] for it in framework.seen("UPDATE")), {"REASON_TASK_UNAUTHORIZED": SIZE}
    )
    assert sum("reservations" in it for it in master.agents()[agent.id]["total_resources"]) == SIZE
