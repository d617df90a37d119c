"""What Chronos and storm-mesos do: one `role`, no capabilities, and resources made of name, amount and role."""

from harness import messages
from harness.cluster import USER
from harness.messages import cpus, dynamic, ident, mem, ports, report
from harness.waiting import becomes

RESOURCES = "cpus:3;mem:1024;disk:512;ports:[31000-31009];gpus:0;cpus(old):1;mem(old):64;ports(old):[32000-32001]"


def first(offer, name):
    return next(resource for resource in offer["resources"] if resource["name"] == name)


def test_offers_are_in_the_old_format_with_reserved_entries_first(cluster, new_driver):
    """Chronos sizes an offer by the first entry of each name. Storm throws on a name that it does not know."""
    agent = cluster.add_agent(RESOURCES)
    assert cluster.master.reserve(agent, messages.disk(100, dynamic("old"))) == 202
    (offer,) = new_driver(role="old").subscribe().offers()
    assert [first(offer, name)["role"] for name in ("cpus", "mem")] == ["old", "old"]
    assert {resource["name"] for resource in offer["resources"]} == {"cpus", "mem", "disk", "ports"}
    assert "allocation_info" not in offer
    for resource in offer["resources"]:
        is_dynamic = (resource["name"], resource["role"]) == ("disk", "old")
        assert resource.keys() - {"name", "type", "role", "scalar", "ranges"} == (
            {"reservation"} if is_dynamic else set()
        )


def test_chronos_runs_a_job_on_resources_of_two_roles(cluster, new_driver, tmp_path, only_offerd):
    """The reference build of Mesos has no command executor."""
    agent = cluster.add_agent(RESOURCES, attributes="rack:r1")
    driver = new_driver(role="old", checkpoint=True, failover_timeout=604800).subscribe()
    (offer,) = driver.offers()
    assert (offer["hostname"], first({"resources": offer["attributes"]}, "rack")["text"]) == (
        agent.hostname,
        ident("r1"),
    )
    name = "ct:1798761600000:0:nightly report:"
    command = {
        "value": f'echo "$CHRONOS_JOB_NAME $(cat input)" > {tmp_path}/output',
        "environment": {"variables": [{"name": "CHRONOS_JOB_NAME", "value": "nightly report"}]},
        "uris": [{"value": cluster.file("input", "fetched")}],
        "user": USER,
    }
    resources = [cpus(0.5) | {"role": "old"}, mem(128) | {"role": "*"}, messages.disk(256) | {"role": "*"}]
    task = {"name": "ChronosTask:nightly report", "task_id": ident(name), "agent_id": offer["agent_id"]}
    driver.accept([offer], messages.launch(task | {"command": command, "resources": resources}))
    driver.update(name, state="TASK_FINISHED")
    assert (tmp_path / "output").read_text() == "nightly report fetched\n"
    becomes(cluster.master.task_states, {})
    assert driver.reconcile(name, agent.id)["state"] == "TASK_LOST"


def test_storm_merges_offers_and_puts_its_workers_on_one_executor(cluster, new_driver):
    agent = cluster.add_agent(RESOURCES)
    driver = new_driver(role="old").subscribe()
    driver.run(agent, "earlier", cpus=2)
    driver.offers(cpus=2)
    driver.kill("earlier")
    offers = driver.offers(cpus=4)
    assert len(offers) == 2

    supervisor = driver.executor("topology-1", resources=[cpus(0.1), mem(32) | {"role": "old"}])
    claims = {
        "host-32000": [cpus(1) | {"role": "old"}, cpus(0.5), mem(256), ports((32000, 32000)) | {"role": "old"}],
        "host-31000": [cpus(1.5), mem(256), ports((31000, 31000))],
    }
    workers = [driver.task(agent, name, resources=claim, executor=supervisor) for name, claim in claims.items()]
    driver.call("SUPPRESS")
    driver.accept(offers, messages.launch(*workers))
    assert len({report(driver.update(name, state="TASK_RUNNING"))["pid"] for name in claims}) == 1
    driver.expect_no_offers()
    driver.call("REVIVE")
    driver.expect_offered(cpus=0.9, mem=544)
    assert messages.members(driver.offered(), "ports") == {*range(31001, 31010), 32001}
    assert driver.reconcile("host-31000")["state"] == "TASK_RUNNING"
