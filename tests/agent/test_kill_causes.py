"""The last update of a task that is killed without its framework's asking says why, after Mesos's words."""

from signal import SIGKILL, SIGTERM

import pytest

from offerd.agent.protocol import shutdown
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .tasks import command_task
from .test_checks import HTTP, TIMES, answer
from .world import duration, executor_info, framework_info

Status = pb.TaskStatus
TERMINATED = "Command terminated with signal Terminated"
PREEMPTED = {"message": "it was preempted", "reason": Status.REASON_CONTAINER_PREEMPTED}


def last_status(world, name="t", status=SIGTERM):
    world.end(name, status)
    return world.statuses()[-1]


@pytest.mark.parametrize(
    ("check", "result", "failure"),
    [
        (HTTP, 503, "GET http://127.0.0.1:80/up: HTTP status 503"),
        (HTTP, "Connection refused", "GET http://127.0.0.1:80/up: Connection refused"),
        ({"tcp": {"port": 2, "protocol": "IPv6"}, **TIMES}, "No route", "a TCP connection to [::1]:2: No route"),
    ],
)
def test_failed_health_checks_give_the_address_and_the_error(world, check, result, failure):
    check = check | {"grace_period_seconds": 0, "consecutive_failures": 2}
    world.run(framework=framework_info("TASK_KILLING_STATE"), health_check=check)
    *_, first, second, killing = answer(world, result, result)
    world.start()
    world.accept_registration()
    statuses = [first, second, killing, last_status(world)]
    cause = f"t failed 2 health checks in a row: {failure}"
    assert [it.message for it in statuses] == [
        *[f"Health check failed: {failure}"] * 2,
        f"I{cause}",
        f"{TERMINATED}; i{cause}",
    ]
    reason = Status.REASON_TASK_HEALTH_CHECK_STATUS_UPDATED
    assert {(it.reason, it.HasField("healthy"), it.healthy) for it in statuses} == {(reason, True, False)}


@pytest.mark.parametrize(("status", "failure"), [(3 << 8, "exited with status 3"), (None, "timed out after 5secs")])
def test_a_failed_command_check_says_how_it_ended(world, status, failure):
    world.run(
        health_check={"command": {"value": "probe"}, "grace_period_seconds": 0, "consecutive_failures": 1, **TIMES}
    )
    world.advance(1)
    world.end(world.machine.execs[0][0], status) if status else world.advance(5)
    assert last_status(world).message == f"{TERMINATED}; it failed its health check: the command: {failure}"


def test_drain(world):
    world.run()
    world.tell(internal.DrainSlaveMessage(config={}))
    last = last_status(world)
    assert (last.message, last.reason) == (f"{TERMINATED}; its agent is being drained", Status.REASON_AGENT_DRAINING)


def test_a_cancelled_drain_lets_new_tasks_in_and_still_explains_its_kills(world):
    world.run()
    world.tell(internal.DrainSlaveMessage(config={}))
    world.tell(internal.CancelDrainMessage())
    assert last_status(world).reason == Status.REASON_AGENT_DRAINING
    world.start()
    assert not world.accept_registration().draining
    world.run("next")
    assert world.states() == ["STARTING", "RUNNING"]


def test_time_limit(world):
    world.run(max_completion_time=duration(90))
    world.advance(90)
    last = last_status(world)
    assert last.message == f"{TERMINATED}; it ran for longer than its time limit of 1m30s"
    assert (last.state, last.reason) == (pb.TASK_FAILED, Status.REASON_MAX_COMPLETION_TIME_REACHED)


def test_another_task_of_the_group(world):
    world.run_group("a", "b", executor=executor_info(type="DEFAULT"))
    assert last_status(world, "a", 3 << 8).message == "Command exited with status 3"
    assert last_status(world, "b").message == f"{TERMINATED}; task 'a' of its group ended as TASK_FAILED"


def test_preemption_gives_its_cause_and_at_most_a_minute(world):
    world.run(kill_policy={"grace_period": duration(1e6)})
    world.kill(cause=PREEMPTED)
    world.advance(60)
    assert world.signals() == [SIGTERM, SIGKILL]
    last = last_status(world)
    assert (last.message, last.reason) == (f"{TERMINATED}; it was preempted", Status.REASON_CONTAINER_PREEMPTED)


def test_a_custom_executors_own_words_come_first(world):
    world.run(executor=executor_info())
    world.call("SUBSCRIBE")
    world.kill(cause={"message": "an operator killed it"})
    world.report("TASK_KILLED", message="Stopped")
    assert world.statuses()[-1].message == "Stopped; an operator killed it"


def test_a_kill_that_the_framework_asked_for_first_has_no_other_cause(world):
    world.run()
    world.kill()
    world.kill(cause=PREEMPTED)
    assert last_status(world).message == TERMINATED


@pytest.mark.parametrize("cause", ["its framework was removed", "its agent was shut down"])
def test_the_agents_listing_has_the_cause_where_nobody_takes_updates(world, cause):
    world.run()
    world.tear_down() if "framework" in cause else shutdown.leave(world.agent)
    world.end(status=SIGTERM)
    [task] = world.agent.completed_frameworks["F"].completed_tasks
    assert pb.Task.FromString(task.encoded()).statuses[-1].message == f"{TERMINATED}; {cause}"


def test_an_operators_kill_through_the_master_or_the_agent(cluster):
    agent, framework = cluster.add_agent(), cluster.subscribe()
    containers = {}
    for name in "ab":
        framework.launch(agent, command_task(agent, name, "exec sleep 100"))
        containers[name] = framework.update(name, state="TASK_RUNNING")["container_status"]["container_id"]
    assert cluster.master.form("/offerd/kill", frameworkId=framework.id, taskId="a") == 202
    assert framework.update("a", state="TASK_KILLED")["message"] == f"{TERMINATED}; an operator killed it"
    assert agent.post("KILL_CONTAINER", container_id=containers["b"], signal=SIGTERM) == 200
    last = framework.update("b", state="TASK_FAILED")
    assert last["message"] == f"{TERMINATED}; the signal was sent through the agent's API"
