"""No task starts on what a dying process still has, and no volume is destroyed under one."""

import json
from signal import SIGKILL, SIGTERM

import pytest

from harness import messages as m
from offerd.agent.host import StillEmptyingError
from offerd.agent.protocol import shutdown
from offerd.agent.views import responses
from offerd.agent.views.restricted import restrict
from offerd.wire.codec import JSON
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .test_operations import DB, VOLUME, apply
from .world import RESOURCES, World, duration, executor_info, framework_info

AGENT = f"{RESOURCES};gpus:2;fpga:{{a,b}}"
OLD = framework_info(id="old")
SHARED = m.volume("shared", 8, DB) | {"shared": {}}


def parsed(*resources):
    return [JSON.parse(pb.Resource, json.dumps(it).encode()) for it in resources]


def fpga(*items):
    return {"name": "fpga", "type": "SET", "set": {"item": items}}


PORT = parsed(m.ports((31000, 31000)))


@pytest.fixture
def world():
    world = World()
    world.machine.gpus = 2
    world.start(AGENT)
    world.accept_registration()
    apply(world, m.reserve(m.disk(100, DB)))
    apply(world, m.create(VOLUME, SHARED))
    return world


def restart(world):
    world.start(AGENT)
    return world.accept_registration()


def dying(world, resources, **fields):
    world.run("old", OLD, resources=resources, **fields)
    world.tear_down("old")
    world.mail.clear()
    world.machine.launches, world.old = [], world.key("old")


def started(world):
    return [command.info.value for _, command in world.machine.launches]


def end_old(world):
    world.end(world.old, SIGTERM)
    world.advance(0.2)


@pytest.mark.parametrize(
    ("held", "wanted", "waits"),
    [
        (VOLUME, VOLUME, True),
        (SHARED, SHARED, False),
        (m.ports((31000, 31005)), m.ports((31005, 31009)), True),
        (m.ports((31004, 31005)), m.ports((31000, 31009)), True),
        (m.ports((31004, 31005)), m.ports((31000, 31003)), False),
        (m.ports((31000, 31005)), m.ports((31006, 31009)), False),
        (fpga("a"), fpga("a", "b"), True),
        (fpga("a"), fpga("b"), False),
        (m.scalar("gpus", 1), m.scalar("gpus", 2), True),
        (m.scalar("gpus", 1), m.scalar("gpus", 1), False),
        (m.mem(4000), m.mem(97), True),
        (m.mem(4000), m.mem(96), False),
        (m.cpus(4), m.cpus(4), False),
    ],
)
def test_a_launch_waits_for_just_what_a_removed_framework_still_has(world, held, wanted, waits):
    dying(world, parsed(held))
    world.run(resources=parsed(wanted))
    world.advance(1)
    assert started(world) == ([] if waits else ["work"])
    end_old(world)
    assert (started(world), world.states()) == (["work"], ["STARTING", "RUNNING"])


def test_launches_that_each_fit_beside_a_dying_task_do_not_all_start(world):
    dying(world, parsed(m.scalar("gpus", 1)))
    for name in "ab":
        world.run(name, resources=parsed(m.scalar("gpus", 1)), command={"value": name})
    assert started(world) == ["a"]
    end_old(world)
    assert started(world) == ["a", "b"]


@pytest.mark.parametrize("is_first_over", [False, True])
@pytest.mark.parametrize(("wanted", "waits"), [(2000, False), (2100, True)])
def test_a_series_counts_once_beside_a_dying_task(world, is_first_over, wanted, waits):
    for name, earlier in zip("abc", [None, {"value": "a"}, {"value": "b"}], strict=True):
        world.run(name, resources=parsed(m.mem(1000)), runs_after=earlier)
    if is_first_over:
        world.end("a")
    dying(world, parsed(m.mem(1000)))
    world.run(resources=parsed(m.mem(wanted)))
    assert started(world) == ([] if waits else ["work"])


