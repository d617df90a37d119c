"""Time limits, priorities, preemptible work and spreading in scenarios. Each figure was worked out by hand."""

import pytest

from simulator.whatif.scenarios import column, toml, work, worst_waits


@pytest.mark.parametrize("offers", [False, True])
def test_a_limit_or_the_roles_maximum_ends_a_task(simulate, offers):
    own, inherited = work("a", duration=100, time_limit=30, offers=offers), work("b/c", duration=100, offers=offers)
    result = simulate(toml("cpus:3", own, inherited, work("d", time_limit=10), roles={"b": {"max_run_time": "1m"}}))
    assert (result["seconds"], column(result, "timed_out"), column(result, "finished")) == (60, [1, 1, 0], [0, 0, 1])


def test_a_limit_above_the_maximum_is_refused_in_the_policy_that_has_one(simulate):
    before, after = simulate.report(toml("cpus:1", work()), "--time-limit", "2h", "--max-run-time", "a=1h")["policies"]
    assert (before["cluster"]["started"], after["cluster"]["started"]) == (1, 0)
    assert "2h is over its role's maximum run time of 1h" in after["never_started"][0]["reason"]


def test_priority_orders_one_role(simulate):
    (simulate.folder / "t.csv").write_text("submit,duration,priority\n0,10,0\n1,1000,-1\n2,100,0\n3,10,5\n")
    wait = simulate(toml("cpus:1"), "--trace", "t.csv")["cluster"]["wait"]
    assert (wait["worst"], wait["mean"]) == (119, (0 + 7 + 18 + 119) / 4)


@pytest.mark.parametrize(("gang", "preempted"), [(False, 1), (True, 4)])
def test_preemptible_work_borrows_a_guarantee_and_starts_again(simulate, gang, preempted):
    batch = work("batch", tasks=4, duration=100, gang=gang, preemptible=True)
    result = simulate(toml("cpus:4", batch, work("prod", start=50), roles={"prod": {"guarantee": "cpus:4"}}))
    assert (column(result, "preempted"), column(result, "finished")) == ([preempted, 0], [4, 1])
    assert (worst_waits(result), result["cluster"]["lost_cpu_seconds"]) == ([0, 0], 50 * preempted)


@pytest.mark.parametrize(("arguments", "wait"), [((), 0), (("--spread", "hostname"), 9)])
def test_spread_tasks_leave_no_machine_whole(simulate, arguments, wait):
    scenario = toml([{"count": 2, "resources": "cpus:4"}], work("a", tasks=2), work("b", cpus=4, start=1))
    assert worst_waits(simulate(scenario, *arguments)) == [0, wait]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"time_limit": 0}, "time_limit: expected a time above zero"),
        ({"priority": "high"}, "priority: expected a whole number"),
        ({"preemptible": True, "offers": True}, "parts of a request"),
        ({"spread": "rack", "same": "rack", "gang": True}, "leave one out"),
    ],
)
def test_bad_terms(simulate, keys, words):
    assert words in simulate.error(toml("cpus:1", work(**keys)))
