"""Failures are kept before successes, and a list says what it has dropped."""

import json

import pytest

from master.core import Agent, Core, Scheduler
from offerd.master.views.paged import frameworks, tasks
from offerd.model.history import History
from offerd.model.listings.query import Query
from offerd.wire.steps import join_pieces


def read(core, view, **fields):
    return json.loads(join_pieces(view(core.master, Query.of(fields))))


def run_job(core, count, failing=(), others="TASK_FINISHED", **fields):
    scheduler, agent = Scheduler(core, **fields), Agent(core)
    for number in range(count):
        agent.runs(scheduler.info, f"job.{number}")
    agent.returns()
    for number in range(count):
        state = "TASK_FAILED" if number in failing else others
        if state == "TASK_KILLED":
            scheduler.call("KILL", task_id={"value": f"job.{number}"})
        scheduler.acknowledge(agent.update(f"job.{number}", state))
    scheduler.call("TEARDOWN")
    core.wait()
    return scheduler


@pytest.mark.parametrize("others", ["TASK_FINISHED", "TASK_KILLED"])
def test_the_one_failure_of_many_tasks_is_found(others):
    core = Core()
    run_job(core, 2000, [437], others)
    page = read(core, tasks.tasks, state="failed")
    assert [it["id"] for it in page["tasks"]] == ["job.437"]
    assert (page["dropped"], page["dropped_failures"]) == (1000, 0)
    assert read(core, tasks.tasks, state="active")["dropped"] == 0
    assert read(core, tasks.tasks, match="job.43")["total"] == 0


def test_framework_with_a_failure_outlasts_later_ones_without():
    core = Core(max_completed_frameworks=5)
    failed = run_job(core, 2, [0], name="failed")
    for _ in range(10):
        run_job(core, 3)
    page = read(core, frameworks.frameworks)
    assert (page["total"], page["frameworks"][-1]["name"], page["dropped"]) == (5, "failed", 6)
    assert read(core, tasks.tasks)["dropped"] == 18
    assert read(core, tasks.tasks, framework=failed.info.id.value)["dropped"] == 0


def test_old_failures_do_not_hide_the_newest_successes():
    history = History(100)
    for number in range(300):
        history.add(number, failed=number < 150)
    assert list(history) == [*range(60, 150), *range(290, 300)]
    assert (history.dropped, history.dropped_failures) == (200, 60)


def test_history_is_bounded_in_bytes():
    history = History(100, max_bytes=10)
    dropped = [history.add(name, name == "a", size) for name, size in zip("abcde", (4, 3, 3, 5, 11), strict=True)]
    assert dropped == [[], [], [], ["b", "c"], ["e"]]
    assert list(history) == ["a", "d"]
