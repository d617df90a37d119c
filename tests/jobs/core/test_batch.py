from collections import Counter
from itertools import pairwise

import pytest

from offerd.client.jobs.definitions import BatchJob
from offerd.jobs import core
from offerd.jobs.batch import job as job_module
from offerd.jobs.batch import queue
from offerd.jobs.state import framework
from offerd.jobs.state import state as state_module
from offerd.master import users
from offerd.model.access.users import User, UserKind
from offerd.model.errors import ConflictError, NotFoundError, UnavailableError
from offerd.model.tasks import LATEST_STATE_MESSAGE
from offerd.simulator.faults.jobs.tasks import FAILURE
from offerd.wire.proto import mesos_pb2 as pb

from .conftest import finish, settings


def states(sim, job):
    return [str(it.state) for it in sim.attempts(job)]


def start(sim, **given):
    job = sim.submit(**given)
    sim.until(lambda: len(sim.running(job)) == given.get("count", 1))
    sim.advance(0.2)
    return job


def test_each_task_of_an_array_runs_once_through_restarts(sim):
    job = sim.submit(count=100)
    for _ in range(3):
        sim.advance(2.3)
        sim.restart()
    record = sim.wait(job)
    assert (record.state, record.succeeded, record.exit_code) == ("succeeded", 100, 0)
    assert sorted(it.index for it in sim.tasks(job)) == list(range(100))
    assert states(sim, job) == ["succeeded"] * 100
    assert not sim.jobs.disk.tables["attempts"]


def test_max_running_is_reached_and_not_passed(sim):
    job = sim.submit(count=10, max_running=2)
    sim.advance(0.5)
    assert "max_running" in sim.job(job).wait.reason
    sim.until(lambda: sim.job(job).ended, 6, always=lambda: len(sim.running(job)) <= 2)


def test_the_wait_before_a_retry_doubles_and_outlasts_a_restart(sim):
    job = sim.submit(retries=3, FAILS=3, backoff="4s")
    sim.advance(2)
    assert "Backing off" in sim.job(job).wait.reason
    sim.restart()
    assert sim.wait(job).state == "succeeded"
    attempts = sim.attempts(job)
    assert [(it.number, it.exit_code) for it in attempts] == [(1, FAILURE), (2, FAILURE), (3, FAILURE), (4, 0)]
    assert [round(second.launched - first.ended) for first, second in pairwise(attempts)] == [4, 8, 16]


def test_a_restart_with_a_slow_clock_puts_a_retry_off_by_at_most_its_wait(sim):
    job = sim.submit(retries=1, FAILS=1, backoff="4s")
    sim.advance(2)
    sim.jobs.set_clock(-3600)
    sim.restart()
    assert sim.wait(job, 10).state == "succeeded"


def test_a_task_without_retries_left_fails_its_job_but_not_the_other_tasks(sim):
    record = sim.wait(sim.submit(count=12, retries=1, FAILS=5, ONLY=2))
    assert (record.state, record.succeeded, record.failed, record.exit_code) == ("failed", 11, 1, FAILURE)
    assert record.reason.startswith("Task 2 failed on agent")


def test_no_new_task_begins_while_too_many_wait_for_a_retry(sim, monkeypatch):
    monkeypatch.setattr(job_module, "MAX_RETRYING", 5)
    job = sim.submit(count=40, retries=1, FAILS=1, backoff=10)
    sim.advance(8)
    assert len(sim.tasks(job)) < 20
    assert sim.wait(job).succeeded == 40


def test_a_time_limit_fails_the_attempt(sim):
    record = sim.wait(job := sim.submit(SECONDS=100, time_limit="5s", retries=1), 30)
    assert (record.state, states(sim, job)) == ("failed", ["failed", "failed"])
    assert "time" in record.reason


def test_a_gang_starts_together_and_restarts_whole(sim):
    blocker = start(sim, count=6, SECONDS=5)
    job = sim.submit(count=5, gang=True, retries=1, FAILS=1, ONLY=4)
    sim.until(lambda: sim.job(blocker).succeeded, always=lambda: not sim.tasks(job))
    record = sim.wait(job)
    assert (record.state, record.succeeded) == ("succeeded", 5)
    assert Counter(it.number for it in sim.attempts(job)) == {1: 5, 2: 5}
    first, second = sim.tasks(job)[:5], sim.tasks(job)[5:]
    assert max(it.ended for it in first) < min(it.began for it in second)


