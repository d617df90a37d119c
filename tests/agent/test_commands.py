from signal import SIGKILL, SIGTERM

import pytest

from offerd.agent.state.agent import MAX_COMPLETED_FRAMEWORKS
from offerd.agent.state.records import MAX_COMPLETED_TASKS
from offerd.agent.views import metrics
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.text_forms import parse_resources
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.simulator.clock import EPOCH
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .world import duration, executor_info, framework_info, task_info


@pytest.mark.parametrize(
    ("status", "state", "message"),
    [
        (0, pb.TASK_FINISHED, "Command exited with status 0"),
        (3 << 8, pb.TASK_FAILED, "Command exited with status 3"),
        (9, pb.TASK_FAILED, "Command terminated with signal Killed"),
        (0x8B, pb.TASK_FAILED, "Command terminated with signal Segmentation fault (core dumped)"),
    ],
)
def test_end_is_told_in_mesos_words(world, status, state, message):
    world.run()
    world.end(status=status)
    statuses = world.statuses()
    assert [it.state for it in statuses] == [pb.TASK_STARTING, pb.TASK_RUNNING, state]
    assert (statuses[-1].message, statuses[-1].source) == (message, pb.TaskStatus.SOURCE_EXECUTOR)
    assert (world.stored(), world.machine.processes, world.machine.sandboxes) == (set(), {}, {})
    assert world.take(internal.ExitedExecutorMessage) == []


def test_update_is_retried_with_backoff_and_carries_the_latest_state(world):
    world.run()
    [first] = world.updates()
    world.end()
    for wait in (2, 10, 20, 40, 80, 160, 320, 600, 600):
        world.advance(wait - 0.5)
        assert world.updates() == []
        world.advance(0.5)
        [again] = world.updates()
        assert (again.uuid, again.status.state, again.latest_state) == (first.uuid, pb.TASK_STARTING, pb.TASK_FINISHED)
    world.acknowledge(first)
    world.acknowledge(first)
    assert world.states() == ["RUNNING", "FINISHED"]


def test_new_scheduler_gets_waiting_updates_at_once(world):
    world.run()
    [first] = world.updates()
    world.tell(internal.UpdateFrameworkMessage(framework_id={"value": "F"}, framework_info=framework_info()))
    assert [update.uuid for update in world.updates()] == [first.uuid]


def test_nothing_happens_before_the_task_is_stored(world):
    world.commits_at_once = False
    world.run()
    assert (world.machine.launches, world.updates()) == ([], [])
    world.store.commit()
    assert (len(world.machine.launches), len(world.updates())) == (1, 1)


def test_framework_without_checkpointing_stores_nothing(world):
    world.run(framework=framework_info(checkpoint=False))
    assert world.stored() == set()
    assert world.machine.launches[0][1].survives == 0


def test_repeated_order_launches_once(world):
    world.run()
    world.run()
    assert len(world.machine.launches) == 1


def test_kill_escalates_after_the_grace_period_which_a_later_kill_can_only_shorten(world):
    world.run(framework=framework_info("TASK_KILLING_STATE"), kill_policy={"grace_period": duration(30)})
    world.kill()
    assert (world.signals(), world.states()) == ([SIGTERM], ["STARTING", "RUNNING", "KILLING"])
    world.kill(grace=100)
    world.advance(20)
    world.kill(grace=5)
    world.advance(4.9)
    assert world.signals() == []
    world.advance(0.2)
    assert world.signals() == [SIGKILL]
    world.end(status=SIGKILL)
    assert world.states() == ["KILLED"]


def test_task_that_exits_cleanly_when_killed_is_killed(world):
    world.run()
    world.kill()
    world.end(status=0)
    assert world.states() == ["STARTING", "RUNNING", "KILLED"]
    world.advance(10)
    assert world.signals() == [SIGTERM]


def test_a_time_limit_holds_after_a_restart_with_the_clock_set_back(world, monkeypatch):
    world.run(max_completion_time=duration(5))
    monkeypatch.setattr("offerd.simulator.clock.EPOCH", EPOCH - 3600)
    world.start()
    world.advance(5)
    assert SIGKILL in world.signals()


def test_max_completion_time_counts_from_the_start_of_the_process(world):
    world.commits_at_once = False
    world.run(max_completion_time=duration(5))
    world.advance(60)
    world.commits_at_once = True
    world.settle()
    assert world.signals() == []
    world.advance(5)
    assert SIGKILL in world.signals()
    world.end(status=SIGKILL)
    last = world.statuses()[-1]
    assert (last.state, last.reason) == (pb.TASK_FAILED, pb.TaskStatus.REASON_MAX_COMPLETION_TIME_REACHED)


SECRET = {"variables": [{"name": "KEY", "type": "SECRET", "secret": {}}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"health_check": {"type": "COMMAND", "command": {"value": "x", "environment": SECRET}}}, "lacks (KEY"),
        ({"health_check": {"type": "TCP"}}, "(health_check)"),
        ({"check": {"type": "HTTP", "http": {"port": 70000}}}, "port 70000"),
        ({"check": {"tcp": {"port": 1}, "interval_seconds": float("nan")}}, "check.interval_seconds"),
        ({"resources": to_messages(parse_resources("gpus:1"), "web")}, "no free GPU"),
        ({"executor": executor_info(type="DEFAULT", container={"type": "MESOS", "tty_info": {}})}, "tty_info"),
        ({"command": {"value": "x", "user": "nobody-at-all"}}, "no such user"),
    ],
)
def test_what_cannot_be_honoured_fails_the_task_by_name(world, fields, named):
    world.run(**fields)
    [status] = world.statuses()
    assert (status.state, status.reason) == (pb.TASK_FAILED, pb.TaskStatus.REASON_CONTAINER_LAUNCH_FAILED)
    assert named in status.message
    assert (world.machine.launches, world.stored(), world.agent.frameworks) == ([], set(), {})
    assert len(world.take(internal.ExitedExecutorMessage)) == ("executor" in fields)


