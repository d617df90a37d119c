"""Frameworks, tasks and operations end, whichever daemon is away or restarts meanwhile."""

import random

import pytest

from master.core import COMMIT_SECONDS, MOMENT, Agent, Core, Scheduler
from offerd.master.agents import removal
from offerd.master.frameworks import teardown
from offerd.master.registry import removed_frameworks
from offerd.master.tasks.kills import UNSTORED_KILL_SECONDS, send_kill
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

WEEK = 7 * 86400
UNTIL_UNREACHABLE = 601
REMOVALS = {
    "by itself": lambda scheduler: scheduler.call("TEARDOWN"),
    "by an operator": lambda scheduler: teardown.tear_down(scheduler.core.master, scheduler.info.id.value),
    "by its timeout": Scheduler.leaves,
}


@pytest.fixture
def core():
    return Core()


def running(core, **fields):
    scheduler = Scheduler(core, **fields)
    return scheduler, Agent(core).runs(scheduler.info, "t").returns()


def shut_down(agent):
    return [it.framework_id.value for it in agent.take(internal.ShutdownFrameworkMessage)]


def killed(agent):
    return [(it.task_id.value, it.kill_policy.grace_period.nanoseconds) for it in agent.take(internal.KillTaskMessage)]


def is_refused(core, info):
    return Scheduler(core, info).errors() == ["Framework has been removed"]


def come_and_go(core, times, **fields):
    for number in range(times):
        Scheduler(core, **{name: make(number) for name, make in fields.items()}).call("TEARDOWN")
        core.wait()


@pytest.mark.parametrize(("timeout", "expected"), [(0, 120), (60, 120), (500, 500)])
def test_failover_timeout_of_a_recovered_framework_runs_from_the_election(core, timeout, expected):
    scheduler, agent = running(core, failover_timeout=timeout)
    core.wait(1000)
    core.restart()
    core.wait(90)
    agent.returns()
    core.wait(expected - 91)
    assert not shut_down(agent)
    core.wait(2)
    assert shut_down(agent) == [scheduler.info.id.value]
    assert not core.master.agents[agent.key].tasks
    assert is_refused(core, scheduler.info)


def test_recovered_framework_that_subscribes_stays(core):
    scheduler, agent = running(core)
    core.restart()
    agent.returns()
    core.wait(119)
    successor = Scheduler(core, scheduler.info)
    core.wait(1000)
    assert successor.is_open
    assert not shut_down(agent)


@pytest.mark.parametrize("timeouts", [(0, 300), (300, 0)])
def test_longest_timeout_that_an_agent_reports_counts(core, timeouts):
    infos = [pb.FrameworkInfo(user="u", name="f", id={"value": "f"}, failover_timeout=it) for it in timeouts]
    agents = [Agent(core, name).runs(info, name).returns() for name, info in zip("ab", infos, strict=True)]
    core.wait(299)
    assert list(map(shut_down, agents)) == [[], []]
    core.wait(2)
    assert list(map(shut_down, agents)) == [["f"], ["f"]]


@pytest.mark.parametrize("fails_over", [False, True])
@pytest.mark.parametrize("own_id", [{}, {"id": {"value": "chosen"}}])
@pytest.mark.parametrize("way", REMOVALS)
def test_removal_is_for_good(core, way, own_id, fails_over):
    scheduler, agent = running(core, **own_id)
    agent.leaves()
    REMOVALS[way](scheduler)
    come_and_go(core, 60)
    if fails_over:
        core.restart()
    agent.returns()
    assert shut_down(agent) == [scheduler.info.id.value]
    assert not core.master.frameworks
    assert is_refused(core, scheduler.info)


def test_nobody_is_told_of_a_removal_that_a_crash_undoes(core):
    scheduler, agent = running(core, failover_timeout=WEEK)
    scheduler.call("TEARDOWN")
    core.wait(COMMIT_SECONDS / 2)
    assert scheduler.is_open
    assert not shut_down(agent)
    core.restart()
    assert not is_refused(core, scheduler.info)


