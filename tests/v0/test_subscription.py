"""A v0 scheduler's comings and goings."""

import socket

from harness.cluster import RESOURCES
from harness.messages import constraint, ident, offer_constraints, scalar
from harness.waiting import becomes, eventually, stays

PATIENT = {"failover_timeout": 3600}
MULTI_ROLE = {"capabilities": [{"type": "MULTI_ROLE"}]}


def standing(cluster, driver):
    framework = cluster.master.frameworks()[driver.id]
    return framework["connected"], framework["active"]


def test_a_repeated_subscription_makes_one_framework(cluster, new_driver):
    driver = new_driver()
    driver.ask_to_subscribe()
    first = driver.take("FrameworkRegisteredMessage")
    driver.send("RegisterFrameworkMessage", framework={"user": "someone", "name": "v0"})
    assert driver.take("FrameworkRegisteredMessage") == first
    assert first["sender"] == first["master_info"]["pid"] == driver.master
    assert [(it["id"], it["pid"]) for it in cluster.master.get("/state")["frameworks"]] == [(driver.id, driver.pid)]


def test_suppressed_roles_and_constraints_are_read_from_their_v0_fields(cluster, new_driver):
    wanted = cluster.add_agent(attributes="rack:a")
    cluster.add_agent(attributes="rack:b")
    constraints = offer_constraints("busy", [constraint("rack", "text_equals", value="a")])
    driver = new_driver(roles=["idle", "busy"], **MULTI_ROLE)
    driver.subscribe(suppressed_roles=["idle"], offer_constraints=constraints)
    driver.expect_offered(wanted, "busy", cpus=4)
    driver.expect_offered(cpus=4)


def test_resuming_rescinds_the_offers_that_it_may_have_missed(cluster, new_driver):
    cluster.add_agent()
    driver = new_driver().subscribe()
    (offer,) = driver.offers()
    driver.ask_to_subscribe(force=False)
    assert driver.take("FrameworkReregisteredMessage")["framework_id"] == ident(driver.id)
    assert driver.take("RescindResourceOfferMessage")["offer_id"] == offer["id"]
    assert driver.offers()[0]["id"] != offer["id"]
    driver.subscribe(force=True)
    assert driver.seen("FrameworkErrorMessage") == []


def test_only_force_takes_a_framework_over(cluster, new_driver):
    agent = cluster.add_agent()
    first = new_driver().subscribe()
    first.run(agent, "task")
    second = new_driver(**first.info)
    second.ask_to_subscribe(force=False)
    assert second.error() == "Framework failed over"
    second.subscribe(force=True)
    assert first.error() == "Framework failed over"

    first.send("DeactivateFrameworkMessage", framework_id=ident(first.id))
    first.call("TEARDOWN")
    first.close()
    stays(lambda: standing(cluster, second), (True, True))
    second.kill("task")
    second.update("task", state="TASK_KILLED")


def test_failover_from_v0_to_v1_and_back(cluster, new_driver):
    agent = cluster.add_agent()
    driver = new_driver(capabilities=[]).subscribe()
    driver.run(agent, "task")
    over_http = cluster.resubscribe(driver)
    assert driver.error() == "Framework failed over"
    driver.close()
    over_http.message(agent, b"to v1")
    over_http.take("MESSAGE")

    successor = new_driver(**driver.info).subscribe(force=True)
    assert over_http.take("ERROR")["message"] == "Framework failed over"
    assert over_http.post("TEARDOWN") == 403
    over_http.close()
    successor.message(agent, b"to v0")
    successor.take("ExecutorToFrameworkMessage")
    assert standing(cluster, successor) == (True, True)


def test_an_exit_is_noticed_and_tasks_run_on_for_the_failover_timeout(cluster, new_driver):
    agent = cluster.add_agent()
    patient, hasty = new_driver(**PATIENT).subscribe(), new_driver()
    patient.run(agent, "task")
    hasty.subscribe().close()
    patient.close()
    becomes(lambda: standing(cluster, patient), (False, False))
    becomes(lambda: list(cluster.master.frameworks()), [patient.id])
    assert new_driver(**patient.info).subscribe(force=True).reconcile("task")["state"] == "TASK_RUNNING"

    hasty = new_driver(**hasty.info)
    hasty.ask_to_subscribe(force=True)
    assert hasty.error() == "Framework has been removed"