def test_secret_by_value_is_a_variable(world):
    secret = {"name": "KEY", "type": "SECRET", "secret": {"type": "VALUE", "value": {"data": b"open"}}}
    world.run(command={"value": "x", "environment": {"variables": [secret]}})
    assert world.machine.launches[0][1].environment["KEY"] == "open"


def test_limits_outlast_a_restart_and_breaking_one_is_told(world):
    world.run(resources=to_messages(parse_resources("cpus:1;mem:64"), "web"), limits={"mem": {"value": 128}})
    world.machine.allotments.clear()
    world.start()
    world.accept_registration()
    [allotment] = world.machine.allotments.values()
    assert (allotment.cpus, allotment.mem, allotment.mem_limit) == (1, 64, 128)
    world.end(status=0, limitation="mem", error="Memory limit exceeded")
    last = world.statuses()[-1]
    assert (last.state, last.reason) == (pb.TASK_FAILED, pb.TaskStatus.REASON_CONTAINER_LIMITATION_MEMORY)
    assert [resource.name for resource in last.limitation.resources] == ["mem"]


def test_revocable_resources_run_although_none_were_declared(world):
    world.run(resources=to_messages(parse_resources("cpus:1").map_kinds(lambda kind: kind.as_revocable), "web"))
    assert world.states() == ["STARTING", "RUNNING"]


def test_order_for_an_earlier_life_of_the_agent_is_dropped(world):
    stale = [{"uuid": {"value": bytes(16)}}]
    world.tell(internal.RunTaskMessage(framework=framework_info(), task=task_info("t"), resource_version_uuids=stale))
    assert [status.reason for status in world.statuses()] == [pb.TaskStatus.REASON_INVALID_OFFERS]


def test_every_way_to_end_is_counted(world):
    world.run(framework=framework_info("PARTITION_AWARE"), executor=executor_info(), launch_executor=False)
    ended = {
        it.labels[0]: it.value for it in filter(None, metrics.metrics(world.agent)) if it.family is metrics.TASKS_ENDED
    }
    assert {pb.TaskState.Value(f"TASK_{name.upper()}") for name in ended} == TERMINAL_TASK_STATES
    assert (ended["dropped"], sum(ended.values())) == (1, 1)


def test_removed_framework_loses_its_tasks_and_updates(world):
    world.run()
    world.updates()
    world.tell(internal.ShutdownFrameworkMessage(framework_id={"value": "F"}))
    world.advance(5)
    assert world.signals() == [SIGTERM, SIGKILL]
    world.end(status=SIGKILL)
    world.advance(1000)
    assert (world.updates(), world.stored(), list(world.agent.completed_frameworks)) == ([], set(), ["F"])


def test_histories_are_bounded(world):
    for index in range(MAX_COMPLETED_TASKS + MAX_COMPLETED_FRAMEWORKS):
        for framework in ("F", f"other{index}") if index >= MAX_COMPLETED_TASKS else ("F",):
            world.run(f"t{index}", framework=framework_info(checkpoint=False, id=framework))
            world.end(f"t{index}")
            world.statuses()
    assert len(world.agent.completed_frameworks) == MAX_COMPLETED_FRAMEWORKS
    busy = world.agent.completed_frameworks["F"]
    assert (len(busy.completed_tasks), len(busy.completed_executors)) == (MAX_COMPLETED_TASKS, 150)


@pytest.mark.parametrize(("earlier", "starts"), [("runs", True), ("has run", True), ("is unknown", False)])
def test_task_of_a_series_starts_only_behind_one_that_has_the_slot_or_has_left_it(world, earlier, starts):
    world.run("other" if earlier == "is unknown" else "first")
    if earlier == "has run":
        world.end("first")
    world.run("second", runs_after={"value": "first"})
    waits_for = [command.runs_after for _, command in world.machine.launches[1:]]
    assert waits_for == [world.key("first") if earlier == "runs" else ""] * starts
    assert any(it.has_missed_turn for it in world.statuses()) != starts


@pytest.mark.parametrize(
    ("code", "ended_by_itself", "state"),
    [(0, True, pb.TASK_FINISHED), (3, True, pb.TASK_FAILED), (0, False, pb.TASK_KILLED)],
)
def test_kill_that_comes_after_the_exit_leaves_the_outcome(world, code, ended_by_itself, state):
    world.run()
    world.kill(cause={"message": "it was preempted"})
    world.end(status=code << 8, ended_by_itself=ended_by_itself)
    last = world.statuses()[-1]
    assert (last.state, "preempted" in last.message) == (state, not ended_by_itself)


@pytest.mark.parametrize("report", [{"status": 9}, {"status": None, "is_dropped": True}])
def test_task_that_is_killed_while_it_awaits_its_turn_is_not_said_to_have_run(world, report):
    world.run("first")
    world.run(runs_after={"value": "first"})
    world.kill()
    world.end(**report)
    last = world.statuses()[-1]
    assert (last.state, last.message) == (pb.TASK_KILLED, "Killed before its command started")