def test_a_gang_without_retries_left_fails(sim):
    record = sim.wait(sim.submit(count=3, gang=True, FAILS=1, ONLY=1))
    assert (record.state, record.exit_code, record.succeeded + record.failed) == ("failed", FAILURE, 3)


def test_a_gang_that_loses_an_agent_restarts_whole_and_uses_no_retry(sim):
    job = start(sim, count=4, gang=True, SECONDS=40)
    sim.cut_off(sim.tasks(job)[0].hostname, 1000)
    assert sim.wait(job).state == "succeeded"
    assert Counter(states(sim, job)).keys() == {"lost", "stopped", "succeeded"}
    assert [it.number for it in sim.attempts(job)[4:]] == [2] * 4


@pytest.mark.parametrize(("fault", "state"), [("power", "lost"), ("partition", "lost"), ("drain", "drained")])
def test_what_is_not_the_tasks_fault_uses_no_retry(sim, fault, state):
    job = start(sim, SECONDS=30)
    [task] = sim.tasks(job)
    if fault == "power":
        sim.machines[task.hostname].lose_power()
    elif fault == "partition":
        sim.cut_off(task.hostname, 1000)
    else:
        sim.operate("DRAIN_AGENT", agent_id={"value": task.agent_id})
    assert sim.wait(job).state == "succeeded"
    assert states(sim, job) == [state, "succeeded"]


def test_a_preemption_uses_no_retry(sim):
    sim.operate("UPDATE_QUOTA", quota_configs=[{"role": "owner", "guarantees": {"cpus": {"value": 9}}}])
    job = start(sim, count=9, role="guest", preemptible=True, SECONDS=60)
    assert sim.wait(sim.submit(count=9, role="owner", gang=True), 50).state == "succeeded"
    assert sim.wait(job).state == "succeeded"
    assert Counter(states(sim, job)) == {"preempted": 9, "succeeded": 9}


def test_a_task_that_is_lost_too_often_fails(sim, monkeypatch):
    monkeypatch.setattr(job_module, "MAX_LOSSES", 2)
    job = sim.submit(SECONDS=1000)
    for _ in range(3):
        sim.until(lambda: sim.running(job))
        sim.machines[sim.running(job)[0].hostname].lose_power()
    assert sim.wait(job).state == "failed"


def test_a_task_that_misses_its_turn_in_a_series_is_not_lost(sim, monkeypatch):
    monkeypatch.setattr(job_module, "MAX_LOSSES", 0)
    job = sim.submit(count=100, SECONDS=0.001, SLOW=22)
    assert sim.wait(job).state == "succeeded"
    assert len(sim.jobs.tasks) > len(sim.tasks(job)) == 100, "those behind the slow one were launched again"
    assert states(sim, job) == ["succeeded"] * 100


def test_a_lost_task_is_killed_when_its_agent_returns(sim):
    job = start(sim, SECONDS=1000)
    sim.cut_off(sim.tasks(job)[0].hostname, 40)
    sim.until(lambda: len(sim.running(job)) == 2)
    sim.restart()
    sim.until(lambda: len(sim.running(job)) == 1)
    sim.advance(1)
    assert states(sim, job) == ["lost", "running"]
    assert len(sim.jobs.disk.tables["attempts"]) == 1


@pytest.mark.parametrize("agents", [1])
def test_a_lost_task_that_had_succeeded_is_recorded_so_and_need_not_run_again(sim):
    job = start(sim, SECONDS=2, role="low")
    sim.operate("UPDATE_QUOTA", quota_configs=[{"role": "low", "limits": {"cpus": {"value": 0}}}], force=True)
    sim.cut_off("agent0", 40)
    sim.until(lambda: states(sim, job) == ["lost"])
    assert sim.wait(job).state == "succeeded"
    assert (states(sim, job), len(sim.tasks(job))) == (["succeeded"], 1)


def test_a_task_that_its_agent_lost_counts_as_an_attempt_although_the_master_tells_of_it_first(sim):
    job = sim.submit(SECONDS=30)
    while not sim.tasks(job):
        sim.advance(0.0005)
    [task] = sim.tasks(job)
    assert states(sim, job) == ["starting"]
    sim.machines[task.hostname].lose_power()
    sim.report(task, pb.TASK_GONE, reason=pb.TaskStatus.REASON_RECONCILIATION, message=LATEST_STATE_MESSAGE)
    sim.wait(job)
    assert [(it.number, it.state) for it in sim.attempts(job)] == [(1, "lost"), (2, "succeeded")]


