"""What frameworks and operators see as agents are drained, lost and scheduled for maintenance."""

from harness.cluster import FAST_PINGS
from harness.messages import Like, ident, outcome, window
from harness.scheduler import FOREVER
from harness.waiting import becomes, eventually


def test_rules_of_the_schedule(cluster):
    master = cluster.master
    one, two = {"hostname": "one"}, {"hostname": "two", "ip": "127.0.0.2"}

    def schedule(*machines, **span):
        return master.schedule_maintenance(window(**span) | {"machine_ids": machines})

    assert [schedule(), schedule({}), schedule({"ip": "one"}), schedule(one, lasts=-1)] == [400] * 4
    assert schedule(one, {"hostname": "ONE"}) == 400
    assert schedule(one, two) == 200
    assert master.request("POST", "/machine/up", [one]).status == 400, "it is not down"
    assert master.request("POST", "/machine/down", []).status == 400
    assert master.request("POST", "/machine/down", [{"hostname": "One"}]).status == 200
    assert master.request("POST", "/machine/down", [one]).status == 400, "it is down already"
    assert schedule(two) == 400, "a machine that is down stays in the schedule"
    assert master.request("POST", "/machine/up", [one]).status == 200
    assert master.get("/maintenance/schedule")["windows"] == Like([{"machine_ids": [two]}])


def test_answers_to_inverse_offers_and_rules_of_draining(cluster):
    agent, master = cluster.add_agent(), cluster.master
    named = {"agent_id": ident(agent.id)}
    framework = cluster.subscribe()
    framework.run(agent, "t")

    def answers():
        [machine] = master.get("/maintenance/status")["draining_machines"]
        return [status["status"] for status in machine.get("statuses", [])]

    assert master.schedule_maintenance(window(agent)) == 200
    [inverse] = framework.take("INVERSE_OFFERS")["inverse_offers"]
    assert answers() == []
    framework.call("DECLINE_INVERSE_OFFERS", inverse_offer_ids=[inverse["id"]], filters={"refuse_seconds": FOREVER})
    becomes(answers, ["DECLINE"])
    assert master.post("DRAIN_AGENT", **named) == 400, "it is in the schedule"
    assert master.schedule_maintenance() == 200

    assert master.post("DRAIN_AGENT", agent_id=ident("nobody")) == 400
    assert master.post("REACTIVATE_AGENT", **named) == 400, "it is active"
    framework.auto_acknowledge = False
    assert master.post("DRAIN_AGENT", mark_gone=True, **named) == 200
    killed = framework.update("t", state="TASK_KILLED")
    assert master.post("REACTIVATE_AGENT", **named) == 400, "it is still draining"
    assert framework.acknowledge(killed) == 202
    becomes(master.agents, {})
    assert framework.take("FAILURE", lambda failure: "executor_id" not in failure) == named
    assert master.post("MARK_AGENT_GONE", **named) == 200
    assert master.post("MARK_AGENT_GONE", agent_id=ident("nobody")) == 404


def test_unreachable_agent_keeps_task_ids_and_is_drained_on_its_return(cluster):
    master = cluster.start_master(**FAST_PINGS)
    away, other = cluster.add_agent(), cluster.add_agent()
    framework = cluster.subscribe(capabilities=["PARTITION_AWARE"])
    framework.run(away, "t")
    away.pause()
    assert "unreachable_time" in framework.update("t", state="TASK_UNREACHABLE")
    assert master.task_states("unreachable_tasks") == {"t": "TASK_UNREACHABLE"}
    counts = ("master/tasks_unreachable", "master/slaves_unreachable", "master/slave_removals/reason_unhealthy")
    becomes(lambda: master.metrics(*counts), dict.fromkeys(counts, 1))

    framework.launch(other, framework.task(other, "t"))
    assert outcome(framework.update("t")) == ("TASK_ERROR", "SOURCE_MASTER", "REASON_TASK_INVALID")
    framework.call("RECONCILE_OPERATIONS", operations=[{"operation_id": ident("op"), "agent_id": ident(away.id)}])
    assert framework.operation_update("op")["state"] == "OPERATION_UNREACHABLE"

    assert master.post("DRAIN_AGENT", agent_id=ident(away.id)) == 200
    away.resume()
    assert framework.update("t", state="TASK_KILLED")["reason"] == "REASON_AGENT_DRAINING"
    eventually(lambda: master.agents()[away.id]["drain_info"]["state"] == "DRAINED")
    assert master.post("REACTIVATE_AGENT", agent_id=ident(away.id)) == 200
    framework.offers(away, cpus=4)


def test_agents_of_another_region_go_only_to_region_aware_frameworks(cluster):
    def domain(region):
        return {"fault_domain": {"region": {"name": region}, "zone": {"name": "a"}}}

    cluster.start_master(domain=domain("north"))
    near, far = cluster.add_agent(domain=domain("north")), cluster.add_agent(domain=domain("south"))
    plain = cluster.subscribe()
    assert plain.seen("SUBSCRIBED")[0]["master_info"]["domain"] == domain("north")
    assert plain.offers(near)[0]["domain"] == domain("north")
    plain.expect_no_offers(far)
    assert cluster.subscribe(capabilities=["REGION_AWARE"]).offers(far)[0]["domain"] == domain("south")
