import pytest

from offerd.jobs.services import service as service_module
from offerd.model.errors import ConflictError, InvalidError
from offerd.simulator.clock import EPOCH
from offerd.simulator.faults.actors.operator import machine_id_of

NEVER = 1e5
DATA = {"role": "db", "persistent_volume": "data", "persistent_size": 100}


def serving(cluster):
    """The instances that are among the endpoints. Each of those must really serve."""
    listed = {it.task_id for it in cluster.service().instances if it.endpoint}
    tasks = [it for it in cluster.tasks("web") if it.id in listed]
    assert all(it.is_serving for it in tasks)
    return tasks


def keeps(cluster, count):
    return lambda: len(serving(cluster)) >= count


def versions(cluster):
    return sorted(int(it.variables["OFFERD_SERVICE_VERSION"]) for it in cluster.running("web"))


def hosts(cluster):
    return sorted(it.hostname for it in cluster.running("web"))


def deploy(cluster, **given):
    cluster.deploy(**given)
    return cluster.settle()


def schedule_maintenance(cluster, hostname, start, seconds):
    window = {"start": {"nanoseconds": int((EPOCH + cluster.now + start) * 1e9)}}
    window["duration"] = {"nanoseconds": seconds * 10**9}
    windows = [{"machine_ids": [machine_id_of(cluster.machines[hostname])], "unavailability": window}]
    cluster.operate("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": windows})


def test_instances_are_spread_and_become_endpoints_once_healthy(cluster):
    cluster.deploy(count=3, READY=2)
    cluster.advance(1.5)
    assert (cluster.service().state, cluster.service().endpoints) == ("starting", [])
    assert len(cluster.settle().endpoints) == 3
    assert hosts(cluster) == ["agent0", "agent1", "agent2"]
    deploy(cluster, count=3, NEW=1)
    assert hosts(cluster) == ["agent0", "agent1", "agent2"]


def test_a_repeated_apply_a_restart_and_a_failover_change_nothing(cluster):
    before = deploy(cluster, count=3)
    writes = cluster.jobs.disk.writes
    assert cluster.deploy(count=3).action == "unchanged"
    cluster.master.process.die()
    cluster.restart()
    cluster.advance(30)
    assert (cluster.service(), cluster.jobs.disk.writes, len(cluster.tasks("web"))) == (before, writes, 3)


@pytest.mark.parametrize("health", [{}, {"health": None}])
def test_an_update_rolls_and_keeps_the_wanted_number_healthy(cluster, health):
    deploy(cluster, count=4, **health)
    cluster.deploy(count=4, READY=1.5, stop_delay=0, **health)
    cluster.advance(4)
    assert cluster.service().state == "updating"
    cluster.restart()
    cluster.settle(always=keeps(cluster, 4))
    assert versions(cluster) == [2] * 4
    began = sorted(it.began for it in cluster.tasks("web")[4:])
    assert began[-1] - began[0] > 6


def test_an_instance_leaves_the_endpoints_well_before_it_is_stopped(cluster):
    deploy(cluster)
    [old] = cluster.tasks("web")
    cluster.deploy(NEW=1)
    cluster.until(lambda: old not in serving(cluster))
    cluster.restart(20)  # No proxy could ask for the endpoints meanwhile.
    cluster.advance(7.5)
    assert not old.was_signalled
    cluster.advance(1)
    assert old.was_signalled


def test_a_replacement_that_died_during_an_outage_replaces_nothing(cluster):
    deploy(cluster)
    [old] = cluster.tasks("web")
    cluster.deploy(SECONDS=5, min_healthy=10)
    cluster.advance(2)
    cluster.restart(20)
    cluster.until(lambda: cluster.service().version == 1)
    assert cluster.settle().instances[0].task_id == old.id


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"SECONDS": 0.5, "FAILS": 1, "READY": NEVER}, "Version 2 failed: instance 0 on agent"),
        ({"READY": NEVER}, "health"),
        ({"cpus": 100, "update_deadline": 30}, "No further instance of version 2 got healthy in 30s"),
    ],
)
def test_a_bad_update_goes_back_without_touching_the_old_instances(cluster, bad, reason):
    before = deploy(cluster, count=3)
    cluster.deploy(count=3, **bad)
    cluster.until(lambda: cluster.service().version == 1, always=keeps(cluster, 3))
    after = cluster.settle(always=keeps(cluster, 3))
    assert after.endpoints == before.endpoints
    assert reason in after.reason
    assert after.reason.endswith("The service went back to version 1.")


