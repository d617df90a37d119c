from dataclasses import replace

import pytest

from offerd.jobs.services import service as service_module
from offerd.model.errors import ConflictError, InvalidError
from offerd.simulator.clock import EPOCH
from offerd.simulator.faults.actors.operator import machine_id_of
from offerd.wire.proto import mesos_pb2 as pb

NEVER = 1e5
DATA = {"role": "db", "persistent_volume": "data", "persistent_size": 100}


def serving(sim):
    """The instances that are among the endpoints. Each of those must really serve."""
    listed = {it.task_id for it in sim.service().instances if it.endpoint}
    tasks = [it for it in sim.tasks("web") if it.id in listed]
    assert all(it.is_serving for it in tasks)
    return tasks


def keeps(sim, count):
    return lambda: len(serving(sim)) >= count


def versions(sim):
    return sorted(int(it.variables["OFFERD_SERVICE_VERSION"]) for it in sim.running("web"))


def hosts(sim):
    return sorted(it.hostname for it in sim.running("web"))


def deploy(sim, **given):
    sim.deploy(**given)
    return sim.settle()


def schedule_maintenance(sim, hostname, start, seconds):
    window = {"start": {"nanoseconds": int((EPOCH + sim.now + start) * 1e9)}}
    window["duration"] = {"nanoseconds": seconds * 10**9}
    windows = [{"machine_ids": [machine_id_of(sim.machines[hostname])], "unavailability": window}]
    sim.operate("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": windows})


def test_instances_are_spread_and_become_endpoints_once_healthy(sim):
    sim.deploy(count=3, READY=2)
    sim.advance(1.5)
    assert (sim.service().state, sim.service().endpoints) == ("starting", [])
    assert len(sim.settle().endpoints) == 3
    assert hosts(sim) == ["agent0", "agent1", "agent2"]
    deploy(sim, count=3, NEW=1)
    assert hosts(sim) == ["agent0", "agent1", "agent2"]


def test_a_repeated_apply_a_restart_and_a_failover_change_nothing(sim):
    before = deploy(sim, count=3)
    writes = sim.jobs.disk.writes
    assert sim.deploy(count=3).action == "unchanged"
    sim.master.process.die()
    sim.restart()
    sim.advance(30)
    assert (sim.service(), sim.jobs.disk.writes, len(sim.tasks("web"))) == (before, writes, 3)


@pytest.mark.parametrize("health", [{}, {"health": None}])
def test_an_update_rolls_and_keeps_the_wanted_number_healthy(sim, health):
    deploy(sim, count=4, **health)
    sim.deploy(count=4, READY=1.5, stop_delay=0, **health)
    sim.advance(4)
    assert sim.service().state == "updating"
    sim.restart()
    sim.settle(always=keeps(sim, 4))
    assert versions(sim) == [2] * 4
    began = sorted(it.began for it in sim.tasks("web")[4:])
    assert began[-1] - began[0] > 6


def test_an_instance_leaves_the_endpoints_well_before_it_is_stopped(sim):
    deploy(sim)
    [old] = sim.tasks("web")
    sim.deploy(NEW=1)
    sim.until(lambda: old not in serving(sim))
    sim.restart(20)  # No proxy could ask for the endpoints meanwhile.
    sim.advance(7.5)
    assert not old.was_signalled
    sim.advance(1)
    assert old.was_signalled


def test_a_replacement_that_died_during_an_outage_replaces_nothing(sim):
    deploy(sim)
    [old] = sim.tasks("web")
    sim.deploy(SECONDS=5, min_healthy=10)
    sim.advance(2)
    sim.restart(20)
    sim.until(lambda: sim.service().version == 1)
    assert sim.settle().instances[0].task_id == old.id


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"SECONDS": 0.5, "FAILS": 1, "READY": NEVER}, "Version 2 failed: instance 0 on agent"),
        ({"READY": NEVER}, "health"),
        ({"cpus": 100, "update_deadline": 30}, "No further instance of version 2 got healthy in 30s"),
    ],
)
def test_a_bad_update_goes_back_without_touching_the_old_instances(sim, bad, reason):
    before = deploy(sim, count=3)
    sim.deploy(count=3, **bad)
    sim.until(lambda: sim.service().version == 1, always=keeps(sim, 3))
    after = sim.settle(always=keeps(sim, 3))
    assert after.endpoints == before.endpoints
    assert reason in after.reason
    assert after.reason.endswith("The service went back to version 1.")