def test_ids_that_a_master_gave_take_one_record_for_each_gap(core):
    schedulers = [Scheduler(core) for _ in range(200)]
    random.Random(1).shuffle(schedulers)
    for scheduler in schedulers[3:]:
        scheduler.call("TEARDOWN")
    core.wait()
    assert len(core.disk.tables["removed_frameworks"]) <= 4
    core.restart()
    assert [is_refused(core, it.info) for it in schedulers] == [False] * 3 + [True] * 197


def test_master_gives_no_id_that_a_scheduler_has_chosen(core):
    live, removed = (Scheduler(core, id={"value": f"m0-000{number}"}) for number in (0, 1))
    removed.call("TEARDOWN")
    core.wait()
    assert Scheduler(core).info.id.value == "m0-0002"
    assert live.is_open


@pytest.mark.parametrize(
    ("principal", "has_task"), [(lambda number: "other", False), (str, True), (lambda number: "mine", True)]
)
def test_many_short_frameworks_push_out_only_their_own_records(monkeypatch, principal, has_task):
    monkeypatch.setattr(removed_frameworks, "MAX_RECORDS", 20)
    monkeypatch.setattr(removed_frameworks, "RECORDS_BETWEEN_PRUNINGS", 5)
    core = Core()
    given, chosen = Scheduler(core), Scheduler(core, principal="mine", id={"value": "chosen"})
    if has_task:
        Agent(core).runs(chosen.info, "t").returns().leaves()
    for scheduler in (given, chosen):
        scheduler.call("TEARDOWN")
    come_and_go(core, 100, principal=principal, id=lambda number: {"value": f"short-{number:04}"})
    assert len(core.disk.tables["removed_frameworks"]) < 30
    core.restart()
    assert is_refused(core, given.info)
    assert is_refused(core, chosen.info)


def test_an_id_is_refused_for_as_long_as_its_framework_is_listed(monkeypatch):
    """The list keeps a failure longer than the registry may keep its ID, and has room for each ID once."""
    monkeypatch.setattr(removed_frameworks, "MAX_RECORDS", 20)
    monkeypatch.setattr(removed_frameworks, "RECORDS_BETWEEN_PRUNINGS", 5)
    core = Core()
    failed, agent = running(core, id={"value": "failed"})
    failed.acknowledge(agent.update("t", "TASK_FAILED"))
    failed.call("TEARDOWN")
    core.wait()
    come_and_go(core, 100, id=lambda number: {"value": f"short-{number:04}"})
    assert failed.framework.id not in core.master.removed_frameworks
    assert is_refused(core, failed.info)


@pytest.mark.parametrize("fails_over", [False, True])
@pytest.mark.parametrize("when", ["before it leaves", "while it is disconnected", "while it is unreachable"])
def test_kill_reaches_an_agent_that_was_away(core, when, fails_over):
    scheduler, agent = running(core, failover_timeout=WEEK)

    def kill_if(now):
        if now == when:
            scheduler.call("KILL", task_id={"value": "t"}, kill_policy={"grace_period": {"nanoseconds": 7}})

    kill_if("before it leaves")
    agent.leaves()
    kill_if("while it is disconnected")
    core.wait(UNTIL_UNREACHABLE)
    kill_if("while it is unreachable")
    core.wait()
    if fails_over:
        core.restart()
    killed(agent)
    assert killed(agent.returns()) == [("t", 7)]
    agent.update("t", "TASK_KILLED")
    core.wait()
    assert not core.disk.tables["kills"]


@pytest.mark.parametrize("names_agent", [False, True])
def test_kill_reaches_an_agent_that_has_yet_to_report_after_a_failover(core, names_agent):
    before, agent = running(core)
    core.restart()
    scheduler = Scheduler(core, before.info)
    for task_id in ("t", "unknown"):
        scheduler.call("KILL", task_id={"value": task_id}, agent_id=agent.id if names_agent else None)
    assert killed(agent.runs(before.info, "spared").returns()) == [("t", 0)]
    assert list(core.master.registry.kills.of(agent.key)) in ([], [(scheduler.framework.id, ids.encode("t"))])


