"""A v0 scheduler at work, through `Call` and through the messages that came before it."""

import time

from harness import messages
from harness.cluster import FAST_PINGS
from harness.messages import Like, cpus, decode, encode, ident
from harness.waiting import becomes, stays

NO_FILTER = {"refuse_seconds": 0}


def update_message(driver, **fields):
    return driver.take("StatusUpdateMessage", lambda message: message["update"]["status"] == Like(fields))


def test_an_agents_update_can_be_acknowledged_and_the_masters_cannot(cluster, new_driver):
    agent = cluster.add_agent()
    driver = new_driver(auto_acknowledge=False).subscribe()
    driver.launch(agent, driver.task(agent, "task", states=["TASK_FINISHED"]))
    message = update_message(driver, state="TASK_FINISHED")
    status = message["update"]["status"]
    assert message["pid"] == driver.agent_pids[agent.id] == f"slave(1)@{agent.address}"
    names = {"framework_id": ident(driver.id), "slave_id": ident(agent.id)}
    assert message["update"] == Like(names | {"uuid": status["uuid"], "timestamp": status["timestamp"]})
    assert cluster.master.task_states() == {"task": "TASK_FINISHED"}

    driver.call("RECONCILE", tasks=[])
    answer = update_message(driver, reason="REASON_RECONCILIATION")
    assert "uuid" not in answer["update"]
    assert answer.get("pid", "") in ("", "@0.0.0.0:0")  # Mesos writes an empty pid so.
    driver.acknowledge(status)
    becomes(cluster.master.task_states, {})


def test_a_task_lives_and_dies_by_the_old_messages(cluster, new_driver):
    agent = cluster.add_agent()
    driver = new_driver(auto_acknowledge=False)
    driver.send("RegisterFrameworkMessage", framework=driver.info)
    (offer,) = driver.offers()
    mine = {"framework_id": ident(driver.id)}
    on_agent = mine | {"slave_id": ident(agent.id)}

    def acknowledge(state):
        uuid = driver.update("task", state=state, source="SOURCE_EXECUTOR")["uuid"]
        driver.send("StatusUpdateAcknowledgementMessage", **on_agent, task_id=ident("task"), uuid=uuid)

    driver.send("ResourceRequestMessage", **mine)
    task = driver.task(agent, "task")
    driver.send("LaunchTasksMessage", **mine, offer_ids=[offer["id"]], tasks=[task], filters=NO_FILTER)
    acknowledge("TASK_RUNNING")
    statuses = [{"task_id": ident(name), "state": "TASK_STAGING"} for name in ("task", "unknown")]
    driver.send("ReconcileTasksMessage", **mine, statuses=statuses)
    assert driver.update("task", reason="REASON_RECONCILIATION")["state"] == "TASK_RUNNING"
    assert driver.update("unknown", reason="REASON_RECONCILIATION")["state"] == "TASK_LOST"
    driver.send("FrameworkToExecutorMessage", **on_agent, executor_id=ident("executor"), data=encode(b"hello"))
    assert decode(driver.take("ExecutorToFrameworkMessage")["data"]) == b"hello"
    driver.send("KillTaskMessage", **mine, task_id=ident("task"))
    acknowledge("TASK_KILLED")
    becomes(cluster.master.task_states, {})
    driver.send("UnregisterFrameworkMessage", **mine)
    becomes(cluster.master.frameworks, {})


def test_a_launch_of_nothing_declines_until_a_revival(cluster, new_driver):
    cluster.add_agent()
    driver = new_driver().subscribe()
    (offer,) = driver.offers()
    mine = {"framework_id": ident(driver.id)}
    driver.send("LaunchTasksMessage", **mine, offer_ids=[offer["id"]], filters={"refuse_seconds": 3600})
    stays(driver.held, [offer])
    driver.send("ReviveOffersMessage", **mine)
    becomes(lambda: len(driver.held()), 2)


def test_messages_pass_straight_between_scheduler_and_agent(cluster, new_driver):
    agent = cluster.add_agent()
    driver = new_driver().subscribe()
    driver.run(agent, "task")
    names = {"framework_id": ident(driver.id), "slave_id": ident(agent.id), "executor_id": ident("executor")}
    cluster.master.pause()
    driver.send("FrameworkToExecutorMessage", driver.agent_pids[agent.id], **names, data=encode(b"hello"))
    assert driver.take("ExecutorToFrameworkMessage") == Like(names | {"data": encode(b"hello")})


def test_losses_of_executors_and_agents_are_reported(cluster, new_driver):
    cluster.start_master(**FAST_PINGS)
    agent = cluster.add_agent()
    driver = new_driver().subscribe()
    driver.run(agent, "task")
    driver.message(agent, {"exit": 3})
    names = {"framework_id": ident(driver.id), "slave_id": ident(agent.id), "executor_id": ident("executor")}
    assert driver.take("ExitedExecutorMessage") == Like(names)
    agent.kill()
    assert driver.take("LostSlaveMessage")["slave_id"] == ident(agent.id)


def test_maintenance_brings_inverse_offers(cluster, new_driver):
    agent = cluster.add_agent()
    driver = new_driver().subscribe()
    driver.run(agent, "task")
    assert cluster.master.schedule_maintenance(messages.window(agent)) == 200
    message = driver.take("InverseOffersMessage")
    (offer,) = message["inverse_offers"]
    assert message["pids"] == [driver.agent_pids[agent.id]]
    assert int(offer["unavailability"]["start"]["nanoseconds"]) > time.time() * messages.SECOND
    assert cluster.master.schedule_maintenance() == 200
    assert driver.take("RescindInverseOfferMessage")["inverse_offer_id"] == offer["id"]


def test_an_operation_cannot_ask_for_feedback(cluster, new_driver):
    agent = cluster.add_agent()
    driver = new_driver(role="web").subscribe()
    reservation = cpus(1) | {"role": "web", "reservation": {}}
    driver.accept(driver.offers(), messages.reserve(reservation, id="wanted"))
    assert "operation feedback is not supported" in driver.error()
    driver.offers(cpus=4)
    assert messages.by_reservation(cluster.master.total_resources(agent), "cpus") == {"*": 4}


def test_bad_messages_change_nothing(cluster, new_driver):
    driver, stranger = new_driver().subscribe(), new_driver()
    stranger.send("UnregisterFrameworkMessage", framework_id=ident(driver.id))
    stranger.send("UnregisterFrameworkMessage", framework_id=ident("unknown"))
    for name in ("mesos.scheduler.Call", "mesos.internal.LaunchTasksMessage", "mesos.internal.AuthenticateMessage"):
        for body in (b"", b"\xff\xff", b"\x10\x01", b"\x10\x03"):
            driver.transmit(name, body)
    driver.call("KILL")
    driver.call("RECONCILE_OPERATIONS", operations=[])
    assert driver.reconcile("unknown")["state"] == "TASK_LOST"
    assert driver.seen("FrameworkErrorMessage") == []
    assert "Traceback" not in cluster.master.log.read_text()
