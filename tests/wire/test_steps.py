from itertools import count, repeat

from offerd.wire.steps import PAUSE, Slice, join_pieces


def test_a_slice_ends_at_its_deadline():
    job = (None for _ in range(10))
    assert not Slice(count().__next__, 3).run(job)
    assert len(list(job)) == 6


def test_jobs_share_the_steps_of_a_slice():
    budget, second = Slice(lambda: 0, 1, steps=5), repeat(None, 10)
    assert budget.run(repeat(None, 3)) and not budget.is_spent
    assert not budget.run(second) and budget.is_spent
    assert len(list(second)) == 8


def test_a_step_that_yields_a_number_ends_the_slice():
    for seconds in (PAUSE, 2.5):
        budget = Slice(lambda: 0, 1)
        assert not budget.run(iter([None, seconds, None]))
        assert budget.is_spent and budget.wait == seconds


def test_pauses_add_nothing_to_a_response():
    assert join_pieces([b"a", None, PAUSE, b"b"]) == b"ab"
