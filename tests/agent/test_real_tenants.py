"""One framework overreaches on a real agent, and another does not notice."""

import http.client
from contextlib import closing

from harness import messages as m
from offerd.daemons.agent.operator_api.containers import MAX_NESTED_ENVIRONMENT_BYTES
from offerd.daemons.agent.operator_api.sessions import MAX_SESSIONS_OF_ONE
from offerd.wire.proto.executor_pb2 import Call

from .tasks import command_task, start
from .test_sessions import Session


def test_a_flood_of_messages_for_a_slow_master_loses_no_neighbours_task(cluster):
    agent = cluster.add_agent()
    flooder = cluster.subscribe()
    flooder.run(agent, "flood", refuse=3600)
    neighbour = cluster.subscribe()
    start(neighbour, agent, "t", "sleep 100")
    names = {"framework_id": m.ident(flooder.id), "executor_id": m.ident("executor")}
    body = Call(type="MESSAGE", message={"data": bytes(4 << 20)}, **names).SerializeToString()
    answers = []
    cluster.master.pause()
    with closing(http.client.HTTPConnection(agent.address, timeout=20)) as connection:
        for _ in range(45):
            connection.request("POST", "/api/v1/executor", body, {"Content-Type": "application/x-protobuf"})
            answers.append((response := connection.getresponse()).status)
            response.read()
    cluster.master.resume()
    neighbour.kill("t")
    neighbour.update("t", state="TASK_KILLED")
    assert neighbour.states("t") == ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLED"]
    assert set(answers) == {202, 503}


def container_of_new_framework(cluster, agent):
    framework = cluster.subscribe()
    framework.launch(agent, command_task(agent, "t", "sleep 100", [m.cpus(1), m.mem(512)]), refuse=3600)
    return framework.update("t", state="TASK_RUNNING")["container_status"]["container_id"]


def test_sessions_are_counted_for_each_framework(cluster):
    agent = cluster.add_agent()
    greedy, other = (container_of_new_framework(cluster, agent) for _ in range(2))
    sessions = [Session(agent, greedy, "exec sleep 100") for _ in range(MAX_SESSIONS_OF_ONE + 1)]
    assert [it.response.status for it in sessions[-2:]] == [200, 503]
    assert Session(agent, other, "echo here").read() == b"here\n"


def test_environments_of_nested_containers_are_counted_for_each_framework(cluster):
    agent = cluster.add_agent()
    greedy, other = (container_of_new_framework(cluster, agent) for _ in range(2))
    variables = [{"name": f"V{number}", "value": "x" * 100_000} for number in range(15)]
    command = {"value": "exec sleep 100", "environment": {"variables": variables}}

    def launch(parent, name):
        return agent.post("LAUNCH_NESTED_CONTAINER", container_id={"value": name, "parent": parent}, command=command)

    allowed = MAX_NESTED_ENVIRONMENT_BYTES // 1_500_000 + 1
    assert [launch(greedy, f"c{number}") for number in range(allowed + 1)] == [200] * allowed + [503]
    assert launch(other, "c") == 200