def test_a_version_that_fails_halfway_is_taken_out_again(cluster):
    deploy(cluster, count=5)
    cluster.deploy(count=5, SECONDS=5, stop_delay=0)
    cluster.until(lambda: versions(cluster).count(1) < 5)
    cluster.until(lambda: cluster.service().version == 1)
    cluster.settle()
    assert versions(cluster) == [1] * 5


def test_an_outage_of_the_master_does_not_fail_an_update(cluster):
    deploy(cluster, count=3)
    cluster.deploy(count=3, update_deadline=20)
    cluster.advance(1)
    cluster.cut_off("jobs", 60)
    cluster.master.process.die()
    assert cluster.settle().version == 2


def test_a_stuck_version_makes_room_for_the_next(cluster):
    deploy(cluster, count=8, stop_delay=0, update_batch=1)
    cluster.deploy(count=8, stop_delay=0, update_batch=1, NEW=1)
    cluster.until(lambda: versions(cluster).count(2) == 3)
    cluster.deploy(count=8, stop_delay=0, update_batch=1, NEW=2)
    assert cluster.settle(always=keeps(cluster, 8)).version == 3


def test_stop_first_needs_no_spare_room(cluster):
    deploy(cluster, count=9)
    cluster.deploy(count=9, stop_first=True, stop_delay=1)
    cluster.settle(always=keeps(cluster, 7))
    assert versions(cluster) == [2] * 9


def test_a_rollback_goes_through_the_versions_that_were_healthy(cluster):
    for number in range(3):
        deploy(cluster, count=2, NEW=number)
    for version in (2, 1):
        cluster.core.roll_back(cluster.caller, "web")
        cluster.settle(always=keeps(cluster, 2))
        assert versions(cluster) == [version] * 2
    with pytest.raises(ConflictError, match="no earlier version"):
        cluster.core.roll_back(cluster.caller, "web")


def test_scaling_keeps_the_version_and_the_other_instances(cluster):
    deploy(cluster, count=2)
    for count in (5, 1, 0, 2):
        cluster.core.scale(cluster.caller, "web", count)
        assert (cluster.settle().healthy, versions(cluster)) == (count, [1] * count)
    assert len(cluster.tasks("web")) == 7
    assert (cluster.deploy(count=0).version, cluster.settle().healthy) == (1, 0)


def test_a_first_version_that_keeps_failing_says_so_and_backs_off(cluster):
    cluster.deploy(count=4, SECONDS=0.1, FAILS=1, READY=NEVER)
    cluster.advance(60)
    record = cluster.service()
    assert (record.state, "Backing off" in record.wait.reason) == ("failing", True)
    assert len(cluster.tasks("web")) <= 4 * 9
    cluster.deploy(count=4)
    assert cluster.settle(seconds=4).reason == ""


def test_the_instances_of_a_lost_agent_are_replaced(cluster):
    deploy(cluster, count=3)
    cluster.cut_off(lost := hosts(cluster)[0], 50)
    cluster.until(lambda: len(cluster.running("web")) > 3)
    assert lost not in {it.hostname for it in cluster.settle().instances}
    cluster.until(lambda: len(cluster.running("web")) == 3)


def test_a_drain_moves_instances_before_it_stops_them(cluster):
    deploy(cluster, count=4)
    task = cluster.tasks("web")[0]
    cluster.operate("DRAIN_AGENT", agent_id={"value": task.agent_id})
    cluster.advance(1.5)
    cluster.restart()
    cluster.until(lambda: task.hostname not in hosts(cluster), 30, always=keeps(cluster, 4))
    assert cluster.settle().healthy == 4


def test_instances_leave_an_agent_shortly_before_its_maintenance(cluster, monkeypatch):
    monkeypatch.setattr(service_module, "MOVE_AHEAD_SECONDS", 30)
    deploy(cluster, count=4)
    schedule_maintenance(cluster, hostname := hosts(cluster)[0], 60, 3600)
    cluster.advance(29)
    assert len(cluster.tasks("web")) == 4
    cluster.until(lambda: hostname not in hosts(cluster), 30, always=keeps(cluster, 4))
    cluster.core.scale(cluster.caller, "web", 6)
    cluster.settle()
    assert hostname not in hosts(cluster)