def test_a_scheduler_whose_link_broke_is_told(cluster, new_driver):
    driver = new_driver(**PATIENT).subscribe()
    driver.drop_inbound()
    assert driver.error() == "Framework disconnected"
    driver.call("REVIVE")
    assert driver.error() == "Framework disconnected"
    driver.ask_to_subscribe()
    driver.take("FrameworkReregisteredMessage")
    assert standing(cluster, driver) == (True, True)


def test_two_schedulers_of_one_process_exit_together(cluster, new_driver):
    driver = new_driver().subscribe()
    driver.send("RegisterFrameworkMessage", sender=f"other-{driver.pid}", framework={"user": "someone", "name": "b"})
    becomes(lambda: len(cluster.master.frameworks()), 2)
    driver.close()
    becomes(cluster.master.frameworks, {})


def test_deactivation_rescinds_offers_and_keeps_the_connection(cluster, new_driver):
    cluster.add_agent()
    driver = new_driver().subscribe()
    driver.offers()
    driver.send("DeactivateFrameworkMessage", framework_id=ident(driver.id))
    driver.take("RescindResourceOfferMessage")
    driver.expect_no_offers()
    assert standing(cluster, driver) == (True, False)


def test_a_restarted_master_takes_a_scheduler_back_without_force(cluster, new_driver):
    agent = cluster.add_agent(RESOURCES)
    driver = new_driver(checkpoint=True, **PATIENT).subscribe()
    driver.run(agent, "task")
    cluster.master.restart()
    agent.restart()
    driver.drop_outbound()
    driver.subscribe(force=False)
    assert driver.reconcile("task")["state"] == "TASK_RUNNING"


def test_refusals_are_errors(new_driver):
    driver = new_driver(role="bad role")
    driver.ask_to_subscribe()
    assert "role" in driver.error().lower()
    info = {"user": "someone", "name": "v0"}
    driver.send("RegisterFrameworkMessage", framework=info | {"id": ident("given")})
    assert driver.error() == "Registering with 'id' already set"
    driver.send("ReregisterFrameworkMessage", framework=info, failover=False)
    assert driver.error() == "Re-registering without an 'id'"


def test_a_refused_change_leaves_the_subscription_as_it_was(cluster, new_driver):
    driver = new_driver(principal="one").subscribe()
    driver.post("SUBSCRIBE", framework_info=driver.info | {"principal": "two"}, force=True)
    assert "principal" in driver.error()
    driver.call("UPDATE_FRAMEWORK", framework_info=driver.info | {"principal": "two"})
    assert "principal" in driver.error()
    assert standing(cluster, driver) == (True, True)
    driver.close()
    becomes(cluster.master.frameworks, {})


def test_an_address_that_cannot_be_called_back_is_logged_once(cluster, new_driver, only_offerd):
    """Field case 16."""
    driver = new_driver(**PATIENT)
    agent_info = {"hostname": "hidden", "resources": [scalar("cpus", 1)]}
    with socket.socket() as scheduler_port, socket.socket() as agent_port:
        for port, name, fields in [
            (scheduler_port, "RegisterFrameworkMessage", {"framework": driver.info}),
            (agent_port, "RegisterSlaveMessage", {"slave": agent_info, "version": "1.11.0"}),
        ]:
            port.bind(("127.0.0.1", 0))  # Bound and not listening, so that it refuses.
            address = f"127.0.0.1:{port.getsockname()[1]}"

            def retry_and_read_log(name=name, fields=fields, address=address):
                driver.send(name, sender=f"peer@{address}", **fields)
                return [line for line in cluster.master.log.read_text().splitlines() if address in line]

            lines = eventually(retry_and_read_log)
            stays(retry_and_read_log, lines[:1], seconds=0.3)
            assert "cannot call back" in lines[0]
    assert cluster.master.frameworks() == cluster.master.agents() == {}
