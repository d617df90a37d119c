"""An agent's report is taken at any size, a slice at a time, and a refusal is told to the agent."""

import pytest
from structlog.testing import capture_logs

from harness.scheduler import FOREVER
from harness.waiting import becomes
from master.core import Agent, Core, Scheduler, scalar
from offerd.master.agents import draining, registration, removal
from offerd.master.tasks import size_limits
from offerd.wire import ids
from offerd.wire.framing import field
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call

MANY = 6000
REPORT = internal.ReregisterSlaveMessage
LARGE_TASK_WITH_BAD_STATUS = pb.Task(
    name="n" * 40_000,
    state="TASK_RUNNING",
    statuses=[{"unreachable_time": {}}],
    **{name: {"value": "a"} for name in ("task_id", "framework_id", "agent_id")},
)


def labels(size):
    return {"labels": [{"key": "k", "value": "v" * size}]}


def ports(first, last):
    return {"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": first, "end": last}]}}


@pytest.fixture
def core():
    return Core()


@pytest.fixture
def scheduler(core):
    return Scheduler(core, failover_timeout=1000)


@pytest.fixture
def busy(core, scheduler):
    agent = Agent(core)
    for number in range(MANY):
        agent.runs(scheduler.info, str(number))
    return agent


def until_half_adopted(agent):
    agent.tell(agent.report())
    while not ((record := agent.core.master.agents.get(agent.key)) and record.tasks):
        assert agent.core.timeline.step(agent.core.timeline.now + 1)
    assert len(record.tasks) < MANY
    return record


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr("offerd.master.backlog.STEPS_PER_TURN", 2)


def test_tasks_of_mixed_sizes_and_ports_each_get_their_own_allocation(core, scheduler):
    agent = Agent(core)
    agent.resources = [scalar("cpus", 100), ports(1, 100)]
    for number in range(1, 71):
        resources = [scalar("cpus", 1 if number % 2 else 0.5), *[ports(number, number)] * (number % 3 == 0)]
        agent.runs(scheduler.info, str(number), resources=[it | {"allocation_info": {"role": "*"}} for it in resources])
    before, after = (pb.Task.FromString(agent.tasks[it].SerializeToString()) for it in "12")
    before.state = after.state = pb.TASK_FINISHED
    agent.returns(tasks=[before, *agent.tasks.values(), after])  # The live task counts, wherever its ended twin is.

    record = core.master.agents[agent.key]
    held = {ids.text(it.id): str(it.allocation.resources) for it in record.tasks.values()}
    assert held == {
        str(it): f"cpus:{1 if it % 2 else 0.5}" + f"; ports:[{it}-{it}]" * (it % 3 == 0) for it in range(1, 71)
    }
    assert record.account.used_by_role()["*"].quantities["cpus"] == 52_500
    assert {it.meter.count for it in record.tasks.values()} == {35}


def test_every_part_of_a_report_may_be_large(core):
    scheduler, size = Scheduler(core, labels=labels(1 << 20)), 1 << 20
    reserved = scalar("cpus", 1) | {"reservations": [{"type": "DYNAMIC", "role": "db", "labels": labels(60_000)}]}
    executor = {"executor_id": {"value": "e"}, "framework_id": scheduler.info.id, "data": bytes(size)}
    status = {"task_id": {"value": "t"}, "state": "TASK_RUNNING", "message": "m" * size, "labels": labels(size)}
    agent = Agent(core).runs(scheduler.info, "t", labels=labels(size), statuses=[status] * 3)
    history = {"framework_info": scheduler.info, "tasks": list(agent.tasks.values())}
    agent.returns(checkpointed_resources=[reserved] * 5, executor_infos=[executor], completed_frameworks=[history])

    record = core.master.agents[agent.key]
    [task] = (pb.Task.FromString(it.listing.encoded) for it in record.tasks.values())
    assert task.labels == agent.tasks["t"].labels
    assert [len(it.message) for it in task.statuses] == [size_limits.KEPT_MESSAGE_CHARACTERS + 3] * 3
    assert len(record.all_executors()) == 1
    assert [amount for kind, amount in record.account.total.items() if kind.reserved] == [5000]
    assert [it.HasField("framework_info") for it in agent.take(internal.UpdateFrameworkMessage)] == [False]


