"""Subscriptions, histories and HTTP details of the master."""

import gzip
import json

from harness.messages import cpus, ident
from harness.waiting import becomes, eventually


def test_refused_subscriptions_and_bounded_histories(cluster):
    master = cluster.start_master(roles="web,db", max_completed_frameworks=2, max_operator_event_stream_subscribers=1)
    refused = [
        cluster.connect("ads"),
        cluster.connect("web", "web"),
        cluster.connect("web", role="web"),
        cluster.connect(legacy=True, roles=["web"]),
        cluster.connect("web", id=ident("a/b")),
        cluster.connect("web", failover_timeout=1e20),
        cluster.connect("web", suppressed_roles=["db"]),
    ]
    for framework in refused:
        framework.take("ERROR")
    assert (master.set_weights({"ads": 2}), master.set_quota("ads", limits={"cpus": 1})) == (400, 400)

    first, second = cluster.watch(), cluster.watch()
    eventually(lambda: first.ended)
    frameworks = [cluster.subscribe("web") for _ in range(3)]
    for framework in frameworks:
        framework.call("TEARDOWN")
        assert second.take("FRAMEWORK_REMOVED")["framework_info"]["id"] == ident(framework.id)
    becomes(lambda: set(master.frameworks("completed_frameworks")), {it.id for it in frameworks[1:]})
    cluster.connect("web", id=ident(frameworks[2].id)).take("ERROR")


def test_older_quota_call_minds_capacity_and_not_consumption(cluster):
    agent = cluster.add_agent()
    cluster.subscribe("web").run(agent, "t", cpus=2)

    def set_quota(role, amount, **options):
        return cluster.master.request("POST", "/quota", {"role": role, "guarantee": [cpus(amount)], **options}).status

    assert [set_quota("web", 5), set_quota("web", 1), set_quota("web", 2)] == [409, 200, 400]
    assert [set_quota("db", 4), set_quota("db", 4, force=True)] == [409, 200]
    assert cluster.master.quotas() == {"web": {"cpus": 1}, "db": {"cpus": 4}}


def test_http_details(cluster):
    master = cluster.master
    for path in ("/master/state", "/state/", "/state?unknown=1"):
        assert master.get(path)["hostname"] == "localhost"
    assert master.request("GET", "/nothing").status == 404
    assert [master.request("GET", path).status for path in ("/teardown", "/reserve", "/machine/down")] == [405] * 3
    redirect = master.request("HEAD", "/master/redirect")
    assert (redirect.status, redirect.headers["Location"]) == (307, f"//localhost:{master.port}")
    packed = master.request("GET", "/state", headers={"Accept-Encoding": "gzip"})
    assert json.loads(gzip.decompress(packed.body))["hostname"] == "localhost"
    assert master.request("GET", "/version?jsonp=show").body.startswith(b"show({")

    def health(path="/api/v1", **headers):
        response = master.request("POST", path, {"type": "GET_HEALTH", "unknown": 1}, headers)
        return response.status, response.headers["Content-Type"]

    assert health(Accept=None) == health("/api/v1/operator", Accept="*/*") == (200, "application/json")
    assert health(Accept="application/x-protobuf") == (200, "application/x-protobuf")
    assert health(Accept="text/html")[0] == 406
    assert master.post("GET_METRICS") == 400
    assert master.post("UPDATE_WEIGHTS", weight_infos={"role": "web", "weight": "2.5"}) == 200
    assert master.get("/weights") == [{"role": "web", "weight": 2.5}]
