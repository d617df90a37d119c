"""What outlasts a master, and what a new one learns from its agents."""

import shutil

from harness.cluster import FAST_PINGS
from harness.messages import by_reservation, cpus, create, disk, dynamic, ident, reserve, volume, volumes
from harness.scheduler import FOREVER
from harness.waiting import becomes, eventually, stays

DB = dynamic("db")


def test_agent_that_the_registry_does_not_have_is_admitted_with_its_work(cluster):
    master = cluster.start_master(**FAST_PINGS)
    agent = cluster.add_agent()
    before = cluster.subscribe("web", failover_timeout=FOREVER)
    before.run(agent, "t", executor=before.executor(resources=[cpus(0.5)]))
    master.kill()
    shutil.rmtree(master.flags["work_dir"])
    master.start()
    becomes(master.task_states, {"t": "TASK_RUNNING"})
    assert list(master.agents()) == [agent.id]
    cluster.resubscribe(before).expect_offered(cpus=2.5)


def test_reservations_volumes_and_feedback_outlast_both_daemons(cluster):
    master = cluster.start_master(**FAST_PINGS)
    agent = cluster.add_agent()
    before = cluster.subscribe("db", failover_timeout=FOREVER)
    before.accept(before.offers(cpus=4), reserve(disk(100, DB)), create(volume("v", 60, DB), id="op"))
    before.operation_update("op", state="OPERATION_FINISHED")
    master.restart()
    agent.restart()
    after = cluster.resubscribe(before)
    becomes(lambda: volumes(after.offered()), {"v": 60})
    assert by_reservation(after.offered(), "disk") == {"*": 3996, "db": 100}
    eventually(lambda: master.query("GET_OPERATIONS")["operations"])
    after.call("RECONCILE_OPERATIONS", operations=[{"operation_id": ident("op")}, {"operation_id": ident("other")}])
    after.operation_update("op", state="OPERATION_FINISHED")
    after.operation_update("other", state="OPERATION_UNKNOWN")


def test_weights_and_nested_quota_outlast_the_master(cluster):
    master = cluster.start_master(weights="a=2")
    assert master.set_weights({"a": 5}) == 200
    assert master.set_quota("a", guarantees={"cpus": 4}, force=True) == 200
    assert master.set_quota("a/b", guarantees={"cpus": 3}, limits={"cpus": 3.5}, force=True) == 200
    master.restart()
    assert master.get("/weights") == [{"role": "a", "weight": 5}]
    assert master.quotas("guarantees") == {"a": {"cpus": 4}, "a/b": {"cpus": 3}}
    assert master.set_quota("a") == 400


def test_guarantee_is_not_given_away_while_agents_return(cluster):
    master = cluster.start_master(**FAST_PINGS)
    early, late = cluster.add_agent(), cluster.add_agent()
    owner = cluster.subscribe("prod")
    assert master.set_quota("prod", guarantees={"cpus": 4}) == 200
    owner.close()
    late.pause()
    master.restart()
    becomes(lambda: list(master.agents()), [early.id])
    other = cluster.subscribe("dev")
    stays(lambda: by_reservation(other.offered(), "cpus"), {})
    late.resume()
    other.expect_offered(cpus=4)


def test_operator_reservation_outlasts_both_daemons_before_the_agent_has_it(cluster):
    master = cluster.start_master()
    agent = cluster.add_agent()
    agent.wait_until_it_knows_its_id()
    agent.pause()
    assert master.reserve(agent, cpus(3, DB)) == 202
    agent.kill()
    master.restart()
    agent.start()
    assert by_reservation(cluster.subscribe("db").offers(cpus=4)[0]["resources"], "cpus") == {"*": 1, "db": 3}