def test_list_of_operations_may_be_large(core):
    agent = Agent(core).returns()
    info = {"type": "RESERVE", "reserve": {"resources": [scalar("x" * 40_000, 1)]}}
    pending = {"info": info, "latest_status": {"state": "OPERATION_PENDING"}}
    operations = [pending | {"uuid": {"value": bytes([number]) * 16}} for number in range(10)]
    agent.tell(internal.UpdateSlaveMessage(slave_id=agent.id, operations={"operations": operations}))
    core.wait()
    assert len(core.master.agents[agent.key].operations) == 10


@pytest.mark.usefixtures("small_slices")
def test_later_messages_of_the_agent_wait_for_its_report(core, scheduler, busy):
    busy.tell(busy.report())
    assert busy.key not in core.master.agents
    core.wait()
    core.restart()
    successor = Scheduler(core, scheduler.info)
    busy.tell(busy.report())
    busy.update(last := str(MANY - 1), "TASK_FAILED")
    core.wait()
    assert successor.states(last) == ["TASK_FAILED"]
    assert len(core.master.agents[busy.key].account.allocations) == MANY - 1


def test_only_the_last_of_the_reports_that_wait_is_read(core, busy):
    for _ in range(5):
        busy.tell(busy.report())
    core.wait()
    assert len(busy.take(internal.SlaveReregisteredMessage)) <= 2
    assert not core.master.agents.unread_reports


@pytest.mark.usefixtures("small_slices")
def test_half_adopted_agent_is_not_offered_or_drained_and_loses_no_kill(core, scheduler, busy):
    record, last = until_half_adopted(busy), {"value": str(MANY - 1)}
    assert not record.account.active
    scheduler.call("KILL", task_id=last, agent_id=busy.id)
    draining.drain_agent(core.master, Call.DrainAgent(agent_id=busy.id, force=True))
    core.wait()
    assert scheduler.states(last["value"]) == ["TASK_RUNNING"]
    assert [it.task_id.value for it in busy.take(internal.KillTaskMessage)] == [last["value"]]
    assert record.drain.state == pb.DRAINING


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("event", ["link closes", "marked gone", "torn down"])
def test_adoption_is_interrupted_cleanly(core, scheduler, busy, event):
    core.disk.commit_seconds = lambda: 0
    until_half_adopted(busy)
    if event == "link closes":
        busy.leaves()
        assert len(busy.returns().core.master.agents[busy.key].tasks) == MANY
    elif event == "marked gone":
        removal.mark_gone(core.master, "a")
        core.wait()
        assert not (core.master.agents or scheduler.framework.tasks)
    else:
        scheduler.call("TEARDOWN")
        core.wait()
        assert busy.take(internal.ShutdownFrameworkMessage)
        assert not core.master.agents[busy.key].tasks
    assert not core.master.agents.in_transition()
    core.master.allocator.check_invariants()


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_tasks_with_one_id_the_live_one_counts(core, scheduler, order):
    ended, live = (Agent(core).runs(scheduler.info, "t", state=it) for it in ("TASK_FAILED", "TASK_RUNNING"))
    live.returns(tasks=[ended.tasks["t"], live.tasks["t"]][::order])
    assert scheduler.framework.tasks[ids.encode("t")].state == pb.TASK_RUNNING


