from collections import Counter
from itertools import pairwise

import pytest

from offerd.client.jobs.definitions import BatchJob
from offerd.jobs.batch import job as job_module
from offerd.jobs.batch import queue
from offerd.jobs.state import framework
from offerd.master import users
from offerd.model.access.users import User, UserKind
from offerd.model.errors import ConflictError, NotFoundError, UnavailableError
from offerd.simulator.faults.jobs.tasks import FAILURE
from tests.jobs.core.conftest import finish, settings


def states(cluster, job):
    return [str(it.state) for it in cluster.attempts(job)]


def start(cluster, **given):
    job = cluster.submit(**given)
    cluster.until(lambda: len(cluster.running(job)) == given.get("count", 1))
    cluster.advance(0.2)
    return job


def test_each_task_of_an_array_runs_once_through_restarts(cluster):
    job = cluster.submit(count=100)
    for _ in range(3):
        cluster.advance(2.3)
        cluster.restart()
    record = cluster.wait(job)
    assert (record.state, record.succeeded, record.exit_code) == ("succeeded", 100, 0)
    assert sorted(it.index for it in cluster.tasks(job)) == list(range(100))
    assert states(cluster, job) == ["succeeded"] * 100
    assert not cluster.jobs.disk.tables["attempts"]


def test_max_running_is_reached_and_not_passed(cluster):
    job = cluster.submit(count=10, max_running=2)
    cluster.advance(0.5)
    assert "max_running" in cluster.job(job).wait.reason
    cluster.until(lambda: cluster.job(job).ended, 6, always=lambda: len(cluster.running(job)) <= 2)


def test_the_wait_before_a_retry_doubles_and_outlasts_a_restart(cluster):
    job = cluster.submit(retries=3, FAILS=3, backoff="4s")
    cluster.advance(2)
    assert "Backing off" in cluster.job(job).wait.reason
    cluster.restart()
    assert cluster.wait(job).state == "succeeded"
    attempts = cluster.attempts(job)
    assert [(it.number, it.exit_code) for it in attempts] == [(1, FAILURE), (2, FAILURE), (3, FAILURE), (4, 0)]
    assert [round(second.launched - first.ended) for first, second in pairwise(attempts)] == [4, 8, 16]


def test_a_task_without_retries_left_fails_its_job_but_not_the_other_tasks(cluster):
    record = cluster.wait(cluster.submit(count=12, retries=1, FAILS=5, ONLY=2))
    assert (record.state, record.succeeded, record.failed, record.exit_code) == ("failed", 11, 1, FAILURE)
    assert record.reason.startswith("Task 2 failed on agent")


def test_no_new_task_begins_while_too_many_wait_for_a_retry(cluster, monkeypatch):
    monkeypatch.setattr(job_module, "MAX_RETRYING", 5)
    job = cluster.submit(count=40, retries=1, FAILS=1, backoff=10)
    cluster.advance(8)
    assert len(cluster.tasks(job)) < 20
    assert cluster.wait(job).succeeded == 40


def test_a_time_limit_fails_the_attempt(cluster):
    record = cluster.wait(job := cluster.submit(SECONDS=100, time_limit="5s", retries=1), 30)
    assert (record.state, states(cluster, job)) == ("failed", ["failed", "failed"])
    assert "time" in record.reason


def test_a_gang_starts_together_and_restarts_whole(cluster):
    blocker = start(cluster, count=6, SECONDS=5)
    job = cluster.submit(count=5, gang=True, retries=1, FAILS=1, ONLY=4)
    cluster.until(lambda: cluster.job(blocker).succeeded, always=lambda: not cluster.tasks(job))
    record = cluster.wait(job)
    assert (record.state, record.succeeded) == ("succeeded", 5)
    assert Counter(it.number for it in cluster.attempts(job)) == {1: 5, 2: 5}
    first, second = cluster.tasks(job)[:5], cluster.tasks(job)[5:]
    assert max(it.ended for it in first) < min(it.began for it in second)


def test_a_gang_without_retries_left_fails(cluster):
    record = cluster.wait(cluster.submit(count=3, gang=True, FAILS=1, ONLY=1))
    assert (record.state, record.exit_code, record.succeeded + record.failed) == ("failed", FAILURE, 3)


def test_a_gang_that_loses_an_agent_restarts_whole_and_uses_no_retry(cluster):
    job = start(cluster, count=4, gang=True, SECONDS=40)
    cluster.cut_off(cluster.tasks(job)[0].hostname, 1000)
    assert cluster.wait(job).state == "succeeded"
    assert Counter(states(cluster, job)).keys() == {"lost", "stopped", "succeeded"}
    assert [it.number for it in cluster.attempts(job)[4:]] == [2] * 4


@pytest.mark.parametrize(("fault", "state"), [("power", "lost"), ("partition", "lost"), ("drain", "drained")])
def test_what_is_not_the_tasks_fault_uses_no_retry(cluster, fault, state):
    job = start(cluster, SECONDS=30)
    [task] = cluster.tasks(job)
    if fault == "power":
        cluster.machines[task.hostname].lose_power()
    elif fault == "partition":
        cluster.cut_off(task.hostname, 1000)
    else:
        cluster.operate("DRAIN_AGENT", agent_id={"value": task.agent_id})
    assert cluster.wait(job).state == "succeeded"
    assert states(cluster, job) == [state, "succeeded"]


