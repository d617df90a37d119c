"""Status updates, acknowledgements, kills, reconciliation, messages and executors."""

from pathlib import Path

from harness.cluster import is_running
from harness.messages import Like, cpus, decode, ident, labels, mem, outcome, report
from harness.scheduler import FOREVER
from harness.waiting import becomes, stays


def test_updates_arrive_in_order_and_a_terminal_one_frees_resources(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    states = ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]
    extra = {"message": "hello", "labels": labels(phase="one"), "healthy": True}
    framework.launch(agent, framework.task(agent, "t", states=states, status=extra))
    statuses = [framework.update("t") for _ in states]
    assert [status["state"] for status in statuses] == states
    assert len({status["uuid"] for status in statuses}) == 3
    expected = {"source": "SOURCE_EXECUTOR", "agent_id": ident(agent.id), **extra}
    for status in statuses:
        assert status == Like(expected)
    framework.expect_offered(cpus=4, mem=4096)


def test_executor_is_told_where_it_is_and_what_to_run(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe(name="told")
    executor = framework.executor("mine")
    executor["command"]["environment"] = {"variables": [{"name": "CASE_COLOUR", "value": "teal"}]}
    framework.launch(agent, framework.task(agent, "t", executor=executor) | {"labels": labels(tier="gold")})
    seen = report(framework.update("t", state="TASK_RUNNING"))
    environment = seen["environment"]
    assert environment["MESOS_FRAMEWORK_ID"] == framework.id
    assert environment["MESOS_EXECUTOR_ID"] == "mine"
    assert environment["MESOS_AGENT_ENDPOINT"] == f"127.0.0.1:{agent.port}"
    assert environment["CASE_COLOUR"] == "teal"
    assert Path(environment["MESOS_SANDBOX"]).samefile(seen["cwd"])
    assert seen["subscribed"]["framework_info"]["name"] == "told"
    assert seen["subscribed"]["agent_info"]["id"] == ident(agent.id)
    assert seen["task"]["labels"] == Like(labels(tier="gold"))


def test_next_update_waits_for_the_acknowledgement(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe(auto_acknowledge=False)
    running = framework.run(agent, "t", states=["TASK_RUNNING", "TASK_FINISHED"])
    stays(lambda: set(framework.states("t")), {"TASK_RUNNING"})
    assert framework.acknowledge(running) == 202
    finished = framework.update("t", state="TASK_FINISHED")
    assert cluster.master.task_states("completed_tasks") == {}
    assert framework.acknowledge(finished) == 202
    becomes(lambda: cluster.master.task_states("completed_tasks"), {"t": "TASK_FINISHED"})


def test_unacknowledged_update_is_sent_again(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe(auto_acknowledge=False)
    first = framework.run(agent, "t")
    again = framework.update("t", timeout=40)
    assert (again["state"], again["uuid"]) == ("TASK_RUNNING", first["uuid"])


def test_kill_reaches_only_its_task(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    pids = {report(framework.run(agent, name))["pid"] for name in ("doomed", "spared")}
    assert len(pids) == 1, "tasks with the same ExecutorInfo share an executor"
    framework.kill("doomed")
    assert framework.update("doomed", state="TASK_KILLED")["source"] == "SOURCE_EXECUTOR"
    becomes(cluster.master.task_states, {"spared": "TASK_RUNNING"})


def test_kill_of_an_unknown_task_is_answered_by_the_master(cluster):
    framework = cluster.subscribe()
    framework.kill("nobody")
    assert outcome(framework.update("nobody"))[:2] == ("TASK_LOST", "SOURCE_MASTER")


def test_explicit_reconciliation(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    framework.run(agent, "t")
    known = framework.reconcile("t", agent.id)
    assert outcome(known) == ("TASK_RUNNING", "SOURCE_MASTER", "REASON_RECONCILIATION")
    assert "uuid" not in known
    assert framework.reconcile("nobody")["state"] == "TASK_LOST"
    assert cluster.subscribe(capabilities=["PARTITION_AWARE"]).reconcile("nobody")["state"] == "TASK_UNKNOWN"


def test_implicit_reconciliation_lists_live_tasks(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    framework.run(agent, "running")
    framework.run(agent, "done", states=["TASK_RUNNING", "TASK_FINISHED"])
    framework.launch(agent, framework.task(agent, "staging", states=[]))
    becomes(cluster.master.task_states, {"running": "TASK_RUNNING", "staging": "TASK_STAGING"})
    framework.call("RECONCILE", tasks=[])
    assert framework.update("running", reason="REASON_RECONCILIATION")["state"] == "TASK_RUNNING"
    assert framework.update("staging", reason="REASON_RECONCILIATION")["state"] == "TASK_STAGING"
    stays(lambda: framework.states("done"), ["TASK_RUNNING", "TASK_FINISHED"])


def test_messages_travel_both_ways(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    framework.run(agent, "t")
    framework.message(agent, bytes(range(256)))
    echo = framework.take("MESSAGE")
    assert decode(echo["data"]) == bytes(range(256))
    assert (echo["agent_id"], echo["executor_id"]) == (ident(agent.id), ident("executor"))


def test_executor_exit_fails_its_tasks_and_frees_its_resources(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    framework.run(agent, "t", executor=framework.executor(resources=[cpus(0.5), mem(64)]))
    offers = framework.expect_offered(cpus=2.5, mem=4096 - 128 - 64)
    assert offers[0]["executor_ids"] == [ident("executor")]
    framework.message(agent, {"exit": 3})
    assert outcome(framework.update("t")) == ("TASK_FAILED", "SOURCE_AGENT", "REASON_EXECUTOR_TERMINATED")
    failure = framework.take("FAILURE")
    assert (failure["agent_id"], failure["executor_id"]) == (ident(agent.id), ident("executor"))
    assert failure["status"] != 0
    framework.expect_offered(cpus=4, mem=4096)


def test_executor_that_never_subscribes_times_out(cluster):
    agent = cluster.add_agent(executor_registration_timeout="1secs")
    framework = cluster.subscribe()
    silent = framework.executor(command={"value": f"{cluster.executor_command} silent"})
    framework.launch(agent, framework.task(agent, "t", executor=silent))
    assert outcome(framework.update("t")) == ("TASK_FAILED", "SOURCE_AGENT", "REASON_EXECUTOR_REGISTRATION_TIMEOUT")


def test_shutdown_ends_an_executor(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    pid = report(framework.run(agent, "t", refuse=FOREVER))["pid"]
    framework.call("SHUTDOWN", agent_id=ident(agent.id), executor_id=ident("executor"))
    assert framework.update("t")["state"] == "TASK_KILLED"
    becomes(lambda: is_running(pid), False)
    becomes(lambda: cluster.master.query("GET_EXECUTORS").get("executors", []), [])