def test_a_waiting_group_is_listed_reported_and_killed_whole(world):
    dying(world, PORT)
    world.run_group("a", "b", executor=executor_info(type="DEFAULT", resources=PORT))
    assert len(responses.get_tasks(restrict(world.agent, None)).fields["pending_tasks"]) == 2
    world.break_link()
    world.advance(1)
    report = world.accept_registration()
    assert [it.state for it in report.tasks if it.framework_id.value == "F"] == [pb.TASK_STAGING] * 2
    assert [it.executor_id.value for it in report.executor_infos] == ["e"]
    world.kill("a")
    assert (world.states(), len(world.take(internal.ExitedExecutorMessage))) == (["KILLED"] * 2, 1)
    end_old(world)
    assert (started(world), world.stored() - {"operations"}) == ([], set())


def test_later_tasks_of_an_executor_wait_behind_its_first(world):
    dying(world, PORT)
    world.run("a", launch_executor=True, executor=executor_info(), resources=PORT)
    world.run("b", launch_executor=False, executor=executor_info())
    assert (started(world), world.states()) == ([], [])
    end_old(world)
    assert [it.launch.task.name for it in world.call("SUBSCRIBE").events[1:]] == ["a", "b"]


@pytest.mark.parametrize("stops_first", [False, True])
def test_a_restart_drops_a_waiting_task_and_still_guards_the_port(world, stops_first):
    dying(world, PORT)
    world.run(resources=PORT)
    if stops_first:
        shutdown.stop(world.agent)
        world.advance(1)
    restart(world)
    [status] = world.statuses()
    assert (status.state, status.reason) == (pb.TASK_LOST, pb.TaskStatus.REASON_AGENT_RESTARTED)
    world.run("again", resources=PORT)
    assert started(world) == []
    end_old(world)
    assert started(world) == ["work"]


@pytest.mark.parametrize("order", ["framework", "executor", "drain"])
def test_what_ends_tasks_also_ends_waiting_ones(world, order):
    dying(world, PORT)
    world.run(executor=executor_info(), resources=PORT)
    names = {"framework_id": {"value": "F"}}
    world.tell(
        {
            "framework": internal.ShutdownFrameworkMessage(**names),
            "executor": internal.ShutdownExecutorMessage(**names, executor_id={"value": "e"}),
            "drain": internal.DrainSlaveMessage(config={}),
        }[order]
    )
    assert world.states() == ([] if order == "framework" else ["KILLED"])
    end_old(world)
    assert (started(world), world.agent.frameworks) == ([], {})


def test_a_long_grace_period_holds_up_another_framework_for_a_minute_at_most(world):
    patient = {"grace_period": duration(1e6)}
    world.run("bystander", OLD, kill_policy=patient)
    dying(world, PORT, kill_policy=patient)
    world.advance(1000)
    world.machine.signals.clear()
    world.run(resources=PORT)
    world.advance(59)
    assert world.machine.signals == []
    world.advance(2)
    assert world.machine.signals == [(world.old, SIGKILL)]


def test_a_process_that_a_restarted_agent_has_no_record_of_may_have_any_port(world):
    world.run("old", framework_info(id="old", checkpoint=False), resources=PORT)
    world.machine.launches, world.old = [], world.key("old")
    restart(world)
    world.run("a", resources=PORT, command={"value": "a"})
    world.run("b", command={"value": "b"})
    assert started(world) == ["b"]
    end_old(world)
    assert started(world) == ["b", "a"]


def with_ended_task(world, resources):
    world.run("old", executor=executor_info(), resources=resources)
    stream = world.call("SUBSCRIBE")
    world.report("TASK_KILLED", "old")
    world.statuses()
    world.machine.launches, world.old = [], world.key("e")
    return stream


