"""What offerd adds to Mesos's allocation, through real daemons."""

import re

from harness.messages import (
    amount,
    by_reservation,
    constraint,
    cpus,
    create,
    destroy,
    disk,
    ident,
    launch,
    mem,
    operation,
    static,
    volume,
    volumes,
)
from harness.scheduler import FOREVER
from harness.waiting import becomes, eventually

DB = static("db")
REVOCABLE = {"revocable": {}}


def reasons(cluster, name):
    return [reason for it in cluster.master.get("/offerd/why", name=name)["subjects"] for reason in it["reasons"]]


def test_idle_guarantee_is_lent_and_taken_back(cluster):
    agent = cluster.add_agent("cpus:4;mem:4096")
    assert cluster.master.set_quota("prod", guarantees={"cpus": 4}) == 200
    borrower = cluster.subscribe("batch", capabilities=["REVOCABLE_RESOURCES"])
    borrower.offers(cpus=4)
    assert all("revocable" in it for it in borrower.offered() if it["name"] == "cpus")
    borrower.run(agent, "borrowed", resources=[cpus(3) | REVOCABLE, mem(128)], refuse=FOREVER)
    owner = cluster.subscribe("prod")
    assert borrower.update("borrowed", state="TASK_KILLED")["reason"] == "REASON_CONTAINER_PREEMPTED"
    owner.run(agent, "own", cpus=4)


def test_parts_of_a_parents_guarantee_do_not_depend_on_who_subscribed_first(cluster):
    cluster.add_agent("cpus:2;mem:1024")
    assert cluster.master.set_quota("a", guarantees={"cpus": 2, "mem": 1024}) == 200
    assert cluster.master.set_quota("a/b", guarantees={"cpus": 1, "mem": 512}) == 200
    child = cluster.subscribe("a/b")
    child.offers(cpus=2)
    cluster.subscribe("a").expect_offered(cpus=0.5, mem=256)
    child.expect_offered(cpus=1.5, mem=768)


def test_new_executor_is_charged_once_and_amounts_are_exact(cluster):
    agent = cluster.add_agent("cpus:1;mem:1024")
    framework = cluster.subscribe()
    executor = framework.executor(resources=[cpus(0.1)])
    framework.launch(agent, framework.task(agent, "whole", cpus=1, executor=executor))
    wanted, _, available = framework.update("whole", state="TASK_ERROR")["message"].partition("more than")
    assert re.search(r"cpus[^;]*:1\.1\b", wanted)
    assert re.search(r"cpus[^;]*:1(;|$)", available)
    framework.run(agent, "first", cpus=0.6, executor=executor)
    rest = framework.task(agent, "rest", cpus=0.30000000000000004, executor=executor)
    framework.accept(framework.expect_offered(cpus=0.3), launch(rest))
    framework.update("rest", state="TASK_RUNNING")


def test_gang_comes_in_one_event_to_a_suppressed_framework(cluster):
    for rack in "aab":
        cluster.add_agent(attributes=f"rack:{rack}")
    framework = cluster.subscribe("ml", suppressed_roles=["ml"])
    gang = {"name": "train", "count": 2, "together": True, "distinct": {"pseudoattribute_type": "HOSTNAME"}}
    wanted = {"resources": [cpus(2), mem(512)], "constraints": [constraint("rack", "text_equals", value="a")]}
    framework.call("REQUEST", requests=[gang | wanted])
    offers = framework.take("OFFERS")["offers"]
    assert [(it["request_name"], amount(it["resources"], "cpus")) for it in offers] == [("train", 2)] * 2
    assert {it["hostname"] for it in offers} == {"agent1.localhost", "agent2.localhost"}
    assert framework.post("REQUEST", requests=[{"count": 0, "resources": [cpus(-1)]}]) == 400


def test_hoarded_offer_is_explained_and_then_rescinded(cluster):
    cluster.start_master(contested_offer_timeout="3secs")
    cluster.add_agent()
    hoarder = cluster.subscribe("a", name="hoarder")
    hoarder.offers()
    waiting = cluster.subscribe("b", name="waiting")
    assert any("hoarder" in reason["message"] for reason in reasons(cluster, "waiting"))
    hoarder.take("RESCIND")
    waiting.offers(cpus=4)
    assert cluster.master.request("GET", "/offerd/why?name=nobody").status == 404


def test_volume_grows_and_shrinks_and_no_disk_is_lost(cluster):
    cluster.add_agent("cpus:1;mem:512;disk(db):1000")
    framework = cluster.subscribe("db")
    framework.accept(framework.offers(disk=1000), create(volume("v", 400, DB)))
    steps = [
        (operation("GROW_VOLUME", volume=volume("v", 400, DB), addition=disk(100, DB)), 500),
        (operation("SHRINK_VOLUME", volume=volume("v", 500, DB), subtract={"value": 300}), 200),
    ]
    for step, size in steps:
        framework.accept(framework.offers(disk=1000), step)
        framework.expect_offered(disk=1000)
        assert volumes(framework.offered()) == {"v": size}


def test_shared_volume_serves_two_tasks_and_cannot_be_destroyed_under_them(cluster):
    agent = cluster.add_agent("cpus:4;mem:1024;disk(db):1000")
    framework = cluster.subscribe("db", capabilities=["SHARED_RESOURCES"])
    shared = volume("v", 100, DB) | {"shared": {}}
    tasks = [framework.task(agent, name, resources=[cpus(1), mem(64), shared]) for name in "ab"]
    framework.accept(framework.offers(disk=1000), create(shared), launch(*tasks))
    for name in "ab":
        framework.update(name, state="TASK_RUNNING")
    becomes(lambda: volumes(framework.offered()), {"v": 100})
    framework.accept(framework.held(), destroy(shared, id="early"))
    assert "in use" in framework.operation_update("early", state="OPERATION_ERROR")["message"]
    for name in "ab":
        framework.kill(name)
        framework.update(name, state="TASK_KILLED")
    eventually(lambda: amount(framework.offered(), "cpus") == 4)
    assert cluster.master.post("DESTROY_VOLUMES", agent_id=ident(agent.id), volumes=[shared]) == 202
    becomes(lambda: volumes(cluster.master.total_resources(agent)), {})
    assert by_reservation(cluster.master.total_resources(agent), "disk") == {"db": 1000}
