"""Taking agents and machines out of service."""

from harness.cluster import FAST_PINGS, is_running
from harness.messages import Like, cpus, create, disk, dynamic, ident, report, reserve, volume, volumes, window
from harness.scheduler import FOREVER
from harness.waiting import becomes, eventually


def test_subscribers_hear_of_an_agent_that_is_unreachable_or_gone(cluster):
    cluster.start_master(**FAST_PINGS)
    silent, gone = cluster.add_agent(), cluster.add_agent()
    stream = cluster.watch()
    assert len(stream.take("SUBSCRIBED")["get_state"]["get_agents"]["agents"]) == 2
    assert cluster.master.post("MARK_AGENT_GONE", agent_id=ident(gone.id)) == 200
    assert stream.take("AGENT_REMOVED")["agent_id"] == ident(gone.id)
    silent.pause()
    assert stream.take("AGENT_REMOVED")["agent_id"] == ident(silent.id)


def test_unreachable_agent_marked_gone_is_shut_down_when_it_returns_to_a_new_master(cluster):
    master = cluster.start_master(**FAST_PINGS)
    agent = cluster.add_agent()
    framework = cluster.subscribe(capabilities=["PARTITION_AWARE"], checkpoint=True)
    pid = report(framework.run(agent, "t"))["pid"]
    agent.pause()
    framework.update("t", state="TASK_UNREACHABLE")
    assert master.post("MARK_AGENT_GONE", agent_id=ident(agent.id)) == 200
    framework.update("t", state="TASK_GONE_BY_OPERATOR")
    master.restart()
    agent.resume()
    becomes(lambda: is_running(pid), False)
    assert master.agents() == {}


def test_master_stops_if_too_few_agents_return(cluster):
    master = cluster.start_master(recovery_agent_removal_limit="50%", agent_reregister_timeout="1secs")
    cluster.add_agent().kill()
    master.kill()
    master.spawn()
    assert eventually(master.process.poll) == 1
    assert "--recovery_agent_removal_limit" in master.log.read_text()


def test_deactivation_outlasts_both_daemons(cluster):
    agent = cluster.add_agent()
    assert cluster.master.post("DEACTIVATE_AGENT", agent_id=ident(agent.id)) == 200
    cluster.master.restart()
    agent.restart()
    framework = cluster.subscribe()
    framework.expect_no_offers()
    assert cluster.master.post("REACTIVATE_AGENT", agent_id=ident(agent.id)) == 200
    framework.offers(cpus=4)


def test_inverse_offer_returns_after_its_filter_and_goes_with_its_window(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    framework.run(agent, "t")
    assert cluster.master.request("POST", "/maintenance/schedule", {"windows": [window(agent)]}).status == 200
    [first] = framework.take("INVERSE_OFFERS")["inverse_offers"]
    framework.call("DECLINE_INVERSE_OFFERS", inverse_offer_ids=[first["id"]], filters={"refuse_seconds": 0.2})
    [second] = framework.take("INVERSE_OFFERS")["inverse_offers"]
    assert cluster.master.get("/maintenance/status") == Like(
        {"draining_machines": [{"statuses": [{"status": "DECLINE"}]}]}
    )
    assert cluster.master.schedule_maintenance() == 200
    assert framework.take("RESCIND_INVERSE_OFFER")["inverse_offer_id"] == second["id"]


def test_operator_lists_and_releases_what_a_torn_down_framework_left(cluster):
    agent, db = cluster.add_agent(), dynamic("db")
    framework = cluster.subscribe("db")
    framework.accept(
        framework.offers(), reserve(disk(100, db), cpus(1, db)), create(volume("v", 100, db)), refuse=FOREVER
    )
    framework.call("TEARDOWN")
    [listed] = cluster.master.get("/slaves")["slaves"]
    left = listed["reserved_resources_full"]["db"]
    assert (volumes(left), listed["used_resources_full"]) == ({"v": 100}, [])
    assert (
        cluster.master.post("DESTROY_VOLUMES", agent_id=ident(agent.id), volumes=[it for it in left if "disk" in it])
        == 202
    )
    assert cluster.master.unreserve(agent, disk(100, db), cpus(1, db)) == 202
    assert cluster.master.get("/slaves")["slaves"][0]["reserved_resources"] == {}


def test_made_up_task_on_a_made_up_agent_is_answered_each_time(cluster):
    for capabilities, state in (([], "TASK_LOST"), (["PARTITION_AWARE"], "TASK_UNKNOWN")):
        framework = cluster.subscribe(capabilities=capabilities)
        assert [framework.reconcile("ping", "nowhere")["state"] for _ in range(3)] == [state] * 3
