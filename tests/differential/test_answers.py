"""Every read of master and agent, and every event, as a small cluster goes through its life."""

import json
from functools import partial
from itertools import product

import pytest

from harness import messages as m
from harness.cluster import FAST_PINGS
from harness.scheduler import FOREVER
from harness.waiting import becomes, eventually
from offerd.wire.proto import agent_pb2, master_pb2

pytestmark = pytest.mark.interop

COMMON_PATHS = "/health /version /flags /state /metrics/snapshot /files/debug /logging/toggle"
MASTER_PATHS = """/state-summary /frameworks /slaves /tasks /roles /weights /quota /maintenance/schedule
    /maintenance/status /registrar(1)/registry /tasks?limit=1&order=asc /tasks?limit=1&offset=1 /tasks?task_id=custom
    /tasks?framework_id=none /slaves?slave_id=none /frameworks?framework_id=none /files/browse?path=none /files/read"""
AGENT_PATHS = "/containers /monitor/statistics"
DOMAIN = {"fault_domain": {"region": {"name": "north"}, "zone": {"name": "a"}}}
DB = m.dynamic("db", labels=m.labels(k="v"))


def without_readings(name, answer):
    """Of measurements, and of flags (see test_flags.py), only the names count."""
    if isinstance(answer, dict):
        if name == "GET_METRICS":
            answer = {it["name"]: it["value"] for it in answer["get_metrics"]["metrics"]}
        if name in ("GET_METRICS", "/metrics/snapshot"):
            return {key: value if is_gauge(key) else "number" for key, value in answer.items()}
        return {key: "..." if "flags" in key else value for key, value in answer.items()}
    return answer


def is_gauge(metric):
    groups = ("cpus", "mem", "disk", "gpus", "tasks", "task", "slaves", "frameworks", "executors")
    return metric.partition("/")[2].startswith(tuple(f"{it}_" for it in groups)) and not metric.startswith("system")


def read(daemon, name, side):
    daemon = getattr(side, daemon)
    call = {"type": name, "get_metrics": {}}
    response = daemon.request("GET", name) if name[0] == "/" else daemon.request("POST", "/api/v1", call)
    is_json = response.status == 200 and "json" in response.headers.get("Content-Type", "")
    return {"status": side.status(response), "body": without_readings(name, response.json()) if is_json else None}


def compare_reads(pair, moment, daemons=("master", "agent")):
    for daemon, paths, calls in (("master", MASTER_PATHS, master_pb2), ("agent", AGENT_PATHS, agent_pb2)):
        names = [name for name, number in calls.Call.Type.items() if name.startswith("GET_") and number < 1000]
        for name in (*COMMON_PATHS.split(), *paths.split(), *names) if daemon in daemons else ():
            pair.compare(f"{moment}: {daemon} {name}", partial(read, daemon, name))


def start(side, **master_flags):
    resources = "cpus:4;mem:4096;disk:4096;ports:[31000-31099];cpus(db):1;tags:{a}"
    flags = {"domain": json.dumps(DOMAIN)}
    side.start(resources, flags | {"cluster": "blue"} | master_flags, attributes="rack:r1;level:3;span:[1-2]", **flags)
    side.stream = side.watch()


def settle(side, framework):
    """Leave a framework with no offers, whose batching is free to differ."""

    def offers_left():
        framework.decline(framework.held())
        return side.master.frameworks()[framework.id].get("offers", [])

    framework.call("SUPPRESS")
    becomes(offers_left, [])


def fill(side):
    master, agent = side.master, side.agent
    assert (master.set_weights({"db": 2}), master.set_quota("db", {"cpus": 9}, {"cpus": 1})) == (200, 200)
    assert master.reserve(agent, m.disk(128, DB)) == 202
    details = {"webui_url": "http://localhost", "hostname": "localhost", "labels": m.labels(team="a")}
    framework = side.join("db", capabilities=["PARTITION_AWARE"], checkpoint=True, failover_timeout=FOREVER, **details)
    framework.accept(framework.offers(cpus=5, disk=4096), m.create(m.volume("v", 64, DB), id="op"))
    framework.operation_update("op", state="OPERATION_FINISHED")
    executor = framework.executor(name="executor", resources=[m.cpus(0.1), m.mem(32)], labels=m.labels(e="1"))
    custom = framework.task(agent, "custom", executor=executor, status={"labels": m.labels(s="1"), "healthy": True})
    custom |= {"labels": m.labels(t="1"), "discovery": {"visibility": "CLUSTER", "ports": {"ports": [{"number": 1}]}}}
    custom["resources"] += [m.ports((31000, 31001))]
    framework.launch(agent, custom)
    framework.update("custom", state="TASK_RUNNING")
    framework.launch(agent, framework.task(agent, "done", executor=executor, states=["TASK_FINISHED"]))
    becomes(lambda: agent.task_states("completed_tasks"), {"done": "TASK_FINISHED"})
    settle(side, framework)