def test_a_version_that_fails_halfway_is_taken_out_again(sim):
    deploy(sim, count=5, stop_delay=0)
    sim.deploy(count=5, SECONDS=5, stop_delay=0)
    sim.until(lambda: versions(sim).count(1) < 5)
    sim.until(lambda: sim.service().version == 1)
    sim.settle()
    assert versions(sim) == [1] * 5


def test_an_outage_of_the_master_does_not_fail_an_update(sim):
    deploy(sim, count=3)
    sim.deploy(count=3, update_deadline=20)
    sim.advance(1)
    sim.cut_off("jobs", 60)
    sim.master.process.die()
    assert sim.settle().version == 2


def test_a_stuck_version_makes_room_for_the_next(sim):
    deploy(sim, count=8, stop_delay=0, update_batch=1)
    sim.deploy(count=8, stop_delay=0, update_batch=1, NEW=1)
    sim.until(lambda: versions(sim).count(2) == 3)
    sim.deploy(count=8, stop_delay=0, update_batch=1, NEW=2)
    assert sim.settle(always=keeps(sim, 8)).version == 3


def test_stop_first_needs_no_spare_room(sim):
    deploy(sim, count=9)
    sim.deploy(count=9, stop_first=True, stop_delay=1)
    sim.settle(always=keeps(sim, 7))
    assert versions(sim) == [2] * 9


def test_a_rollback_goes_through_the_versions_that_were_healthy(sim):
    for number in range(3):
        deploy(sim, count=2, NEW=number)
    for version in (2, 1):
        sim.core.roll_back(sim.caller, "web")
        sim.settle(always=keeps(sim, 2))
        assert versions(sim) == [version] * 2
    with pytest.raises(ConflictError, match="no earlier version"):
        sim.core.roll_back(sim.caller, "web")


def test_scaling_keeps_the_version_and_the_other_instances(sim):
    deploy(sim, count=2)
    for count in (5, 1, 0, 2):
        sim.core.scale(sim.caller, "web", count)
        assert (sim.settle().healthy, versions(sim)) == (count, [1] * count)
    assert len(sim.tasks("web")) == 7
    assert (sim.deploy(count=0).version, sim.settle().healthy) == (1, 0)


def test_a_first_version_that_keeps_failing_says_so_and_backs_off(sim):
    sim.deploy(count=4, SECONDS=0.1, FAILS=1, READY=NEVER)
    sim.advance(60)
    record = sim.service()
    assert (record.state, "Backing off" in record.wait.reason) == ("failing", True)
    assert len(sim.tasks("web")) <= 4 * 9
    sim.deploy(count=4)
    assert sim.settle(seconds=4).reason == ""


def test_the_instances_of_a_lost_agent_are_replaced(sim):
    deploy(sim, count=3)
    sim.cut_off(lost := hosts(sim)[0], 50)
    sim.until(lambda: len(sim.running("web")) > 3)
    assert lost not in {it.hostname for it in sim.settle().instances}
    sim.until(lambda: len(sim.running("web")) == 3)


def test_a_late_first_update_does_not_make_an_instance_unhealthy(sim):
    before = deploy(sim)
    sim.report(sim.tasks("web")[0], pb.TASK_STARTING, uuid=bytes(16))
    assert sim.service() == before


def test_a_drain_moves_instances_before_it_stops_them(sim):
    deploy(sim, count=4)
    task = sim.tasks("web")[0]
    sim.operate("DRAIN_AGENT", agent_id={"value": task.agent_id})
    sim.advance(1.5)
    sim.restart()
    sim.until(lambda: task.hostname not in hosts(sim), 30, always=keeps(sim, 4))
    assert sim.settle().healthy == 4


def test_instances_leave_an_agent_shortly_before_its_maintenance(sim, monkeypatch):
    monkeypatch.setattr(service_module, "MOVE_AHEAD_SECONDS", 30)
    deploy(sim, count=4)
    schedule_maintenance(sim, hostname := hosts(sim)[0], 60, 3600)
    sim.advance(29)
    assert len(sim.tasks("web")) == 4
    sim.until(lambda: hostname not in hosts(sim), 30, always=keeps(sim, 4))
    sim.core.scale(sim.caller, "web", 6)
    sim.settle()
    assert hostname not in hosts(sim)


@pytest.mark.parametrize("agents", [1])
def test_an_instance_with_nowhere_to_move_stays(sim):
    deploy(sim)
    schedule_maintenance(sim, "agent0", 0, 20)
    sim.advance(10)
    assert "not about to be drained or maintained" in sim.service().wait.reason
    sim.settle(always=keeps(sim, 1))
    assert len(sim.tasks("web")) == 1


