"""`one_per` and `same` hold among all the tasks of a job, and not only among those that run at one time."""

import pytest


@pytest.mark.parametrize("outcome", [{}, {"FAILS": 1}])
def test_no_task_follows_another_on_a_host(sim, outcome):
    job = sim.submit(count=4, one_per="hostname", max_running=1, **outcome)
    sim.until(lambda: sum(bool(it.ended) for it in sim.attempts(job)) == 3)
    sim.restart()
    sim.advance(10)
    assert sorted(it.hostname for it in sim.attempts(job)) == sorted(sim.machines)
    assert sim.job(job).wait.reason.endswith("It needs a hostname that no task has had.")
    sim.core.cancel(sim.caller, job)
    sim.advance(1)
    assert not sim.jobs.disk.tables["used_values"]


def test_a_retry_may_return_to_its_host(sim):
    assert sim.wait(sim.submit(count=3, one_per="hostname", retries=1, FAILS=1)).succeeded == 3


def test_a_later_task_waits_for_the_host_of_the_first(sim):
    job = sim.submit(count=2, same="hostname", max_running=1)
    sim.until(lambda: sim.running(job))
    agent = {"value": sim.running(job)[0].agent_id}
    sim.operate("DEACTIVATE_AGENT", agent_id=agent)
    sim.advance(3)
    sim.restart()
    sim.advance(3)
    [first] = sim.attempts(job)
    assert sim.job(job).wait.reason.endswith(f"It needs the hostname {first.hostname!r}.")
    sim.operate("REACTIVATE_AGENT", agent_id=agent)
    assert sim.wait(job).succeeded == 2
    assert len({it.hostname for it in sim.attempts(job)}) == 1