def test_a_cancelled_job_ends_with_its_tasks_even_after_a_crash(sim):
    job = sim.submit(count=50, SECONDS=1000)
    sim.until(lambda: len(sim.running(job)) == 9)
    sim.cut_off("jobs", 1)
    sim.core.cancel(sim.caller, job)
    assert (sim.job(job).state, sim.job(job).ended) == ("cancelled", None)
    sim.restart()
    assert sim.wait(job).waiting == 0
    assert (states(sim, job), sim.running(job)) == (["stopped"] * 9, [])


def test_a_job_waits_for_all_its_dependencies(sim):
    first, second = sim.submit(), sim.submit(SECONDS=5)
    job = sim.submit(after=[first, second])
    sim.wait(first)
    sim.restart()
    assert sim.job(job).wait.reason == f"Waiting for job {second} to succeed."
    assert sim.wait(job).started >= sim.job(second).ended
    assert sim.wait(sim.submit(after=[job])).state == "succeeded"


def test_a_failure_skips_a_long_chain_of_dependents(sim):
    jobs = [sim.submit(FAILS=1)]
    for _ in range(1100):
        jobs.append(sim.submit(after=[jobs[-1]]))
    assert sim.wait(jobs[-1]).state == "skipped"
    assert sim.job(jobs[1]).reason == "Its dependency work (job 1) failed, so it did not run."
    assert len(sim.jobs.tasks) == 1
    assert sim.job(sim.submit(after=[jobs[0]])).state == "skipped"


def test_resubmitting_the_failed_tasks_keeps_their_indexes(sim):
    job = sim.submit(count=70, FAILS=1, ONLY=66)
    with pytest.raises(ConflictError, match="has not ended"):
        finish(sim.core.resubmit(sim.caller, job, only_failed=True))
    sim.wait(job)
    again = str(finish(sim.core.resubmit(sim.caller, job, only_failed=True)).id)
    sim.restart()
    sim.wait(again)
    assert [(it.index, it.variables["OFFERD_TASK_COUNT"]) for it in sim.tasks(again)] == [(66, "70")]


def test_a_repeated_submission_makes_no_second_job(sim):
    def submit(caller, **given):
        return sim.core.submit(caller, BatchJob.from_settings(settings(**given)), token="once").id

    job = submit(sim.caller)
    sim.restart()
    assert submit(sim.caller) == job != submit(sim.user("ann"))
    with pytest.raises(ConflictError, match="same token"):
        submit(sim.caller, count=2)


def test_a_name_means_the_users_own_latest_job(sim):
    ann, bob = sim.user("ann"), sim.user("bob")
    jobs = [sim.submit(ann), sim.submit(ann), sim.submit(bob)]
    assert [str(sim.core.job(it, "work").id) for it in (ann, bob, sim.caller)] == [jobs[1], jobs[2], jobs[2]]


def test_a_name_that_a_file_defines_is_no_job_until_its_first_run(sim):
    sim.define(yearly={"schedule": "@yearly"})
    with pytest.raises(NotFoundError, match=r"has not run yet.*'offerd trigger yearly'"):
        sim.job("yearly")
    assert str(sim.core.trigger(sim.caller, "yearly").id) == sim.job("yearly").id


def test_users_share_a_role_evenly_however_many_jobs_each_has(sim):
    for number in range(150):
        sim.submit(sim.user("ann"), SECONDS=2 + number % 7 / 10)
    sim.advance(1)
    others = [sim.submit(sim.user(name), count=100, SECONDS=2.3) for name in ("bob", "cy")]
    sim.advance(5)
    shares = []
    for _ in range(50):
        sim.advance(0.3)
        shares += [len(sim.running(job)) for job in others]
    assert sum(shares) / len(shares) == pytest.approx(3, abs=0.2)


def test_old_jobs_are_forgotten_with_their_attempts(sim, monkeypatch):
    monkeypatch.setattr(queue, "MAX_ENDED_JOBS", 2)
    sim.define(once={})
    sim.wait("once")
    jobs = [sim.wait(sim.submit()).id for _ in range(3)]
    sim.advance(0.1)
    with pytest.raises(NotFoundError):
        sim.job(jobs[0])
    assert len(sim.jobs.disk.tables["history"]) == 3  # A definition's last run is kept beyond the limit.
    sim.core.remove(sim.caller, "once")
    sim.jobs.set_clock(queue.KEEP_SECONDS + 1)
    sim.restart()
    sim.advance(0.1)
    assert {name for name, rows in sim.jobs.disk.tables.items() if rows} == {"format", "counters", "frameworks"}
    assert sim.submit() == "5"


