"""Fault runs with the jobs framework. Planted bugs show that the oracle finds what it is there to find."""

import pytest

from offerd.jobs.batch.job import Job
from offerd.jobs.batch.queue import JobQueue
from offerd.jobs.batch.schedules import Schedules
from offerd.jobs.services.service import Service
from offerd.jobs.state.framework import Framework
from offerd.simulator.faults.jobs.run import JobsRun
from offerd.simulator.faults.run import SEEDS_PER_IMPRECISE_RUN, run_seed
from offerd.simulator.store import VirtualStore

MOST_SEEDS = 300


def some_seed_says(*findings, step=1):
    failures = (run_seed(seed * step, kind=JobsRun).failure for seed in range(MOST_SEEDS))
    return any(finding in failure for failure in failures for finding in findings)


def test_the_guarantees_hold_through_faults():
    for seed in range(15):
        failure = run_seed(seed, kind=JobsRun).failure
        assert not failure, f"{failure}\nFor the trace: python -m offerd.simulator --kind jobs --trace {seed}"


@pytest.mark.parametrize("seed", [58, 861])
def test_seeds_that_have_found_faults(seed):
    assert not run_seed(seed, kind=JobsRun).failure


def test_an_answer_before_the_write(monkeypatch):
    wait = VirtualStore.when_durable

    def hasty(store, callback):
        is_answer = getattr(callback, "__qualname__", "").startswith("SimulatedUsers")
        return callback() if is_answer else wait(store, callback)

    monkeypatch.setattr(VirtualStore, "when_durable", hasty)
    assert some_seed_says("an acknowledged")


def test_a_call_to_the_master_before_the_write(monkeypatch):
    monkeypatch.setattr(Framework, "send", lambda self, call: self._link and self._link.send(call))
    assert some_seed_says("an attempt is not recorded", "a task of no job", "started twice")


def test_a_submission_whose_token_is_ignored(monkeypatch):
    monkeypatch.setattr(JobQueue, "submitted_with", lambda queue, token, settings: None)
    assert some_seed_says("a repeated submission made a second job")


def test_a_job_that_forgets_which_tasks_have_begun(monkeypatch):
    make = Job._make_tasks

    def from_the_first(job, places):
        job._unbegun = job._unbegun or iter(range(job.stored.count))
        return make(job, places)

    monkeypatch.setattr(Job, "_make_tasks", from_the_first)
    assert some_seed_says("an attempt started twice")


def test_an_update_that_waits_for_no_health(monkeypatch):
    monkeypatch.setattr(Service, "_is_proven", lambda service, instance, time: True)
    assert some_seed_says("an update dropped below the wanted number")


def test_a_timer_that_is_set_by_a_later_reading_of_the_clock_than_the_plan(monkeypatch):
    seconds_to_changes = Service._seconds_to_changes

    def by_a_later_reading(service, now, time):
        return seconds_to_changes(service, service._clock.monotonic(), service._clock.time())

    monkeypatch.setattr(Service, "_seconds_to_changes", by_a_later_reading)
    assert some_seed_says("no progress towards the end of all jobs", step=SEEDS_PER_IMPRECISE_RUN)


@pytest.mark.parametrize(("shift", "finding"), [(-5, "a due time has two runs"), (5, "a due time has no run")])
def test_a_restart_that_moves_the_next_due_time(monkeypatch, shift, finding):
    resume = Schedules.resume

    def shifted(schedules):
        for stored in (it.stored for it in schedules.by_name.values() if it.stored.next_due):
            stored.next_due += shift
        resume(schedules)

    monkeypatch.setattr(Schedules, "resume", shifted)
    assert some_seed_says(finding)
