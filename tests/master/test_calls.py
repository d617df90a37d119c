"""Malformed calls get a 4xx that names the cause, and change nothing."""

import pytest

from harness import wire
from harness.messages import cpus, encode, ident, launch, mem, outcome, ports
from harness.scheduler import PATH
from offerd.wire.codec import JSON
from offerd.wire.proto.master_pb2 import Call, Response

PROTOBUF = {"Content-Type": "application/x-protobuf", "Accept": "application/x-protobuf"}
INVALID = ("TASK_ERROR", "SOURCE_MASTER", "REASON_TASK_INVALID")


def test_malformed_scheduler_calls(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    [offer] = framework.offers()
    task = framework.task(agent, "t")
    before = cluster.master.get("/state")
    bad_calls = {
        "'type'": {"type": "NO_SUCH_CALL"},
        "'accept'": {"type": "ACCEPT"},
        "'framework_id'": {"type": "REVIVE", "framework_id": None},
        "cannot be found": {"type": "REVIVE", "framework_id": ident("nobody")},
        "task_id": wire.call_body("KILL", {"agent_id": ident(agent.id)}),
        "UUID": wire.call_body("ACKNOWLEDGE", {"agent_id": ident("a"), "task_id": ident("t"), "uuid": encode(b"x")}),
        "refuse_seconds": wire.call_body("DECLINE", {"offer_ids": [offer["id"]], "filters": {"refuse_seconds": "x"}}),
        "task_infos[1].name": wire.call_body(
            "ACCEPT", {"offer_ids": [offer["id"]], "operations": [launch(task, task | {"name": None})]}
        ),
        "differs": {"type": "SUBSCRIBE", "subscribe": {"framework_info": {"user": "u", "name": "n"}}},
    }
    headers = {"Mesos-Stream-Id": framework.headers["Mesos-Stream-Id"]}
    for cause, call in bad_calls.items():
        response = cluster.master.request("POST", PATH, {"framework_id": ident(framework.id)} | call, headers)
        assert (response.status, cause in response.body.decode()) == (400, True), response.body
    assert cluster.master.request("POST", PATH, b"\xff\xff", PROTOBUF).status == 400
    assert cluster.master.get("/state") == before
    assert "Traceback" not in cluster.master.log.read_text()


def test_each_invalid_task_names_its_cause(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    command = {"executor": None, "command": {"value": "true"}}
    changes = {
        "invalid agent": {"agent_id": ident("elsewhere")},
        "grace_period": {"kill_policy": {"grace_period": {"nanoseconds": -1}}},
        "max_completion_time": {"max_completion_time": {"nanoseconds": -1}},
        "health check": {"health_check": {"type": "HTTP"}},
        "invalid check": {"check": {"type": "HTTP", "http": {"port": 1, "path": "x"}}},
        "from 0 to": {"resources": [cpus(-1)]},
        "role 'other'": {"resources": [cpus(1) | {"allocation_info": {"role": "other"}}]},
        "must have a value": command | {"command": {"environment": {"variables": [{"name": "A"}]}}},
        "'docker' is not set": command | {"container": {"type": "DOCKER"}},
        "cpus limit": {"limits": {"cpus": {"value": 0.5}}},
        "not both": {"executor": None},
        "FrameworkID": {"executor": framework.executor(framework_id=ident("other"))},
        "overlapping": {
            "resources": [ports((31000, 31001))],
            "executor": framework.executor(resources=[ports((31001, 31002))]),
        },
    }
    tasks = [framework.task(agent, f"t{number}") | change for number, change in enumerate(changes.values())]
    framework.accept(framework.offers(cpus=4), launch(*tasks))
    for number, cause in enumerate(changes):
        status = framework.update(f"t{number}")
        assert (outcome(status), cause in status["message"]) == (INVALID, True), status["message"]
    framework.expect_offered(cpus=4, mem=4096)


def test_new_executor_is_charged_and_a_running_one_is_not(cluster):
    agent = cluster.add_agent("cpus:1;mem:1024")
    framework = cluster.subscribe()
    executor = framework.executor(resources=[cpus(0.1), mem(32)])
    framework.launch(agent, framework.task(agent, "large", cpus=1, executor=executor))
    status = framework.update("large")
    assert outcome(status) == INVALID
    assert "cpus:1.1" in status["message"]
    assert "cpus:1;" in status["message"]
    framework.run(agent, "first", cpus=0.4, executor=executor)
    framework.run(agent, "second", cpus=0.5, executor=executor)


def test_same_executor_in_other_words_is_compatible_and_a_changed_one_is_not(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()

    def executor(*names, resources):
        made = framework.executor(resources=resources)
        made["command"]["environment"] = {"variables": [{"name": name, "value": "1"} for name in names]}
        return made

    framework.run(agent, "first", executor=executor("A", "B", resources=[cpus(0.1), mem(32)]))
    framework.run(agent, "second", executor=executor("B", "A", resources=[mem(32), cpus(0.1)]))
    framework.launch(agent, framework.task(agent, "third", executor=executor("A", resources=[cpus(0.1), mem(32)])))
    assert "not compatible" in framework.update("third", state="TASK_ERROR")["message"]


@pytest.mark.parametrize("name", ["GET_STATE", "GET_ROLES", "GET_MASTER"])
def test_both_encodings_give_the_same_answer(cluster, name):
    agent = cluster.add_agent()
    framework = cluster.subscribe("web", name="caf\u00e9")
    framework.run(agent, "t")
    framework.offers(cpus=3)
    as_json = cluster.master.request("POST", "/api/v1", {"type": name}).body
    as_protobuf = cluster.master.request("POST", "/api/v1", Call(type=name).SerializeToString(), PROTOBUF).body
    # JSON spells out defaults, so both go through it once more.
    assert JSON.encode(Response.FromString(as_protobuf)) == JSON.encode(JSON.parse(Response, as_json))
    assert Response.FromString(as_protobuf).IsInitialized()