def test_kill_on_an_unreachable_agent_spares_a_namesake_elsewhere(core):
    scheduler, agent = running(core)
    agent.leaves()
    core.wait(UNTIL_UNREACHABLE)
    other = Agent(core, "b").runs(scheduler.info, "t").returns()
    scheduler.call("KILL", task_id={"value": "t"}, agent_id=agent.id)
    assert (killed(agent.returns()), killed(other.returns())) == ([("t", 0)], [])


def test_kill_that_the_framework_did_not_ask_for_outlasts_a_failover(core):
    scheduler, agent = running(core)
    send_kill(core.master, scheduler.framework.tasks[ids.encode("t")], cause=internal.KillCause(message="why"))
    core.wait()
    core.restart()
    assert [it.cause.message for it in agent.returns().take(internal.KillTaskMessage)] == ["why"]


def test_shutdown_of_an_executor_reaches_an_agent_that_was_away(core):
    scheduler, key = Scheduler(core), {"value": "e"}
    executor = {"executor_id": key, "framework_id": scheduler.info.id}
    agent = Agent(core, executor_infos=[executor]).runs(scheduler.info, "t", executor_id=key).returns()
    agent.leaves()
    scheduler.call("SHUTDOWN", executor_id=key, agent_id=agent.id)
    assert [it.executor_id.value for it in agent.returns().take(internal.ShutdownExecutorMessage)] == ["e"]


def test_kill_that_a_silent_agent_missed_outlasts_a_failover(core):
    scheduler, agent = running(core)
    agent.runs(scheduler.info, "quick").returns()
    for task_id in ("t", "quick"):
        scheduler.call("KILL", task_id={"value": task_id})
    agent.update("quick", "TASK_KILLED")
    core.wait(UNSTORED_KILL_SECONDS + MOMENT)
    assert len(core.disk.tables["kills"]) == 1
    core.restart()
    assert killed(agent.returns()) == [("t", 0)]


def test_kills_are_forgotten_with_their_agent(core):
    scheduler, agent = running(core)
    agent.leaves()
    scheduler.call("KILL", task_id={"value": "t"})
    removal.mark_gone(core.master, "a")
    scheduler.call("KILL", task_id={"value": "t"}, agent_id=agent.id)
    core.wait()
    assert not core.disk.tables["kills"]


def test_unreachable_task_that_its_agent_returns_without_is_gone(core):
    scheduler, agent = running(core)
    agent.leaves()
    core.wait(UNTIL_UNREACHABLE)
    agent.returns(tasks=[])
    assert scheduler.states("t")[-2:] == ["TASK_UNREACHABLE", "TASK_GONE"]
    assert len(scheduler.framework.completed_tasks) == 1


def test_framework_hears_when_the_agent_of_an_unreachable_task_is_forgotten():
    core = Core(registry_max_agent_age=1000)
    scheduler, agent = running(core)
    agent.leaves()
    core.wait(2000)
    assert scheduler.states("t")[-2:] == ["TASK_UNREACHABLE", "TASK_UNKNOWN"]
    assert not core.master.agents.unreachable_tasks


def test_master_acknowledges_the_operations_of_a_removed_framework(core):
    scheduler, agent = running(core)
    status = {"state": "OPERATION_FINISHED", "operation_id": {"value": "op"}, "uuid": {"value": b"s" * 16}}
    about, uuid = {"framework_id": scheduler.info.id}, {"value": b"o" * 16}
    operation = about | {"info": {"type": "RESERVE", "id": {"value": "op"}}, "latest_status": status, "uuid": uuid}
    agent.tell(internal.UpdateSlaveMessage(slave_id=agent.id, operations={"operations": [operation]}))
    agent.tell(update := internal.UpdateOperationStatusMessage(**about, status=status, operation_uuid=uuid))
    scheduler.call("TEARDOWN")
    core.wait()
    assert not core.master.agents[agent.key].operations
    agent.tell(update)  # As if the acknowledgement had been lost.
    assert len(agent.take(internal.AcknowledgeOperationStatusMessage)) == 2