@pytest.mark.parametrize("padding", [0, 1 << 20])
@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (b"\x1a\x7f", "Failed to parse"),
        (field(REPORT.TASKS_FIELD_NUMBER, b""), "missing"),
        (field(REPORT.TASKS_FIELD_NUMBER, LARGE_TASK_WITH_BAD_STATUS.SerializePartialToString()), "missing"),
        (REPORT(slave={"hostname": "a", "domain": {}}).SerializeToString(), "--domain"),
    ],
    ids=["cut short", "empty task", "bad status", "domain"],
)
def test_both_daemons_learn_why_a_report_is_refused(core, scheduler, padding, ending, reason):
    agent = Agent(core).runs(scheduler.info, "t", labels=labels(padding))
    with capture_logs() as lines:
        core.handlers[REPORT.DESCRIPTOR.full_name](agent.pid, bytearray(agent.report().SerializeToString() + ending))
        core.wait()
    [refusal] = agent.take(internal.RegistrationRefusedMessage)
    assert reason in refusal.reason
    assert [it["reason"] for it in lines if it.get("pid") == agent.pid] == [refusal.reason]
    assert not core.master.agents


def test_a_malformed_list_of_operations_is_refused_likewise(core):
    agent = Agent(core)
    core.handlers[internal.UpdateSlaveMessage.DESCRIPTOR.full_name](agent.pid, bytearray(b"\x1a\x7f"))
    core.wait()
    [refusal] = agent.take(internal.RegistrationRefusedMessage)
    assert "Failed to parse" in refusal.reason


def test_framework_that_fills_a_report_leaves_room_for_others(core, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_LARGE_BYTES", 2 << 20)
    agent = Agent(core)

    def launch(size):
        """Returns how many of ten tasks a new framework gets."""
        scheduler, launched = Scheduler(core), internal.RunTaskMessage
        core.wait()
        [offer] = scheduler.events[-1].offers.offers
        task = {"name": "t", "agent_id": agent.id, "resources": [scalar("cpus", 1)], "command": {"value": "true"}}
        tasks = [task | {"task_id": {"value": str(number)}, "labels": labels(size)} for number in range(10)]
        scheduler.call("SUPPRESS")
        scheduler.call("ACCEPT", offer_ids=[offer.id], operations=[{"type": "LAUNCH", "launch": {"task_infos": tasks}}])
        core.wait()
        return len(agent.take(launched))

    agent.returns()
    assert [launch(size) for size in (200_000, 200_000, 200_000, 200_000, 60_000)] == [5, 2, 1, 1, 10]


def test_large_status_reaches_the_framework_whole_and_is_kept_short(core, scheduler):
    agent = Agent(core).runs(scheduler.info, "t").returns()
    status = agent.update("t", "TASK_FAILED", message="m" * 100_000, labels=labels(100_000))
    assert scheduler.events[-1].update.status.labels == status.labels
    assert len(scheduler.framework.tasks[ids.encode("t")].listing.encoded) < size_limits.MAX_STATUS_BYTES


def test_agent_with_70_mb_of_labels_returns_to_a_restarted_master(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe(failover_timeout=FOREVER)
    for number in range(7):
        task = framework.task(agent, str(number), cpus=0.1) | {"labels": labels(10 << 20)}
        del task["executor"], task["data"]  # The scripted executor would send each task back in its status.
        framework.launch(agent, task | {"command": {"value": "sleep 600"}})
        framework.update(str(number), state="TASK_RUNNING")
    cluster.master.restart()
    becomes(lambda: cluster.master.get("/offerd/tasks", state="running", limit=0)["total"], 7)


def test_few_reports_are_read_ahead_of_the_registry_and_all_are_taken_in_order(core, scheduler, monkeypatch):
    monkeypatch.setattr(registration, "MAX_PENDING_REPORTS", 3)
    agents = [Agent(core, f"a{number}").runs(scheduler.info, f"t{number}") for number in range(10)]
    for agent in agents * 2:  # Each repeats its report, whether the first is pending or held.
        agent.tell(agent.report())
    agents[-1].runs(scheduler.info, "later").tell(agents[-1].report())
    assert len(core.master.agents.pending_reports) == 3
    core.wait(1)
    assert list(core.master.agents) == [agent.key for agent in agents]
    assert [len(it.tasks) for it in core.master.agents.values()] == [1] * 9 + [2]
    assert not (core.master.backlog.queues or core.master.agents.unread_reports)