def plan_maintenance(side):
    window = m.window(side.agent)
    window["unavailability"]["start"]["nanoseconds"] = 4 * 10**18
    assert side.master.schedule_maintenance(window) == 200
    side.framework.call("REVIVE")
    side.framework.take("INVERSE_OFFERS")
    side.framework.offers(cpus=3.9)


def drain(side):
    assert side.master.schedule_maintenance() == 200
    assert side.master.post("DRAIN_AGENT", agent_id=m.ident(side.agent.id), max_grace_period={"seconds": 9}) == 200
    eventually(lambda: side.master.agents()[side.agent.id]["drain_info"]["state"] == "DRAINED")
    eventually(lambda: side.agent.task_states("launched_tasks") == {})


def tear_down(side):
    side.framework.call("TEARDOWN")
    becomes(side.agent.frameworks, {})


def ask(daemon, method, path, headers, side):
    response = getattr(side, daemon).request(method, path, b"{}" if method == "POST" else None, headers)
    return side.status(response)


def test_methods_and_media_types(pair):
    pair.begin(start)
    for daemon, api in (("master", "/api/v1/scheduler"), ("agent", "/api/v1/executor")):
        kinds = (None, "text/plain", "application/x-protobuf", "application/json; charset=utf-8")
        for path, method, kind in product(("/api/v1", api), ("GET", "POST", "PUT"), kinds):
            pair.compare(f"{daemon} {method} {path} {kind}", partial(ask, daemon, method, path, {"Content-Type": kind}))
        paths = f"{COMMON_PATHS} {MASTER_PATHS if daemon == 'master' else AGENT_PATHS}".split()
        for path, method in product(paths, ("HEAD", "POST")):
            pair.compare(f"{daemon} {method} {path}", partial(ask, daemon, method, path, None))
    pair.finish()


def test_reads_and_events(pair):
    pair.begin(start)
    compare_reads(pair, "empty")
    pair.both(fill)
    compare_reads(pair, "busy")
    pair.both(plan_maintenance)
    compare_reads(pair, "planned", ["master"])
    pair.both(
        lambda side: side.framework.acknowledge_operation(side.framework.seen("UPDATE_OPERATION_STATUS")[0]["status"])
    )
    pair.both(drain)
    compare_reads(pair, "drained")
    pair.both(tear_down)
    compare_reads(pair, "torn down")
    pair.compare("operator events", lambda side: side.stream.events)
    pair.compare("scheduler events", lambda side: [it for it in side.framework.events if it["type"] != "OFFERS"])
    pair.compare("first offer", lambda side: side.framework.seen("OFFERS")[0])
    pair.finish()


def outcomes(framework):
    """What each task was said to be, by whom and why. An update may be sent twice."""
    return [f"{it['status']['task_id']['value']} {m.outcome(it['status'])}" for it in framework.seen("UPDATE")]


def add_legacy_framework(side):
    side.legacy = side.subscribe("db", legacy=True, checkpoint=True, failover_timeout=FOREVER)
    side.names["$legacy"] = side.legacy.id
    side.legacy.run(side.agent, "legacy", cpus=0.5)
    settle(side, side.legacy)


def fall_silent(side):
    side.agent.pause()
    side.framework.update("custom", state="TASK_UNREACHABLE")
    side.legacy.update("legacy", state="TASK_LOST")


def come_back(side):
    side.agent.resume()
    becomes(lambda: set(side.master.task_states()), {"custom", "legacy"})
    eventually(lambda: side.master.query("GET_OPERATIONS").get("operations"))


def disconnect(side):
    side.legacy.close()
    eventually(lambda: not side.master.frameworks()[side.legacy.id]["connected"])


def fail_over(side):
    side.agent.pause()
    side.master.restart()
    eventually(lambda: side.master.request("GET", "/state").status == 200)
    side.names["$successor"] = side.master.get("/state")["id"]


def mark_gone(side):
    side.framework = side.resubscribe(side.framework, suppressed_roles=["db"])
    assert side.master.post("MARK_AGENT_GONE", agent_id=m.ident(side.agent.id)) == 200
    side.framework.update("custom", state="TASK_GONE_BY_OPERATOR")


def test_reads_and_events_through_failures(pair):
    pair.begin(partial(start, **FAST_PINGS | {"max_agent_ping_timeouts": 6}))
    pair.both(fill)
    for change in (add_legacy_framework, fall_silent, come_back, disconnect):
        pair.both(change)
        compare_reads(pair, change.__name__, ["master"])
    pair.compare("operator events", lambda side: side.stream.events)
    pair.compare("updates", lambda side: outcomes(side.framework) + outcomes(side.legacy))
    pair.compare("legacy offer", lambda side: side.legacy.seen("OFFERS")[0])
    for change in (fail_over, come_back, mark_gone):
        pair.both(change)
        compare_reads(pair, f"later {change.__name__}", ["master"])
    pair.compare("last updates", lambda side: outcomes(side.framework))
    pair.finish()