def test_every_agent_that_suits_has_one_instance(sim):
    sim.operate("DEACTIVATE_AGENT", agent_id={"value": sim.machines["agent2"].core.id})
    deploy(sim, every_agent=True)
    assert hosts(sim) == ["agent0", "agent1"]
    sim.operate("REACTIVATE_AGENT", agent_id={"value": sim.machines["agent2"].core.id})
    sim.until(lambda: sim.service().healthy == 3)
    sim.deploy(every_agent=True, constraints=["hostname!=agent0"])
    sim.until(lambda: versions(sim) == [2, 2], always=lambda: len(set(hosts(sim))) == len(hosts(sim)))
    assert hosts(sim) == ["agent1", "agent2"]
    sim.cut_off("agent1", 1000)
    sim.until(lambda: (sim.service().state, sim.service().count) == ("running", 1))
    with pytest.raises(ConflictError, match="no count"):
        sim.core.scale(sim.caller, "web", 2)


def volumes(sim):
    running = sim.running("web")
    return sorted(
        (it.index, it.hostname, kind.volume_id) for it in running for kind in it.resources.scalars if kind.volume_id
    )


def test_an_instance_keeps_its_volume_through_updates_losses_and_removal(sim):
    deploy(sim, count=3, **DATA)
    before = volumes(sim)
    assert [it[2] for it in before] == ["web.0", "web.1", "web.2"]
    deploy(sim, count=3, NEW=1, **DATA)
    sim.cut_off(before[0][1], 40)
    sim.until(lambda: sim.service().healthy < 3)
    sim.settle()
    assert (volumes(sim), len(sim.tasks("web"))) == (before, 6)
    sim.core.remove(sim.caller, "web")
    sim.until(lambda: not sim.views.services())
    deploy(sim, count=1, **DATA)
    sim.core.scale(sim.caller, "web", 3)
    sim.settle()
    assert volumes(sim) == before
    assert sum(len(it.volumes()) for it in sim.machines.values()) == 3
    with pytest.raises(ConflictError, match="cannot change"):
        sim.deploy(count=3, role="db")


def test_a_volume_needs_a_role(sim):
    with pytest.raises(InvalidError, match="reserved for a role"):
        sim.deploy(persistent_volume="data", persistent_size=1)


def test_a_removed_service_leaves_nothing(sim):
    deploy(sim, every_agent=True)
    sim.core.remove(sim.caller, "web")
    sim.advance(0.1)
    assert (sim.service().state, sim.service().endpoints) == ("removing", [])
    sim.restart()
    sim.until(lambda: not sim.views.services())
    sim.advance(0.1)
    assert not sim.running("web")
    assert {name for name, rows in sim.jobs.disk.tables.items() if rows} == {"format", "frameworks"}


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_clock_disturbs_no_update(sim, jump):
    deploy(sim, count=3, health=None)
    sim.deploy(count=3, health=None, NEW=1)
    sim.advance(3)
    sim.jobs.set_clock(jump)
    assert sim.settle(seconds=30, always=keeps(sim, 3)).version == 2


def test_a_service_settles_though_time_passes_in_handlers_and_timers_fire_early(sim):
    sim.env.imprecision.per_reading, sim.env.imprecision.earliness = 0.003, 0.03
    for number in range(20):
        sim.deploy(f"web{number}", cpus=0.1, health=None, min_healthy=0.5)
        sim.settle(f"web{number}", seconds=5)


def test_an_instance_moves_in_time_after_the_clock_is_set_forward(sim):
    master = sim.master.core  # With a timeout, it would wake the service with a new inverse offer now and then.
    master.settings = replace(master.settings, allocator=replace(master.settings.allocator, offer_timeout=None))
    deploy(sim)
    schedule_maintenance(sim, hostname := hosts(sim)[0], 86400, 3600)
    sim.advance(5)
    sim.jobs.set_clock(86400)
    sim.until(lambda: hostname not in hosts(sim), 90)


def test_an_endpoint_stays_when_the_clock_is_set_back(sim):
    deploy(sim, health=None, min_healthy=3)
    sim.jobs.set_clock(-5)
    end = sim.now + 8
    sim.until(lambda: sim.now > end, always=keeps(sim, 1))


def test_names_and_hosts_belong_to_one_service(sim):
    sim.deploy(hosts=["example.com"])
    with pytest.raises(ConflictError, match="leads to another service"):
        sim.deploy("other", hosts=["example.com"])
    with pytest.raises(ConflictError, match="name of a service"):
        sim.define(web={})
    sim.caller = sim.user("ann")
    with pytest.raises(ConflictError, match="another user"):
        sim.deploy()