@pytest.mark.parametrize("resources", [PORT, parsed(VOLUME), parsed(m.scalar("gpus", 2))])
@pytest.mark.parametrize("then", ["exits", "runs on", "is shut down"])
def test_an_executor_may_use_what_its_task_had_until_it_exits_or_runs_on(world, resources, then):
    with_ended_task(world, resources)
    world.run(resources=resources)
    world.advance(4)
    assert started(world) == []
    if then == "is shut down":
        world.tell(internal.ShutdownExecutorMessage(framework_id={"value": "F"}, executor_id={"value": "e"}))
        world.advance(3)
        assert started(world) == []
    end_old(world) if then != "runs on" else world.advance(2.2)
    assert world.states() == ["STARTING", "RUNNING"]


def test_an_executor_does_not_wait_for_itself(world):
    stream = with_ended_task(world, PORT)
    world.run(executor=executor_info(), resources=PORT)
    assert stream.take()[-1] == "LAUNCH"


def test_a_task_that_could_not_be_given_a_gpu_leaves_its_executor_none(world):
    stream = with_ended_task(world, PORT)
    world.machine.gpus = 0
    world.run("greedy", executor=executor_info(), resources=parsed(m.scalar("gpus", 1)))
    world.run(executor=executor_info())
    assert (world.states(), stream.take()[-1]) == (["FAILED"], "LAUNCH")


def test_what_an_executor_may_still_use_is_guarded_across_a_restart(world):
    with_ended_task(world, PORT)
    world.start(AGENT)
    world.call("SUBSCRIBE")
    world.accept_registration()
    world.run(resources=PORT)
    assert started(world) == []


@pytest.mark.parametrize("volume", [VOLUME, SHARED])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_volume_is_destroyed_and_made_anew_only_once_its_user_is_gone(world, volume, restarts):
    changes = []
    world.machine.change_volumes = lambda created, destroyed: changes.extend(
        [*(f"destroy {it.id}" for it in destroyed), *(f"create {it.id}" for it in created)]
    )
    dying(world, parsed(volume))
    for operation in (m.destroy, m.create, m.destroy, m.create):
        apply(world, operation(volume))
    if restarts:
        restart(world)
    world.run(resources=parsed(volume))
    world.advance(1)
    assert (changes, started(world)) == ([], [])
    end_old(world)
    name = volume["disk"]["persistence"]["id"]
    assert (changes, started(world)) == ([f"destroy {name}", f"create {name}"], ["work"])
    restart(world)
    world.advance(1)
    assert len(changes) == 2


def test_a_destroyed_volume_outlasts_a_new_task_of_the_executor_that_had_it(world):
    with_ended_task(world, parsed(VOLUME))
    apply(world, m.destroy(VOLUME))
    world.run(executor=executor_info())
    assert "v1" in world.machine.volumes
    end_old(world)
    assert "v1" not in world.machine.volumes


def test_no_task_gets_the_files_of_a_volume_that_could_not_be_destroyed(world):
    dying(world, parsed(VOLUME))
    apply(world, m.destroy(VOLUME))
    apply(world, m.create(VOLUME))
    world.run(resources=parsed(VOLUME))
    world.machine.failure = "I/O error"
    end_old(world)
    assert [it.message for it in world.statuses()] == ["Failed to launch container: I/O error"]
    world.machine.failure = None
    world.run("again", resources=parsed(VOLUME))
    assert (started(world), world.agent.volumes_to_remove) == (["work"], {})


def test_a_task_waits_while_the_disk_of_its_volume_is_emptied(world):
    def change_volumes(created, destroyed):
        if destroyed and is_emptying:
            raise StillEmptyingError

    world.machine.change_volumes, is_emptying = change_volumes, True
    dying(world, parsed(VOLUME))
    apply(world, m.destroy(VOLUME))
    apply(world, m.create(VOLUME))
    world.run(resources=parsed(VOLUME))
    end_old(world)
    world.advance(100)
    assert (started(world), world.statuses()) == ([], [])
    is_emptying = False
    world.advance(1)
    assert started(world) == ["work"]