def test_one_users_full_queue_refuses_only_her(sim, monkeypatch):
    monkeypatch.setattr(queue, "MAX_JOBS_PER_USER", 2)
    jobs = [sim.submit(), sim.submit()]
    with pytest.raises(UnavailableError, match="queue is full"):
        sim.submit()
    sim.submit(sim.user("ann"))
    sim.wait(jobs[0])
    assert sim.wait(sim.submit()).state == "succeeded"


def test_history_is_paged_and_only_its_end_is_kept(sim, monkeypatch):
    monkeypatch.setattr(job_module, "MAX_ATTEMPTS_KEPT", 64)
    sim.wait(job := sim.submit(count=200, cpus=0.1, FAILS=1, ONLY=0))
    sim.restart()
    stored, seen, before = sim.core.job(sim.caller, job), [], None
    while not seen or before:
        page = finish(sim.views.attempts(stored, 30, before))
        seen, before = seen + [it.task_id for it in page.items], page.next
    assert 64 <= len(seen) == len(set(seen)) < 200
    with pytest.raises(ConflictError, match="too many attempts"):
        finish(sim.core.resubmit(sim.caller, job, only_failed=True))


def test_work_goes_on_in_a_new_framework_after_a_teardown(sim):
    job = start(sim, SECONDS=20)
    sim.operate("TEARDOWN", framework_id={"value": sim.tasks(job)[0].framework_id})
    assert sim.wait(job).state == "succeeded"
    assert states(sim, job) == ["lost", "succeeded"]
    assert len({it.framework_id for it in sim.attempts(job)}) == 2


def test_an_idle_framework_leaves_the_master_until_there_is_work(sim, monkeypatch):
    monkeypatch.setattr(framework, "IDLE_SECONDS", 10)
    sim.wait(sim.submit())
    sim.until(lambda: not sim.master.core.frameworks)
    assert states(sim, sim.wait(sim.submit()).id) == ["succeeded"]


def test_a_submitter_is_forgotten_with_the_last_of_her_work(sim, monkeypatch):
    def roles():
        return [it.role for it in sim.core.state.frameworks.values()]

    monkeypatch.setattr(framework, "IDLE_SECONDS", 1)
    monkeypatch.setattr(core, "FORGET_SUBMITTERS_SECONDS", 1)
    monkeypatch.setattr(queue, "MAX_ENDED_JOBS", 1)
    monkeypatch.setattr(state_module, "MAX_SUBMITTERS", 5)
    sim.restart()
    sim.define(yearly={"schedule": "@yearly", "role": "schedule"})
    sim.deploy(count=0, role="service")
    for role in ("old", "kept", "newest", "kept"):
        sim.wait(sim.submit(role=role))
    with pytest.raises(UnavailableError, match="5 pairs of user and role"):
        sim.submit(role="next")
    sim.until(lambda: not sim.master.core.frameworks)
    sim.advance(10)
    assert roles() == ["schedule", "service", "kept", "newest"]
    sim.restart()
    assert states(sim, sim.wait(sim.submit(role="old")).id) == ["succeeded"]
    assert list(sim.core.state.frameworks) == [0, 1, 3, 5]


def test_a_revoked_users_job_says_why_it_waits_and_can_be_cancelled(sim):
    users.add_user(sim.master.core, User("ann", UserKind.USER, roles=("*",), run_as=("nobody",)), "secret")
    job = sim.submit(sim.user("ann"), count=20, SECONDS=1000)
    sim.until(lambda: sim.running(job))
    users.revoke_user(sim.master.core, "ann")
    sim.advance(1)
    assert "refuses the framework of ann" in sim.job(job).wait.reason
    sim.core.cancel(sim.caller, job)
    assert sim.wait(job).state == "cancelled"


def test_a_job_that_cannot_be_launched_fails_alone(sim):
    bad, good = sim.submit(health={"tcp": True, "port": 1}, mem=33), sim.submit()
    sim.core.queue._settings[int(bad)] = b'{"command": ["work"], "health": {"tcp": true}}'
    assert "cannot be launched. A check by HTTP or TCP needs a port" in sim.wait(bad).reason
    assert sim.wait(good).state == "succeeded"


def test_a_million_tasks_are_stored_as_a_count(sim):
    job = sim.submit(count=1_000_000)
    sim.advance(2.5)
    assert sim.job(job).succeeded == 18
    assert sum(len(it) for rows in sim.jobs.disk.tables.values() for it in rows.values()) < 10_000