@pytest.mark.parametrize("agents", [1])
def test_an_instance_with_nowhere_to_move_stays(cluster):
    deploy(cluster)
    schedule_maintenance(cluster, "agent0", 0, 20)
    cluster.advance(10)
    assert "not about to be drained or maintained" in cluster.service().wait.reason
    cluster.settle(always=keeps(cluster, 1))
    assert len(cluster.tasks("web")) == 1


def test_every_agent_that_suits_has_one_instance(cluster):
    cluster.operate("DEACTIVATE_AGENT", agent_id={"value": cluster.machines["agent2"].core.id})
    deploy(cluster, every_agent=True)
    assert hosts(cluster) == ["agent0", "agent1"]
    cluster.operate("REACTIVATE_AGENT", agent_id={"value": cluster.machines["agent2"].core.id})
    cluster.until(lambda: cluster.service().healthy == 3)
    cluster.deploy(every_agent=True, constraints=["hostname!=agent0"])
    cluster.until(lambda: versions(cluster) == [2, 2], always=lambda: len(set(hosts(cluster))) == len(hosts(cluster)))
    assert hosts(cluster) == ["agent1", "agent2"]
    cluster.cut_off("agent1", 1000)
    cluster.until(lambda: (cluster.service().state, cluster.service().count) == ("running", 1))
    with pytest.raises(ConflictError, match="no count"):
        cluster.core.scale(cluster.caller, "web", 2)


def volumes(cluster):
    running = cluster.running("web")
    return sorted((it.index, it.hostname, kind.volume_id) for it in running for kind in it.resources.scalars if kind.volume_id)


def test_an_instance_keeps_its_volume_through_updates_losses_and_removal(cluster):
    deploy(cluster, count=3, **DATA)
    before = volumes(cluster)
    assert [it[2] for it in before] == ["web.0", "web.1", "web.2"]
    deploy(cluster, count=3, NEW=1, **DATA)
    cluster.cut_off(before[0][1], 40)
    cluster.until(lambda: cluster.service().healthy < 3)
    cluster.settle()
    assert (volumes(cluster), len(cluster.tasks("web"))) == (before, 6)
    cluster.core.remove(cluster.caller, "web")
    cluster.until(lambda: not cluster.views.services())
    deploy(cluster, count=1, **DATA)
    cluster.core.scale(cluster.caller, "web", 3)
    cluster.settle()
    assert volumes(cluster) == before
    assert sum(len(it.volumes()) for it in cluster.machines.values()) == 3
    with pytest.raises(ConflictError, match="cannot change"):
        cluster.deploy(count=3, role="db")


def test_a_volume_needs_a_role(cluster):
    with pytest.raises(InvalidError, match="reserved for a role"):
        cluster.deploy(persistent_volume="data", persistent_size=1)


def test_a_removed_service_leaves_nothing(cluster):
    deploy(cluster, every_agent=True)
    cluster.core.remove(cluster.caller, "web")
    cluster.advance(0.1)
    assert (cluster.service().state, cluster.service().endpoints) == ("removing", [])
    cluster.restart()
    cluster.until(lambda: not cluster.views.services())
    cluster.advance(0.1)
    assert not cluster.running("web")
    assert {name for name, rows in cluster.jobs.disk.tables.items() if rows} == {"format", "frameworks"}


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_clock_disturbs_no_update(cluster, jump):
    deploy(cluster, count=3, health=None)
    cluster.deploy(count=3, health=None, NEW=1)
    cluster.advance(3)
    cluster.jobs.clock_error = jump
    assert cluster.settle(seconds=30, always=keeps(cluster, 3)).version == 2


def test_names_and_hosts_belong_to_one_service(cluster):
    cluster.deploy(hosts=["example.com"])
    with pytest.raises(ConflictError, match="leads to another service"):
        cluster.deploy("other", hosts=["example.com"])
    with pytest.raises(ConflictError, match="name of a service"):
        cluster.define(web={})
    cluster.caller = cluster.user("ann")
    with pytest.raises(ConflictError, match="another user"):
        cluster.deploy()
