"""The master's record of usage, on virtual time."""

import json
import random

import pytest

from master.core import Agent, Core, Scheduler, scalar
from offerd.master.registry.usage_history import DAY, MAX_NAMES, OTHERS
from offerd.master.views.usage import usage
from offerd.model.errors import InvalidError
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import join_pieces


def cpu_seconds(core, by="", **fields):
    """By the names of each group, joined with commas."""
    answer = json.loads(join_pieces(usage(core.master, {"by": by} | {k: str(v) for k, v in fields.items()})))
    return {",".join(it[name] for name in by.split(",") if by): it["hours"]["cpus"] * 3600 for it in answer["usage"]}


def near(expected, margin=0.5):
    return pytest.approx(expected, abs=margin)


def run(agent, scheduler, task_id, cpus=1, **fields):
    status = {"task_id": {"value": task_id}, "state": "TASK_RUNNING", "timestamp": agent.core.process.time()}
    return agent.runs(scheduler.info, task_id, resources=[scalar("cpus", cpus)], statuses=[status], **fields)


def end_unheard(agent, task_id, state):
    task = agent.tasks[task_id]
    task.state = state
    task.statuses.add(task_id=task.task_id, state=state, timestamp=agent.core.process.time())


@pytest.fixture
def core():
    return Core()


def test_usage_is_grouped_and_cut_at_any_time(core):
    web, etl = Scheduler(core, name="web", role="prod", principal="ann"), Scheduler(core, name="etl", user="bob")
    agent = run(run(Agent(core), web, "w", cpus=2), etl, "e").returns()
    began = core.process.time()
    core.wait(100)
    agent.update("e", "TASK_FINISHED")
    core.wait(50)
    assert cpu_seconds(core, "role,user,framework") == near({"prod,ann,web": 300, "*,bob,etl": 100})
    assert cpu_seconds(core, "user", since=-60) == near({"ann": 120, "bob": 10})
    assert cpu_seconds(core, since=began + 20, until=began + 30) == near({"": 30})
    assert cpu_seconds(core, until=began - 1) == {}


@pytest.mark.parametrize("loss", ["TASK_GONE", "TASK_KILLED"])
def test_a_new_master_charges_for_the_time_without_one(core, loss):
    names = ("stays", "ends", "lost", "late")
    schedulers, agent = {name: Scheduler(core, name=name, failover_timeout=1e6) for name in names}, Agent(core)
    for name in names[:3]:
        run(agent, schedulers[name], name)
    agent.returns()
    core.wait(90)  # The last reading is 30 s old.
    core.restart()
    core.wait(10)
    end_unheard(agent, "ends", "TASK_FINISHED")
    run(agent, schedulers["late"], "late")
    core.wait(20)
    end_unheard(agent, "lost", loss)
    agent.returns()
    expected = {"stays": 120, "ends": 100, "lost": 60, "late": 20}
    assert cpu_seconds(core, "framework") == near(expected)

    core.wait(1)
    core.restart()  # Nothing is charged twice.
    agent.returns()
    assert cpu_seconds(core, "framework") == near(expected | {"stays": 121, "late": 21})


def test_alike_tasks_are_each_charged_from_their_own_start_and_until_their_own_end(core):
    scheduler, agent = Scheduler(core, failover_timeout=1e6), Agent(core)
    run(run(agent, scheduler, "a"), scheduler, "b").returns()
    core.wait(61)  # Just after a reading.
    core.restart()
    for task_id, cpus, seconds in (("c", 1, 0.25), ("d", 1, 5.75), ("larger", 2, 4), ("e", 1, 10)):
        run(agent, scheduler, task_id, cpus)
        core.wait(seconds)
    agent.returns()
    so_far = 2 * 81 + 20 + 19.75 + 2 * 14 + 10
    assert cpu_seconds(core) == near({"": so_far}, margin=1.5)
    agent.update("b", "TASK_FINISHED")
    core.wait(10)
    assert cpu_seconds(core) == near({"": so_far + 6 * 10}, margin=2)


def test_an_executor_is_charged_for_too(core):
    info = Scheduler(core, failover_timeout=1e6).info
    executor = pb.ExecutorInfo(executor_id={"value": "e"}, framework_id=info.id, resources=[scalar("cpus", 3)])
    agent = Agent(core, executor_infos=[executor], frameworks=[info]).returns()
    core.wait(10)
    core.restart()
    core.wait(10)
    agent.returns()
    assert cpu_seconds(core) == near({"": 60}, margin=1)


def test_an_idle_master_writes_nothing(core):
    agent = run(Agent(core), Scheduler(core), "t").returns()
    core.wait(5)
    agent.update("t", "TASK_FINISHED")
    core.wait(1)
    history = core.master.usage.history
    before = history.charged_until, dict(history.spans)
    core.wait(DAY)
    assert (history.charged_until, history.spans) == before
    assert cpu_seconds(core, since=-DAY) == {}


def test_old_usage_is_merged_by_day_and_then_dropped(core):
    history, draw, now = core.master.usage.history, random.Random(1), core.process.time()
    who, times = ("r", "p", "u", "f"), [now - 410 * DAY]
    while times[-1] < now:
        times.append(min(times[-1] + draw.uniform(0.1, 0.1 + (now - times[-1]) / 1000), now))
        history.add((times[-2], times[-1]), [(who, {"cpus": times[-1] - times[-2]})])
    list(history.compact(now))
    core.wait()
    core.restart()
    assert len(core.master.usage.history.spans) < 1500
    assert min(end for _, end in history.spans) > now - 400 * DAY
    for seconds in (60, 3600, 7 * DAY, 399 * DAY):
        assert cpu_seconds(core, since=now - seconds) == near({"": seconds})
    assert list(cpu_seconds(core, "day").values())[1:-1] == near([DAY] * 399)


def test_many_frameworks_lose_their_names_and_not_their_usage(core):
    agent = Agent(core, resources=[scalar("cpus", 1e6)])
    for number in range(MAX_NAMES + 50):
        run(agent, Scheduler(core, name=f"f{number}", user=f"u{number % 2}"), f"t{number}", cpus=1 + (number >= 50))
    agent.returns()
    core.wait(200)
    assert cpu_seconds(core, "user", since=-150, until=-140) == near({"u0": 2250, "u1": 2250})
    assert cpu_seconds(core, "framework", since=-150, until=-140)[OTHERS] == near(500)


@pytest.mark.parametrize("fields", [{"since": "x"}, {"until": "nan"}, {"since": "5", "until": "4"}, {"by": "host"}])
def test_a_bad_query_is_refused(core, fields):
    with pytest.raises(InvalidError, match=next(iter(fields))):
        usage(core.master, fields)