def test_a_preemption_uses_no_retry(cluster):
    cluster.operate("UPDATE_QUOTA", quota_configs=[{"role": "owner", "guarantees": {"cpus": {"value": 9}}}])
    job = start(cluster, count=9, role="guest", preemptible=True, SECONDS=60)
    assert cluster.wait(cluster.submit(count=9, role="owner", gang=True), 50).state == "succeeded"
    assert cluster.wait(job).state == "succeeded"
    assert Counter(states(cluster, job)) == {"preempted": 9, "succeeded": 9}


def test_a_task_that_is_lost_too_often_fails(cluster, monkeypatch):
    monkeypatch.setattr(job_module, "MAX_LOSSES", 2)
    job = cluster.submit(SECONDS=1000)
    for _ in range(3):
        cluster.until(lambda: cluster.running(job))
        cluster.machines[cluster.running(job)[0].hostname].lose_power()
    assert cluster.wait(job).state == "failed"


def test_a_lost_task_is_killed_when_its_agent_returns(cluster):
    job = start(cluster, SECONDS=1000)
    cluster.cut_off(cluster.tasks(job)[0].hostname, 40)
    cluster.until(lambda: len(cluster.running(job)) == 2)
    cluster.restart()
    cluster.until(lambda: len(cluster.running(job)) == 1)
    cluster.advance(1)
    assert states(cluster, job) == ["lost", "running"]
    assert len(cluster.jobs.disk.tables["attempts"]) == 1


@pytest.mark.parametrize("agents", [1])
def test_a_lost_task_that_had_succeeded_is_recorded_so_and_need_not_run_again(cluster):
    job = start(cluster, SECONDS=2)
    cluster.operate("DEACTIVATE_AGENT", agent_id={"value": cluster.tasks(job)[0].agent_id})
    cluster.cut_off("agent0", 40)
    cluster.until(lambda: states(cluster, job) == ["lost"])
    assert cluster.wait(job).state == "succeeded"
    assert (states(cluster, job), len(cluster.tasks(job))) == (["succeeded"], 1)


def test_a_cancelled_job_ends_with_its_tasks_even_after_a_crash(cluster):
    job = cluster.submit(count=50, SECONDS=1000)
    cluster.until(lambda: len(cluster.running(job)) == 9)
    cluster.cut_off("jobs", 1)
    cluster.core.cancel(cluster.caller, job)
    assert (cluster.job(job).state, cluster.job(job).ended) == ("cancelled", None)
    cluster.restart()
    assert cluster.wait(job).waiting == 0
    assert (states(cluster, job), cluster.running(job)) == (["stopped"] * 9, [])


def test_a_job_waits_for_all_its_dependencies(cluster):
    first, second = cluster.submit(), cluster.submit(SECONDS=5)
    job = cluster.submit(after=[first, second])
    cluster.wait(first)
    cluster.restart()
    assert cluster.job(job).wait.reason == f"Waiting for job {second} to succeed."
    assert cluster.wait(job).started >= cluster.job(second).ended
    assert cluster.wait(cluster.submit(after=[job])).state == "succeeded"


def test_a_failure_skips_a_long_chain_of_dependents(cluster):
    jobs = [cluster.submit(FAILS=1)]
    for _ in range(1200):
        jobs.append(cluster.submit(after=[jobs[-1]]))
    assert cluster.wait(jobs[-1]).state == "skipped"
    assert cluster.job(jobs[1]).reason == "Its dependency work (job 1) failed, so it did not run."
    assert len(cluster.jobs.tasks) == 1
    assert cluster.job(cluster.submit(after=[jobs[0]])).state == "skipped"


def test_resubmitting_the_failed_tasks_keeps_their_indexes(cluster):
    job = cluster.submit(count=70, FAILS=1, ONLY=66)
    with pytest.raises(ConflictError, match="has not ended"):
        finish(cluster.core.resubmit(cluster.caller, job, only_failed=True))
    cluster.wait(job)
    again = str(finish(cluster.core.resubmit(cluster.caller, job, only_failed=True)).id)
    cluster.restart()
    cluster.wait(again)
    assert [(it.index, it.variables["OFFERD_TASK_COUNT"]) for it in cluster.tasks(again)] == [(66, "70")]


def test_a_repeated_submission_makes_no_second_job(cluster):
    def submit(caller, **given):
        return cluster.core.submit(caller, BatchJob.from_settings(settings(**given)), token="once").id

    job = submit(cluster.caller)
    cluster.restart()
    assert submit(cluster.caller) == job != submit(cluster.user("ann"))
    with pytest.raises(ConflictError, match="same token"):
        submit(cluster.caller, count=2)


