import pytest

from offerd.master.backlog import STEPS_PER_TURN, Backlog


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
