"""How many tasks of a job are launched on one slot."""

import pytest

from offerd.client.scheduler.pace import PAUSE_SECONDS, Pace


def paced(*seconds):
    pace = Pace("job")
    for it in seconds:
        pace.on_task_ran(it)
    return pace


@pytest.mark.parametrize(
    ("seen", "waiting", "length"),
    [
        ([], 1000, 1),
        ([0.001], 1000, 4),
        ([0.001] * 20, 1000, 64),
        ([0.001] * 20, 30, 10),
        ([0.045] * 20, 1000, 4),
        ([1.0] + [0.001] * 19, 1000, 3),
        ([0.15] * 20, 1000, 1),
    ],
)
def test_series_is_as_long_as_the_tasks_so_far_allow(seen, waiting, length):
    assert paced(*seen).length(waiting, slots=2, now=0) == length


def test_job_is_judged_anew_after_a_series_was_cut_short():
    pace = paced(*[0.001] * 100)
    pace.on_cut_short(now=0)
    pace.on_task_ran(0.001)
    assert [pace.length(1000, 2, now) for now in (0, PAUSE_SECONDS)] == [1, 4]
