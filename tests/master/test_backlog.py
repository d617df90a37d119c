import pytest

from offerd.master.backlog import FIRST_SLICES_SECONDS, SLICE_SECONDS, STEPS_PER_TURN, Backlog


class Turns(list):
    call_soon = list.append
    now = 0.0

    def monotonic(self):
        return self.now

    def take_one(self):
        [due] = self
        self.clear()
        due()


def job(done, name, steps):
    for _ in range(steps):
        done.append(name)
        yield


def test_jobs_share_one_slice_in_each_turn_and_none_waits_for_a_long_one_to_end():
    turns, done = Turns(), []
    backlog = Backlog(turns)
    backlog.begin(job(done, "long", 10 * STEPS_PER_TURN))
    for number in range(100):
        backlog.add(job(done, number, 7))
    assert done == ["long"] * STEPS_PER_TURN
    while turns:
        before = len(done)
        turns.take_one()
        assert len(done) - before <= STEPS_PER_TURN
    assert len(done) == 10 * STEPS_PER_TURN + 700
    assert done[-1] == "long"


def test_a_job_that_fails_does_not_stop_the_others():
    turns, done = Turns(), []
    backlog = Backlog(turns)
    backlog.add(1 / number for number in [0])
    backlog.add(job(done, "next", 1))
    with pytest.raises(ZeroDivisionError):
        turns.take_one()
    turns.take_one()
    assert done == ["next"]


def test_a_slice_of_slow_steps_ends_by_the_clock():
    turns, done = Turns(), []

    def slow():
        for _ in job(done, "slow", 100):
            turns.now += 0.6 * SLICE_SECONDS
            yield

    Backlog(turns).begin(slow())
    turns.take_one()
    assert len(done) == 4


def test_a_callers_jobs_keep_their_order_and_another_caller_does_not_wait_for_them():
    turns, done = Turns(), []
    backlog = Backlog(turns)
    backlog.in_order("busy", job(done, "long", 3 * STEPS_PER_TURN))
    backlog.in_order("busy", job(done, "next", 1))
    backlog.in_order("other", job(done, "other", 1))
    assert done[-1] == "other"
    while turns:
        turns.take_one()
    assert done[-2:] == ["long", "next"]
    assert not backlog.queues


def test_jobs_of_many_callers_in_one_turn_wait_once_its_time_is_spent():
    turns, done = Turns(), []

    def slow(name):
        turns.now += 0.6 * FIRST_SLICES_SECONDS
        done.append(name)
        yield from ()

    backlog = Backlog(turns)
    for caller in range(10):
        backlog.in_order(caller, slow(caller))
    assert done == [0, 1]
    while turns:
        turns.take_one()
    assert done == list(range(10))
