"""Debian's mesos-go: its v1 scheduler, and its v0 scheduler and executor, which send the messages older than `Call`."""

import subprocess

import pytest

from harness.cluster import MESOS, USER
from harness.messages import decode, encode
from harness.waiting import TIMEOUT, becomes

from .installs import go_program

pytestmark = pytest.mark.interop


def lines(cluster, scheduler, *arguments):
    command = [go_program(scheduler), cluster.master.address, USER, go_program("go_v0_executor"), *arguments]
    return subprocess.check_output(command, timeout=TIMEOUT, text=True).splitlines()


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_v1_scheduler(cluster, encoding):
    cluster.add_agent()
    assert lines(cluster, "go_v1_scheduler", encoding) == ['go TASK_RUNNING ""', 'go TASK_FINISHED "GO"']
    becomes(cluster.master.frameworks, {})


@pytest.mark.parametrize("agent_command", [None, MESOS], ids=["offerd_agent", "mesos_agent"])
def test_v0_scheduler(cluster, agent_command):
    credentials = cluster.file("credentials", {"credentials": [{"principal": "gopher", "secret": "burrow"}]})
    cluster.start_master(credentials=credentials, authenticate_frameworks=True)
    cluster.add_agent(command=agent_command)
    assert sorted(lines(cluster, "go_v0_scheduler", "gopher", "burrow")) == [
        'go TASK_FINISHED "GO"',
        'go TASK_RUNNING ""',
        "message hello",
        'stay TASK_KILLED ""',
        'stay TASK_RUNNING ""',
        'unknown TASK_LOST ""',
    ]
    becomes(cluster.master.frameworks, {})


def test_v0_executor_outlives_its_agent(cluster):
    command = {"value": f"exec {go_program('go_v0_executor')}"}
    agent, framework = cluster.add_agent(), cluster.subscribe(checkpoint=True)
    executor = framework.executor(command=command)
    framework.run(agent, "stay", executor=executor)
    agent.restart()
    framework.launch(agent, framework.task(agent, "after", executor=executor) | {"data": encode(b"back")})
    assert decode(framework.update("after", state="TASK_FINISHED")["data"]) == b"BACK"
    framework.kill("stay")
    framework.update("stay", state="TASK_KILLED", source="SOURCE_EXECUTOR")