def test_a_name_means_the_users_own_latest_job(cluster):
    ann, bob = cluster.user("ann"), cluster.user("bob")
    jobs = [cluster.submit(ann), cluster.submit(ann), cluster.submit(bob)]
    assert [str(cluster.core.job(it, "work").id) for it in (ann, bob, cluster.caller)] == [jobs[1], jobs[2], jobs[2]]


def test_users_share_a_role_evenly_however_many_jobs_each_has(cluster):
    for number in range(150):
        cluster.submit(cluster.user("ann"), SECONDS=2 + number % 7 / 10)
    cluster.advance(1)
    others = [cluster.submit(cluster.user(name), count=100, SECONDS=2.3) for name in ("bob", "cy")]
    cluster.advance(5)
    shares = []
    for _ in range(50):
        cluster.advance(0.3)
        shares += [len(cluster.running(job)) for job in others]
    assert sum(shares) / len(shares) == pytest.approx(3, abs=0.2)


def test_old_jobs_are_forgotten_with_their_attempts(cluster, monkeypatch):
    monkeypatch.setattr(queue, "MAX_ENDED_JOBS", 2)
    cluster.define(once={})
    cluster.wait("once")
    jobs = [cluster.wait(cluster.submit()).id for _ in range(3)]
    cluster.advance(0.1)
    with pytest.raises(NotFoundError):
        cluster.job(jobs[0])
    assert len(cluster.jobs.disk.tables["history"]) == 3  # A definition's last run is kept beyond the limit.
    cluster.core.remove(cluster.caller, "once")
    cluster.jobs.clock_error = queue.KEEP_SECONDS + 1
    cluster.restart()
    cluster.advance(0.1)
    assert {name for name, rows in cluster.jobs.disk.tables.items() if rows} == {"format", "counters", "frameworks"}
    assert cluster.submit() == "5"


def test_one_users_full_queue_refuses_only_her(cluster, monkeypatch):
    monkeypatch.setattr(queue, "MAX_JOBS_PER_USER", 2)
    jobs = [cluster.submit(), cluster.submit()]
    with pytest.raises(UnavailableError, match="queue is full"):
        cluster.submit()
    cluster.submit(cluster.user("ann"))
    cluster.wait(jobs[0])
    assert cluster.wait(cluster.submit()).state == "succeeded"


def test_history_is_paged_and_only_its_end_is_kept(cluster, monkeypatch):
    monkeypatch.setattr(job_module, "MAX_ATTEMPTS_KEPT", 64)
    cluster.wait(job := cluster.submit(count=200, cpus=0.1, FAILS=1, ONLY=0))
    cluster.restart()
    stored, seen, before = cluster.core.job(cluster.caller, job), [], None
    while not seen or before:
        page = finish(cluster.views.attempts(stored, 30, before))
        seen, before = seen + [it.task_id for it in page.items], page.next
    assert 64 <= len(seen) == len(set(seen)) < 200
    with pytest.raises(ConflictError, match="too many attempts"):
        finish(cluster.core.resubmit(cluster.caller, job, only_failed=True))


def test_work_goes_on_in_a_new_framework_after_a_teardown(cluster):
    job = start(cluster, SECONDS=20)
    cluster.operate("TEARDOWN", framework_id={"value": cluster.tasks(job)[0].framework_id})
    assert cluster.wait(job).state == "succeeded"
    assert states(cluster, job) == ["lost", "succeeded"]
    assert len({it.framework_id for it in cluster.attempts(job)}) == 2


def test_an_idle_framework_leaves_the_master_until_there_is_work(cluster, monkeypatch):
    monkeypatch.setattr(framework, "IDLE_SECONDS", 10)
    cluster.wait(cluster.submit())
    cluster.until(lambda: not cluster.master.core.frameworks)
    assert states(cluster, cluster.wait(cluster.submit()).id) == ["succeeded"]


def test_a_revoked_users_job_says_why_it_waits_and_can_be_cancelled(cluster):
    users.add_user(cluster.master.core, User("ann", UserKind.USER, roles=("*",), run_as=("nobody",)), "secret")
    job = cluster.submit(cluster.user("ann"), count=20, SECONDS=1000)
    cluster.until(lambda: cluster.running(job))
    users.revoke_user(cluster.master.core, "ann")
    cluster.advance(1)
    assert "refuses the framework of ann" in cluster.job(job).wait.reason
    cluster.core.cancel(cluster.caller, job)
    assert cluster.wait(job).state == "cancelled"


def test_a_job_that_cannot_be_launched_fails_alone(cluster):
    bad, good = cluster.submit(health={"tcp": True, "port": 1}, mem=33), cluster.submit()
    cluster.core.queue._settings[int(bad)] = b'{"command": ["work"], "health": {"tcp": true}}'
    assert "cannot be launched. A check by HTTP or TCP needs a port" in cluster.wait(bad).reason
    assert cluster.wait(good).state == "succeeded"


def test_a_million_tasks_are_stored_as_a_count(cluster):
    job = cluster.submit(count=1_000_000)
    cluster.advance(2.5)
    assert cluster.job(job).succeeded == 18
    assert sum(len(it) for rows in cluster.jobs.disk.tables.values() for it in rows.values()) < 10_000
